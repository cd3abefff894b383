from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from datamod import DataLoader, samplers
from datamod.batch_samplers import (
    BucketBatchSampler,
    GroupedBatchSampler,
    PerClassBatchSampler,
    TokenBudgetBatchSampler,
)
from datamod.errors import ConfigError
from tests.support import GlobalShuffle, lists

all_lengths = st.lists(st.integers(0, 30), min_size=1, max_size=120).map(np.array)
inners = st.sampled_from([samplers.RandomSampler, samplers.SequentialSampler, GlobalShuffle])
seeds = st.none() | st.integers(0, 9)


def epochs(batches, rows, seed, count=3):
    loader = DataLoader(np.arange(rows), batch_sampler=batches, seed=seed)
    found = [lists(loader) for _ in range(count)]
    assert [len(epoch) for epoch in found] == [len(loader)] * count
    return found


def weighted(rows):
    return samplers.WeightedRandomSampler(np.arange(1, rows + 1), rows)


@given(all_lengths, inners, st.integers(1, 9), st.booleans(), seeds)
def test_bucket_loses_only_what_drop_last_drops(lengths, inner, size, drop_last, seed):
    for epoch in epochs(
        BucketBatchSampler(inner(lengths), lengths, size, drop_last), len(lengths), seed
    ):
        rows = [row for batch in epoch for row in batch]
        assert len(set(rows)) == len(rows) == len(lengths) - len(lengths) % size * drop_last
        assert sum(len(batch) != size for batch in epoch) <= (not drop_last)


@given(all_lengths, inners, st.integers(30, 200), st.booleans(), seeds)
def test_token_budget_holds_and_loses_no_row(lengths, inner, budget, shuffle, seed):
    rows = inner(lengths) if shuffle else samplers.SequentialSampler(lengths)
    for epoch in epochs(
        TokenBudgetBatchSampler(rows, lengths, budget, shuffle=shuffle), len(lengths), seed
    ):
        order = [row for batch in epoch for row in batch]
        assert (sorted(order) if shuffle else order) == list(range(len(lengths)))
        assert all(len(batch) * lengths[batch].max() <= budget for batch in epoch)


@given(all_lengths, st.integers(30, 200), seeds)
def test_token_budget_keeps_its_step_count_under_replacement(lengths, budget, seed):
    for epoch in epochs(
        TokenBudgetBatchSampler(weighted(len(lengths)), lengths, budget), len(lengths), seed, 5
    ):
        assert all(0 < len(batch) * max(lengths[batch].max(), 1) <= budget for batch in epoch)


