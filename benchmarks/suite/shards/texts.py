"""Text shards from an object store: what a rank fetches, and the memory of a compressed file."""

import logging
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamod import DataPipeline
from suite.shards.common import peak_memory, show, size_of, started
from suite.shards.servers import BUCKET, ObjectStore

FORMATS = ("jsonl", "parquet", "jsonl.zst")
RANKS, FILES, FILE_ROWS, ROW_BYTES, GROUP_ROWS = 8, 40, 800, 2000, 25
_SHARES = {"web": 0.7, "code": 0.3}


def _texts(count: int, rng: np.random.Generator) -> Iterator[str]:
    return (rng.bytes(ROW_BYTES // 2).hex() for _ in range(count))


def _write(path: Path, texts: Iterator[str], label: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pa.Table.from_pylist([{"text": text, "label": label} for text in texts])
        pq.write_table(table, path, row_group_size=GROUP_ROWS, write_statistics=False)
        return
    with pa.output_stream(path, buffer_size=1 << 20) as file:
        for text in texts:
            file.write(f'{{"text": "{text}", "label": {label}}}\n'.encode())


def _corpus(options: Namespace, store: ObjectStore, part: str, format: str) -> tuple[str, int, int]:
    """Its URL, its bytes and its rows. The files differ in size, and the label is the part."""
    label, name = list(_SHARES).index(part), f"{part}-{format}"
    rng, folder = np.random.default_rng(label), options.folder / name
    counts = np.ceil(rng.uniform(0.5, 1.5, FILES) * FILE_ROWS * options.scale).astype(int)
    for number, count in enumerate(counts):
        _write(path := folder / f"{number:02}.{format}", _texts(count, rng), label)
        store.put(f"{name}/{path.name}", path.read_bytes())
    return f"s3://{BUCKET}/{name}/*.{format}", size_of(folder), int(counts.sum())


def _pipeline(dataset: dict[str, Any], **settings: Any) -> DataPipeline:
    logging.getLogger("datamod").setLevel(logging.ERROR)
    defaults = {"split": {"val": 0}, "batch_size": 16, "num_workers": 0}
    return DataPipeline(dataset, **defaults | settings)


def _pass(store: ObjectStore, data: DataPipeline, split: str, ranks: int) -> tuple[int, Any]:
    """The bytes that rank 0 fetches into an empty cache, and how often it reads each label."""
    loader = data.loader(split, rank=0, world_size=ranks)
    for block in Path(os.environ["DATAMOD_CACHE"]).rglob("*.block"):
        block.unlink()
    store.sent.value = 0
    labels = Counter(label for batch in loader for label in batch["label"].tolist())
    return store.sent.value, labels


def _limits(options: Namespace) -> dict[str, Any]:
    quarter = round(FILES * FILE_ROWS * ROW_BYTES * options.scale / 4)
    return {"a quarter cached": max(quarter, 2 * 10**6), "the default cache": "10GB"}


def mixture(options: Namespace, store: ObjectStore) -> None:
    """Two corpora of about one size, so the epoch goes through one of them more than once."""
    for format in FORMATS:
        urls, sizes, rows = zip(*(_corpus(options, store, name, format) for name in _SHARES))
        for cached, limit in _limits(options).items():
            keys = {"name": "shards", "cache_limit": limit}
            parts = {name: keys | {"path": url} for name, url in zip(_SHARES, urls)}
            data = _pipeline({"parts": parts}, sampler={"shares": _SHARES})
            sent, labels = started(_pass, store, data, "train", RANKS)()
            ratio = sent / sum(count * sizes[n] / rows[n] for n, count in labels.items())
            result = f"rank 0 of {RANKS} fetches {ratio:.2f}x what it draws, {format}, {cached}"
            show("mixture", result, "1.2x", ratio <= 1.2)


def validation(options: Namespace, store: ObjectStore) -> None:
    """With the split that is the default over 10 GB."""
    for format in FORMATS:
        url, size, _ = _corpus(options, store, "web", format)
        keys = {"name": "shards", "path": url, "cache_limit": _limits(options)["a quarter cached"]}
        sent, _ = started(_pass, store, _pipeline(keys, split={"blocks": True}), "val", 1)()
        show("validation", f"a fifth of the rows takes {sent / size:.0%} of the bytes, {format}")


def compressed(options: Namespace, store: ObjectStore) -> None:
    """From nothing: indexing one file, and 200 batches. A text is one token, which is quick."""
    from tokenizers import Tokenizer, models

    results, tokenizer = [], str(options.folder / "tokenizer.json")
    Tokenizer(models.WordLevel({"<pad>": 0, "?": 1}, "?")).save(tokenizer)
    for size in (round(size * options.scale) for size in (100 * 10**6, 400 * 10**6)):
        path = options.folder / f"{size}.jsonl.zst"
        _write(path, _texts(size // ROW_BYTES, np.random.default_rng(0)), 0)
        store.put(path.name, path.read_bytes())
        grown = started(_read, f"s3://{BUCKET}/{path.name}", tokenizer, method="spawn")()
        results.append(f"{grown / 1e6:.0f} MB more for {size / 1e6:.0f} MB unpacked")
    show("compressed", "; ".join(results))


def _read(url: str, tokenizer: str) -> int:
    before, data = peak_memory(), _pipeline({"name": "shards", "path": url, "tokenizer": tokenizer})
    for _ in islice(data.loader("train"), 200):
        pass
    return peak_memory() - before
