import os
import pickle
import tracemalloc
from fractions import Fraction
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from datamod import DataLoader, DataModule
from datamod.config.schema.files.arrays import ArraysOptions
from datamod.datasets.presets.arrays import ArraysPreset
from datamod.datasets.reader import ReadContext
from datamod.errors import ConfigError

X = np.arange(120, dtype=np.float32).reshape(20, 2, 3)
Y = np.arange(20) % 2
TENSORS = {"x": torch.from_numpy(X), "y": torch.from_numpy(Y)}


def read(path, context=None, **keys):
    return ArraysPreset(ArraysOptions(path=path, **keys), context or ReadContext())


def samples(source):
    return source.dataset(source.fit(None))


def named(source, role):
    specs = source.fields(source.fit(None))
    return next((name for name, spec in specs.items() if spec.role == role), None)


def whole(source):
    loader = DataLoader(pickle.loads(pickle.dumps(samples(source))), batch_size=source.size)
    assert "gather" in loader.explain()
    return next(iter(loader))


def folder(name="data", **arrays):
    Path(name).mkdir(parents=True, exist_ok=True)
    for key, array in arrays.items():
        np.save(f"{name}/{key}.npy", array)
    return name


def npz(**arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


SAVERS = {
    "data": lambda path: folder(path, x=X, y=Y),
    "a.npz": lambda path: np.savez(path, data=X, labels=Y),
    "positions.npz": lambda path: np.savez(path, X, Y),
    "packed.npz": lambda path: np.savez_compressed(path, X=X, Y=Y[:, None]),
    "big_endian.npz": lambda path: np.savez(path, x=X.astype(">f4"), y=Y.astype(">i2")),
    "fortran.npz": lambda path: np.savez(path, x=np.asfortranarray(X), y=Y.astype(float)),
    "one_hot.npz": lambda path: np.savez(path, x=X, y=np.eye(2)[Y], seed=3),
    "a.safetensors": lambda path: save_file(TENSORS, path, {"by": "me"}),
    "half.safetensors": lambda path: save_file({k: v.bfloat16() for k, v in TENSORS.items()}, path),
    "dict.pt": lambda path: torch.save({**TENSORS, "epoch": 3, "note": "hi"}, path),
    "tuple.PT": lambda path: torch.save(tuple(TENSORS.values()), path),
    "old.pth": lambda path: torch.save(TENSORS, path, _use_new_zipfile_serialization=False),
}


def test_the_old_format_is_read_if_torch_can_do_so_safely():
    SAVERS["old.pth"]("old.pth")
    try:
        expected = torch.load("old.pth", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(ConfigError, match=r"format from before torch 1\.6.*\n.*convert it"):
            read("old.pth")
    else:
        torch.testing.assert_close(whole(read("old.pth")), expected)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("path", [path for path in SAVERS if path != "old.pth"])
def test_every_format_gives_the_same_batch(path, cache):
    SAVERS[path](path)
    batch = whole(source := read(path, cache=cache))
    assert len(batch) == 2 and source.labels.classes == [0, 1]
    assert np.array_equal(batch[named(source, "input")].float(), X)
    assert torch.equal(batch[named(source, "target")], TENSORS["y"])


@settings(max_examples=25)
@given(
    st.sampled_from("? u1 u2 u4 i1 i2 i8 f2 f4 f8 g c8".split()),
    st.sampled_from("<>"),
    st.sampled_from("CF"),
    st.sampled_from([(5,), (5, 1), (5, 2, 3)]),
)
def test_values_survive_any_dtype_and_order(dtype, endian, order, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(endian + dtype, order=order)
    np.save("a.npy", array)
    source = read("a.npy")
    assert np.array_equal(whole(source)["a"], array)
    assert np.array_equal(samples(source)[3]["a"], array[3])


def test_a_mapping_names_the_fields():
    folder(a=X, b=Y)
    data = DataModule({"name": "arrays", "path": {"x": "data/a.npy", "y": "data/b.npy"}})
    assert set(next(iter(data.train_dataloader()))) == {"x", "y"} and data.info.num_classes == 2


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_a_large_file_is_neither_read_nor_pickled(dtype):
    folder(y=np.arange(1000) % 2)
    np.lib.format.open_memmap("data/x.npy", "w+", dtype, (1000, 100_000))
    tracemalloc.start()
    source = read("data")
    sent = pickle.dumps((source, samples(source)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sent) < 50_000 and peak < 5_000_000


@pytest.mark.parametrize("layout", ["keys", "files", "folders", "nested"])
def test_named_parts_are_kept(layout):
    train, test = {"x": X[:15], "y": Y[:15]}, {"x": X[15:].astype("f8"), "y": Y[15:]}
    path = folder()
    if layout == "keys":
        path = npz(x_test=test["x"], y_test=test["y"], x_train=train["x"], y_train=train["y"])
    elif layout == "files":
        np.savez("data/train.npz", **train), np.savez("data/test.npz", **test)
    elif layout == "folders":
        folder("data/Training", **train), folder("data/test", **test)
    else:
        parts = {"train": train, "test": test}
        pairs = {part: tuple(map(torch.tensor, each.values())) for part, each in parts.items()}
        torch.save(pairs, path := "data.pt")
    source = read(path)
    assert [len(rows) for rows in source.parts.values()] == [15, 0, 5]
    assert np.array_equal(whole(source)[named(source, "input")], X)
    assert DataModule({"name": "arrays", "path": path}).indices("test").tolist()[0] == 15


def test_rows_without_a_label_are_listed():
    source = read(npz(x_train=X[:3], y_train=[0, np.nan, 1], x_test=X[3:5]))
    assert source.labels.missing.tolist() == [1, 3, 4]
    assert np.isnan(source.column("split.by", "y")).tolist() == [False, True, False, True, True]


def test_texts_and_dates_are_columns_but_not_fields():
    days = np.arange("2024-01-01", "2024-01-21", dtype="M8[D]")[::-1]
    path = npz(x=X, y=np.array([b"cat", b"dog"])[Y], who=np.array(list("abcd") * 5), day=days)
    source = read(path)
    assert set(whole(source)) == {"x", "y"} and source.labels.classes == ["cat", "dog"]
    assert source.readable(1) == {"y": "dog", "who": "b", "day": "2024-01-19"}
    split = {"name": "time", "by": "day", "val": 2}
    assert DataModule({"name": "arrays", "path": path}, split=split).indices("val").tolist() == [
        0,
        1,
    ]


def test_wide_labels_stay_in_their_file():
    source = read(npz(x=X, mask=X > 9), label="mask")
    assert source.labels is None and np.array_equal(whole(source)["mask"], X > 9)


def test_a_checkpoint_decides_the_classes_and_needs_no_label():
    def trained_on(labels):
        source = read(folder(x=X, kind=labels), label="kind")
        return ReadContext(source.fit(None), source.labels.classes)

    source = read(npz(x=X, kind=Y + 1), trained_on(np.arange(20) % 3))
    assert source.labels.values.tolist() == (Y + 1).tolist()
    assert read(npz(x=X, kind=Y), trained_on(np.arange(20) / 7)).labels.classes is None
    assert named(read(npz(x=X), trained_on(Y), label="kind"), "target") is None


@pytest.mark.parametrize(
    ("arrays", "keys", "message"),
    [
        ({"x": X, "y": Y[:9]}, {}, "x has 20, y has 9"),
        ({"x": X, "y": np.array([{}] * 20)}, {}, r"y in data.npz holds pickled.*\n.*astype"),
        ({"x": np.zeros(3, "i4,f4")}, {}, "array of records"),
        ({"x": 3}, {}, "no array with rows"),
        ({"x": X[:0]}, {}, "no array with rows"),
        ({"a": X, "b": X}, {}, "dataset.input"),
        ({"x": X, "labels": Y}, {"label": "lables"}, "Did you mean labels"),
        ({"x": X, "y": Y}, {"input": "y", "label": "y"}, "is the label"),
        ({"x": X, "y": Y.astype("M8[D]")}, {}, "holds datetime64"),
        ({"x_train": X, "x_test": X[:, :1]}, {}, r"\(2, 3\) in train.*\(1, 3\) in test"),
        ({"x_train": X, "w_train": Y, "x_test": X}, {}, "test part has no array for w"),
        ({"x": X, "id": np.full(20, 2**63, np.uint64)}, {}, "too large"),
    ],
)
def test_unusable_arrays_are_refused(arrays, keys, message):
    with pytest.raises(ConfigError, match=message):
        samples(read(npz(**arrays), **keys))


def test_dropped_arrays_are_not_opened():
    path = npz(x=X, y=Y, names=["a", "b"], settings=np.array([{}]))
    assert set(whole(read(path, drop=["names", "settings"]))) == {"x", "y"}
    use = read(path, drop=["names", "settings"]).column_use({})
    assert use == (["x"], ["y"], ["names", "settings"])


@pytest.mark.parametrize("keep", [0, 5, 0.5, 0.99])
@pytest.mark.parametrize("path", ["data", "a.npz", "a.safetensors", "dict.pt", "old.pth"])
def test_a_cut_file_is_named(path, keep):
    SAVERS[path](path)
    content = (file := Path("data/x.npy" if path == "data" else path)).read_bytes()
    file.write_bytes(content[: int(keep * len(content)) if keep < 1 else keep])
    with pytest.raises(ConfigError, match=f"Cannot read .*{file.name}"):
        read(path)


def test_a_damaged_header_is_named():
    np.save("a.npy", X)
    Path("a.npy").write_bytes(Path("a.npy").read_bytes().replace(b"}", b"(", 1))
    with pytest.raises(ConfigError, match=r"Cannot read a\.npy"):
        read("a.npy")


def test_arrays_saved_one_after_another_are_not_half_read():
    with open("a.npy", "wb") as file:
        np.save(file, X), np.save(file, X)
    with pytest.raises(ConfigError, match="follows its first array"):
        read("a.npy")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": Fraction(1, 2)}, "pickled fractions.Fraction"),
        ({"x": torch.eye(3).to_sparse()}, "dense tensor"),
        (list(TENSORS["x"]), "torch.stack"),
        (list(zip(*TENSORS.values())), "torch.stack"),
    ],
)
def test_a_torch_file_must_hold_plain_tensors(content, message):
    torch.save(content, "a.pt")
    with pytest.raises(ConfigError, match=message):
        read("a.pt")


def test_a_torch_file_that_was_zipped_again_is_read():
    torch.save(TENSORS, "a.pt")
    with ZipFile("a.pt") as old, ZipFile("b.pt", "w", ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert np.array_equal(whole(read("b.pt"))["x"], X)


def test_more_rows_than_memory_can_number_are_refused():
    np.save("x.npy", np.empty((10**13, 0)))
    torch.save(torch.zeros(1, 2).expand(10**13, 2), "x.pt")
    for path in ("x.npy", "x.pt"):
        with pytest.raises(ConfigError, match=r"10,000,000,000,000 rows of x would take .* GiB"):
            read(path)


def test_a_packed_array_larger_than_memory_is_refused(monkeypatch):
    np.savez_compressed("a.npz", x=np.zeros((10, 1000)))
    monkeypatch.setattr(os, "sysconf", lambda name: 100, raising=False)
    with pytest.raises(ConfigError, match=r"x in a.npz would take.*\nUnzip"):
        read("a.npz")


MAPPED = {
    "x.npy": lambda path, x: np.save(path, x),
    "big_endian.npy": lambda path, x: np.save(path, x.astype(">f4")),
    "x.npz": lambda path, x: np.savez(path, x=x),
    "x.pt": lambda path, x: torch.save(torch.from_numpy(x), path),
    "half.pt": lambda path, x: torch.save(torch.from_numpy(x).bfloat16(), path),
    "half.safetensors": lambda path, x: Path(path).write_bytes(
        save({"x": torch.from_numpy(x).bfloat16()})
    ),
}


@pytest.mark.parametrize("rows", [4000, 10])
@pytest.mark.parametrize("how", [{}, {"collate": list}, {"collate": list, "on_error": "skip"}])
@pytest.mark.parametrize("path", MAPPED)
def test_a_file_that_is_saved_again_under_a_run_stops_it_at_the_next_batch(path, how, rows):
    MAPPED[path](path, np.zeros((4000, 8), np.float32))
    os.utime(path, (0, 0))
    data = DataModule({"name": "arrays", "path": path}, batch_size=4, num_workers=0, **how)
    batches = iter(data.train_dataloader())
    next(batches)
    MAPPED[path](path, np.ones((rows, 8), np.float32))
    with pytest.raises(ConfigError, match=f"{path} has changed since"):
        next(batches)


def test_a_file_that_is_replaced_under_a_run_is_read_as_it_was():
    np.save("x.npy", np.zeros((40, 8), np.float32))
    loader = DataLoader(samples(read("x.npy")), batch_size=4)
    np.save("new.npy", np.ones((10, 8), np.float32))
    os.replace("new.npy", "x.npy")
    assert [float(batch["x"].sum()) for batch in loader] == [0] * 10


def test_the_samples_keep_the_order_of_the_file_and_the_input_its_role():
    source = read(npz(id=np.arange(20), y=Y, x=X))
    assert list(whole(source)) == ["id", "y", "x"] and named(source, "input") == "x"


def test_several_quantities_are_one_label():
    source = read(npz(x=X, y=X[:, 0].astype(float)))
    assert source.labels.classes is None
    torch.testing.assert_close(whole(source)["y"], torch.from_numpy(X[:, 0]))


def test_any_field_can_be_declared_on_arrays():
    parts = {"x": X, "y": Y, "age": np.arange(20.0), "who": np.array(list("abcd") * 5)}
    cuts = {"train": slice(15), "test": slice(15, None)}
    path = npz(**{f"{n}_{part}": a[cut] for n, a in parts.items() for part, cut in cuts.items()})
    fields = {"scan": {"kind": "array", "column": "x", "dtype": "uint8"}, "y": "label"}
    fields["patient"] = {"kind": "features", "columns": ["age", "who"]}
    data = DataModule({"name": "arrays", "path": path, "fields": fields, "keep": "who"})
    (batch,) = data.test_dataloader()
    assert list(batch) == ["scan", "y", "patient", "who"] and batch["who"] == list("dabcd")
    torch.testing.assert_close(batch["scan"], torch.from_numpy(X[15:]).byte())
    assert batch["y"].tolist() == Y[15:].tolist() and batch["patient"]["numeric"].shape == (5, 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"dtype": "uint8"}, "300.0 is too large"), ({"key": "a"}, r"fields\.x\.key has no effect")],
)
def test_keys_that_do_not_suit_a_stored_array_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        samples(read(npz(x=np.full((20, 2), 300.0)), fields={"x": {"kind": "array", **keys}}))


@pytest.mark.parametrize("declares", [False, True])
def test_files_to_predict_on_may_lack_a_wide_label(declares):
    fields = {"x": "array", "mask": {"kind": "array", "target": True}}
    keys = {"fields": fields} if declares else {"label": "mask"}
    context = ReadContext(read(npz(x=X, mask=X > 9), **keys).fit(None), predicts=True)
    assert named(read("data.npz", context, **keys), "target") == "mask"
    assert list(whole(read(npz(x=X), context, **keys))) == ["x"]
    with pytest.raises(ConfigError, match=r"trained on float32 of shape \(2, 3\)"):
        read(npz(x=X[:, 0]), context, **keys)
