import os
import pickle
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
from PIL import Image

import datamod
from datamod import transforms as T
from datamod.config.schema.files.images import ImageFolderOptions
from datamod.datasets.presets.image_folder import ImageFolderPreset
from datamod.datasets.reader import ReadContext
from datamod.errors import ConfigError
from tests.support import assert_same


def make(*names, size=(6, 8)):
    for seed, name in enumerate(names):
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(path)


def read(path="data", context=None, **keys):
    return ImageFolderPreset(ImageFolderOptions(path=path, **keys), context or ReadContext())


def fitted(source):
    return source.context.fitted or source.fit(np.arange(source.size))


def dataset(source):
    return source.dataset(fitted(source))


def paths(source):
    return source.column("key", "path").tolist()


def noted(source):
    return "\n".join(source.notes)


def test_class_folders():
    make("dog/b.PNG", "dog/A.JpEg", "cat/z.png", "cat/kitten/a.png", "loose.png")
    source = read()
    assert paths(source) == [
        "loose.png",
        "cat/z.png",
        "cat/kitten/a.png",
        "dog/A.JpEg",
        "dog/b.PNG",
    ]
    assert source.column("key", "folder").tolist() == ["", "cat", "cat/kitten", "dog", "dog"]
    assert (source.labels.classes, source.labels.missing.tolist()) == (["cat", "dog"], [0])
    sample = dataset(source)[4]
    assert np.array_equal(sample["image"].transpose(1, 2, 0), Image.open("data/dog/b.PNG"))
    assert (sample["label"], sample["label"].dtype) == (1, np.int64)
    assert source.parts is None and not source.notes


def test_stray_files_are_passed_over_and_others_counted():
    make("a/1.png", "b/1.png", "__MACOSX/a/1.png", "a/.ipynb_checkpoints/1.png")
    for name in (".DS_Store", "a/._1.png", "a/Thumbs.db"):
        Path("data", name).touch()
    assert (read().size, read().notes) == (2, [])
    Path("data/c").mkdir()
    for name in ("a/1.txt", "b/1.txt", "b/2.HEIC"):
        Path("data", name).touch()
    for expected in ("not images: 2 .txt.", "or PNG): 1 .heic.", "without images: c."):
        assert expected in noted(read())


def test_links_are_followed_but_not_in_circles():
    make("a/1.png", "../elsewhere/1.png")
    os.symlink("../elsewhere", "data/b")
    os.symlink("..", "data/a/up")
    os.symlink("../..", "data/a/further")
    os.symlink("1.png", "data/a/2.png")
    os.symlink("self", "data/a/self")
    assert paths(read()) == ["a/1.png", "a/2.png", "b/1.png"]
    assert "a/further, a/up" in noted(read())


def test_a_maze_of_links_is_refused():
    make(*(f"{n}/1.png" for n in range(30)))
    for n in range(29):
        for name in "xy":
            os.symlink(f"../{n + 1}", f"data/{n}/{name}")
    with pytest.raises(ConfigError, match="more than 100 ways"):
        read()


@pytest.mark.parametrize("test", ["TEST/1.png", "test/unknown/1.png"])
def test_parts(test):
    make("Train/a/1.png", "Train/b/1.png", "valid/b/1.png", test, "extra/1.png")
    source = read()
    held = {part: [paths(source)[row] for row in rows] for part, rows in source.parts.items()}
    assert held == {
        "train": ["Train/a/1.png", "Train/b/1.png"],
        "val": ["valid/b/1.png"],
        "test": [test],
    }
    assert source.labels.classes == ["a", "b"]
    assert source.labels.values[source.parts["val"]].tolist() == [1]
    assert source.labels.missing.tolist() == source.parts["test"].tolist()
    assert "in: extra" in noted(source)


def test_train_can_be_a_class():
    make("bus/1.png", "train/1.png")
    assert (read().parts, read().labels.classes) == (None, ["bus", "train"])


def test_accents_name_one_class_however_they_are_stored():
    make("train/caf\xe9/1.png", "train/tea/1.png", "val/cafe\u0301/1.png")
    assert read().labels.values.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        ([], {}, "does not exist"),
        (["a/1.pdf"], {}, r"(?s)has no images.*1 \.pdf"),
        (["1.png"], {"path": "data/1.png"}, "neither a folder nor a table"),
        (["pets/cat/1.png", "pets/dog/1.png"], {}, r"use dataset.path=.*pets"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], {}, "both name the val part"),
        (["train/cat/1.png", "val/Cat/1.png"], {}, "is spelled cat"),
        (["a/1.png", "b/1.png"], {"num_classes": 3}, "there are 2 classes"),
        (["a/1.png"], {"label": "breed"}, "for a manifest"),
        (["a/1.png"], {"size": [1, 2, 3]}, "dataset.size="),
    ],
)
def test_faults_are_named(names, keys, message):
    make(*names)
    with pytest.raises(ConfigError, match=message):
        dataset(read(**keys))


