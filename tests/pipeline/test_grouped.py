"""batch_sampler=grouped, from the settings to the batches."""

import io
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from datamod import DataPipeline
from datamod import transforms as T
from datamod.errors import ConfigError, DataWarning
from datamod.inspection.report import inspect_data
from datamod.sources import ArrayDataset
from datamod.transforms.aspects import Aspects, InGroupShape
from tests import samples
from tests.datasets.shards.support import data_bytes, payload, write_lines
from tests.servers import server  # noqa: F401

LANGUAGES = np.random.default_rng(0).choice(["en", "de", "fi"], 90, p=[0.7, 0.2, 0.1])
# Each picture's height and width, with the shape of its group at a size of 32.
SHAPES = {(48, 48): (32, 32), (45, 60): (28, 36), (61, 44): (36, 28), (30, 90): (20, 56)}
SIZES = [*SHAPES] * 5


def grouped(dataset, by, size=4, keys=(), **settings):
    batching = {"name": "grouped", "by": by, "batch_size": size, **dict(keys)}
    return DataPipeline(dataset, batch_sampler=batching, **{"num_workers": 0} | settings)


def table(name="rows.csv", rows=range(90)):
    samples.write_csv(name, ["n", "lang", "label"], [[n, LANGUAGES[n], n % 2] for n in rows])
    return {"name": "table", "path": name, "fields": {"n": "number", "label": "label"}}


def numbers(batches):
    return [batch["n"].long().tolist() for batch in batches]


def test_every_split_has_batches_of_one_group_and_each_row_once():
    ranks = [grouped(table(), "lang", split={"val": 0.3}) for _ in range(3)]
    data = ranks[0]
    for split in ("train", "val", "predict"):
        shares = [numbers(own.loader(split, rank=n, world_size=3)) for n, own in enumerate(ranks)]
        batches = [batch for share in shares for batch in share]
        assert all(len(set(LANGUAGES[batch])) == 1 for batch in batches)
        if split == "train":
            assert len(set(map(len, shares))) == 1
            batches = set(map(tuple, batches))
            assert sum(map(len, shares)) - len(batches) < 3
        assert sorted(row for batch in batches for row in batch) == data.indices(split).tolist()
    assert [row for batch in numbers(data.loader("predict")) for row in batch] == list(range(90))


def test_a_weighted_run_keeps_its_shares_and_resumes_on_another_world_size():
    keys = {"sampler": {"name": "weighted", "by": "lang", "num_samples": 600}}
    whole = numbers(grouped(table(), "lang", keys=keys).loader("train"))
    counts = Counter(LANGUAGES[np.concatenate(whole)])
    assert counts.total() == 600 and all(160 < count < 240 for count in counts.values())
    first = grouped(table(), "lang", keys=keys)
    assert numbers(islice(first.loader("train", rank=0, world_size=2), 5)) == whole[:10:2]
    for rank in range(3):
        resumed = grouped(table(), "lang", keys=keys)
        resumed.load_state_dict(first.state_dict())
        rest = whole[10 + rank :: 3]
        assert numbers(resumed.loader("train", rank=rank, world_size=3))[: len(rest)] == rest


def test_a_mixture_gives_batches_of_one_part_and_loses_no_draw():
    parts = {"a": table("a.csv", range(70)), "b": table("b.csv", range(70, 90))}
    keys = {"sampler": {"name": "mixture", "shares": {"a": 1, "b": 1}}}
    data = grouped({"name": "mixture", "parts": parts}, "part", keys=keys, split={"val": 0})
    loader, seen = data.loader("train"), Counter()
    for _ in range(4):
        batches = numbers(loader)
        assert len(batches) == len(loader)
        assert all(len({row < 70 for row in batch}) == 1 for batch in batches)
        seen.update(row for batch in batches for row in batch)
    assert {seen[row] for row in range(70)} == {2, 3}
    assert {seen[row] for row in range(70, 90)} <= {8, 9, 10} and seen.total() == 360


