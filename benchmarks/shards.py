"""dataset=shards: how well it mixes, what it fetches, and its speed beside other streaming loaders.

    python benchmarks/shards.py --photos FOLDER --fashion-mnist FOLDER [--weed PROGRAM] [ROW ...]

The rows bytes, speed and resume start SeaweedFS (`weed`, from conda-forge) on loopback, behind a
relay that delays each request. The peers come with `pip install "datamod[bench]"`. Linux only.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from suite.shards import fetching, mixing, scaling, servers

LOCAL_ROWS = {
    "distinct": mixing.distinct_shards,
    "accuracy": mixing.accuracy,
    "plan": scaling.plan,
    "memory": scaling.memory,
}
SERVED_ROWS = {"bytes": fetching.fetched, "resume": fetching.resume, "speed": fetching.speed}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(LOCAL_ROWS | SERVED_ROWS))
    parser.add_argument("--photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--fashion-mnist", type=Path, help="a folder of its four IDX files")
    parser.add_argument("--weed", default="weed")
    parser.add_argument("--seeds", type=int, default=5, help="for the accuracy")
    parser.add_argument("--scale", type=float, default=1.0, help="of the sizes, for a trial")
    options = parser.parse_args()
    rows = options.rows or [*LOCAL_ROWS, *SERVED_ROWS]
    if unknown := set(rows) - {*LOCAL_ROWS, *SERVED_ROWS}:
        parser.error(f"there is no row {unknown.pop()}")
    if "accuracy" in rows and not options.fashion_mnist:
        parser.error("the row accuracy needs --fashion-mnist")
    if (is_served := bool(set(rows) & set(SERVED_ROWS))) and not options.photos:
        parser.error("the rows bytes, resume and speed need --photos")
    torch.set_num_threads(1)
    with ExitStack() as stack:
        options.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["DATAMOD_CACHE"] = str(options.folder / "cache")
        for row in (row for row in rows if row in LOCAL_ROWS):
            LOCAL_ROWS[row](options)
        if is_served:
            store = stack.enter_context(servers.object_store(options.weed, options.folder))
            photos = fetching.upload_photos(options, store)
            for row in (row for row in rows if row in SERVED_ROWS):
                SERVED_ROWS[row](photos)


if __name__ == "__main__":
    main()
