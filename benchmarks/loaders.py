"""datamod's loader beside torch's and other peers, and beside the machine's limit.

    python benchmarks/loaders.py [workload ...]

Each row runs in a process of its own. Each peer's settings are tried briefly, and its best stays.
Every contender then shows that it gives equivalent batches. Then their warm epochs alternate, and
the median counts. A missed goal is reported; wrong batches or a crash also fail the command.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from suite.figures import report
from suite.figures.results import Row
from suite.jobs import in_fresh_process
from suite.rows import startup

from datamod.system.cpus import usable_cpus

VERSION = 1  # of the JSON file
WORKLOADS = "arrays tokens small inline large jpeg cached startup fit memory".split()
PACKAGES = (
    "torch numpy pillow simplejpeg torchvision lightning torchdata spdl grain tensordict".split()
)
QUICK_SCALE = 0.05


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("workloads", nargs="*", help=f"by default all of: {', '.join(WORKLOADS)}")
    add("--epochs", type=int, help="timed turns for each contender; by default 5, or 3 if slow")
    add("--photos", type=Path, metavar="FOLDER", help="JPEGs in class folders; else generated")
    add("--quick", action="store_true", help="a smoke test at small sizes")
    add("--json", type=Path, metavar="FILE", help="save the figures")
    add("--load", type=Path, metavar="FILE", help="show saved figures, and measure nothing")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the ratios")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if arguments.epochs is not None and arguments.epochs < 1:
        parser.error(f"--epochs {arguments.epochs} must be at least 1")
    if arguments.photos and not arguments.photos.is_dir():
        parser.error(f"--photos {arguments.photos} is not a folder")
    for path in filter(None, (arguments.json, arguments.chart)):
        if not path.parent.is_dir():
            parser.error(f"the folder of {path} does not exist")
    for package, is_needed in ("psutil", not arguments.load), ("matplotlib", arguments.chart):
        if is_needed and not find_spec(package):
            parser.error(f"{package} is missing: pip install {package}")
    return arguments


def machine() -> str:
    versions = [f"{usable_cpus()} CPUs, {platform.system()}, Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return ", ".join(versions)


def measure_row(name: str, quick: bool, photos: str, rounds: int | None) -> Row:
    settings = {"scale": QUICK_SCALE if quick else 1, "rounds": rounds or (1 if quick else None)}
    if name == "startup":
        return startup.measure(quick)
    if name == "fit":
        return Row.from_json(in_fresh_process("rows.fit.measure", **settings))
    found = in_fresh_process("rows.throughput.measure", name=name, photos=photos, **settings)
    return Row.from_json(found)


def measure_memory(quick: bool) -> list[dict[str, Any]]:
    cases = []
    for name, workers in product(["small"] if quick else ["small", "large"], (2, 8)):
        case = {"name": name, "workers": workers, "scale": QUICK_SCALE if quick else 1}
        sides = {
            side: in_fresh_process("rows.memory.measure", **case, ours=side == "ours")
            for side in ("torch", "ours")
        }
        cases.append(case | sides)
    return cases


def measure(arguments: argparse.Namespace, scratch: str) -> dict[str, Any]:
    names, quick = arguments.workloads or WORKLOADS, arguments.quick
    title = f"{machine()}. A quick run: its times mean nothing." if quick else machine()
    figures = {"version": VERSION, "machine": title, "rows": [], "memory": [], "failed": []}
    print(title, flush=True)
    photos = ""
    if all(map(find_spec, ["torchvision", "simplejpeg"])) and {"jpeg", "cached"} & set(names):
        photos = os.path.abspath(arguments.photos or scratch)
        if not arguments.photos:
            scale = QUICK_SCALE if quick else 1
            in_fresh_process("workloads.photos.generate", folder=scratch, scale=scale)
    for name in names:
        began = time.perf_counter()
        try:
            if name in ("jpeg", "cached") and not photos:
                print(f"\n{name}: a package is missing: pip install torchvision simplejpeg")
            elif name == "memory" and sys.platform != "linux":
                print("\nmemory: PSS is known only on Linux")
            elif name == "memory":
                figures["memory"] = measure_memory(quick)
                print(report.describe_memory(figures["memory"]))
            else:
                row = measure_row(name, quick, photos, arguments.epochs)
                figures["rows"].append(asdict(row))
                print(report.describe(row))
        except subprocess.CalledProcessError:
            figures["failed"].append(name)
            print(f"\n{name}: FAILED, for the reason above")
        print(f"  (took {time.perf_counter() - began:.0f} s)", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(figures, indent=1))
    return figures


def load(path: Path) -> dict[str, Any]:
    figures = json.loads(path.read_text())
    if figures.get("version") != VERSION:
        raise SystemExit(f"{path} does not hold figures of version {VERSION}.")
    print(
        figures["machine"], *(report.describe(Row.from_json(r)) for r in figures["rows"]), sep="\n"
    )
    if figures["memory"]:
        print(report.describe_memory(figures["memory"]))
    return figures


def main() -> None:
    arguments = parse()
    with tempfile.TemporaryDirectory() as scratch:
        figures = load(arguments.load) if arguments.load else measure(arguments, scratch)
    if rows := [Row.from_json(row) for row in figures["rows"]]:
        print(report.summarise(rows))
        if arguments.chart:
            from suite.figures.chart import draw

            draw(rows, arguments.chart)
    if figures["failed"]:
        raise SystemExit(f"Failed: {', '.join(figures['failed'])}")


if __name__ == "__main__":
    main()
