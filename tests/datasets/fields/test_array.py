import gzip
import io
import json
import os
import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests.samples import write_csv, write_tar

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


def save_hdf5(path, array, **options):
    with h5py.File(path, "w", **options) as file:
        file["scan/values"] = array


def save_nifti(path, array, kind=nibabel.Nifti1Image):
    nibabel.save(kind(array, np.diag([-2, 2, 3, 1])), path)


def save_bytes(content):
    return lambda path, array: Path(path).write_bytes(content)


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
        (lambda: files(save_hdf5, ".h5"), {}),
        (lambda: files(lambda p, x: save_hdf5(p, x, userblock_size=512), ".mat"), {}),
        (lambda: files(save_hdf5, ".HDF5"), {"key": "/scan/values"}),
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
        (lambda: files(save_hdf5, ".h5"), {"key": "a"}, "one of scan/values"),
        (lambda: files(save_hdf5, ".h5"), {"key": "scan"}, "is a group"),
        (lambda: files(save_nifti, ".nii"), {"key": "a"}, "has no key a"),
        (lambda: files(save_bytes(bytes(128) + b"DICM"), ".dcm"), {}, "dataset=custom"),
        (lambda: files(save_bytes(b"\0\0\0 ftypisom"), ".mp4"), {}, "dataset=custom"),
        (lambda: files(save_bytes(bytes(344) + b"n+1\0"), ".nii"), {}, "header is damaged"),
        (lambda: files(np.save, ".npy"), {"key": "a"}, r"\d\.npy: it is no \.npz"),
        (lambda: files(lambda path, x: np.save(path, [{}]), ".npy"), {}, r"\d\.npy: Object"),
        (lambda: files(lambda path, x: np.savez(path, [{}]), ".npz"), {}, r"\d\.npz: Object"),
    ],
)
def test_a_bad_cell_or_file_is_named(make, keys, message):
    with pytest.raises(ConfigError, match=message):
        batch(make(), **keys)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("save", "suffix"),
    [(np.save, ".npy"), (save_hdf5, ".h5"), (save_nifti, ".nii"), (save_nifti, ".nii.gz")],
)
def test_a_cut_file_can_be_skipped(save, suffix, cache):
    dataset = {"name": "table", "path": files(save, suffix), "fields": {"x": "array"}}
    rows = DataPipeline(dataset).indices("train").tolist()
    os.truncate(path := f"data/scans/{rows.pop(0)}{suffix}", os.path.getsize(path) - 2)
    data = DataPipeline(dataset | {"cache": cache}, on_error="skip", shuffle=False, num_workers=0)
    assert np.array_equal(next(iter(data.loader("train")))["x"], X[rows])


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_volume_is_scaled_and_oriented_as_by_nibabel(kind):
    def save(path, array):
        image = kind(array[None] / 7 - 3, np.diag([-2, 2, 3, 1]))
        image.set_data_dtype(np.int16)  # so that it is stored with a slope and an intercept
        nibabel.save(image, path)

    path = files(save, ".nii.gz")
    theirs = np.stack([nibabel.load(f"data/scans/{row}.nii.gz").get_fdata() for row in range(6)])
    assert np.array_equal(batch(path, dtype="float64"), theirs)
    torch.testing.assert_close(batch(path), torch.tensor(theirs).float(), rtol=0, atol=0)


@pytest.mark.parametrize("place", ["table", "cached", "parquet", "parquet shards", "tar"])
def test_volumes_and_their_label_maps_agree_wherever_they_lie(place):
    def save(path, array):
        with h5py.File(path, "w") as file:
            file.update(classes=array % 3, other=-array)

    files(save, ".h5"), files(save_nifti, ".nii.gz")
    paths = {suffix: [f"scans/{n}.{suffix}" for n in range(6)] for suffix in ("nii.gz", "h5")}
    cells = {name: [Path("data", p).read_bytes() for p in own] for name, own in paths.items()}
    write_csv("data/rows.csv", paths, zip(*paths.values()))
    pq.write_table(pa.table(cells), "rows.parquet")
    write_tar("rows.tar", [(f"{n}.{name}", cells[name][n]) for n in range(6) for name in cells])
    dataset = {
        "name": "shards" if place in ("parquet shards", "tar") else "table",
        "path": {"table": "data/rows.csv", "tar": "rows.tar"}.get(place, "rows.parquet"),
        "fields": {
            "scan": {"kind": "array", "column": "nii.gz"},
            "map": {"kind": "array", "column": "h5", "key": "classes", "target": True},
        },
    }
    dataset |= {"path": "data/rows.csv", "cache": True} if place == "cached" else {}
    data = DataPipeline(dataset, num_workers=2, batch_size=3, collate={"as_tuple": True})
    scans, maps = map(torch.cat, zip(*data.loader("predict")))
    torch.testing.assert_close([scans, maps], [torch.tensor(X).float(), torch.tensor(X % 3)])
    assert place != "cached" or "gather" in data.loader("predict").explain()
    data.close()


def test_the_cache_holds_arrays_of_several_shapes_and_follows_their_files():
    path = files(lambda path, x: save_nifti(path, x[: 1 + x[0, 0] % 4 // 2]), ".nii")
    dataset = {"name": "table", "path": path, "fields": {"x": "array"}, "cache": True}
    for last in (X[5, :2], -X[0]):
        save_nifti("data/scans/5.nii", last)
        found = DataPipeline(dataset, batch_size=1, num_workers=0).loader("predict")
        expected = [X[0, :1], X[1], X[2, :1], X[3], X[4, :1], last]
        assert [each["x"][0].tolist() for each in found] == [each.tolist() for each in expected]


@pytest.mark.parametrize(("odd", "batch_size"), [(X[1] / 4, 6), (X, 1)])
def test_the_cache_does_not_change_a_file_unlike_the_others(odd, batch_size):
    dataset = {"name": "table", "path": files(np.save, ".npy"), "fields": {"x": "array"}}
    np.save("data/scans/5.npy", odd)
    data = DataPipeline(dataset | {"cache": True}, batch_size=batch_size, num_workers=0)
    assert np.array_equal(list(data.loader("predict"))[-1]["x"][-1], odd)


def test_a_changed_byte_in_a_packed_volume_is_noticed():
    path = files(save_nifti, ".nii")
    packed = bytearray(gzip.compress(Path("data/scans/5.nii").read_bytes(), 0))
    packed[-10] ^= 1
    Path("data/scans/5.nii").write_bytes(packed)
    with pytest.raises(ConfigError, match="CRC"):
        batch(path)


def test_a_missing_package_is_not_skipped(monkeypatch):
    path = files(save_nifti, ".nii")
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ConfigError, match="pip install nibabel"):
        pipeline(path, {"on_error": "skip"}).loader("train")


@pytest.mark.parametrize("channels", [(), (2,)])
def test_inspect_is_shown_the_middle_slice_of_a_volume(channels):
    volume = np.zeros((*channels, 5, 160, 7), np.float32)
    volume[..., 2, 0, 0], volume[..., 2, 1, 1], volume[..., 0, 0, 0] = 4, np.nan, 9
    field = pipeline([content(volume)] * 6).factory().data.reader.opened["x"]
    ((piece,),) = field.show(0, {"x": volume}, {}).values()
    assert piece.note.endswith("2, :, :], from 0 to 4") and piece.content.shape == (160, 7)
    assert np.argwhere(piece.content).tolist() == [[0, 0]]
    assert not field.show(0, {"x": np.zeros((3, 8, 8))}, {})  # an image has the usual view
