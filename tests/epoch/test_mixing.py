from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamod.epoch.mixing import MixedPart, PartsSampler, Phase
from datamod.indices import end_to_end
from datamod.samplers import RandomSampler, SequentialSampler

WORLD_SIZES = [*range(1, 64), *range(64, 257, 8), 384, 512, 1024]


def sampler(sizes, schedule, draws, seed=0, kind=RandomSampler):
    spans = end_to_end(dict(enumerate(sizes)))
    sources = {str(n): MixedPart(span.start, kind(span)) for n, span in spans.items()}
    phases = [Phase.of(start, list(map(Fraction, shares))) for start, shares in schedule.items()]
    return PartsSampler(sources, phases, draws, seed)


def epoch(mixing, number):
    mixing.set_epoch(number)
    return mixing.checked_order(0)


def worst_miss(owners, shares):
    """Over every run of 1,000 draws along the first axis, in draws."""
    misses = []
    for part, share in enumerate(shares):
        counts = (owners == part).cumsum(0)
        misses.append(np.abs(counts[1000:] - counts[:-1000] - 1000 * share / sum(shares)).max())
    return max(misses)


@pytest.mark.parametrize("shares", [(1, 1), (0.7, 0.3), (0.013, 0.41, 0.25, 0.2, 0.127)])
def test_each_rank_has_the_shares_within_one_in_a_hundred_over_any_1000_draws(shares):
    size, steps = 1 << 21, 1200
    mixing = sampler([size] * len(shares), {0: shares}, steps * 1024, kind=SequentialSampler)
    owners = epoch(mixing, 3)[:] // size
    for ranks in WORLD_SIZES:
        assert worst_miss(owners[: steps * ranks].reshape(steps, ranks), shares) <= 10, ranks


@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.integers(0, 5), st.integers(1, 5)), min_size=1, max_size=4
    ),
    st.integers(1, 70),
    st.integers(1, 150),
    st.integers(0, 9),
)
def test_a_part_gives_all_its_rows_before_any_again_across_epochs_and_phases(
    parts, draws, change, seed
):
    sizes, early, late = zip(*parts)
    mixing = sampler(sizes, {0: early if any(early) else late, change: late}, draws, seed)
    orders = [epoch(mixing, number) for number in range(4)]
    rows = np.concatenate([order[:] for order in orders])
    for span, share in zip(end_to_end(dict(enumerate(sizes))).values(), early):
        own = rows[np.isin(rows, span)]
        laps = np.split(own, range(len(span), len(own), len(span)))
        assert all(len(set(lap)) == len(lap) for lap in laps)
        assert share or not any(early) or not np.isin(rows[:change], span).any()
    places = np.random.default_rng(seed).integers(0, draws, 9)
    assert orders[2].at(places).tolist() == rows[2 * draws + places].tolist()


def test_each_lap_is_a_new_shuffle():
    rows = epoch(sampler([20, 500], {0: (1, 1)}, 200), 0)[:]
    first, second = rows[rows < 20][:40].reshape(2, 20).tolist()
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


def test_a_draw_far_into_the_run_follows_on_from_the_one_before():
    size = 10**13
    mixing = sampler([size] * 3, {0: (1, 2, 4), 10**11: (4, 2, 1)}, 10**12, kind=SequentialSampler)
    order = epoch(mixing, 0)
    rows = np.concatenate([order.at(np.array([at])) for at in range(10**11 - 20, 10**11 + 20)])
    own = [rows[rows // size == part] % size for part in range(3)]
    assert all((np.diff(each) == 1).all() for each in own)
    assert sum(each[0] for each in own) == 10**11 - 20
    assert [each[0] / 10**11 for each in own] == pytest.approx([1 / 7, 2 / 7, 4 / 7])
