import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from datamod import DataPipeline
from datamod.errors import ConfigError

NAMES = [f"{kind}/{n}" for kind in ("cat", "dog") for n in range(3)]


def write(files):
    for name, text in files.items():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            path.write_text(text)
        elif name.endswith(".wav"):
            soundfile.write(path, np.zeros(80), 8000)
        else:
            Image.fromarray(np.eye(4, dtype="u1")).save(path)


def parts(name="image_folder", path="data", **keys):
    data = DataPipeline({"name": name, "path": path, **keys}, split={"val": 0})
    return [data.indices(part).tolist() for part in ("train", "val", "test")]


@pytest.mark.parametrize(
    ("lists", "train"),
    [
        (
            {"images/validation_list.txt": "cat/1.png\r\n", "images/testing_list.txt": "dog/2.png"},
            4,
        ),
        ({"meta/val.txt": "cat/1\n\n", "meta/test.txt": "dog/2\nfox/1.gif/7"}, 4),
        ({"val.txt": "C:\\old\\cat\\1.jpg 0", "TestImages.txt": "./images/dog/2.png 1"}, 4),
        ({"val.csv": ",file,label\n0,cat/1.png,cat", "test.csv": 'file\n"dog/2.png"'}, 4),
        (
            {
                "splits/trainval.txt": "cat/0\ncat/1",
                "splits/val.txt": "cat/1",
                "splits/test.txt": "dog/2",
            },
            1,
        ),
    ],
)
def test_lists_give_the_parts(lists, train):
    write(dict.fromkeys(f"images/{name}.png" for name in NAMES) | lists)
    assert parts(path="data/images") == [[0, 2, 3, 4][:train], [1], [5]]


def test_the_first_of_several_numbered_splits_is_taken():
    lists = {"trainlist01.txt": "cat/0", "testlist01.txt": "cat/1"}
    lists |= {"trainlist02.txt": "cat/1", "testlist02.txt": "cat/0"}
    write(dict.fromkeys(f"{name}.png" for name in NAMES) | lists)
    assert parts() == [[0], [], [1]]


def test_lists_hold_for_clips_manifests_masks_and_boxes():
    files = ("JPEGImages/{}.png", "SegmentationClass/{}.png", "go/{}.wav")
    write(dict.fromkeys(name.format(n) for name in files for n in range(3)))
    images = [{"id": n, "file_name": f"JPEGImages/{n}.png"} for n in range(3)]
    coco = {"images": images, "annotations": [], "categories": [{"id": 1, "name": "a"}]}
    manifest = "file,label\n" + "".join(f"JPEGImages/{n}.png,a\n" for n in range(3))
    lists = {"ImageSets/Main/test.txt": "0", "ImageSets/Segmentation/test.txt": "2"}
    write({"boxes.json": json.dumps(coco), "all.csv": manifest} | lists)
    for name, path in {"coco": "boxes.json", "image_folder": "all.csv", "audio_folder": ""}.items():
        assert parts(name, f"data/{path}") == [[1, 2], [], [0]]
    assert parts("segmentation") == [[0, 1], [], [2]]
    reader = DataPipeline({"name": "segmentation", "path": "data"}, split=0).factory().data.reader
    assert (
        reader.corrected
        and str(Path("data/ImageSets/Segmentation/test.txt").resolve()) in reader.files
    )


@pytest.mark.parametrize(
    "layout", ["split={part}/{kind}", "{part}_set/{kind}", "{part}2017/{kind}", "{kind}/{part}"]
)
def test_folders_give_the_parts(layout):
    folders = [layout.format(part=p, kind=k) for p in ("train", "test") for k in ("cat", "dog")]
    write(dict.fromkeys(f"{folder}/1.png" for folder in folders))
    data = DataPipeline({"name": "image_folder", "path": "data"}, split={"val": 0})
    found = data.factory().data.reader.column("key", "folder")
    assert found[data.indices("train")].tolist() == folders[:2]
    assert found[data.indices("test")].tolist() == folders[2:]
    assert data.info.classes == ["cat", "dog"]


def test_a_column_or_a_key_gives_the_parts():
    write({"0.png": None, "1.png": None, "all.csv": "file,split\n0.png,test\n1.png,train\n"})
    images = [{"id": n, "file_name": f"{n}.png", "split": ("test", "train")[n]} for n in range(2)]
    coco = {"images": images, "annotations": [], "categories": [{"id": 1, "name": "a"}]}
    write({"boxes.json": json.dumps(coco)})
    assert parts(path="data/all.csv") == parts("coco", "data/boxes.json") == [[1], [], [0]]


@pytest.mark.parametrize("lists", [{"test.txt": "Some notes."}, {"train.txt": "\n".join(NAMES)}])
def test_a_list_that_holds_nothing_out_changes_nothing(lists):
    write(dict.fromkeys(f"{name}.png" for name in NAMES) | lists)
    reader = DataPipeline({"name": "image_folder", "path": "data"}).factory().data.reader
    assert reader.parts is None and not reader.corrected


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"val.txt": "1.png"}, "names 1.png, which could be any of: cat/1.png, dog/1.png"),
        ({"train.txt": "cat/1", "test.txt": "cat/1"}, "cat/1.png is listed both in"),
    ],
)
def test_unclear_lists_are_refused(lists, message):
    write(dict.fromkeys(f"{name}.png" for name in NAMES) | lists)
    with pytest.raises(ConfigError, match=message):
        parts()
