"""A split's rows are looked up a batch at a time, and must act as torch's Subset does."""

from array import array

import numpy as np
import pytest
from torch.utils import data

from datamod import DataLoader
from datamod.samplers import SubsetRandomSampler
from datamod.sources.views import split_view
from tests.support import Apply, text_of

ROWS = np.array([7, 2, 9, 4, 0])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2, "training": True}])
def test_the_dataset_gets_the_same_python_ints_as_under_a_subset(workers, ranks):
    dataset = Apply(10, repr)
    ours, plain = (
        list(DataLoader(each, 2, True, num_workers=workers, seed=0, **ranks))
        for each in (split_view(dataset, ROWS, None), data.Subset(dataset, ROWS.tolist()))
    )
    assert ours == plain and {text for batch in ours for text in batch} <= set("72940")


def test_a_bad_sample_is_named_by_its_row_and_its_place():
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(split_view(Apply(10, lambda n: 1 / (n - 4)), ROWS, None), 2))
    assert "sample 4 of Apply (at 3 in its subset)" in text_of(caught.value)


def test_a_key_beyond_the_split_is_refused_and_a_negative_one_counts_from_its_end():
    split = split_view(Apply(10), ROWS, None)
    assert next(iter(DataLoader(split, sampler=SubsetRandomSampler([-2])))).tolist() == [4]
    with pytest.raises(IndexError) as caught:
        list(DataLoader(split, 2, sampler=SubsetRandomSampler([1, 5])))
    assert "sample 5 of" in text_of(caught.value)


def test_a_users_own_array_of_indices_may_grow_while_an_iterator_lives():
    subset = data.Subset(Apply(10), array("q", [1, 2]))
    loader = DataLoader(subset, 3)
    first = iter(loader)
    assert next(first).tolist() == [1, 2]
    subset.indices.append(9)
    assert next(iter(loader)).tolist() == [1, 2, 9]