def test_predicting_reuses_size_channels_and_classes():
    make("a/1.png", "b/1.png", "../flat/1.png", "../some/b/1.png", "../other/monday/1.png")
    context = ReadContext(fitted=fitted(read(size=[4, 5], channels=1)), classes=["a", "b"])
    for folder in ("flat", "other"):
        source = read(folder, context)
        assert source.labels is None
        assert {key: value.shape for key, value in dataset(source)[0].items()} == {
            "image": (1, 4, 5)
        }
    assert dataset(read("some", context))[0]["label"] == 1


def test_the_size_when_none_is_set():
    make("a/1.png")
    assert dataset(read())[0]["image"].shape == (3, 6, 8)
    make("b/1.png", size=(9, 7))
    assert dataset(mixed := read())[0]["image"].shape == (3, 256, 256) and "256x256" in noted(mixed)
    free = read(context=ReadContext(resizes=True))
    assert free.fields(fitted(free))["image"].shape == (3, None, None)
    assert dataset(free)[1]["image"].shape == (3, 9, 7)
    cached = read(context=ReadContext(resizes=True), cache=True)
    assert np.array_equal(dataset(cached)[1]["image"], dataset(free)[1]["image"])


def test_manifest():
    make("x/1.png", "x/2.png", "y/3.png")
    Path("data/m.csv").write_text("File;Kind;site\nx\\2.png;dog;7\n y/3.png;cat;8\nx/1.png;;7\n")
    source = read("data/m.csv", label="kind")
    assert paths(source) == ["x/2.png", "y/3.png", "x/1.png"]
    assert source.column("key", "site").tolist() == [7, 8, 7]
    assert (source.labels.values[:2].tolist(), source.labels.missing.tolist()) == ([1, 0], [2])
    image = dataset(source)[0]["image"]
    assert np.array_equal(image.transpose(1, 2, 0), Image.open("data/x/2.png"))
    with pytest.raises(ConfigError, match=r"out of: Kind\.$"):  # it might as well be an id
        read("data/m.csv", ReadContext(reserved=("site",)))
    assert read("data/m.csv", label="none").labels is None
    with pytest.raises(ConfigError, match="out of: Kind, site"):
        read("data/m.csv")
    Path("data/new.csv").write_text("File,site\nx/1.png,7\n")
    trained = ReadContext(fitted=fitted(source), classes=source.labels.classes)
    assert read("data/new.csv", trained, label="kind").labels is None


def test_manifest_with_quantities_and_a_root():
    make("1.png", "2.png")
    Path("m.csv").write_text("photo,mask,label\n1.png,2.png,0.5\n2.png,1.png,2.25\n")
    with pytest.raises(ConfigError, match="out of: photo, mask"):
        read("m.csv")
    with pytest.raises(ConfigError, match=r"Set dataset\.root"):
        read("m.csv", image="photo", root="elsewhere")
    label = dataset(read("m.csv", image="photo", root="data"))[1]["label"]
    assert (label, label.dtype) == (2.25, np.float32)
    Path("m.csv").write_text("photo,label\n1.png,a\n,b\n")
    with pytest.raises(ConfigError, match=r"m\.csv, row \d has no path"):
        read("m.csv", root="data")


def test_the_cache_gives_the_same_samples_and_follows_the_files():
    make(*(f"a/{n}.jpg" for n in range(40)), size=(90, 70))
    make("b/1.png")
    for _ in range(2):
        plain, stored = dataset(read(size=20)), dataset(read(size=20, cache=True))
        assert "gather" in str(datamod.DataLoader(stored, 4).explain())
        packed = pickle.dumps(stored)
        assert len(packed) < 3000
        for a, b in zip(pickle.loads(pickle.dumps(plain)), pickle.loads(packed), strict=True):
            assert np.array_equal(a["image"], b["image"]) and a["label"] == b["label"]
        make("b/1.png", size=(30, 31))


def module(cache, on_error="raise"):
    keys = {"name": "image_folder", "path": "data", "cache": cache}
    made = datamod.DataModule(keys, split={"val": 0}, loader={"on_error": on_error})
    made.setup("fit")
    return made


@pytest.mark.parametrize("cache", [False, True])
def test_a_damaged_image_is_named_or_skipped(cache):
    make("a/1.png", "a/2.png", "b/1.png", "b/bad.png")
    Path("data/b/bad.png").write_bytes(Path("data/b/bad.png").read_bytes()[:80])
    for _ in range(2):  # the second time, the cache has an entry
        with pytest.raises(ConfigError, match=r"bad\.png"):
            list(module(cache).train_dataloader())
        (batch,) = module(cache, "skip").train_dataloader()
        assert sorted(batch["label"].tolist()) == [0, 0, 1]
    with pytest.raises(ConfigError, match=r"bad\.png"):
        list(module(cache, "skip").predict_dataloader())


