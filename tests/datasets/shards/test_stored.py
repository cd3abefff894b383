"""Samples of what seeds give and users store. Never regenerate them."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

from datamod.randomness.block_order import block_order, weighted_block_order
from tests.datasets.shards.support import epoch, pipeline, write

GOLDEN = json.loads((Path(__file__).parents[2] / "golden.json").read_text())["shards"]
BOUNDS = np.cumsum([0, *(np.arange(60) % 7)])
KEYS = {"cache_limit": "40kB"}


def shards(format="jsonl", keys=(), **settings):
    return pipeline(write(format, (150, 50), size=400), KEYS | dict(keys), **settings)


SEEDED = {
    "blocks": lambda: block_order(BOUNDS, 4, 3, 1)[:].tolist(),
    "weighted": lambda: weighted_block_order(BOUNDS, np.arange(174.0) % 5, 40, 4, 3, 1)[:].tolist(),
    "a billion rows": lambda: block_order(np.arange(0, 10**9 + 1, 10**5), 48, 16, 1)[-6:].tolist(),
    "json lines": lambda: epoch(shards().loader("train"), 400)[:24],
    "tar": lambda: epoch(shards("tar").loader("train"), 400)[:24],
    "hash of places": lambda: shards(split="hash").indices("val").tolist(),
    "hash of keys": lambda: shards(split={"name": "hash", "by": "n"}).indices("val").tolist(),
}


@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_keeps_its_rows(name):
    assert SEEDED[name]() == GOLDEN["seeded"][name]


def test_version_1_of_the_index_file_and_the_state_still_resume():
    saved = GOLDEN["version 1"]
    Path("index").write_bytes(base64.b64decode(saved["index"]))
    data = shards(keys={"index": "index", "cache_limit": "1GB"}, split="hash")
    data.resume(saved["state"])
    assert epoch(data.loader("train"), 400) == saved["rest"]