@given(
    st.lists(st.integers(1, 25), min_size=4, max_size=9),
    st.integers(1, 4),
    st.integers(1, 4),
    inners,
    seeds,
)
def test_per_class_batches_are_p_by_k_and_lose_no_row(sizes, classes, rows, inner, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    for epoch in epochs(
        PerClassBatchSampler(inner(labels), labels, classes, rows), len(labels), seed
    ):
        assert {row for batch in epoch for row in batch} == set(range(len(labels)))
        for batch in epoch:
            assert list(Counter(labels[batch]).values()) == [rows] * classes
            assert all(n == 1 or sizes[labels[row]] < rows for row, n in Counter(batch).items())


def test_per_class_under_replacement_keeps_its_shape():
    labels = np.arange(200) % 10
    for epoch in epochs(PerClassBatchSampler(weighted(200), labels, 4, 3), 200, 0, 20):
        assert all(list(Counter(labels[batch]).values()) == [3] * 4 for batch in epoch)


def test_per_class_lets_every_class_meet_every_other_within_an_epoch():
    labels = np.arange(4000) % 10
    (epoch,) = epochs(PerClassBatchSampler(range(4000), labels, 2, 4), 4000, 0, 1)
    assert len({frozenset(labels[batch]) for batch in epoch}) == 45


LENGTHS = np.random.default_rng(0).lognormal(2.3, 0.6, 30_000).astype(int) + 1


@pytest.mark.parametrize(
    ("kind", "arguments", "waste"),
    [(BucketBatchSampler, [64], 0.08), (TokenBudgetBatchSampler, [2048], 0.05)],
)
def test_batches_waste_little_padding_and_change_every_epoch(kind, arguments, waste):
    first, second = epochs(
        kind(samplers.SequentialSampler(LENGTHS), LENGTHS, *arguments), len(LENGTHS), 0, 2
    )
    assert 1 - LENGTHS.sum() / sum(len(batch) * LENGTHS[batch].max() for batch in first) < waste
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10


def test_refusals():
    with pytest.raises(ConfigError, match=r"Row 1 is 9 long.*max_tokens=8"):
        TokenBudgetBatchSampler(range(2), [3, 9], 8)
    with pytest.raises(ConfigError, match=r"classes=3.*only 2"):
        PerClassBatchSampler(range(4), [0, 0, 1, 1], 3, 2)
    with pytest.raises(ConfigError, match="lengths for 2 rows"):
        list(BucketBatchSampler(range(3), [1, 2], 2))
    with pytest.raises(ConfigError, match="unequal"):
        TokenBudgetBatchSampler(data.DistributedSampler(range(4), 2, 0), [1] * 4, 8)


all_groups = st.lists(st.integers(0, 5), min_size=1, max_size=60).map(np.array)


def plainly_grouped(draws, groups, size):
    """Each group's draws are cut as they come. A batch comes when its lowest row is drawn."""
    cut = []
    for group in set(groups):
        own = [(row, time) for time, row in enumerate(draws) if groups[row] == group]
        cut += [own[start : start + size] for start in range(0, len(own), size)]
    return [[row for row, _ in batch] for batch in sorted(cut, key=lambda batch: min(batch)[1])]


@given(all_groups, st.integers(1, 9), st.booleans(), st.integers(0, 99))
def test_grouped_batches_follow_the_plain_rule(groups, size, drop_last, key):
    inner = samplers.RandomSampler(groups)
    batches = GroupedBatchSampler(inner, groups, size, drop_last)
    expected = plainly_grouped(inner.order(key)[:].tolist(), groups, size)
    expected = [batch for batch in expected if len(batch) == size or not drop_last]
    found = batches.epoch_batches(key)
    assert [found[step].tolist() for step in range(len(found))] == expected
    assert len(batches) == len(expected)


@given(all_groups, st.integers(1, 9), st.integers(1, 80), st.booleans())
def test_grouped_keeps_its_length_and_every_draw_of_a_weighted_sampler(groups, size, draws, drops):
    inner = samplers.WeightedRandomSampler(groups + 0.1, draws)
    batches = GroupedBatchSampler(inner, groups, size, drops)
    for key in range(4):
        found, drawn = batches.epoch_batches(key), Counter(inner.order(key)[:].tolist())
        assert len(found) == len(batches)
        assert all(len(set(groups[found[step]])) == 1 for step in range(len(found)))
        assert set(found.lengths) <= ({size} if drops else set(range(1, size + 1)))
        given_out = Counter(found.values.tolist())
        assert given_out <= drawn if drops else given_out == drawn
        assert draws - given_out.total() <= len(set(groups)) * (size - 1)


@given(all_groups, inners, st.integers(1, 9), seeds)
def test_grouped_loses_no_row_of_any_sampler(groups, inner, size, seed):
    for epoch in epochs(GroupedBatchSampler(inner(groups), groups, size), len(groups), seed, 2):
        assert sorted(row for batch in epoch for row in batch) == list(range(len(groups)))


def test_small_groups_come_at_any_time_of_the_epoch():
    groups = np.r_[np.zeros(4000, int), 1 + np.arange(4000) // 8]
    (epoch,) = epochs(GroupedBatchSampler(samplers.RandomSampler(groups), groups, 8), 8000, 0, 1)
    is_small = np.array([groups[batch[0]] > 0 for batch in epoch])
    assert np.abs(is_small.reshape(5, -1).mean(1) - 0.5).max() < 0.1
