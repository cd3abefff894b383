import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamod import DataPipeline
from datamod.datasets.arrays import hdf5
from datamod.datasets.images.decoding import read_size
from datamod.errors import ConfigError, StorageError
from tests.samples import write_tar

X = np.arange(40 * 6, dtype=np.int16).reshape(40, 2, 3)
Y = np.arange(40) % 3
LAYOUTS = {
    "contiguous": {},
    "big-endian": {"dtype": ">i2"},
    "a row a chunk": {"chunks": (1, 2, 3)},
    "compressed": {"chunks": (16, 1, 2), "compression": "gzip", "shuffle": True, "dtype": ">i2"},
}


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(hdf5, "_HELD_BYTES", 100)


def write(path="data.h5", x=X, layout="compressed", **options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("x", data=x, **LAYOUTS[layout])
        file.create_dataset("y", data=Y, compression="gzip")
    return {"name": "arrays", "path": path}


def whole(dataset):
    return next(iter(DataPipeline(dataset, batch_size=64, num_workers=0).loader("predict")))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("workers", "cache"), [(0, False), (2, False), (0, True)])
def test_batches_are_gathered_and_equal_those_of_numpys_files(layout, workers, cache):
    np.savez("data.npz", x=X, y=Y)
    settings = {"sampler": "weighted", "batch_size": 8, "seed": 0}  # it draws some rows twice
    plain = DataPipeline({"name": "arrays", "path": "data.npz"}, **settings)
    expected = list(plain.loader("train"))
    dataset = write(layout=layout, userblock_size=512) | {"cache": cache}
    data = DataPipeline(dataset, num_workers=workers, **settings)
    with h5py.File("data.h5") as held:  # workers inherit it
        torch.testing.assert_close(list(loader := data.loader("train")), expected)
        assert np.array_equal(held["x"], X) and "gather" in loader.explain()
    data.close()


def test_a_chunked_array_reads_like_numpys():
    write()
    column = pickle.loads(pickle.dumps(hdf5.open_column(Path("data.h5"), "x", False)))
    assert isinstance(column, hdf5.Chunked) and column.is_wasteful

    @settings(max_examples=25)
    @given(st.integers(-40, 39) | st.lists(st.integers(-40, 39), min_size=1).map(np.array))
    def check(rows):
        assert np.array_equal(column[rows], X[rows])

    check()


def test_groups_name_the_parts_and_texts_are_labels():
    with h5py.File("data.h5", "w") as file:
        file["version"], file["nothing"] = 3, h5py.Empty("f")
        for part, rows in {"train": slice(30), "test": slice(30, 40)}.items():
            file.create_dataset(f"{part}/x", data=X[rows], chunks=True)
            file[f"{part}/label"] = [["ä", "b", "c"][code] for code in Y[rows]]
    data = DataPipeline({"name": "arrays", "path": "data.h5"}, num_workers=0)
    assert np.array_equal(next(iter(data.loader("test")))["x"], X[30:])
    assert data.info.classes == ["b", "c", "ä"]


def test_values_that_only_the_library_can_give_are_not_mapped():
    with h5py.File("data.h5", "w", userblock_size=512) as file:
        file.create_dataset("unwritten", X.shape, "f4", fillvalue=7)
        (narrow := h5py.h5t.STD_I16LE.copy()).set_precision(12)
        h5py.h5d.create(file.id, b"x", narrow, h5py.h5s.create_simple(X.shape))
        file["x"][:], file["flags"] = -X, X % 2 == 0
    batch = whole({"name": "arrays", "path": "data.h5"})
    assert np.array_equal(batch["x"], -X) and np.array_equal(batch["flags"], X % 2 == 0)
    assert (batch["unwritten"] == 7).all()


def link(file):
    file["far"] = h5py.ExternalLink("other.h5", "x")


def link_through_a_group(file):
    file["far"] = h5py.SoftLink("/gate/x")
    file["gate"] = h5py.ExternalLink("other.h5", "/")


def virtual(file):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("other.h5", "x", X.shape)
    file.create_virtual_dataset("far", layout)


def external(file):
    file.create_dataset("far", data=X, external=[("raw.bin", 0, X.nbytes)])


@pytest.mark.parametrize("add", [link, link_through_a_group, virtual, external])
def test_values_in_other_files_are_refused(add):
    write("other.h5")
    dataset = write()
    with h5py.File("data.h5", "a") as file:
        add(file)
    with pytest.raises(ConfigError, match=r"far in .*could change unnoticed"):
        whole(dataset)
    drop = ["far", "gate"] if add is link_through_a_group else ["far"]
    assert np.array_equal(whole(dataset | {"drop": drop})["x"], X)
    for cell in ("data.h5", Path("data.h5").read_bytes()):
        fields = {"x": {"kind": "array", "key": "far"}}
        with pytest.raises(ConfigError, match="could change unnoticed"):
            whole({"name": "table", "path": pa.table({"x": [cell] * 9}), "fields": fields})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_changes_under_a_run_stops_it(workers):
    loader = DataPipeline(write(), num_workers=workers, on_error="skip").loader("train")
    if workers:  # they open its path again
        os.replace(write("new.h5", -X)["path"], "data.h5")
    else:
        os.utime("data.h5", (0, 0))
    with pytest.raises(StorageError, match="has changed"):
        list(loader)


def test_a_folder_with_other_arrays_passes_over_hdf5():
    os.mkdir("folder")
    write("folder/data.h5")
    assert np.array_equal(whole({"name": "arrays", "path": "folder"})["x"], X)
    np.save("folder/x.npy", -X)
    assert np.array_equal(whole({"name": "arrays", "path": "folder"})["x"], -X)


@pytest.mark.parametrize("name", ["arrays", "image_folder", "audio_folder"])
def test_a_folder_of_videos_is_pointed_to_custom(name):
    os.makedirs("videos/cats")
    Path("videos/cats/1.mp4").write_bytes(b"\0\0\0 ftypisom")
    with pytest.raises(ConfigError, match="dataset=custom"):
        whole({"name": name, "path": "videos"})


@pytest.mark.parametrize(("name", "is_pointed"), [("a.mp4", True), ("a.jpg", False)])
def test_a_damaged_image_is_not_taken_for_another_format(name, is_pointed):
    Path(name).write_bytes(b"\0\0\0 ftypisom")
    with pytest.raises(ConfigError, match="damaged") as caught:
        read_size(name)
    assert ("dataset=custom" in str(caught.value)) == is_pointed


def test_videos_in_tars_are_pointed_to_custom():
    write_tar("a.tar", [(f"{n}.mp4", b"\0\0\0 ftypisom") for n in range(5)])
    notes = DataPipeline({"name": "shards", "path": "a.tar"}).factory().data.notes
    assert any("dataset=custom" in note for note in notes)
