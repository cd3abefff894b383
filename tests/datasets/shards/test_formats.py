import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from datamod import DataPipeline
from datamod.datasets.fields import feature_sample
from datamod.errors import ConfigError, StateError
from tests import runs, samples
from tests.datasets.shards.support import epoch, pipeline, write
from tests.samples import png, write_tar


def first(path, count=8, **keys):
    return next(iter(pipeline(path, keys, batch_size=count).loader("predict")))


@pytest.mark.parametrize("format", ["tar", "tar.gz", "jsonl", "jsonl.zst", "parquet"])
def test_uneven_and_empty_shards_give_each_row_once_with_its_label(format):
    data = pipeline(write(format, (25, 0, 1, 14)))
    assert sorted(epoch(data.loader("train"))) == list(range(40))
    labels = torch.cat([batch["label"] for batch in data.loader("predict")])
    assert labels.tolist() == [row // 10 for row in range(40)] and data.info.classes == [0, 1, 2, 3]


def test_a_tar_of_images_gives_image_and_label():
    images, labels = samples.pictures()
    samples.shards()
    batch = first("shards", 60, channels=1)
    assert list(batch) == ["image", "label"] and batch["label"].tolist() == labels.tolist()
    assert np.array_equal(batch["image"][:, 0], images)


@pytest.mark.parametrize("style", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_members_are_grouped_by_name_and_never_extracted_or_unpickled(style):
    np.save(array := io.BytesIO(), np.arange(3))
    keys = ["./" + "é" * 40 + "/a.b/" + "x" * 60, "../../outside", "/etc/root"]
    members = [("README", b"x"), ("._hidden.txt", b"x")]
    for key in keys:
        members += [(f"{key}.TXT", key.encode()), (f"{key}.seg.npy", array.getvalue())]
        members += [(f"{key}.pkl", pickle.dumps(1)), (f"{key}.json", b'{"label": "cat"}')]
    write_tar("a/b/one.tar", members, format=style)
    batch = first("a/b/one.tar", columns=["txt", "seg.npy", "pkl", "key"])
    assert list(batch["txt"]) == keys and list(batch["key"]) == [keys[0][2:], *keys[1:]]
    assert batch["seg.npy"].tolist() == [[0, 1, 2]] * 3 and batch["pkl"][0] == pickle.dumps(1)
    assert pipeline("a/b/one.tar").info.classes == ["cat"] and not list(Path().rglob("outside*"))


def test_joined_tars_are_read_whole_and_folders_can_be_the_classes():
    for name in "ab":
        write_tar(f"{name}.part", [(f"{name}/1.png", png(np.zeros((2, 2), np.uint8)))])
    Path("both.tar").write_bytes(Path("a.part").read_bytes() + Path("b.part").read_bytes())
    assert pipeline("both.tar", {"label": "folder"}).info.classes == ["a", "b"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["1.txt", "2.txt", "1.cls"], "sample 1 are not side by side"),
        (["1.txt"] * 2, "1.txt twice"),
    ],
)
def test_a_tar_whose_samples_are_unclear_is_refused(names, words):
    write_tar("a.tar", [(name, b"1") for name in names])
    with pytest.raises(ConfigError, match=words):
        first("a.tar")


@pytest.mark.parametrize("format", ["tar", "tar.gz", "jsonl", "parquet"])
@pytest.mark.parametrize("left", [3584, 2000])  # the first ends between two samples of a tar
def test_a_shard_that_is_cut_short_is_refused_by_name(format, left):
    path = Path(write(format, (10, 10)), f"part-001.{format}")
    path.write_bytes(path.read_bytes()[:left])
    with pytest.raises(ConfigError, match=rf"part-001\.{format} is damaged or cut short"):
        first("data")


def test_json_lines_as_windows_saves_them():
    text = '\ufeff\r\n{"text": "é", "label": 1}\r\n\r\n{"label": 0, "text": "b"}\r\n\r\n'
    Path("a.jsonl").write_bytes(text.encode())
    batch = first("a.jsonl")
    assert (list(batch["text"]), batch["label"].tolist()) == (["é", "b"], [1, 0])
    Path("a.jsonl").write_bytes(text.encode("utf-16"))
    with pytest.raises(ConfigError, match="UTF-16"):
        first("a.jsonl")


def test_a_bad_line_is_named_or_skipped():
    lines = Path(write("jsonl", (20,)), "part-000.jsonl").read_text().splitlines(keepends=True)
    Path("data/part-000.jsonl").write_text("".join([*lines[:6], "{oops\n", *lines[7:]]))
    for label in (None, "none"):  # with and without a column that the index reads
        with pytest.raises(ConfigError, match=r"record 7 of .*part-000\.jsonl: it is not JSON"):
            epoch(pipeline("data", {"label": label}).loader("train"))
        rows = epoch(pipeline("data", {"label": label}, on_error="skip").loader("train"))
        assert sorted(rows) == [row for row in range(20) if row != 6]


