"""The headline rows at every usual batch size, and what they mean for a training step.

    python benchmarks/batch_sizes.py [row ...]

Each contender has a process of its own. Their warm epochs alternate, and the median counts.
`loaders.py` checks that they give equivalent batches, and has the other peers. The output is the
Markdown of the tables in docs/benchmarks.md.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from suite.jobs import in_fresh_process

SIZES = (8, 16, 32, 64, 128, 256, 512)
LOADERS = ("arrays", "tokens", "inline", "small", "large_inline", "large", "jpeg", "cached")
CAMERA = ("camera", "camera_cached")
ROWS = (*LOADERS, *CAMERA, "tensor_sizes", "numpy_sizes", "auto", "step")
WITH_PHOTOS = {"jpeg", "cached", "auto", "step"}
QUICK_SCALE = 0.05


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("rows", nargs="*", help=f"by default all of: {', '.join(ROWS)}")
    add("--sizes", type=int, nargs="+", default=SIZES, help="the batch sizes")
    add("--rounds", type=int, default=3, help="timed turns for each contender")
    add("--photos", type=Path, metavar="FOLDER", help="JPEGs in class folders; else generated")
    add("--camera", type=Path, metavar="FOLDER", help="the same, for the camera rows")
    add("--quick", action="store_true", help="a smoke test on little data")
    add("--json", type=Path, metavar="FILE", help="save the figures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    return arguments


def show(name: str, cells: list[dict[str, float | list[float]]]) -> None:
    """Print a line for each of a row's figures. The second of a pair goes in brackets."""
    for line, figure in enumerate(max(cells, key=len)):
        values = " | ".join(spell(cell[figure]) if figure in cell else "" for cell in cells)
        print(f"| {'' if line else f'`{name}` '}| {figure} | {values} |", flush=True)


def spell(value: float | list[float]) -> str:
    if isinstance(value, list):
        return f"{spell(value[0])} ({spell(value[1])})"
    return f"{value:,.{0 if value >= 9.95 else 1 if value >= 1.995 else 2}f}"


def main() -> None:
    arguments = parse()
    names, scale = arguments.rows or ROWS, QUICK_SCALE if arguments.quick else 1
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        small = os.path.abspath(arguments.photos or Path(scratch, "photos"))
        large = os.path.abspath(arguments.camera or Path(scratch, "camera"))
        if WITH_PHOTOS & set(names) and not arguments.photos:
            in_fresh_process("workloads.photos.generate", folder=small, scale=scale)
        if set(CAMERA) & set(names) and not arguments.camera:
            in_fresh_process("workloads.generated.write_camera_photos", folder=large)
        given = {"sizes": arguments.sizes, "scale": scale, "rounds": arguments.rounds}
        print("| Row | Figure |", *(f"{size} |" for size in arguments.sizes))
        print("|---" * (2 + len(arguments.sizes)) + "|")
        for name in names:
            photos = large if name in CAMERA else small
            figures[name] = in_fresh_process(
                "rows.sizes.measure", name=name, photos=photos, **given
            )
            show(name, figures[name])
            if arguments.json:
                saved = {"version": 2, "sizes": arguments.sizes, "rows": figures}
                arguments.json.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main()
