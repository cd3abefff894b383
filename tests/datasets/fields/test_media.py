from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from PIL import Image

from datamod import DataPipeline
from datamod import transforms as T
from datamod.errors import ConfigError
from tests.support import assert_same

COLUMNS = {"photo": "png", "scan": "png", "truth": "png", "voice": "wav"}


@pytest.fixture(autouse=True)
def visits():
    """The same rows twice: with paths in visits.csv, and with the files' bytes in Parquet."""
    for row in range(4):
        truth = (np.arange(40 + 4 * row) // 9 % 3).astype("u1")[None].repeat(30, 0)
        Image.fromarray(truth * 100).convert("RGB").save(f"photo{row}.png")
        Image.fromarray(truth).save(f"truth{row}.png")
        Image.fromarray(np.full((8, 8), 1000 * row, "u2")).save(f"scan{row}.png")
        soundfile.write(f"voice{row}.wav", np.arange(800) / 800, 8000, "FLOAT")
    paths = {name: [f"{name}{row}.{kind}" for row in range(4)] for name, kind in COLUMNS.items()}
    others = {"at": [0, 0.01, 0.02, 0.03], "label": list("abab")}
    lines = [[*paths, *others], *zip(*paths.values(), *others.values())]
    Path("visits.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))
    contents = {name: [Path(each).read_bytes() for each in paths[name]] for name in paths}
    pq.write_table(pa.table(contents | others), "visits.parquet")


def batch(fields, name="table", path="visits.csv", cache=False, **keys):
    dataset = {"name": name, "path": path, "fields": fields, "cache": cache}
    data = DataPipeline(dataset, split={"val": 0}, shuffle=False, num_workers=0, **keys)
    return next(iter(data.loader("train")))


def test_files_give_the_same_samples_from_paths_cells_a_manifest_and_the_cache():
    fields = {
        "photo": {"kind": "image", "size": 30},
        "scan": {"kind": "image", "channels": "auto"},
        "truth": {"kind": "mask", "of": "photo"},
        "voice": {"kind": "audio", "start": "at", "max_seconds": 0.05},
    }
    found = batch(fields)
    assert torch.equal(found["photo"][:, 0].long(), found["truth"] * 100)
    assert found["scan"].shape == (4, 1, 8, 8)
    assert found["scan"][:, 0, 0, 0].tolist() == [0, 62, 125, 187]
    assert found["voice"].shape == (4, 1, 400)
    assert found["voice"][:, 0, 0].tolist() == pytest.approx([0, 0.1, 0.2, 0.3])
    for place in ({"path": "visits.parquet"}, {"name": "image_folder"}, {"cache": True}):
        assert_same(batch(fields, **place), found)


def test_each_image_has_its_own_transform_and_takes_its_mask_along():
    fields = {"scan": "image", "photo": "image", "truth": {"kind": "mask", "of": "photo"}}
    crop = {"train": [T.RandomCrop(12), T.RandomHorizontalFlip()], "eval": T.CenterCrop(12)}
    found = batch(
        fields, transform={"fields": {"photo": crop, "scan": {"name": "cifar", "size": 16}}}
    )
    assert found["scan"].shape == (4, 3, 16, 16) and found["scan"].dtype == torch.float32
    assert found["truth"].shape == (4, 12, 12)
    assert torch.equal(found["photo"][:, 0].long(), found["truth"] * 100)


def test_one_transform_does_not_move_two_images_apart():
    fields = {"photo": "image", "scan": "image"}
    with pytest.raises(ConfigError, match=r"transform\.fields=\{photo:imagenet,scan:imagenet\}"):
        batch(fields, transform="imagenet")
    found = batch(fields, transform={"train": T.Resize([5, 6]), "eval": T.Resize([5, 6])})
    assert found["photo"].shape == found["scan"].shape == (4, 3, 5, 6)
    found = batch(fields, transform={"name": "cifar", "field": "scan"})
    assert (found["photo"].shape, found["scan"].shape) == ((4, 3, 256, 256), (4, 3, 32, 32))


def test_a_transform_finds_the_image_among_other_arrays():
    found = batch({"voice": "audio", "photo": "image"}, transform="cifar")
    assert (found["voice"].shape, found["photo"].shape) == ((4, 1, 800), (4, 3, 32, 32))


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({"photo": "image", "scan": "image", "truth": "mask"}, {}, r"dataset\.fields\.truth\.of"),
        ({"photo": "image"}, {"transform": {"fields": {"foto": "cifar"}}}, "Did you mean photo"),
        ({"photo": {"kind": "image", "size": [1, 2, 3]}}, {}, r"dataset\.fields\.photo\.size="),
    ],
)
def test_faults_name_the_fields_key(fields, keys, message):
    with pytest.raises(ConfigError, match=message):
        batch(fields, **keys)
