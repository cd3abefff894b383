import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from datamod import DataModule
from datamod.errors import ConfigError
from tests.support import ROOT, assert_same, run


def content():
    images = [
        {"id": id, "file_name": f"{row}.png", "width": 20 + row, "height": 10, "video": row // 2}
        for row, id in enumerate([30, 10, 20, 0])
    ]
    boxes = [
        (20, 90, [1, 2, 3, 4], 0),
        (30, 10, [0.5, 0, 4, 4], 0),
        (20, 2, [15, 5, 20, 20], 0),
        (0, 2, [0, 0, 9, 9], 1),
        (30, 2, [5, 5, 0, 3], 0),
    ]
    keys = "image_id", "category_id", "bbox", "iscrowd"
    names = {90: "toothbrush", 2: "car", 10: "bird"}
    return {
        "images": images,
        "annotations": [dict(zip(keys, box), segmentation=[[1, 2]]) for box in boxes],
        "categories": [{"id": id, "name": name} for id, name in names.items()],
    }


def write(content, path="set/all.json", folder="set/images", encoding="utf-8"):
    for place in (Path(folder), Path(path).parent):
        place.mkdir(parents=True, exist_ok=True)
    for row in range(4):
        Image.new("RGB", (20 + row, 10)).save(f"{folder}/{row}.png")
    Path(path).write_text(json.dumps(content), encoding)


def read(path="set/all.json", loader=None, **keys):
    return DataModule({"name": "coco", "path": path, **keys}, num_workers=0, **(loader or {}))


def whole(data):
    return next(iter(data.predict_dataloader()))


def test_a_category_is_one_class_whatever_its_spaces_and_accents():
    given = content()
    for category, name in zip(given["categories"], [" e\u0301meu ", "\u00e9meu", "bird"]):
        category["name"] = name
    write(given)
    data = read()
    assert data.info.classes == ["\u00e9meu", "bird"]
    assert data.predict_dataloader().dataset[2]["labels"].tolist() == [0, 0]


def test_boxes_are_corners_and_labels_have_no_gaps():
    write(content())
    data = read()
    batch = whole(data)
    assert list(batch) == ["image", "boxes", "labels"]
    assert [image.shape for image in batch["image"]] == [(3, 10, 20 + row) for row in range(4)]
    boxes = [[[0.5, 0, 4.5, 4]], [], [[1, 2, 4, 6], [15, 5, 22, 10]], []]
    assert_same(batch["boxes"], [torch.tensor(each).float().reshape(-1, 4) for each in boxes])
    assert_same(batch["labels"], [torch.tensor(each).long() for each in ([1], [], [2, 0], [])])
    assert (data.info.classes, data.info.input_shape) == (
        ["car", "bird", "toothbrush"],
        (3, None, None),
    )
    notes = "\n".join(data.pipeline.factory().data.notes)
    assert all(f"1 {said}" in notes for said in ("crowd or", "boxes have no", "boxes are cut"))


@pytest.mark.parametrize("cache", [False, True])
def test_crowds_a_background_class_and_a_size(cache):
    write(content())
    data = read(crowd=True, background=True, size=[20, 46], cache=cache)
    batch = whole(data)
    assert batch["image"].shape == (4, 3, 20, 46) and data.info.classes[1] == "car"
    assert [each.tolist() for each in batch["iscrowd"]] == [[0], [], [0, 0], [1]]
    assert (batch["boxes"][3].tolist(), batch["labels"][3].tolist()) == ([[0, 0, 18, 18]], [1])
    assert batch["boxes"][1].shape == (0, 4)


@pytest.mark.parametrize("transform", ["none", "imagenet"])
def test_the_cache_keeps_each_images_shape_and_boxes(transform):
    write(content())
    assert_same(*(whole(read(loader={"transform": transform}, cache=c)) for c in (False, True)))


@pytest.mark.parametrize(
    ("change", "boxes"),
    [
        ({"bbox": [4, 4, 6, 2], "attributes": {"rotation": 270}}, [6, 2, 8, 8]),
        ({"bbox": [4, 4, 2, 2], "attributes": {"rotation": 45}}, [3.586, 3.586, 6.414, 6.414]),
        ({"bbox": [4, 4, 6, 7], "bbox_mode": 0}, [4, 4, 6, 7]),
        ({"ignore": 1}, []),
        ({"attributes": {"ignore": True}}, []),
    ],
)
def test_what_an_annotation_says_about_its_box_is_obeyed(change, boxes):
    changed = content()
    changed["annotations"][1] |= change
    write(changed)
    assert whole(read())["boxes"][0].flatten().tolist() == pytest.approx(boxes, abs=1e-3)


def test_file_names_with_stale_folders_are_found():
    write(content())
    expected, stale = whole(read()), content()
    for image in stale["images"]:
        image["file_name"] = "..\\upload\\4\\" + image["file_name"]
    write(stale)
    assert_same(whole(read()), expected)
    write(stale, folder="set/copies")
    with pytest.raises(ConfigError, match=r"could be any of: copies/0\.png, images/0\.png"):
        whole(read())


def test_padded_labels_are_no_class():
    write(content())
    batch = whole(read(size=8, loader={"collate": {"name": "pad", "fields": ["boxes", "labels"]}}))
    assert batch["labels"].tolist() == [[1, -1], [-1, -1], [2, 0], [-1, -1]]


def test_other_tools_spellings_read_the_same():
    write(content())
    expected, other = whole(read()), content()
    for box in other["annotations"]:
        box.update(image_id=str(box["image_id"]), category_id=float(box["category_id"]))
        box.update(iscrowd=bool(box["iscrowd"]), bbox=list(map(str, box["bbox"])))
    for image in other["images"]:
        image.update(file_name="images\\" + image["file_name"], width=None)
    write(other, encoding="utf-16")
    assert_same(whole(read()), expected)


@pytest.mark.parametrize(
    ("path", "folder"),
    [("set/annotations/instances_{}2017.json", "set/{}2017"), ("set/{}/_a.coco.json", "set/{}")],
)
def test_parts_stay_and_their_categories_meet_by_name(path, folder):
    other = content()
    for category, name in zip(other["categories"], ["car", "bird", "toothbrush"]):
        category["name"] = name
    for part, each in {
        "train": content(),
        "val": other,
        "test": {"images": other["images"]},
    }.items():
        write(each, path.format(part), folder.format(part))
    data = read("set")
    assert data.info.sizes == {"train": 4, "val": 4, "test": 0}
    assert [each.tolist() for each in whole(data)["labels"][4:]] == [[2], [], [0, 1], []]


def test_a_mixtures_categories_meet_by_name():
    other = content()
    for category, name in zip(other["categories"], ["car", "fish", "toothbrush"]):
        category["name"] = name
    write(content(), "a/all.json", "a/images")
    write(other, "b/all.json", "b/images")
    parts = {part: {"name": "coco", "path": f"{part}/all.json"} for part in "ab"}
    data = DataModule({"parts": parts}, split=0, num_workers=0)
    names = [[data.info.classes[n] for n in each] for each in whole(data)["labels"][2::4]]
    assert names == [["toothbrush", "car"], ["car", "fish"]]


def test_the_images_keys_are_columns():
    write(content())
    data = read(loader={"split": {"name": "group", "by": "video", "val": 2}})
    assert data.indices("val").tolist() in ([0, 1], [2, 3])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("annotations", {"image_id": 5}, r"annotations\[1\] has image_id 5"),
        ("annotations", {"category_id": 5}, "category_id 5, which is not among the categories"),
        ("annotations", {"bbox": [1, 2, 3]}, r"the bbox \[1, 2, 3\]"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, "Give four numbers"),
        ("annotations", {"bbox": [1, 2, 3, 4, 0.5]}, "has a turned box"),
        ("annotations", {"bbox_mode": 4}, "has the bbox_mode 4"),
        ("annotations", {"bbox": None}, "has no bbox"),
        ("images", {"id": 30}, r"images\[0\] and images\[1\] both have the id 30"),
        ("images", {"width": 42}, r"1\.png has the height 10 and the width 21, but its boxes"),
        ("images", {"file_name": "gone.png"}, r"gone\.png"),
    ],
)
def test_a_faulty_entry_is_named(kind, change, message):
    faulty = content()
    faulty[kind][1] |= change
    write(faulty)
    with pytest.raises(ConfigError, match=message):
        whole(read())


def test_a_faulty_file_is_named():
    shares = [box | {"bbox": [0.1, 0.2, 0.5, 0.5]} for box in content()["annotations"]]
    for faulty, message in [
        (content()["annotations"], "holds a list"),
        ({"images": content()["images"]}, "no list of annotations"),
        (content() | {"annotations": shares}, "shares of the sides"),
    ]:
        write(faulty)
        with pytest.raises(ConfigError, match=message):
            whole(read())
    write(content())
    with pytest.raises(ConfigError, match=r"Set dataset\.root"):
        whole(read(root="elsewhere"))
    Path("set/all.json").write_text('{"images": [')
    with pytest.raises(ConfigError, match=r"all\.json is not JSON.*line 1"):
        whole(read())


@pytest.mark.slow
def test_the_example_trains_a_detector():
    pytest.importorskip("torchvision")
    write(content())
    arguments = "set/all.json --root set/images --size 32 --epochs 1".split()
    output = run(ROOT / "examples/detection.py", *arguments)
    assert "'train/loss_epoch'" in output and "nan" not in output.splitlines()[-1]
