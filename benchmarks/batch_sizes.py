"""The headline rows at every usual batch size, and what they mean for a training step.

    python benchmarks/batch_sizes.py [row ...]

Each contender has a process of its own. Their warm epochs alternate, and the median counts.
`loaders.py` checks that they give equivalent batches, and has the other peers.
"""

import argparse
import json
import math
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


def show(name: str, sizes: list[int], cells: list[dict[str, float]]) -> None:
    print(f"\n{name:<44}" + "".join(f"{size:>9}" for size in sizes))
    for figure in max(cells, key=len):
        values = (cell.get(figure, math.nan) for cell in cells)
        shown = (f"{value:9.2f}" if value < 100 else f"{value:9.0f}" for value in values)
        print(f"  {figure:<42}" + "".join(shown).replace("nan", "  -"), flush=True)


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
        for name in names:
            photos = large if name in CAMERA else small
            figures[name] = in_fresh_process(
                "rows.sizes.measure", name=name, photos=photos, **given
            )
            show(name, arguments.sizes, figures[name])
            if arguments.json:
                saved = {"version": 1, "sizes": arguments.sizes, "rows": figures}
                arguments.json.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main()
