from itertools import zip_longest

import numpy as np
import pytest

from datamod import DataLoader
from datamod.epoch.plan import NotRows
from tests.orders import ORDERS, ROWS


@pytest.mark.slow
@pytest.mark.parametrize("order", sorted(set(ORDERS) - {"distributed"}))
@pytest.mark.parametrize("world_size", [1, 3, 13])
@pytest.mark.parametrize("training", [False, True])
def test_a_whole_epoch_is_what_the_ranks_read(order, world_size, training):
    def make(rank):
        ranks = {"rank": rank, "world_size": world_size}
        return DataLoader(np.arange(ROWS), seed=2, training=training, **ORDERS[order](), **ranks)

    read = [[np.ravel(batch).tolist() for batch in make(rank)] for rank in range(world_size)]
    plan = make(0).plan()
    epoch = plan.whole_epoch(0)
    planned = [rows.tolist() for rows in np.split(epoch.rows, epoch.sizes.cumsum())[:-1]]
    assert planned == [batch for step in zip_longest(*read) for batch in step if batch is not None]
    drawn, is_whole = make(0).plan().draws(0)
    assert is_whole and epoch.is_whole
    assert len(epoch.rows) == len(drawn.values) - epoch.dropped + epoch.repeated
    steps = [plan.for_rank(rank).steps_in(epoch.draws) for rank in range(world_size)]
    assert steps == list(map(len, read))
    assert (plan.rank, plan.width) == (0, make(0).plan().width)


@pytest.mark.parametrize("sampler", [None, range(5000)])
def test_an_epoch_that_is_cut_short_says_so(sampler):
    epoch = DataLoader(range(5000), 10, sampler=sampler, seed=0).plan().whole_epoch(0, most=1024)
    assert epoch.rows.tolist() == list(range(1020)) and not epoch.is_whole


def test_keys_that_are_not_rows_and_ranks_that_do_not_exist_are_refused():
    plan = DataLoader({"a": 1}, sampler=["a"], seed=0).plan()
    with pytest.raises(NotRows):
        plan.whole_epoch(0)
    with pytest.raises(ValueError, match="rank=1"):
        plan.for_rank(1)