def test_a_damaged_image_does_not_let_the_cache_move_the_split():
    make(*(f"{name}/{n}.png" for name in "ab" for n in range(15)))
    Path("data/a/3.png").write_bytes(b"")
    seen = []
    for cache in (False, True):
        keys = {"name": "image_folder", "path": "data", "cache": cache}
        data = datamod.DataPipeline(keys, on_error="skip", batch_size=8, num_workers=0)
        seen.append([batch for part in ("train", "val") for batch in data.loader(part)])
    assert_same(*seen)


@pytest.mark.parametrize(
    ("steps", "stored"),
    [
        ([T.RandomResizedCrop(24)], (3, 256, 512)),
        ([T.Resize(280), T.RandomCrop(24)], (3, 280, 560)),
        ([T.RandomCrop(24)], (3, 300, 600)),  # it counts in pixels, so they must stay
    ],
)
def test_the_cache_lowers_the_resolution_and_keeps_the_crops(steps, stored):
    Path("data/a").mkdir(parents=True)
    for n in range(4):
        across, down = np.meshgrid(np.linspace(0, 255, 600), np.linspace(0, 255, 300 + 40 * n))
        Image.fromarray(np.dstack([across, down, down]).astype("u1")).save(f"data/a/{n}.bmp")
    seen = []
    for cache in (False, True):
        keys = {"name": "image_folder", "path": "data", "cache": cache}
        transform = {"train": steps, "eval": steps}
        data = datamod.DataPipeline(keys, split=0, transform=transform, num_workers=0)
        seen.append(next(iter(data.loader("train")))["image"].int())
    assert (seen[0] - seen[1]).abs().max() <= 2
    assert data.factory().data.dataset[0]["image"].shape == stored


def test_stale_folders_are_found_where_the_name_is_unique():
    make("x/1.png", "x/2.png", "y/2.png", "y/3.png")

    def found(*names):
        Path("data/m.csv").write_text("file,label\n" + "".join(f"{name},a\n" for name in names))
        return paths(read("data/m.csv", image="file"))

    assert found("C:\\old\\1.png", "/gone/y/2.png", "3") == ["x/1.png", "y/2.png", "y/3.png"]
    assert found("x/1.png", "x/3.png") == ["x/1.png", "x/3.png"]  # it is missing, and is not y's
    with pytest.raises(ConfigError, match=r"2\.png, which could be any of: x/2\.png, y/2\.png"):
        found("1.png", "2.png")
    with pytest.raises(ConfigError, match=r"the only such file is x/1\.png"):
        found("cat/1.png", "dog/1.png")
    found("old/1.png")
    assert "old/1.png is read as x/1.png" in noted(read("data/m.csv"))
    make("train/4.png")
    with pytest.raises(ConfigError, match=r"train/4\.png, of another part"):
        found("test/4.png")


def test_a_manifest_says_which_columns_it_uses_and_one_of_boxes_is_refused():
    make("1.png", "2.png")
    Path("data/m.csv").write_text("file,xmin,label\n1.png,0,a\n2.png,3,b\n")
    assert read("data/m.csv").column_use({}) == (["file"], ["label"], ["xmin"])
    Path("data/m.csv").write_text("file,xmin,label\n1.png,0,a\n1.png,3,b\n")
    with pytest.raises(ConfigError, match="its rows are boxes"):
        read("data/m.csv")


@pytest.mark.parametrize("cache", [False, True])
def test_mixed_sizes_through_a_recipe_are_the_same_with_workers(cache):
    make("a/1.jpg", "a/2.jpg", size=(90, 70))
    make("b/1.png")
    keys = {"name": "image_folder", "path": "data", "cache": cache}
    images = []
    for workers in (0, 1):
        made = datamod.DataModule(
            keys, split={"val": 0}, transform="imagenet", loader={"num_workers": workers}
        )
        made.setup("fit")
        images += [batch["image"] for batch in made.train_dataloader()]
    assert images[0].shape == (3, 3, 224, 224) and images[1].is_contiguous()
    assert torch.equal(*images)


@pytest.mark.parametrize("parts", [["test"], ["val", "test"]])
def test_held_out_folders_alone_are_evaluated_but_not_trained_on(parts):
    make(*(f"{part}/{name}/1.png" for part in parts for name in "ab"))
    data = datamod.DataModule({"name": "image_folder", "path": "data"}, split={"val": 0})
    assert len(data.test_dataloader().dataset) == 2
    with pytest.raises(ConfigError, match=r"no train part, so . rows would be both trained on"):
        data.train_dataloader()


@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_manifest_finds_names_in_another_unicode_form(stored, typed):
    names = ["été/café/a.png", "été/b/crème.png"]
    make(*(normalize(stored, name) for name in names))
    rows = "path,label\ncafé/a.png,x\nb/crème.png,y\n"
    Path(normalize(stored, "données.csv")).write_text(normalize(typed, rows), "utf-8")
    found = dataset(read(normalize(typed, "données.csv"), root=normalize(typed, "data/été")))
    for row, name in enumerate(names):
        expected = np.asarray(Image.open(Path("data", normalize(stored, name))))
        assert np.array_equal(found[row]["image"], expected.transpose(2, 0, 1))
