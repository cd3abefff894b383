import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from datamod import DataModule, DataPipeline
from datamod.errors import ConfigError, StateError
from tests import samples
from tests.support import assert_same

GRID = np.array([[0, 1, 1], [2, 255, 0]], np.uint8)
PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


def save(path, pixels, **arguments):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if hasattr(pixels, "save") else Image.fromarray(pixels)).save(path, **arguments)


def pairs(mask=GRID, image="set/images/{}.png", name="set/masks/{}.png", count=5):
    for row in range(count):
        save(image.format(row), PIXELS + row)
        save(name.format(row), mask)


def read(path="set", loader=None, **keys):
    dataset = {"name": "segmentation", "path": path, **keys}
    return DataModule(dataset, num_workers=0, **(loader or {}))


def whole(data):
    return next(iter(data.predict_dataloader()))


def notes(data):
    return "\n".join(data.pipeline.factory().data.notes)


def paletted(values, colours):
    image = Image.fromarray(values)
    image.putpalette(np.resize(colours, 768).tolist())
    return image


@pytest.mark.parametrize(
    ("mask", "suffix"),
    [
        (GRID, "png"),
        (paletted(GRID, [9, 200, 31, 7, 150]), "png"),
        (paletted(GRID, [9, 200, 31, 7, 150]), "bmp"),
        (np.dstack([GRID] * 3), "png"),
        (np.dstack([GRID] * 3 + [np.full_like(GRID, 255)]), "png"),
        (GRID.astype(np.uint16), "png"),
        (GRID.astype(np.float32), "tif"),
    ],
)
def test_a_mask_keeps_its_numbers_however_it_is_stored(mask, suffix):
    pairs(mask, name=f"set/masks/{{}}.{suffix}")
    data = read()
    batch = whole(data)
    assert_same(batch["mask"], torch.from_numpy(GRID).long().expand(5, 2, 3))
    assert np.array_equal(batch["image"][4].permute(1, 2, 0), PIXELS + 4)
    assert (data.info.classes, data.info.ignore_index, data.info.label) == ([0, 1, 2], 255, "mask")
    assert "16.7% of the masks' pixels hold 255" in notes(data)


RED, BLUE = [255, 0, 0], [0, 0, 255]
COLOURED = np.array([[[0] * 3, RED, RED], [BLUE, [255] * 3, [0] * 3]], np.uint8)
BY_COLOUR = {"classes": {"sky": [0, 0, 0], "car": RED, "sea": BLUE}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "keys", "expected", "classes"),
    [
        (np.uint8(255) * (GRID == 1), {}, GRID == 1, ["background", "foreground"]),
        (np.array([0, 128, 255], "u1")[GRID % 3], {}, GRID % 3, [0, 1, 2]),
        (GRID == 1, {"classes": ["no", "yes"]}, GRID == 1, ["no", "yes"]),
        (np.uint8(255) * (GRID == 1), {"num_classes": 2}, GRID == 1, [0, 1]),
        (COLOURED, BY_COLOUR, GRID, ["sky", "car", "sea"]),
        (Image.fromarray(COLOURED).quantize(), BY_COLOUR, GRID, ["sky", "car", "sea"]),
        (
            COLOURED,
            {"classes": {"a": 0, "b": RED}, "ignore": [BLUE, 255]},
            [0, 1, 1, 255, 255, 0],
            ["a", "b"],
        ),
        (
            GRID,
            {"classes": {"b": 2, "a": 255}, "ignore": [0, 1]},
            [255, 255, 255, 0, 1, 255],
            ["b", "a"],
        ),
        (GRID, {"num_classes": 21}, GRID, list(range(21))),
        (GRID, {"ignore": "none"}, GRID, list(range(256))),
        (GRID, {"ignore": [0, 255]}, [0, 1, 1, 2, 0, 0], [0, 1, 2]),
        (GRID.astype(np.uint16) * 2, {}, GRID.astype(int) * 2, list(range(511))),
    ],
)
@pytest.mark.parametrize("cache", [False, True])
def test_stored_values_become_classes(mask, keys, expected, classes, cache):
    pairs(mask, count=3)
    data = read(**keys, cache=cache)
    masks = whole(data)["mask"]
    assert masks.dtype == torch.int64 and masks[2].flatten().tolist() == np.ravel(expected).tolist()
    assert data.info.classes == classes


