"""No index, cached block or checkpoint vouches for bytes that it has not seen."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamod.datasets.remote.clients import ArrowClient
from datamod.datasets.shards.formats import parquet
from datamod.errors import StateError
from tests.datasets.shards.support import data_bytes, pipeline, whole, write_lines


def write_labels(format, flip):
    """Flipped labels leave the size of the file, and a Parquet footer, as they are."""
    rows = [{"x": [n / 2], "label": (n + flip) % 2} for n in range(8)]
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "a.parquet", compression="none")
    else:
        write_lines("a.jsonl", rows)
    return [row["label"] for row in rows]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_stale_index_file_never_gives_its_labels(format):
    path, keys = f"a.{format}", {"index": "index"}
    assert write_labels(format, 0) == whole(path, keys)["label"].tolist()
    labels = write_labels(format, 1)
    assert whole(path, keys)["label"].tolist() == whole(path)["label"].tolist() == labels
    write_labels(format, 0)
    Path("copy").mkdir()
    copy = shutil.copy(path, "copy")
    assert whole(copy, keys)["label"].tolist() == labels[::-1]


def test_files_without_a_version_are_indexed_anew(server, monkeypatch):
    def described(self, url, info):
        return original(self, url, info)._replace(version="", modified=0)

    original = ArrowClient._described
    monkeypatch.setattr(ArrowClient, "_described", described)
    for flip in (0, 1):
        labels = write_labels("jsonl", flip)
        write_lines("data/a.jsonl", []).write_bytes(Path("a.jsonl").read_bytes())
        assert whole("s3://data/a.jsonl", {"index": "index"})["label"].tolist() == labels


def test_a_resume_notices_other_rows_in_any_row_group_without_a_full_read(server, monkeypatch):
    monkeypatch.setattr(parquet, "SUMMED_IN_ALL", 0)
    values = np.random.default_rng(0).normal(size=(3, 30_000))
    Path("data").mkdir()

    def write(values):
        rows = pa.table({"x": list(values.reshape(-1, 1000))})
        pq.write_table(rows, "data/a.parquet", row_group_size=30, compression="none")

    write(values)
    (data := pipeline(server.url("http", "data/a.parquet"))).factory()
    assert sum(server.sent) < data_bytes() / 10
    next(iter(data.loader("train")))
    state = data.state_dict()
    server.await_fetches()
    pipeline(str(shutil.copytree("data", "copy"))).resume(state)
    values[1] = values[1, ::-1]
    write(values)
    with pytest.raises(StateError, match="trained on other data"):
        pipeline("data").resume(state)


@pytest.mark.parametrize("damage", ["cut", "zeros", "ones", "one bit"])
def test_a_damaged_block_of_decoded_rows_is_made_again(damage):
    rows = [list(range(n + 1, n + 9)) for n in range(10)]
    write_lines("a.jsonl", [{"input_ids": ids} for ids in rows])
    for keys in ({}, {"pack": 8}):  # rows are read one by one, and whole blocks are counted
        whole("a.jsonl")
        for block in Path(".cache").rglob("*.block"):
            content = block.read_bytes()
            damaged = {
                "cut": content[: len(content) // 2],
                "zeros": bytes(len(content)),
                "ones": b"\xff" * len(content),
                "one bit": content[:-4] + bytes([content[-4] ^ 1]) + content[-3:],
            }
            block.write_bytes(damaged[damage])
        batch = whole("a.jsonl", keys, split="train")
        assert sorted(batch["input_ids" if keys else "tokens"].tolist()) == rows
