import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from datamod import DataLoader, DataPipeline
from datamod.collate import Pad
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset, Ragged
from tests.support import assert_same


@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    axis=st.integers(-3, 2),
    side=st.sampled_from(["left", "right"]),
    limit=st.sampled_from([None, 3]),
    form=st.sampled_from([torch.clone, torch.Tensor.numpy, torch.Tensor.tolist]),
)
def test_any_axis_is_padded_as_torch_pads_the_first(lengths, axis, side, limit, form):
    rows = [torch.randn(length, 2, 3) for length in lengths]
    samples = [{"x": form(row.movedim(0, axis)), "y": 1} for row in rows]
    batch = Pad(side, 7, axis=axis, max_length=limit, mask=True, lengths=True)(samples)["x"]
    expected = pad_sequence([row[:limit] for row in rows], True, 7, side)
    assert torch.equal(batch.values, expected.movedim(1, axis % 3 + 1))
    assert batch.values.is_contiguous() and torch.equal(batch.mask, expected[..., 0, 0] != 7)
    assert batch.lengths.tolist() == [len(row[:limit]) for row in rows]


@pytest.mark.parametrize("axis", [-1, {"mel": 1}])
def test_gathered_fields_are_padded_like_samples(axis):
    dataset = ArrayDataset(mel=torch.randn(3, 4, 5), ids=Ragged([[1], [2, 3], [4]]), y=np.arange(3))
    pad = Pad(axis=axis, multiple_of=3)
    (batch,) = DataLoader(dataset, 3, collate_fn=pad)
    assert batch["mel"].shape == (3, 4, 6) and batch["ids"].shape == (3, 3)
    assert_same(batch, pad([dataset[row] for row in range(3)]))


@pytest.mark.parametrize("collate", [{"name": "pad", "axis": -1}, Pad(axis={0: 1})])
def test_a_budget_and_the_shapes_follow_the_axis(collate):
    dataset = [(torch.ones(80, 1 + row % 10), row % 2) for row in range(40)]
    data = DataPipeline(dataset, collate=collate, batch_sampler={"max_tokens": 20})
    assert max(len(x) * x.shape[2] for x, _ in data.loader("train")) == 20
    assert data.info.input_shape == (80, None)


def test_a_wrong_axis_is_named():
    samples = [{"x": torch.ones(2, n)} for n in (3, 4)]
    with pytest.raises(ConfigError, match="axis=2 does not exist"):
        Pad(axis=2)(samples)
    with pytest.raises(RuntimeError, match="another `axis`"):
        Pad()(samples)
    with pytest.raises(ConfigError, match="Did you mean x"):
        Pad(axis={"xx": 1})([{"x": [1]}])