def test_files_to_predict_on_may_lack_the_column():
    trained = grouped(table(), "lang")
    trained.loader("train")
    samples.write_csv("new.csv", ["n"], [[n] for n in range(6)])
    new = grouped(table() | {"path": "new.csv"}, "lang")
    new.load_fitted(trained.state_dict())
    assert numbers(new.loader("predict")) == [[0, 1, 2, 3], [4, 5]]


def test_groups_that_are_given_for_the_training_part_leave_the_test_part_ungrouped():
    parts = {"source": ArrayDataset(n=np.arange(12)), "test_source": ArrayDataset(n=np.arange(5))}
    data = grouped({"name": "custom", **parts}, np.arange(12) % 3, split={"val": 0})
    assert sorted(map(sorted, numbers(data.loader("train"))))[0] == [0, 3, 6, 9]
    assert numbers(data.loader("test")) == [[0, 1, 2, 3], [4]]


@pytest.mark.parametrize(
    ("by", "keys", "message"),
    [
        (None, {}, "needs to know the groups"),
        ("language", {}, "batch_sampler.by=language"),
        ("aspect", {}, "groups image files"),
        ("lang", {"multiple_of": 8}, "no effect"),
    ],
)
def test_bad_settings_are_refused(by, keys, message):
    with pytest.raises(ConfigError, match=message):
        grouped(table(), by, keys=keys).loader("train")


def test_drop_last_names_the_groups_that_it_never_trains_on():
    with pytest.warns(DataWarning, match="in groups of fewer than 16"):
        grouped(table(), "lang", 16, {"drop_last": True}).loader("train")


