from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamod.randomness import permutations
from datamod.randomness.seeding import derive

keys = st.integers(0, 2**63 - 1)


def chi_square_z(counts):
    """How many standard deviations the counts are from uniform."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    return (((counts - counts.mean()) ** 2 / counts.mean()).sum() - freedom) / (2 * freedom) ** 0.5


@given(
    st.integers(1, 3000),
    keys,
    st.sampled_from([permutations.permutation, permutations.computed_permutation]),
)
def test_a_permutation_has_every_row_once(count, key, make):
    assert sorted(make(count, key)[:].tolist()) == list(range(count))


@given(st.integers(1, 40), st.integers(1, 200), keys, st.integers(0, 200))
def test_cycled_permutations_finish_a_lap_before_the_next_and_can_be_sliced(count, draws, key, at):
    order = permutations.cycled_permutations(count, draws, key)
    rows = order[:].tolist()
    assert len(rows) == draws
    assert all(len(set(lap := rows[n : n + count])) == len(lap) for n in range(0, draws, count))
    assert order[at:].tolist() == rows[at:]


def test_small_shuffles_are_uniform():
    seen = Counter(tuple(permutations.permutation(4, derive(n))[:]) for n in range(12_000))
    assert len(seen) == 24
    assert abs(chi_square_z(list(seen.values()))) < 4


@pytest.mark.parametrize("count", [2**20 + 1, 3_000_000, 10**9])
@pytest.mark.parametrize("lag", [1, 64, 1024, 2**15])
def test_a_computed_shuffle_shows_no_structure(count, lag):
    rows = permutations.permutation(count, derive(count))[:200_000]
    assert len(np.unique(rows)) == len(rows)
    for cells in (rows * 32 // count, rows % 32):  # its high bits and its low bits
        assert chi_square_z(np.bincount(cells[lag:] * 32 + cells[:-lag])) < 4
        assert chi_square_z(np.bincount(cells * 32 + np.arange(len(rows)) % 32)) < 4


def test_a_computed_shuffle_sends_a_position_anywhere_as_the_key_changes():
    firsts = (
        np.array([permutations.permutation(10**9, derive(n))[:2] for n in range(3000)]) * 6 // 10**9
    )
    assert abs(chi_square_z(np.bincount(firsts[:, 0] * 6 + firsts[:, 1], minlength=36))) < 4


@given(st.lists(st.integers(0, 9), max_size=8), st.integers(1, 7))
def test_regroup_keeps_the_order_and_fills_all_groups_but_the_last(sizes, size):
    rows = np.arange(sum(sizes))
    groups = permutations.regroup(iter(np.split(rows, np.cumsum(sizes, dtype=int))), size)
    assert [g.tolist() for g in groups] == [rows[n : n + size].tolist() for n in rows[::size]]
