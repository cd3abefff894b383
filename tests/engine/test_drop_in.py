"""What programs written for torch's loader rely on, beyond its batches."""

import re
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader, samplers
from datamod.errors import ConfigError
from tests.support import Apply, Stream, flat, lists

BAD_ARGUMENTS = [
    ({"num_workers": -1}, "num_workers option should be non-negative"),
    ({"timeout": -1}, "timeout option should be non-negative"),
    ({"timeout": 1}, "requires timeout == 0"),
    ({"prefetch_factor": 2}, "prefetch_factor option could only be specified in multiprocessing"),
    ({"prefetch_factor": -1, "num_workers": 1}, "prefetch_factor option should be non-negative"),
    ({"prefetch_factor": 0, "num_workers": 1}, "prefetch_factor must be greater than 0"),
    ({"persistent_workers": True}, "persistent_workers option needs num_workers > 0"),
    ({"multiprocessing_context": "fork"}, "can only be used with multi-process loading"),
    ({"sampler": [0], "shuffle": True}, "sampler option is mutually exclusive with shuffle"),
    ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler option is mutually exclusive with"),
    ({"batch_size": None, "drop_last": True}, "batch_size=None option disables auto-batching"),
    ({"batch_size": 0}, "batch_size should be a positive integer value, but got batch_size=0"),
    ({"drop_last": 1}, "drop_last should be a boolean value, but got drop_last=1"),
    ({"dataset": [], "shuffle": True}, "num_samples should be a positive integer value"),
    ({"dataset": Stream(2), "shuffle": True}, "IterableDataset: expected unspecified shuffle"),
    ({"dataset": Stream(2), "sampler": [0]}, "IterableDataset: expected unspecified sampler"),
    ({"dataset": Stream(2), "batch_sampler": [[0]]}, "expected unspecified batch_sampler option"),
]
BAD_SAMPLES = [
    (lambda row: torch.zeros(row + 1), "stack expects each tensor to be equal size"),
    (lambda row: [0] * (row + 1), "each element in list of batch should be of equal size"),
    (lambda row: None, "batch must contain tensors, numpy arrays, numbers, dicts or lists"),
    (lambda row: np.array(["a"]), "batch must contain tensors, numpy arrays, numbers, dicts or"),
    (lambda row: torch.zeros(2).to_sparse(), "Batches of sparse tensors are not currently supp"),
    (lambda row: torch.nested.nested_tensor([[1]]), "Batches of nested tensors are not currently"),
]


@pytest.mark.filterwarnings(
    "ignore:.*nested tensors", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize(
    ("arguments", "phrase"),
    BAD_ARGUMENTS + [({"dataset": Apply(2, f), "batch_size": 2}, text) for f, text in BAD_SAMPLES],
)
def test_a_fault_has_torchs_type_and_key_phrase(arguments, phrase):
    # torch 2.6 checks two of these with an assert that has no message.
    with pytest.raises(Exception, match=f"{re.escape(phrase)}|^$") as theirs:
        list(data.DataLoader(**{"dataset": Apply(2)} | arguments))
    with pytest.raises(theirs.type, match=re.escape(phrase)):
        list(DataLoader(**{"dataset": Apply(2)} | arguments))


@pytest.mark.parametrize(
    ("name", "arguments", "phrase"),
    [
        ("RandomSampler", ([0], 1), "replacement should be a boolean value"),
        ("RandomSampler", ([0], True, 0), "num_samples should be a positive integer value"),
        ("WeightedRandomSampler", ([[1]], 1), "weights should be a 1d sequence"),
        ("BatchSampler", ([0], 0, False), "batch_size should be a positive integer value"),
    ],
)
def test_so_has_a_samplers(name, arguments, phrase):
    with pytest.raises(Exception, match=phrase) as theirs:
        getattr(data, name)(*arguments)
    with pytest.raises(theirs.type, match=phrase):
        getattr(samplers, name)(*arguments)


@pytest.mark.parametrize("backend", ["process", "inline"])
def test_an_absurd_prefetch_factor_does_not_hold_up_the_batches(backend):
    loader = DataLoader(Stream(9), 3, num_workers=1, backend=backend, prefetch_factor=10**9)
    assert flat(loader) == list(range(9))


@pytest.mark.parametrize("name", ["num_workers", "world_size"])
def test_other_absurd_sizes_are_refused(name):
    with pytest.raises(ConfigError, match=f"{name}=1000000000 is over the limit"):
        DataLoader(Apply(9), **{"rank": 0, "world_size": 1, name: 10**9})


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepsItsWorkers(DataLoader):
    """The pattern of many detection and classification trainers."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return islice(self.iterator, len(self))


def test_a_subclass_may_wrap_the_batch_sampler_of_a_seeded_loader():
    def epochs(**more):
        loader = KeepsItsWorkers(Apply(20), 4, shuffle=True, seed=0, **more)
        return [flat(loader) for _ in range(3)]

    first, second, _ = whole = epochs()
    assert first != second and all(sorted(rows) == list(range(20)) for rows in whole)
    assert epochs(num_workers=1) == whole
    with pytest.raises(ConfigError, match="replaced by a Repeating"):
        epochs(rank=0, world_size=2)


def test_a_seeded_loader_follows_parts_that_are_replaced():
    loader = DataLoader(Apply(7), 2, seed=0)
    loader.batch_sampler.drop_last, loader.batch_sampler.batch_size = True, 3
    assert lists(loader) == [[0, 1, 2], [3, 4, 5]]
    loader.batch_sampler.sampler = [6, 5, 4]
    assert lists(loader) == [[6, 5, 4]]
    object.__setattr__(loader, "batch_sampler", [[1], [2, 3]])
    assert lists(loader) == [[1], [2, 3]]
    unbatched = DataLoader(Apply(7), None, seed=0)
    object.__setattr__(unbatched, "sampler", [3, 1])
    assert list(unbatched) == [3, 1]