def jpeg(row):
    """Bright on its left. Every third is stored on its side, as cameras do."""
    pixels = np.zeros((*SIZES[row], 3), np.uint8)
    pixels[:, : pixels.shape[1] // 2] = 255
    image, exif = Image.fromarray(pixels), Image.Exif()
    if row % 3 == 0:
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(content := io.BytesIO(), "JPEG", exif=exif)
    return content.getvalue()


def photos(place, **keys):
    rows, fields = range(len(SIZES)), {"image": {"kind": "image", **keys}, "n": "number"}
    if place == "tar":
        members = (((f"{n}.jpg", jpeg(n)), (f"{n}.n", b"%d" % n)) for n in rows)
        samples.write_tar("data/0.tar", [member for pair in members for member in pair])
        fields["image"]["column"] = "jpg"
        return {"name": "shards", "path": "data", "fields": fields}
    if place == "parquet":
        pq.write_table(pa.table({"image": list(map(jpeg, rows)), "n": rows}), "photos.parquet")
        return {"name": "table", "path": "photos.parquet", "fields": fields}
    for row in rows:
        Path(f"{row}.jpg").write_bytes(jpeg(row))
    samples.write_csv("photos.csv", ["image", "n"], [[f"{row}.jpg", row] for row in rows])
    return {"name": "table", "path": "photos.csv", "fields": fields, "cache": place == "cached"}


@pytest.mark.parametrize(
    "place",
    ["files", *(pytest.param(n, marks=pytest.mark.slow) for n in ("cached", "parquet", "tar"))],
)
@pytest.mark.parametrize("recipe", ["none", "imagenet", "cifar"])
def test_images_get_the_shape_of_their_group(place, recipe):
    has_size = recipe == "none"
    transform = None if has_size else {"name": recipe, "size": 32}
    dataset = photos(place, **{"size": 32} if has_size else {})
    data = grouped(dataset, "aspect", 3, transform=transform, split={"val": 0.4})
    assert data.info.shapes["image"] == (3, None, None)
    for split in ("train", "val", "predict"):
        batches = list(data.loader(split))
        assert sorted(np.concatenate(numbers(batches))) == data.indices(split).tolist()
        for batch, rows in zip(batches, numbers(batches)):
            assert {SHAPES[SIZES[row]] for row in rows} == {batch["image"].shape[2:]}
            if split != "train":  # upright, and not padded
                images = batch["image"].float()
                assert images[..., :4].min() > images[..., -4:].max()


@pytest.mark.parametrize("size", [28, 100, 224, 512, 1024])
def test_the_shapes_have_about_one_area(size):
    shapes = Aspects().shapes((size, size))
    assert (size, size) in shapes
    assert all(0.85 < height * width / size**2 < 1.15 for height, width in shapes)
    assert not np.any(np.array(Aspects(14).shapes((size, size))) % 14)


def test_a_random_crop_is_not_squeezed_into_its_shape():
    crop = InGroupShape([T.RandomResizedCrop(32, scale=(0.3, 0.3), ratio=(1, 1))], Aspects())
    image = torch.stack(torch.meshgrid(torch.arange(90.0), torch.arange(270.0), indexing="ij"))
    down, across = crop(image).numpy()
    assert np.median(np.diff(down.T)) == pytest.approx(np.median(np.diff(across)), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("keys", [{"size": 32}, {}])
def test_masks_take_the_shape_of_their_images(cache, keys):
    samples.segmentation([(40, 80), (64, 48)])
    dataset = {"name": "segmentation", "path": "scenes", "cache": cache, **keys}
    steps = [T.RandomResizedCrop(32, scale=(0.5, 1)), T.RandomHorizontalFlip()]
    transform = None if keys else {"train": steps, "eval": [T.Resize([32, 32])]}
    batches = list(grouped(dataset, "aspect", transform=transform).loader("train"))
    assert {batch["mask"].shape[1:] for batch in batches} == {(24, 44), (36, 28)}
    for batch in batches:
        assert ((batch["image"][:, 0] > 120) == (batch["mask"] == 1)).float().mean() > 0.95


def test_a_damaged_image_is_skipped_or_named():
    dataset = photos("files", size=32)
    Path("5.jpg").write_bytes(b"no image")
    with pytest.raises(ConfigError, match=r"5\.jpg"):
        list(grouped(dataset, "aspect", split={"val": 0}).loader("train"))
    data = grouped(dataset, "aspect", split={"val": 0}, on_error="skip")
    assert set(np.concatenate(numbers(data.loader("train")))) == set(range(20)) - {5}


def test_another_librarys_square_crop_is_refused():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    transform = {"train": v2.Compose([v2.RandomResizedCrop(32)])}
    with pytest.raises(ConfigError, match="RandomResizedCrop gives all images the same"):
        grouped(photos("files"), "aspect", transform=transform).loader("train")


def remote_languages(server, shares, size):  # noqa: F811
    """Shards in which the languages lie scattered, with a cache for a quarter of them."""
    languages = np.random.default_rng(0).choice(len(shares), 1200, p=shares).tolist()
    for shard in range(2):
        rows = range(600 * shard, 600 * (shard + 1))
        records = [{"n": n, "lang": languages[n], "text": payload(n, 2000)} for n in rows]
        write_lines(f"data/{shard}.jsonl", records)
    dataset = {
        "name": "shards",
        "path": server.url("http", "data/{0..1}.jsonl"),
        "fields": {"text": "raw", "n": "number"},
        "cache_limit": data_bytes() // 4,
    }
    return grouped(dataset, "lang", size, split={"val": 0}), np.array(languages)


@pytest.mark.slow
def test_remote_shards_are_fetched_about_once(server):  # noqa: F811
    data, languages = remote_languages(server, [0.7, 0.25, 0.05], 8)
    loader = data.loader("train")
    server.await_fetches()
    server.sent.clear()
    batches = numbers(loader)
    server.await_fetches()
    assert sorted(np.concatenate(batches)) == list(range(1200))
    assert all(len(set(languages[batch])) == 1 for batch in batches)
    assert sum(server.sent) < 1.15 * data_bytes()


@pytest.mark.slow
def test_inspect_counts_the_groups_and_shows_their_shapes():
    data = grouped(photos("files", size=32), "aspect", 3, split={"val": 0})
    report = inspect_data(data.factory())
    assert not report.findings
    groups = report.to_dict()["sampling"]["groups"]
    assert [(each["rows"], each["draws"], each["batches"]) for each in groups] == [(5, 5, 2)] * 4
    assert "3:1 (read as 20x56)" in report.to_text()
    assert all(f">{height}x{width}<" in report.to_html() for height, width in SHAPES.values())
