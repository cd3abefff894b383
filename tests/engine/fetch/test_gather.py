import cProfile
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from datamod import DataLoader, collate
from datamod.sources import ArrayDataset, Ragged
from tests.support import assert_same, text_of

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 int64 float16 float32 float64 complex64".split()


@st.composite
def columns(draw):
    """A function from a row count to a column."""
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.sampled_from([(), (1,), (3,), (2, 3), (0,)]))
    form = draw(
        st.sampled_from(
            [
                lambda a: a,
                np.asfortranarray,
                lambda a: a.repeat(2, axis=0)[::2],
                torch.from_numpy,
                lambda a: torch.from_numpy(a.repeat(2, axis=0))[::2],
                lambda a: torch.from_numpy(a.real.astype("f")).bfloat16(),
            ]
        )
    )
    return lambda n: form(np.random.default_rng(n).integers(0, 99, (n, *shape)).astype(dtype))


def ragged(n):
    return Ragged([np.arange(row % 4) + n for row in range(n)])


def nest(inner):
    return st.one_of(
        st.builds(lambda a, b: lambda n: data.StackDataset(a(n), b(n)), inner, inner),
        st.builds(lambda a, b: lambda n: data.StackDataset(x=a(n), y=b(n)), inner, inner),
        st.builds(lambda a: lambda n: data.Subset(a(n + 2), [*range(n - 1), -1][::-1]), inner),
        st.builds(lambda a: lambda n: data.Subset(a(2 * n), range(0, 2 * n, 2)), inner),
        st.builds(
            lambda a: lambda n: data.ConcatDataset([a(1), a(n - 1)]) if n > 1 else a(n), inner
        ),
    )


def datasets(leaves):
    tables = st.one_of(
        leaves,
        st.builds(lambda a, b: lambda n: ArrayDataset(a(n), b(n)), leaves, leaves),
        st.builds(lambda a, b: lambda n: ArrayDataset(x=a(n), y=b(n)), leaves, leaves),
        st.just(lambda n: data.TensorDataset(torch.arange(n), torch.eye(n + 3)[:n, :3])),
    )
    return st.recursive(tables, nest, max_leaves=3)


def gathers_like_torch(dataset, size, collate_fn=None):
    order = [*np.random.default_rng(0).permutation(len(dataset)).tolist(), -1]
    loader = DataLoader(dataset, size, sampler=order, collate_fn=collate_fn)
    assert loader.explain().startswith("reading: gather")
    gather = iter(
        loader
    )._executor._fetcher.gather  # directly, so that no fallback can hide a fault
    batches = [gather(np.array(rows)) for rows in loader.batch_sampler]
    assert_same(batches, list(data.DataLoader(dataset, size, sampler=order, collate_fn=collate_fn)))


@pytest.mark.slow
@settings(max_examples=300)
@given(datasets(columns()), st.integers(1, 9), st.integers(1, 5))
def test_gathered_batches_are_torchs(make, rows, size):
    gathers_like_torch(make(rows), size)


@settings(max_examples=150)
@given(
    datasets(columns() | st.just(ragged)),
    st.integers(1, 9),
    st.sampled_from(
        [
            collate.Pad(),
            collate.Pad("left", 1, shared=True, mask=True, lengths=True),
            collate.Pad(max_length=2),
            collate.Pack(),
        ]
    ),
)
@pytest.mark.slow
def test_gathered_padding_is_that_of_the_samples(make, rows, pad):
    gathers_like_torch(make(rows), 3, pad)


def test_no_python_runs_for_each_row():
    dataset = data.TensorDataset(torch.rand(50_000, 16), torch.arange(50_000))
    torch.manual_seed(0)
    expected = list(data.DataLoader(dataset, 256, shuffle=True))
    torch.manual_seed(0)
    with cProfile.Profile() as profile:
        batches = list(DataLoader(dataset, 256, shuffle=True))
    assert_same(batches, expected)
    assert sum(entry.callcount for entry in profile.getstats()) < len(dataset) / 2


@pytest.mark.parametrize("workers", [0, 2])
def test_memmaps_are_gathered(tmp_path, workers):
    values = np.arange(40 * 3000, dtype=np.float32).reshape(40, 3000)
    np.save(tmp_path / "x.npy", values)
    loader = DataLoader(np.load(tmp_path / "x.npy", mmap_mode="r"), 8, num_workers=workers)
    assert "gather" in loader.explain() and ("memory-mapped" in loader.explain()) == bool(workers)
    assert_same(torch.cat([batch.add_(0) for batch in loader]), torch.from_numpy(values))


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] * 2,)


class DoubledInBulk(data.Subset):
    def __getitems__(self, indices):
        return [self[index] * 2 for index in indices]


