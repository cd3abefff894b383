"""What the index of packed shards costs: in bytes read, and in the time and memory to start.

    python benchmarks/index.py bytes [--files 100] [--documents 2000] [--format jsonl.zst]
    python benchmarks/index.py start [--files 100000] [--documents 10000] [--split hash]

`bytes` counts all that is read from a store, which holds both the shards and the index. Each of
its machines starts with an empty cache. `start` links one file many times, and so prepares only
that one. All that is merged from the files is worked out in full. A new process with an empty
cache then starts from it.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem
from tokenizers import Tokenizer, models, pre_tokenizers

from datamod import DataPipeline
from datamod.datasets import tasks
from datamod.datasets.fields import text
from datamod.datasets.shards.prepared import archive
from datamod.datasets.shards.prepared.scanning import ScanJob

WORDS = np.array(["</s>", "?", *(f"w{n}" for n in range(30_000))], object)
SPLITS = {"default": {"val": 0.001}, "hash": {"name": "hash", "val": 0.001}}
counts = Counter[str]()


class CountingStore(LocalFileSystem):
    """The disk, as a store at store:// that counts what is read."""

    protocol = "store"

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(str(path).removeprefix("store://"))

    def cat_file(self, path: str, start: Any = None, end: Any = None, **keys: Any) -> bytes:
        content = super().cat_file(path, start, end, **keys)
        counts["index" if "/index/" in path else "shards"] += len(content)
        return content

    def get_file(self, path: str, target: str, **keys: Any) -> None:
        Path(target).write_bytes(self.cat_file(path))


def write_tokenizer() -> None:
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")


def write_shard(path: str, documents: int, seed: int) -> None:
    """Lengths are log-normal, with a median of 400 tokens. Words follow Zipf's law."""
    random = np.random.default_rng(seed)
    lengths = random.lognormal(np.log(400), 1, documents).astype(int) + 1
    words = WORDS[np.exp(random.uniform(np.log(2), np.log(len(WORDS)), lengths.sum())).astype(int)]
    rows = [{"text": " ".join(each)} for each in np.split(words, lengths.cumsum()[:-1])]
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=500)
        return
    with pa.output_stream(path) as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())


def pipeline(place: str, split: str, cache: str) -> DataPipeline:
    os.environ["DATAMOD_CACHE"] = os.path.abspath(cache)
    dataset = {"name": "shards", "path": f"{place}/shards", "index": f"{place}/index"}
    dataset |= {"tokenizer": "tokenizer.json", "pack": 2048}
    return DataPipeline(dataset, split=SPLITS[split], batch_size=8, num_workers=0)


def size_of(folder: str) -> int:
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def count_bytes(options: argparse.Namespace) -> None:
    files, documents = options.files or 100, options.documents or 2000
    for number in range(files):
        write_shard(f"shards/{number}.{options.format}", documents, number)
    fsspec.register_implementation("store", CountingStore)
    store, data, tokenised = f"store://{os.getcwd()}", size_of("shards"), text.tokenised

    def counting(tokenizer: Any, texts: Any, end_id: Any = None) -> Any:
        counts["documents"] += len(texts)
        return tokenised(tokenizer, texts, end_id)

    def report(what: str, whole: int, of: str) -> int:
        read = counts["shards"] + counts["index"]
        print(
            f"{what:<34}{counts['shards']:>13,} bytes of shards{counts['index']:>11,} of index"
            f"{read / whole:9.2%} of {of}; {counts['documents']:,} documents tokenised"
        )
        counts.clear()
        return read

    print(f"{files:,} files of {documents:,} documents, {data:,} bytes")
    with patch.object(text, "tokenised", counting):
        pipeline(store, options.split, "first").loader("train")
        first = report("preparing", data, "the data")
        loader = pipeline(store, options.split, "fresh").loader("train")
        report("a fresh machine starts", data, "the data")
        loader.dataset[0]
        report("and reads a pack", data, "the data")
        for number, machine in enumerate(("first", "another"), files):
            write_shard(f"shards/{number}.{options.format}", documents, number)
            pipeline(store, options.split, machine).loader("train")
            report(f"adding a file, on the {machine} machine", first, "the first run")


def one_for_all(work: tasks.Work) -> Iterator[tasks.TaskOutcome]:
    """An engine that scans only the first file, since all are the same."""
    first: Any = work.tasks[0]
    if not isinstance(first.job, ScanJob):
        yield from tasks.on_threads(work)
        return
    first()
    for task in work.tasks:
        if task is not first:
            os.symlink(first.output, task.output)
        yield task, None


def time_the_start(options: argparse.Namespace) -> None:
    files, documents = options.files or 100_000, options.documents or 10_000
    write_shard("one.jsonl", documents, 0)
    os.mkdir("shards")
    for number in range(files):
        os.symlink(os.path.abspath("one.jsonl"), f"shards/{number}.jsonl")
    began, load = time.perf_counter(), lru_cache(64)(archive.load)
    with tasks.using(one_for_all), patch.object(archive, "load", lambda p: load(p.resolve())):
        pipeline(os.getcwd(), options.split, "first").loader("train")
    print(f"{files * documents:,} documents in {files:,} files")
    print(f"merged in {time.perf_counter() - began:.0f} s, to {size_of('index/merged'):,} bytes")
    began = time.perf_counter()
    subprocess.run([sys.executable, options.script, "node", "--split", options.split], check=True)
    print(f"the whole process took {time.perf_counter() - began:.1f} s")


def start_a_node(split: str) -> None:
    def report(what: str) -> None:
        with open("/proc/self/status") as status:
            peak = next(int(line.split()[1]) * 1024 / 1e9 for line in status if "VmHWM" in line)
        seconds, cpu = time.perf_counter() - began, time.process_time()
        print(f"{what:<34}{seconds:6.1f} s after the imports{cpu:6.1f} s of CPU{peak:6.2f} GB")

    began, data = time.perf_counter(), pipeline(os.getcwd(), split, "fresh")
    loader = data.loader("train")
    report(f"a loader of {len(loader.dataset):,} packs")
    next(iter(loader))
    report("its first batch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["bytes", "start", "node"])
    parser.add_argument("--files", type=int)
    parser.add_argument("--documents", type=int, help="in each file")
    parser.add_argument("--format", default="jsonl.zst", choices=["jsonl", "jsonl.zst", "parquet"])
    parser.add_argument("--split", default="default", choices=SPLITS)
    options = parser.parse_args(namespace=argparse.Namespace(script=os.path.abspath(__file__)))
    if options.what == "node":
        start_a_node(options.split)
        return
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_tokenizer()
        (count_bytes if options.what == "bytes" else time_the_start)(options)


if __name__ == "__main__":
    main()
