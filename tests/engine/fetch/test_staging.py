import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from tests.support import Apply, Pair, assert_same, text_of


def big(index, dtype=torch.float32):
    return torch.full((3, 96, 96), index).to(dtype)


SAMPLES = {
    "bare": big,
    "tuple": lambda n: (big(n), n, big(-n)),
    "dict": lambda n: {"x": big(n).numpy(), "name": str(n)},
    "named tuple": lambda n: Pair(big(n), n),
    "channels last": lambda n: big(n).permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "bfloat16": lambda n: [big(n, torch.bfloat16).repeat(2, 1, 1)],
    "mixed dtypes": lambda n: big(n, torch.float64 if n % 3 == 1 else torch.float32),
    "array or tensor": lambda n: big(n) if n % 3 else big(n).numpy(),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", SAMPLES)
def test_large_samples_give_torchs_batches(kind, workers):
    dataset = Apply(8, SAMPLES[kind])
    assert_same(
        list(DataLoader(dataset, 3, num_workers=workers)), list(data.DataLoader(dataset, 3))
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_skipped_large_sample_leaves_no_gap(workers):
    dataset = Apply(4, lambda n: None if n == 1 else big(n))
    (batch,) = DataLoader(dataset, 4, num_workers=workers, on_error="skip")
    assert batch[:, 0, 0, 0].tolist() == [0, 2, 3]


def test_a_large_sample_of_another_shape_is_not_broadcast():
    dataset = Apply(2, lambda n: np.ones((1 if n else 2, 20_000)))
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(dataset, 2))
    assert "samples 0, 1" in text_of(caught.value)


def test_whole_numbers_follow_torch():
    for values in ([1, 2], [True, False], [1, 2.5], [2**62, -1]):
        assert_same(list(DataLoader(values, 2)), list(data.DataLoader(values, 2)))
    with torch.device("meta"):
        assert next(iter(DataLoader([1, 2], 2, seed=0))).is_meta


@pytest.mark.parametrize("as_array", [False, True])
def test_a_dataset_may_hand_out_one_large_buffer(as_array):
    buffer = big(0).numpy() if as_array else big(0)

    def overwrite(n):
        buffer[...] = n
        return {"x": buffer, None: n}

    (batch,) = DataLoader(Apply(3, overwrite), 3)
    assert batch["x"][:, 0, 0, 0].tolist() == batch[None].tolist() == [0, 1, 2]


@pytest.mark.parametrize("odd", [{"y": big(1)}, (), [big(1)]])
def test_large_samples_whose_fields_differ_are_named(odd):
    with pytest.raises((KeyError, TypeError, IndexError)) as caught:
        list(DataLoader(Apply(2, lambda n: odd if n else {"x": big(0)}), 2))
    assert "samples 0, 1" in text_of(caught.value)
