import copy
from collections import OrderedDict, UserDict, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from datamod import DataLoader, collate
from datamod.collate import AsList, Pack, Pad
from datamod.errors import ConfigError
from tests.support import Pair, Record, assert_same

LEAVES = [
    int,
    float,
    bool,
    str,
    lambda n: b"x" * n,
    np.float32,
    np.uint8,
    np.bool_,
    np.array,
    lambda n: np.full((2, 3), n, np.int16).T,
    lambda n: np.full((2, 0), n, np.float32),
    lambda n: np.full(2, n, np.float32 if n % 2 else np.int64),
    lambda n: torch.full((3,), n, dtype=torch.bfloat16),
    torch.tensor,
    lambda n: range(n, n + 2),
]
CONTAINERS = [
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    Pair,
    lambda a, b: deque([a, b]),
    lambda a, b: {"a": a, 7: b},
    lambda a, b: OrderedDict(b=b, a=a),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: MappingProxyType({"a": a, "b": b}),
]
makers = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda wrap, a, b: lambda n: wrap(a(n), b(n)), st.sampled_from(CONTAINERS), inner, inner
    ),
    max_leaves=5,
)


@given(makers, st.integers(1, 4), st.sampled_from([collate.default, collate.auto]))
def test_default_and_auto_give_torchs_results(make, count, ours):
    samples = [make(n) for n in range(count)]
    found, expected = ours(samples), default_collate(samples)
    assert repr(found) == repr(expected) and type(found) is type(expected)


@pytest.mark.parametrize(
    "samples",
    [
        [None, None],
        [Record(1), Record(2)],
        [torch.ones(1), torch.ones(2)],
        [np.ones(1), np.ones(2)],
        [[1], [1, 2]],
        [{"a": 1}, {"b": 1}],
        [np.array(["a"])],
        [torch.eye(2).to_sparse()],
        [2**70, 1],
        [torch.ones(1), None],
    ],
)
def test_default_fails_with_torchs_exception_type(samples):
    with pytest.raises(Exception) as theirs:
        default_collate(samples)
    with pytest.raises(theirs.type):
        collate.default(samples)


def test_types_registered_with_torch_are_obeyed(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, Record, lambda batch, **_: len(batch))
    assert collate.default([{"r": Record(1)}] * 3) == {"r": 3}
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: "mine")
    assert list(DataLoader(torch.ones(2, 2), 2)) == ["mine"]


def test_auto_batches_dataclasses_namedtuples_and_none():
    batch = collate.auto([Record(torch.ones(1)), Record(torch.zeros(1))])
    assert_same(batch, Record(torch.tensor([[1.0], [0.0]]), None))
    assert_same(collate.auto([Pair(1, None)] * 2), Pair(torch.tensor([1, 1]), None))
    with pytest.raises(TypeError, match=r"field 'y'.*None in some"):
        collate.auto([Record(1, 1), Record(1)])


def test_lists_can_be_kept_and_differing_keys_are_refused():
    samples = [{"tags": ["a", "b"], "n": 1}, {"tags": ["c"], "n": 2}]
    assert_same(AsList("tags")(samples), {"tags": [["a", "b"], ["c"]], "n": torch.tensor([1, 2])})
    assert AsList()([(1, {"b": 2}), (3, {"b": 4})]) == ([1, 3], [{"b": 2}, {"b": 4}])
    for pair in ([{"a": 1}, {"a": 1, "b": 2}], [{"a": 1, "b": 2}, {"a": 1}]):
        with pytest.raises(KeyError, match="'b'"):
            collate.auto(pair)
    with pytest.raises(ConfigError, match="Did you mean tags"):
        AsList("tag")([{"tags": 1}])


def test_padding_on_and_off():
    samples = [{"ids": torch.tensor([1, 2])}, {"ids": torch.tensor([3, 4, 5])}]
    ids = Pad(value=-1, lengths=True)(samples)["ids"]
    assert (ids.values.tolist(), ids.lengths.tolist()) == ([[1, 2, -1], [3, 4, 5]], [2, 3])
    with pytest.raises(RuntimeError, match=r"(?s)field 'ids'.*collate=pad"):
        collate.default(samples)


