"""Shards whose every row can be told from its number."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamod import DataPipeline
from tests.samples import write_tar

WORDS = ["<pad>", "</s>", "?", *(f"w{n}" for n in range(300))]


def payload(row, size=1000):
    return random.Random(row).randbytes(size // 2).hex()


def write(format, counts=(40, 40, 40), folder="data", first=0, classes=4, size=1000):
    """Rows of `n`, `text` or `txt`, and a label, stored by class."""
    Path(folder).mkdir(exist_ok=True)
    start, total = 0, sum(counts)
    for shard, count in enumerate(counts, first):
        path, rows = f"{folder}/part-{shard:03}.{format}", range(start, start := start + count)
        records = [{"text": payload(n, size), "n": n, "label": n * classes // total} for n in rows]
        if format.startswith("tar"):
            names = {"txt": "text", "id": "n", "cls": "label"}
            members = [
                (f"{r['n']}.{ext}", str(r[key]).encode())
                for r in records
                for ext, key in names.items()
            ]
            write_tar(path, members)
        elif format == "parquet":
            schema = pa.schema({"text": pa.string(), "n": pa.int64(), "label": pa.int64()})
            table = pa.Table.from_pylist(records, schema)
            pq.write_table(table, path, row_group_size=10, write_statistics=False)
        else:
            with pa.output_stream(path) as file:
                file.write("".join(json.dumps(each) + "\n" for each in records).encode())
    return folder


def pipeline(path, keys=(), **settings):
    defaults = {"split": {"val": 0}, "batch_size": 8, "num_workers": 0}
    return DataPipeline({"name": "shards", "path": path, **dict(keys)}, **defaults | settings)


def numbers_in(batch, size=1000):
    """After comparing each row's bytes."""
    rows = batch.get("n", batch.get("id")).tolist()
    assert list(batch.get("text") or batch["txt"]) == [payload(row, size) for row in rows]
    return rows


def epoch(loader, size=1000):
    return [row for batch in loader for row in numbers_in(batch, size)]


def cached_bytes():
    files = [*Path(".cache").rglob("*.block"), *Path(".cache").rglob("*.draft")]
    total = 0
    for file in files:
        with suppress(FileNotFoundError):  # it has just been evicted or renamed
            total += file.stat().st_size
    return total


def data_bytes(folder="data"):
    return sum(file.stat().st_size for file in Path(folder).iterdir())


def whole(path, keys=(), split="predict"):
    """All rows of the split in one batch, in their order."""
    (batch,) = pipeline(path, keys, batch_size=1000, shuffle=False).loader(split)
    return batch


def write_lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def write_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    return "tokenizer.json"
