import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import data

from datamod import DataLoader
from datamod.compat.torch import COLLATE_REGISTRY
from tests.support import Apply, Pair, assert_same, text_of


def big(index, dtype=torch.float32):
    return torch.full((3, 96, 96), index).to(dtype)


SAMPLES = {
    "bare": big,
    "tuple": lambda n: (big(n), n, big(-n)),
    "dict": lambda n: {"x": big(n).numpy(), "name": str(n)},
    "named tuple": lambda n: Pair(big(n), n),
    "channels last": lambda n: big(n).permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "channels last, 4-D": lambda n: big(n)[None].contiguous(memory_format=torch.channels_last),
    "strided": lambda n: (torch.arange(40_000.0) + n)[::2],
    "conjugate": lambda n: (big(n) * 1j).conj(),
    "for several threads": lambda n: (big(n).repeat(2, 1, 1), n),
    "tuple or list": lambda n: (tuple, list)[n % 2]([big(n), n]),
    "one field differs": lambda n: {"x": big(n), "y": big(n, torch.int32 if n else torch.int64)},
    "bfloat16": lambda n: [big(n, torch.bfloat16).repeat(2, 1, 1)],
    "mixed dtypes": lambda n: big(n, torch.float64 if n % 3 == 1 else torch.float32),
    "array or tensor": lambda n: big(n) if n % 3 else big(n).numpy(),
}


@pytest.mark.slow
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


def test_a_large_batch_keeps_the_gradient_of_a_later_sample():
    weight = torch.ones(2**17, requires_grad=True)
    (batch,) = DataLoader([torch.zeros(2**17), weight], 2)
    batch.sum().backward()
    assert batch[:, 0].tolist() == [0, 1] and (weight.grad == 1).all()


def test_a_large_sample_keeps_a_pending_negation():
    negated = torch.complex(big(0), big(2)).conj().imag.as_strided([20_000], [1])
    assert negated.is_neg() and negated.is_contiguous()
    for samples in ([negated] * 2, [torch.ones(20_000), negated]):
        assert_same(list(DataLoader(samples, 2)), list(data.DataLoader(samples, 2)))


def test_a_large_sample_may_be_zeros_that_have_no_memory():
    ones = torch.ones(40_000, requires_grad=True)
    (zeros,) = torch.autograd.grad(ones.sgn().sum(), ones)
    assert not zeros.data_ptr()
    (batch,) = DataLoader([ones.detach(), zeros], 2)
    assert batch.sum(1).tolist() == [40_000, 0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_large_samples_keep_their_forward_mode_tangents():
    with forward_ad.dual_level():
        (batch,) = DataLoader(Apply(2, lambda n: forward_ad.make_dual(big(0), big(n + 1))), 2)
        assert forward_ad.unpack_dual(batch).tangent[:, 0, 0, 0].tolist() == [1, 2]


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


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_every_batch_is_safe_from_a_shared_buffer_whatever_came_before(on_error):
    buffer, doubles = big(0), big(0, torch.float64)
    forms = [buffer[:1, :1], buffer, buffer.permute(2, 0, 1)]
    samples = [form for form in forms for _ in range(3)] + [buffer, doubles, doubles]
    loader = DataLoader(Apply(12, lambda n: (samples[n].fill_(n), n)), 3, on_error=on_error)
    for images, rows in list(loader)[1:]:
        assert images[:, 0, 0, 0].tolist() == rows.tolist()


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_registered_collate_for_records_gets_the_samples_as_they_were(kind, monkeypatch):
    monkeypatch.setitem(COLLATE_REGISTRY, kind, lambda samples, **_: [x.sum() for x, _ in samples])
    dataset = Apply(3, lambda n: kind([big(n), n]))
    assert_same(list(DataLoader(dataset, 3)), list(data.DataLoader(dataset, 3)))


@pytest.mark.parametrize("odd", [{"y": big(1)}, (), [big(1)]])
def test_large_samples_whose_fields_differ_are_named(odd):
    with pytest.raises((KeyError, TypeError, IndexError)) as caught:
        list(DataLoader(Apply(2, lambda n: odd if n else {"x": big(0)}), 2))
    assert "samples 0, 1" in text_of(caught.value)
