import io
import json
import os

import numpy as np
import pyarrow as pa
import pytest
import torch

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests.samples import write_csv

X = np.arange(36, dtype=np.int16).reshape(6, 2, 3)


def pipeline(cells, loader=None, **keys):
    """`cells` are those of the column x, or the path of a table that has it."""
    path = cells if isinstance(cells, str) else pa.table({"x": cells})
    dataset = {"name": "table", "path": path, "fields": {"x": {"kind": "array", **keys}}}
    return DataPipeline(dataset, num_workers=0, **(loader or {}))


def batch(cells, **keys):
    return next(iter(pipeline(cells, **keys).loader("predict")))["x"]


def files(save, suffix):
    os.makedirs("data/scans", exist_ok=True)
    for row, array in enumerate(X):
        save(f"data/scans/{row}{suffix}", array)
    write_csv("data/rows.csv", ["x", "n"], [(f"scans/{row}{suffix}", row) for row in range(6)])
    return "data/rows.csv"


def content(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("dtype", [None, "uint8", "float32"])
@pytest.mark.parametrize("shape", [(36,), (6, 6), (6, 2, 3)])
@pytest.mark.parametrize("spell", [lambda cell: cell, json.dumps], ids=["lists", "json"])
def test_cells_of_any_depth_are_gathered(spell, shape, dtype):
    values = X.reshape(shape)[:6]
    loader = pipeline(list(map(spell, values.tolist())), dtype=dtype).loader("predict")
    assert "gather" in loader.explain()
    expected = torch.from_numpy(values.astype(dtype or "int64"))
    torch.testing.assert_close(next(iter(loader))["x"], expected)


@pytest.mark.parametrize("pad", [None, -100])
def test_lists_that_vary_are_padded(pad):
    assert batch([[1, 2], [], [3]] * 2, pad=pad)[:3].tolist() == [
        [1, 2],
        [pad or 0] * 2,
        [3, pad or 0],
    ]


def test_whole_numbers_among_floats_are_floats():
    torch.testing.assert_close(batch(["[1]", "[0.5]"] * 3), torch.tensor([[1], [0.5]] * 3))


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda: files(np.save, ".npy"), {}),
        (lambda: files(lambda path, x: np.save(path, x.astype(">i2")), ".npy"), {"root": "data"}),
        (lambda: files(np.savez_compressed, ".npz"), {}),
        (lambda: files(lambda path, x: np.savez(path, a=-x, b=x), ".npz"), {"key": "b"}),
        (lambda: list(map(content, X)), {}),
    ],
)
def test_files_keep_their_dtype(make, keys):
    torch.testing.assert_close(batch(make(), **keys), torch.from_numpy(X))


@pytest.mark.parametrize(
    ("make", "keys", "message"),
    [
        (lambda: [[1], [None]] * 3, {}, r"(?i)row 1: x is \[None\]: it has gaps"),
        (lambda: ["[1]", "many"] * 3, {}, "(?i)row 1: x is 'many'"),
        (lambda: [[[1]], [[1, 2]]] * 3, {}, r"(?i)row 1: .* its shape is \(1, 2\)"),
        (
            lambda: [[1.0], [1.5]] * 3,
            {"dtype": "int64"},
            "(?i)row 1: .* 1.5 is too large or too fine",
        ),
        (lambda: [[1.0], [1e6]] * 3, {"dtype": "float16"}, "too large"),
        (lambda: files(lambda path, x: np.savez(path, a=x, b=x), ".npz"), {}, "one of a, b"),
        (lambda: files(np.save, ".npy"), {"key": "a"}, r"0\.npy: it is no \.npz"),
        (lambda: files(lambda path, x: np.save(path, [{}]), ".npy"), {}, r"0\.npy: Object"),
        (lambda: files(lambda path, x: np.savez(path, [{}]), ".npz"), {}, r"0\.npz: Object"),
    ],
)
def test_a_bad_cell_or_file_is_named(make, keys, message):
    with pytest.raises(ConfigError, match=message):
        batch(make(), **keys)


@pytest.mark.filterwarnings("ignore")
def test_a_cut_file_can_be_skipped():
    data = pipeline(files(np.save, ".npy"), {"on_error": "skip"})
    rows = data.indices("train").tolist()
    os.truncate(f"data/scans/{rows[-1]}.npy", 130)
    assert sum(len(each["x"]) for each in data.loader("train")) == len(rows) - 1