@pytest.mark.parametrize(
    ("mask", "suffix", "keys", "message"),
    [
        (COLOURED, "png", {}, r"0.png has 4 colours(.|\n)*classes=\{a:\[255,0,0\],b:0,"),
        (COLOURED, "png", {"classes": {"a": 0, "b": RED}}, r"0.png holds \[0,0,255\]"),
        (GRID, "png", {"num_classes": 2}, "0.png holds 2, but the 2 classes are 0, 1"),
        (GRID, "jpg", {}, "0.jpg is a JPEG"),
        (GRID * 0, "png", {}, "hold only 0, which gives fewer than two"),
        (GRID.T.copy(), "png", {}, "is 3x2 pixels, but its image .*0.png is 2x3"),
        (GRID / np.float32(255), "tif", {}, "no class numbers"),
        (np.dstack([GRID] * 4), "png", {}, "partly transparent"),
        (GRID, "png", {"classes": ["a", "b"], "num_classes": 3}, "names 2"),
        (GRID, "png", {"mask": "truth"}, "no folder truth.*Its folders are: images, masks"),
    ],
)
def test_faults_are_named(mask, suffix, keys, message):
    pairs(mask, name=f"set/masks/{{}}.{suffix}", count=2)
    with pytest.raises(ConfigError, match=message):
        whole(read(loader={"split": 0}, **keys))


@pytest.mark.parametrize(
    ("image", "mask", "keys"),
    [
        ("JPEGImages/{}.bmp", "SegmentationClass/{}.png", {}),
        ("images/a/{}.x.png", "masks/a/{}.x_mask.bmp", {}),
        ("images/{}.bmp", "masks/{}.bmp.png", {}),
        ("images/caf\u00e9{}.png", "masks/cafe\u0301{}.png", {}),
        (
            "l/{}_l.png",
            "gt/{}_ids.png",
            {"image": "l", "mask": "gt", "image_suffix": "_l", "mask_suffix": "_ids"},
        ),
    ],
)
def test_files_are_matched_by_name_and_not_by_order(image, mask, keys):
    for row in (1, 2, 10, 11, 3):
        save("set/" + image.format(row), PIXELS * 0 + row)
        save("set/" + mask.format(row), paletted(np.where(GRID == 1, row, 0).astype("u1"), [3, 5]))
    save("set/" + image.format(0), PIXELS)
    save("set/" + mask.format(99), GRID)
    data = read(**keys)
    batch = whole(data)
    assert batch["image"][:, 0, 0, 0].tolist() == batch["mask"][:, 0, 1].tolist()
    assert len(batch["mask"]) == 5
    assert "1 images that have no mask" in notes(data) and "1 masks that have no" in notes(data)


@pytest.mark.parametrize("layout", ["set/{part}/{kind}/{{}}.png", "set/{kind}/{part}/{{}}.png"])
def test_ready_parts_stay_and_image_folder_points_here(layout):
    for part, count in {"train": 4, "valid": 3, "test": 2}.items():
        pairs(GRID, *(layout.format(part=part, kind=k) for k in ("images", "masks")), count)
    assert read().info.sizes == {"train": 4, "val": 3, "test": 2}
    with pytest.raises(ConfigError, match="Use dataset=segmentation"):
        DataModule({"name": "image_folder", "path": "set"}).setup("fit")