def test_left_shared_padding():
    x, y = [[3], [1, 2], [5, 6, 7], [9]], [[6], [4, 5], [7, 8, 9], [10]]
    (batch,) = DataLoader(list(zip(x, y)), 4, collate_fn=Pad(side="left", shared=True))
    assert_same(batch[0], torch.tensor([[0, 0, 3], [0, 1, 2], [5, 6, 7], [0, 0, 9]]))
    assert_same(batch[1], torch.tensor([[0, 0, 6], [0, 4, 5], [7, 8, 9], [0, 0, 10]]))


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=9), min_size=1, max_size=5).filter(any),
    st.sampled_from([list, np.array, torch.tensor]),
    st.sampled_from(["left", "right"]),
    st.integers(1, 4),
    st.none() | st.integers(1, 8),
)
def test_pad_agrees_with_pad_sequence(rows, kind, side, multiple, limit):
    pad = Pad(side, -1, multiple_of=multiple, max_length=limit, mask=True, lengths=True)
    values, mask, lengths = pad([kind(row) for row in rows])
    cut = [torch.tensor(row[:limit], dtype=torch.long) for row in rows]
    width = min(-(-max(map(len, cut)) // multiple) * multiple, limit or 99)
    ruler = torch.zeros(width, dtype=torch.long)
    assert_same(values, pad_sequence([*cut, ruler], True, -1, side)[:-1])
    assert_same(mask, values != -1)
    assert lengths.tolist() == list(map(len, cut))


@pytest.mark.parametrize(
    "wrap", [lambda x, y: (x, y), lambda x, y: [x, y], Pair, Record, lambda x, y: {"x": x, "y": y}]
)
def test_pad_keeps_the_container_and_stacks_scalars(wrap):
    samples = [wrap([1.5], 0), wrap([2.0, 3.0], 1)]
    before = copy.deepcopy(samples)
    assert_same(Pad()(samples), wrap(torch.tensor([[1.5, 0], [2, 3]]), torch.tensor([0, 1])))
    assert samples == before


def test_pad_takes_chosen_fields_values_for_each_and_trailing_axes():
    def sample(n):
        frames = torch.ones(n, 2, dtype=torch.bfloat16)
        return {
            "image": np.ones((3, 2)),
            "in": {"frames": frames},
            "labels": [7] * n,
            "words": ["a"] * n,
        }

    pad = Pad(value={"labels": -100}, multiple_of=4, fields=["in.frames", "labels"])
    batch = pad([sample(1), sample(2)])
    assert batch["image"].shape == (2, 3, 2) and batch["words"] == [["a"], ["a", "a"]]
    assert batch["in"]["frames"].shape == (2, 4, 2) and batch["in"]["frames"].sum() == 6
    assert batch["labels"].tolist() == [[7, -100, -100, -100], [7, 7, -100, -100]]


def test_shared_gives_fields_one_width():
    assert [each.shape for each in Pad(shared=True)([([1], [1, 2, 3])])] == [(1, 3), (1, 3)]


def test_pad_refuses_what_it_would_get_wrong():
    with pytest.raises(ConfigError, match=r"-100 does not fit.*uint8"):
        Pad(value=-100)([np.ones(1, np.uint8)])
    with pytest.raises(ConfigError, match=r"0\.5 does not fit"):
        Pad(value=0.5)([[1]])
    with pytest.raises(RuntimeError, match="field 'image'"):
        Pad()([{"image": torch.ones(3, 4)}, {"image": torch.ones(3, 5)}])
    with pytest.raises(ConfigError, match="left or right"):
        Pad("top")


def test_pack_gives_offsets_and_position_ids():
    packed, labels = Pack(max_length=3)([([4, 5], 0), ([], 1), ([6, 7, 8, 9], 2)])
    assert packed.values.tolist() == [4, 5, 6, 7, 8] and packed.max_length == 3
    assert_same(packed.offsets, torch.tensor([0, 2, 2, 5], dtype=torch.int32))
    assert packed.position_ids.tolist() == [0, 1, 0, 1, 2] and labels.tolist() == [0, 1, 2]
