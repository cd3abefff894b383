"""dataset=shards: how well it mixes, what it fetches, and its speed beside other streaming loaders.

    python benchmarks/shards.py --photos FOLDER --fashion-mnist FOLDER [--weed PROGRAM] [ROW ...]

The rows from mixture on start SeaweedFS (`weed`, from conda-forge) on loopback, behind a relay
that delays each request. The peers come with `pip install -e ".[bench]"`. Linux only.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from suite.shards import fetching, mixing, scaling, servers, texts

LOCAL_ROWS = {
    "distinct": mixing.distinct_shards,
    "accuracy": mixing.accuracy,
    "plan": scaling.plan,
    "memory": scaling.memory,
}
TEXT_ROWS = {
    "mixture": texts.mixture,
    "validation": texts.validation,
    "compressed": texts.compressed,
}
PHOTO_ROWS = {"bytes": fetching.fetched, "resume": fetching.resume, "speed": fetching.speed}
ROWS = [*LOCAL_ROWS, *TEXT_ROWS, *PHOTO_ROWS]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--fashion-mnist", type=Path, help="a folder of its four IDX files")
    parser.add_argument("--weed", default="weed")
    parser.add_argument("--seeds", type=int, default=5, help="for the accuracy")
    parser.add_argument("--scale", type=float, default=1.0, help="of the sizes, for a trial")
    options = parser.parse_args()
    rows = options.rows or ROWS
    if unknown := set(rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    if "accuracy" in rows and not options.fashion_mnist:
        parser.error("the row accuracy needs --fashion-mnist")
    if (of_photos := [row for row in rows if row in PHOTO_ROWS]) and not options.photos:
        parser.error("the rows bytes, resume and speed need --photos")
    torch.set_num_threads(1)
    with ExitStack() as stack:
        options.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["DATAMOD_CACHE"] = str(options.folder / "cache")
        for row in (row for row in rows if row in LOCAL_ROWS):
            LOCAL_ROWS[row](options)
        if set(rows) - set(LOCAL_ROWS):
            store = stack.enter_context(servers.object_store(options.weed, options.folder))
        for row in (row for row in rows if row in TEXT_ROWS):
            TEXT_ROWS[row](options, store)
        if of_photos:
            photos = fetching.upload_photos(options, store)
            for row in of_photos:
                PHOTO_ROWS[row](photos)


if __name__ == "__main__":
    main()