def test_a_bad_image_is_named_or_skipped():
    good = png(np.zeros((2, 2), np.uint8))
    write_tar("a.tar", [("1.png", good), ("1.cls", b"0"), ("2.png", b"junk"), ("2.cls", b"1")])
    with pytest.raises(ConfigError, match=r"sample 2 of .*a\.tar.*damaged"):
        list(pipeline("a.tar").loader("train"))
    assert [b["label"].tolist() for b in pipeline("a.tar", on_error="skip").loader("train")] == [
        [0]
    ]


def test_parquet_as_the_hub_stores_it_has_its_parts_and_class_names():
    images, labels = samples.pictures()
    features = {
        "img": {"_type": "Image"},
        "kind": {"names": ["z", "y", "x"], "_type": "ClassLabel"},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path("hub").mkdir()
    for part, kinds in (("test", [-1] * 60), ("train", labels), ("validation", labels)):
        cells = [{"bytes": png(image), "path": None} for image in images]
        rows = pa.table({"img": cells, "kind": kinds}, metadata=metadata)
        pq.write_table(rows, f"hub/{part}-00000-of-00001.parquet", row_group_size=25)
    data = pipeline("hub", split={}, batch_size=60)
    assert data.info.sizes == {"train": 60, "val": 60, "test": 0}
    assert (data.info.classes, data.info.kind) == (["z", "y", "x"], "image")
    (batch,) = data.loader("val")
    assert np.array_equal(batch["img"][:, 1], images) and np.array_equal(batch["label"], labels)


def write_table(format, count=600):
    rng = np.random.default_rng(0)
    columns = {
        "size": pa.array(rng.normal(5, 2, count), mask=rng.random(count) < 0.1),
        "town": pa.array(
            [f"t{n * 7 // count}" for n in range(count)], mask=rng.random(count) < 0.1
        ),
        "flag": rng.random(count) < 0.3,
        "rare": np.arange(count) == 2,
        "day": np.datetime64("2024-01-01", "s") + np.arange(count) * np.timedelta64(5, "h"),
        "label": rng.normal(size=count),
    }
    whole = pa.table(columns | {"rare": columns["rare"] * 1.0})
    Path("table").mkdir()
    for shard in range(3):
        rows, path = whole.slice(shard * count // 3, count // 3), f"table/{shard}.{format}"
        if format == "parquet":
            pq.write_table(rows, path, row_group_size=70)
        else:
            Path(path).write_text("\n".join(json.dumps(r, default=str) for r in rows.to_pylist()))


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_a_table_gives_the_batches_of_dataset_table(format):
    write_table(format)
    settings = {"split": {"name": "time", "by": "day"}, "batch_size": 100}
    ours, theirs = (
        DataPipeline({"name": n, "path": "table"}, **settings) for n in ("shards", "table")
    )
    assert ours.info == theirs.info
    for split in ("train", "val"):
        torch.testing.assert_close(list(ours.loader(split)), list(theirs.loader(split)))


def test_a_sample_of_the_rows_gives_the_scaling_and_all_rows_the_categories(monkeypatch):
    write_table("parquet")
    monkeypatch.setattr(feature_sample, "SAMPLED_ROWS", 100)
    state = pipeline("table").factory().data.fitted["fields"]["features"]["state"]
    fits = {each["name"]: each for each in state["columns"]}
    assert fits["town"]["categories"] == [f"t{n}" for n in range(7)]
    assert (fits["size"]["centre"], fits["size"]["scale"]) == pytest.approx((5, 2), abs=0.5)
    assert fits["rare"]["scale"] > 0 and fits["day"]["last"] - fits["day"]["first"] == 599 * 18e9


def test_a_shard_that_lacks_a_column_is_named():
    pq.write_table(pa.table({"n": [1], "label": [0]}), Path(write("parquet"), "part-009.parquet"))
    with pytest.raises(ConfigError, match=r"part-009\.parquet lacks the column text"):
        first("data")


def test_a_copy_resumes_and_other_data_does_not():
    data = pipeline(write("tar"))
    next(iter(data.loader("train")))
    state, expected = data.state_dict(), epoch(pipeline("data").loader("train"))[8:]
    (moved := pipeline(str(shutil.copytree("data", "moved")))).resume(state)
    assert epoch(moved.loader("train")) == expected
    Path("moved/part-000.tar").rename("moved/part-007.tar")
    with pytest.raises(StateError, match="trained on other data"):
        pipeline("moved").resume(state)


@pytest.mark.slow
def test_a_run_predicts_shards_that_have_no_labels():
    runs.train(f"dataset=shards {samples.shards()} trainer.max_epochs=4")
    images, labels = samples.pictures()
    write_tar("new.tar", [(f"{n}.png", png(image)) for n, image in enumerate(images[:6])])
    rows = runs.predictions("dataset.path=new.tar")
    assert [(r["file"], int(r["prediction"])) for r in rows] == [("new.tar", n) for n in labels[:6]]


def test_the_keys_of_older_options_still_mean_those():
    data = DataPipeline({"path": "a.csv", "columns": ["a"]}, sampler={"power": 0.5})
    assert (data.settings.dataset.name, data.settings.sampler.name) == ("table", "weighted")