def test_a_manifest_pairs_any_names_and_gives_its_columns_to_the_split():
    pairs(count=6)
    save("set/other.png", GRID[::-1].copy())
    rows = [(f"masks\\{n}.png" if n else "other.png", f"images/{n}.png", n // 2) for n in range(6)]
    samples.write_csv("set/pairs.csv", ["Mask Path", "file", "patient"], rows)
    data = read("set/pairs.csv", {"split": {"name": "group", "by": "patient", "val": 2}})
    assert len(set(data.indices("val") // 2)) == 1
    assert whole(data)["mask"][:2].tolist() == [GRID[::-1].tolist(), GRID.tolist()]


def test_a_turned_photo_meets_its_upright_mask():
    exif = Image.Exif()
    exif[0x0112] = 6
    for row in range(2):
        save(f"set/images/{row}.png", np.rot90(np.dstack([GRID] * 3)).copy(), exif=exif)
        save(f"set/masks/{row}.png", GRID)
    batch = whole(read(loader={"split": 0}))
    assert torch.equal(batch["image"][:, 0].long(), batch["mask"])


def test_palettes_that_were_renumbered_are_refused_and_can_be_read_by_colour():
    pairs(paletted(GRID % 2, [0, 0, 0, *RED]))
    save("set/masks/3.png", paletted(1 - GRID % 2, [*RED, 0, 0, 0]))
    with pytest.raises(ConfigError, match=r"number 0 in the palette of .*, but 1 in that of"):
        read().setup("fit")
    assert (
        whole(read(classes={"sky": [0, 0, 0], "car": RED}))["mask"][3].tolist()
        == (GRID % 2).tolist()
    )


def test_a_size_resizes_the_whole_pair_without_blending():
    pairs(GRID * 9)
    mask = whole(read(size=[4, 9], ignore=247))["mask"][0]
    assert mask.tolist() == (GRID * 9).repeat(2, 0).repeat(3, 1).tolist()


def smoothly_resized(*greys):
    mask = Image.new("L", (256, 256))
    for place, grey in enumerate(greys):
        ImageDraw.Draw(mask).ellipse((10, 10 + 120 * place, 230, 120 + 120 * place), fill=grey)
    save("set/images/0.png", np.zeros((64, 64), "u1"))
    save("set/masks/0.png", small := mask.resize((64, 64), Image.Resampling.BILINEAR))
    return np.asarray(small)


def test_soft_edges_go_to_the_nearer_of_two_tones_and_are_refused_among_more():
    stored = smoothly_resized(255)
    data = read(loader={"split": 0})
    assert data.info.num_classes == 2 and np.array_equal(whole(data)["mask"][0], stored >= 128)
    smoothly_resized(100, 255)
    with pytest.raises(ConfigError, match=r"areas of 0, 100, 255.*classes were blended"):
        whole(read(loader={"split": 0}))


def test_many_classes_beside_an_ignored_white_are_no_soft_edges():
    mask = np.r_[0:150, 255].astype("u1").repeat(4)[None].repeat(8, 0)
    save("set/images/0.png", mask)
    save("set/masks/0.png", mask)
    assert np.array_equal(whole(read(loader={"split": 0}))["mask"][0], mask)


CVAT = "# label:color_rgb:parts:actions\nsky:0,0,0::\ncar:255,0,0::\nsea:0,0,255::\n"


@pytest.mark.parametrize(
    ("name", "text", "mask"),
    [
        ("labelmap.txt", CVAT, COLOURED),
        ("labelmap.txt", CVAT, Image.fromarray(COLOURED).quantize()),
        ("labelmap.txt", CVAT, GRID),
        ("label_colors.txt", "0 0 0\tsky\n255 0 0\t\tcar\n0 0 255 sea", COLOURED),
        ("class_dict.csv", "name,r,g,b\r\nsky, 0,0,0\r\ncar,255,0,0\r\nsea,0,0,255", COLOURED),
        ("_classes.csv", "Pixel Value, Class\n0, sky\n1, car\n2, sea", GRID),
        ("_classes.csv", '"0";"sky"\n"1";"car"\n"2";"sea"'.encode("utf-16"), GRID),
        ("class_dict.csv", "name;r;g;b\nsky;0;0;0\ncar;255;0;0\nsea;0;0;255", COLOURED),
    ],
)
def test_a_label_map_says_what_the_masks_hold(name, text, mask):
    pairs(mask, count=3)
    Path("set", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    data = read()
    assert data.info.classes == ["sky", "car", "sea"]
    assert whole(data)["mask"][0].tolist() == GRID.tolist()


def test_a_line_of_a_label_map_that_cannot_be_read_is_refused():
    pairs(GRID % 2, count=3)
    Path("set/labelmap.txt").write_text(CVAT.replace("255,0,0", "255,0"))
    with pytest.raises(ConfigError, match="has the line 'car:255,0::'"):
        read().setup("fit")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"classes": ["sky", "car", "sea"]}, {"classes": ["sky", "sea"]}),
        ({"classes": {"sky": 0, "car": 1, "sea": 2}}, {"classes": {"tree": 0, "car": 1}}),
        ({}, {}),
    ],
)
def test_a_mixtures_masks_meet_by_their_classes_names(first, second):
    stored = {"a": GRID % 3, "b": GRID % 2}
    for part, mask in stored.items():
        pairs(mask, f"{part}/images/{{}}.png", f"{part}/masks/{{}}.png", count=2)
    keys = {"a": first, "b": second}
    parts = {part: {"name": "segmentation", "path": part, **keys[part]} for part in keys}
    trained, restored = (DataPipeline({"parts": parts}, split=0, num_workers=0) for _ in "12")
    trained.loader("train")
    restored.load_fitted(trained.state_dict())
    for data in (trained, restored):
        masks = next(iter(data.loader("predict")))["mask"]
        for part, mask in zip(keys, masks[::2], strict=True):
            names = np.array(list(keys[part].get("classes", range(3))))
            assert np.array_equal(np.array(data.info.classes)[mask], names[stored[part]])


def test_the_cache_shrinks_whole_pairs():
    for row, shape in enumerate([(300, 600), (400, 300)]):
        mask = np.zeros(shape, "u1")
        mask[:, :75] = 1
        save(f"set/images/{row}.png", mask * 200)
        save(f"set/masks/{row}.png", mask)
    loader = {"transform": {"name": "imagenet", "size": 16}, "split": 0}
    plain, cached = (read(loader=loader, cache=cache) for cache in (False, True))
    assert torch.equal(whole(plain)["mask"], whole(cached)["mask"])
    assert cached.pipeline.factory().data.dataset[0]["mask"].shape == (256, 512)


@pytest.mark.parametrize("cache", [False, True])
def test_a_damaged_mask_is_named_or_skipped(cache):
    pairs()
    Path("set/masks/3.png").write_bytes(b"")
    with pytest.raises(ConfigError, match=r"3\.png: the file is empty"):
        read().setup("fit")
    loader = read(loader={"on_error": "skip", "split": 0}, cache=cache).train_dataloader()
    assert sorted(next(iter(loader))["image"][:, 0, 0, 0].tolist()) == [0, 1, 2, 4]


def test_a_checkpoint_keeps_the_classes_and_needs_no_masks_to_predict():
    pairs(np.uint8(255) * (GRID == 1))
    trained = DataPipeline({"name": "segmentation", "path": "set"})
    trained.loader("train")
    state = trained.state_dict()
    # Checkpoints hold it, so it must not change.
    assert state["dataset"]["fitted"]["fields"]["mask"]["state"] == {
        "names": ["background", "foreground"],
        "values": [0, 255],
        "ignored": [],
        "ignore": 255,
        "by_colour": False,
    }
    pairs(np.full_like(GRID, 255), "new/images/{}.png", "new/masks/{}.png", count=2)
    for path, keys in (("new", {"image", "mask"}), ("new/images", {"image"})):
        pipeline = DataPipeline({"name": "segmentation", "path": path})
        pipeline.load_fitted(state)
        batch = next(iter(pipeline.loader("predict")))
        assert batch.keys() == keys and (batch.get("mask", torch.ones(1)) == 1).all()
    shutil.copy("new/masks/0.png", "set/masks/0.png")
    with pytest.raises(StateError, match="other data"):
        changed = DataPipeline({"name": "segmentation", "path": "set"})
        changed.load_state_dict(state)
        next(iter(changed.loader("train")))
