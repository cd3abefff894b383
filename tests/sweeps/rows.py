"""A user's own datasets. The checks import this module, so it leaves torch for later."""

import numpy as np


def points():
    x = np.random.default_rng(0).normal(size=(400, 4)).astype("f")
    return [(row, int(row[:2].argmax() + 2 * row[2:].argmax())) for row in x]


def five():
    from datamod.datasets.cache import cached
    from datamod.sources import ArrayDataset

    entry = cached("arrays", "five", [], {}, _build, nbytes=100)
    return ArrayDataset(entry.arrays["x"], np.arange(5) / 10)


def _build(draft):
    with open("builds", "a") as file:
        file.write("once")
    draft.save("x", np.eye(5, dtype="f"))
    return {}
