"""`datamod prepare` on a packed corpus: beside the tokenizer and datatrove, and on more workers.

    python benchmarks/prepare.py TEXTS.jsonl TOKENIZER [--datatrove PYTHON]
    python benchmarks/prepare.py TEXTS.jsonl TOKENIZER --scaling local|slurm|ray

The corpus is the file's "text" values, drawn at random, joined into documents and written as
.jsonl.zst files to a temporary folder. Commands are timed whole, from the start of their Python.
Everything is held to two cores. PYTHON needs datatrove, orjson, zstandard and the same release of
tokenizers. Without a Slurm, put the stand-ins of tests/programs/slurm on the PATH.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from tokenising import bare, documents
from tokenizers import Tokenizer

CORES = 2
# It stores the tokens, where datamod stores their counts and packs. Its shuffle is switched off.
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, tokenizer, end, cores = sys.argv[1:]
    writer = DocumentTokenizer("tokens", tokenizer, eos_token=end, shuffle_documents=False)
    LocalPipelineExecutor([JsonlReader(corpus), writer], int(cores), int(cores), "logs").run()
"""


class Timed(NamedTuple):
    seconds: float
    cpu: float  # of the processes that it has waited for
    output: str


def write_corpus(folder: Path, texts: list[str], arguments: argparse.Namespace) -> None:
    folder.mkdir()
    files = [pa.output_stream(folder / f"{n:05}.jsonl.zst") for n in range(arguments.files)]
    for number, text in enumerate(documents(texts, arguments.megabytes, arguments.joined)):
        files[number % len(files)].write(json.dumps({"text": text}).encode() + b"\n")
    for file in files:
        file.close()


def timed(command: list[str], parent: Path, **variables: str) -> Timed:
    """Runs it in a new folder, with an empty cache."""
    folder = tempfile.mkdtemp(dir=parent)
    environment = os.environ | {"DATAMOD_CACHE": f"{folder}/cache"} | variables
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return Timed(seconds, sum(after[:2]) - sum(before[:2]), done.stdout)


def prepare(folder: Path, arguments: argparse.Namespace, engine: str, workers: int) -> Timed:
    command = [sys.executable, "-m", "datamod", "prepare", "dataset=shards", "dataset.pack=2048"]
    command += [f"dataset.path={folder}/corpus", f"dataset.tokenizer={folder}/tokenizer.json"]
    command += [f"dataset.end_token='{arguments.end_token}'", "dataset.index=corpus.index"]
    return timed([*command, f"prepare.engine={engine}", f"prepare.workers={workers}"], folder)


def in_tasks(run: Timed) -> float:
    """The seconds for which the engine had work, as the command's summary gives them."""
    found = re.findall(r"tasks: .* in ([\d.]+) s", run.output)
    assert found, run.output
    return sum(map(float, found))


def tokenizer_alone(
    folder: Path, texts: list[str], arguments: argparse.Namespace
) -> dict[str, float]:
    """MB/s of its fastest call: on its own threads, and in a process for each core."""
    size, speeds = min(arguments.baseline, arguments.megabytes), {}
    for name, processes in (("on its own threads", 1), (f"in {CORES} processes", CORES)):
        os.environ["TOKENIZERS_PARALLELISM"] = str(processes == 1).lower()
        job = bare, str(folder / "tokenizer.json"), texts, size / processes, arguments.joined
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            futures = [pool.submit(*job) for _ in range(processes)]
            speeds[name] = size / max(min(future.result().values()) for future in futures)
    del os.environ["TOKENIZERS_PARALLELISM"]
    return speeds


def compare(folder: Path, texts: list[str], arguments: argparse.Namespace) -> None:
    size, ours = arguments.megabytes, prepare(folder, arguments, "local", CORES)
    speed = size / ours.seconds
    print(f"  datamod prepare: {speed:.2f} MB/s; {ours.seconds:.1f} s, {ours.cpu:.1f} s of CPU")
    print(f"    its tasks alone: {size / in_tasks(ours) / CORES:.2f} MB/s for each core")
    print(f"    outside its tasks: {ours.seconds - in_tasks(ours):.1f} s")
    index = sum(path.stat().st_size for path in folder.glob("*/corpus.index/*/*"))
    print(f"    its index: {index / 1e6:.2f} MB, {index / 1e6 / size:.2%} of the text")
    for name, alone in tokenizer_alone(folder, texts, arguments).items():
        shares = f"{speed / alone:.0%}, and its tasks alone {size / in_tasks(ours) / alone:.0%}"
        print(f"  the tokenizer {name}: {alone:.2f} MB/s; datamod has {shares}")
    if arguments.datatrove:
        (script := folder / "with_datatrove.py").write_text(DATATROVE)
        command = [arguments.datatrove, script, folder / "corpus", folder / "tokenizer.json"]
        command += [arguments.end_token, CORES]
        theirs = timed([*map(str, command)], folder, TOKENIZERS_PARALLELISM="false")
        ratio = theirs.seconds / ours.seconds
        print(f"  datatrove: {size / theirs.seconds:.2f} MB/s; datamod has {ratio:.0%}")


def scale(folder: Path, arguments: argparse.Namespace) -> None:
    one, two = (prepare(folder, arguments, arguments.scaling, workers) for workers in (1, 2))
    for name, times in (
        ("the command", (one.seconds, two.seconds)),
        ("its tasks, with the engine's start", (in_tasks(one), in_tasks(two))),
    ):
        print(
            f"  {arguments.scaling}, {name}: {times[0]:.1f} s on one worker, {times[1]:.1f} s on "
            f"two: {times[0] / times[1]:.2f}×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("tokenizer", help="a tokenizer.json, or a name on the Hugging Face Hub")
    parser.add_argument("--end-token", default="<|endoftext|>")
    parser.add_argument("--megabytes", type=float, default=400, help="of text")
    parser.add_argument("--files", type=int, default=40)
    parser.add_argument("--joined", type=int, default=25, help="texts in each document")
    parser.add_argument("--baseline", type=float, default=40, help="megabytes for the tokenizer")
    parser.add_argument("--datatrove", metavar="PYTHON")
    parser.add_argument("--scaling", choices=("local", "slurm", "ray"))
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    lines = arguments.texts.read_text("utf-8").splitlines()
    texts = [" ".join(json.loads(line)["text"].split()) for line in lines]
    load = Tokenizer.from_file if Path(arguments.tokenizer).exists() else Tokenizer.from_pretrained
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        load(arguments.tokenizer).save(str(folder / "tokenizer.json"))
        write_corpus(folder / "corpus", texts, arguments)
        print(f"{arguments.megabytes:,.0f} MB of text in {arguments.files} files")
        if arguments.scaling:
            scale(folder, arguments)
        else:
            compare(folder, texts, arguments)


if __name__ == "__main__":
    main()
