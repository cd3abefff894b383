"""Tokenising a corpus into the cache: its speed beside the tokenizer's own, and its memory.

    python benchmarks/tokenising.py TEXTS.jsonl TOKENIZER [--megabytes 1000] [--format jsonl]

The corpus is the file's "text" values, drawn at random and joined into documents. It is written to
a temporary folder, with the cache, which together need about three times its size.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

BATCH = 1000


def documents(texts: list[str], megabytes: float, joined: int) -> Iterator[str]:
    random, left = np.random.default_rng(0), megabytes * 1e6
    while left > 0:
        document = " ".join(texts[row] for row in random.integers(0, len(texts), joined))
        left -= len(document)
        yield document


def write(path: Path, stream: Iterator[str]) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        from pyarrow import parquet

        with parquet.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            while batch := list(islice(stream, 50 * BATCH)):
                writer.write_table(pa.table({"text": batch}))
        return
    with path.open("w", encoding="utf-8") as file:
        for text in stream:
            file.write((json.dumps({"text": text}) if path.suffix == ".jsonl" else text) + "\n")


def peak_megabytes() -> float:
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def ours(path: Path, tokenizer: str) -> dict[str, float]:
    from datamod import DataPipeline
    from datamod.config.schema.files.texts import TextOptions
    from datamod.datasets.presets.text import TextPreset
    from datamod.datasets.reader import ReadContext

    os.environ["DATAMOD_CACHE"] = str(path.parent / "cache")
    keys: dict[str, Any] = {"path": path, "tokenizer": tokenizer, "window": 1024}
    before, began, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    reader = TextPreset(TextOptions(**keys), ReadContext())
    found = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu}
    found |= {"memory": peak_megabytes() - before, "documents": reader.size}
    found["tokens"] = reader.column("split.by", "length").sum() - reader.size  # without end tokens
    del reader
    began = time.perf_counter()
    next(iter(DataPipeline({"name": "text", **keys}).loader("train")))
    return found | {"again": time.perf_counter() - began, "whole": peak_megabytes() - before}


def bare(name: str, *corpus: Any) -> dict[str, float]:
    """Only the calls are timed: no file is read, and no ids are taken out or kept."""
    from tokenizers import Tokenizer

    path = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
    tokenizer = Tokenizer.from_file(str(path)) if path.exists() else Tokenizer.from_pretrained(name)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    calls = [call for call in ("encode_batch", "encode_batch_fast") if hasattr(tokenizer, call)]
    seconds, stream = dict.fromkeys(calls, 0.0), documents(*corpus)
    while batch := list(islice(stream, BATCH)):
        for call in calls:
            began = time.perf_counter()
            getattr(tokenizer, call)(batch)
            seconds[call] += time.perf_counter() - began
    return seconds


def in_new_process(function: Any, *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--format", choices=("jsonl", "txt", "parquet"), default="jsonl")
    parser.add_argument("--joined", type=int, default=25, help="texts in each document")
    parser.add_argument("--baseline", type=float, default=100, help="megabytes for the tokenizer")
    arguments = parser.parse_args()
    lines = arguments.texts.read_text("utf-8").splitlines()
    texts = [" ".join(json.loads(line)["text"].split()) for line in lines]
    size, sampled = arguments.megabytes, min(arguments.baseline, arguments.megabytes)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"corpus.{arguments.format}")
        write(path, documents(texts, size, arguments.joined))
        found = in_new_process(ours, path, arguments.tokenizer)
    speed = size / found["seconds"]
    print(f"{size:,.0f} MB, {found['documents']:,} documents, {found['tokens']:,} tokens")
    print(f"  datamod: {speed:.2f} MB/s; {found['seconds']:.1f} s, {found['cpu']:.1f} s of CPU")
    print(f"  added peak memory: {found['memory']:.0f} MB; {found['whole']:.0f} MB with the split")
    print(f"  from the cache to the first batch: {found['again']:.2f} s")
    alone = in_new_process(bare, arguments.tokenizer, texts, sampled, arguments.joined)
    for call, seconds in alone.items():
        print(
            f"  {call}: {sampled / seconds:.2f} MB/s; datamod has {speed * seconds / sampled:.0%}"
        )


if __name__ == "__main__":
    main()