@pytest.mark.parametrize(
    ("dataset", "collate_fn"),
    [
        (Doubled(torch.arange(4)), None),
        (data.Subset(Doubled(torch.arange(4)), [1, 2]), None),
        (DoubledInBulk(torch.arange(4), [1, 2]), None),
        (torch.arange(4), sum),
        (torch.ones(4, requires_grad=True), None),
        (np.array(["a", "b"]), None),
        (data.ConcatDataset([torch.ones(1), torch.ones(3, dtype=torch.float64)]), None),
    ],
)
def test_users_code_and_odd_columns_are_never_bypassed(dataset, collate_fn):
    ours, theirs = (
        kind(dataset, 2, collate_fn=collate_fn) for kind in (DataLoader, data.DataLoader)
    )
    assert "sample by sample, because" in ours.explain()
    assert_same(list(ours), list(theirs))


def test_a_worker_init_fn_still_runs(tmp_path):
    loader = DataLoader(
        torch.arange(4), num_workers=2, worker_init_fn=lambda n: (tmp_path / str(n)).touch()
    )
    assert len(list(loader)) == 4 and {path.name for path in tmp_path.iterdir()} == {"0", "1"}


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1, "backend": "process"}])
def test_a_batch_owns_its_memory(arguments):
    x = torch.zeros(64, 2048)
    batches = list(DataLoader(data.TensorDataset(x, x), 4, **arguments))
    batches[0][0].add_(1)
    assert not x.any() and not batches[0][1].any() and not batches[1][0].any()
    torch.save(batches[0][0], saved := io.BytesIO())
    assert saved.tell() < batches[0][0].nbytes + 4096


def test_changed_arrays_are_seen_in_the_next_epoch():
    dataset = data.TensorDataset(torch.zeros(2))
    loader = DataLoader(dataset, 2)
    list(loader)
    dataset.tensors = (torch.ones(3),)
    assert [batch[0].tolist() for batch in loader] == [[1, 1], [1]]


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1, "backend": "process"}])
def test_an_index_out_of_range_is_named(arguments):
    with pytest.raises(IndexError) as caught:
        list(DataLoader(torch.ones(4, 5000), 2, sampler=[0, 77], **arguments))
    assert "sample 77" in text_of(caught.value)


def test_tensors_may_move_or_be_replaced_during_an_epoch():
    x = torch.arange(2000.0).view(-1, 10).clone()
    dataset = data.TensorDataset(x)
    subset = data.Subset(dataset, range(200))
    batches = iter(DataLoader(subset, 2))
    next(batches)
    x.share_memory_()
    litter = [torch.full((200, 10), -1.0) for _ in range(8)]
    assert next(batches)[0][:, 0].tolist() == [20, 30] and litter
    dataset.tensors = (-x,)
    assert next(batches)[0][:, 0].tolist() == [-40, -50]
    subset.indices = [1] * 200
    assert next(batches)[0][:, 0].tolist() == [-10, -10]
    dataset.tensors[0].resize_(9999)


def test_a_patched_class_is_not_bypassed(monkeypatch):
    monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda self, index: 7)
    assert next(iter(DataLoader(data.TensorDataset(torch.ones(1))))).tolist() == [7]


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=30),
    size=st.integers(1, 5),
    dtype=st.sampled_from([np.int64, np.float32, np.uint16]),
    pad=st.builds(
        collate.Pad,
        side=st.sampled_from(["left", "right"]),
        value=st.sampled_from([0, 7, {"ids": 3}]),
        multiple_of=st.integers(1, 4),
        max_length=st.none() | st.integers(1, 8),
        mask=st.booleans(),
        lengths=st.booleans(),
    ),
)
def test_padding_from_the_buffer_shows_nothing_of_the_neighbours(lengths, size, dtype, pad):
    ids = Ragged.from_flat(np.arange(10, 10 + sum(lengths)).astype(dtype), lengths)
    dataset = data.Subset(ArrayDataset(ids=ids, row=np.arange(len(ids))), range(len(ids))[::-1])
    ours, theirs = (kind(dataset, size, collate_fn=pad) for kind in (DataLoader, data.DataLoader))
    assert_same(list(ours), list(theirs))
    assert all(torch.as_tensor(b["ids"][0]).is_contiguous() for b in ours)


def test_gathering_inline_for_workers_draws_the_order_at_iter_as_torch_does():
    def passes(kind):
        torch.manual_seed(0)
        return list(zip(*[kind(torch.arange(12), 4, True, num_workers=1) for _ in range(2)]))

    assert_same(passes(DataLoader), passes(data.DataLoader))
