from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamod import DataPipeline
from datamod.engine.autotune.holdings import Holdings
from datamod.errors import ConfigError
from datamod.indices import RowSet
from datamod.randomness.block_order import block_order, weighted_block_order
from datamod.sources import ArrayDataset
from tests.datasets.shards.support import epoch, pipeline, write

SIZES = st.lists(st.integers(0, 40), min_size=1, max_size=80).filter(any)


@given(SIZES, st.integers(1, 50), st.integers(1, 6), st.integers(0, 2**62))
def test_the_order_has_each_row_once_and_can_be_read_anywhere(sizes, lanes, window, key):
    order = block_order(np.cumsum([0, *sizes]), lanes, window, key)
    rows, places = order[:], np.arange(len(order))[::-3]
    assert sorted(rows) == list(range(sum(sizes))) and (order.at(places) == rows[places]).all()


@given(SIZES, st.integers(1, 500), st.integers(0, 2**62))
def test_weighted_draws_give_each_row_its_due(sizes, draws, key):
    weights = np.random.default_rng(key).integers(0, 4, sum(sizes)).astype(float)
    weights[key % len(weights)] = 9
    rows = weighted_block_order(np.cumsum([0, *sizes]), weights, draws, 6, 2, key)[:]
    counts = np.bincount(rows, minlength=len(weights))
    assert len(rows) == draws and not counts[weights == 0].any()
    assert np.abs(counts - weights / weights.sum() * draws).max() < 1 + 1e-9


def test_few_blocks_are_open_and_ranks_keep_to_their_own():
    bounds = np.cumsum([0, *np.random.default_rng(0).integers(20, 60, 3000)])
    blocks = np.searchsorted(bounds, block_order(bounds, 48, 4, 1)[:], "right") - 1
    firsts = np.unique(blocks, return_index=True)[1]
    lasts = len(blocks) - np.unique(blocks[::-1], return_index=True)[1]
    changes = np.bincount(firsts, minlength=len(blocks) + 1) - np.bincount(lasts)
    assert changes.cumsum().max() <= 48 * 5
    assert sum(len(set(blocks[rank::8])) for rank in range(8)) < 1.03 * 3000


def test_a_batch_has_nearly_the_shards_of_a_full_shuffle():
    rows = block_order(np.arange(0, 32001, 20), 48, 2, 1)[:]
    assert np.mean([len(set(batch // 500)) for batch in rows.reshape(-1, 64)]) > 36


def test_a_billion_rows_are_planned_by_their_blocks():
    order = block_order(np.arange(0, 10**9 + 1, 10**4), 48, 16, 1)
    assert len(set(order[10**9 - 500 :])) == 500


def test_class_weights_work_in_blocks():
    write("jsonl", (400,), size=20)
    keys = {"cache_limit": "10kB", "block_size": 300}
    for name in ("blocks", "weighted"):
        data = pipeline("data", keys, sampler={"name": name, "weights": [1, 0, 0, 3]})
        assert np.bincount(np.array(epoch(data.loader("train"), 20)) // 100).tolist() == [
            100,
            0,
            0,
            300,
        ]
        assert data.state_dict()["train"]["fingerprint"]["sampler"].startswith("blocks(")


def test_local_data_that_fits_the_cache_is_shuffled_in_full():
    sampler = pipeline(write("jsonl")).state_dict()["train"]["fingerprint"]["sampler"]
    assert sampler.startswith("random(")
    with pytest.raises(ConfigError, match="blocks of shards, and this dataset has none"):
        DataPipeline("digits", sampler="blocks").loader("train")


@given(st.integers(0, 600), st.lists(st.booleans(), max_size=700), st.randoms())
def test_a_row_set_reads_like_its_array(start, kept, random):
    mask = np.array([False] * start + kept * 3, bool)
    rows, array = RowSet(start, len(mask)).where(lambda a, b: mask[a:b]), np.flatnonzero(mask)
    places = np.array([random.randrange(len(array)) for _ in array[:20]], np.int64)
    assert list(rows) == array.tolist() and (rows[places] == array[places]).all()
    assert [rows[place] for place in places] == array[places].tolist()
    bounds = np.arange(0, len(mask) + 300, 64)
    assert (rows.count_below(bounds) == array.searchsorted(bounds)).all()


def sides(path, **keys):
    data = pipeline(path, split={"name": "hash", "val": 0.2, "test": 0.1} | keys, batch_size=100)
    assert isinstance(data.factory().view("train").indices, RowSet)
    texts = {part: data.loader(part) for part in ("train", "val", "test")}
    return {part: {t for batch in each for t in batch["text"]} for part, each in texts.items()}


@pytest.mark.parametrize("by", [None, "n"])
def test_hashed_rows_stay_on_their_side_when_data_is_added(by):
    write("jsonl", (300, 300, 300), size=20)
    Path("data/part-000.jsonl").rename("later")
    before = sides("data", by=by)
    Path("later").rename("data/part-000.jsonl")
    after = sides("data", by=by)
    assert all(before[part] < after[part] for part in after)
    assert [len(each) for each in after.values()] == pytest.approx([630, 180, 90], abs=35)
    assert sum(map(len, after.values())) == len(set.union(*after.values())) == 900
    assert (
        sides("data", by=by, val=0.3)["test"]
        == after["test"]
        != sides("data", by=by, seed=1)["test"]
    )


def test_a_key_has_one_side_in_any_format_and_dataset():
    split = {"name": "hash", "by": "n"}
    found = [
        pipeline(write(format, (50,), format), split=split).indices("val").tolist()
        for format in ("jsonl", "parquet")
    ]
    for keys in (torch.arange(50), np.arange(50.0), [str(n) for n in range(50)]):
        found.append(DataPipeline(ArrayDataset(n=keys), split=split).indices("val").tolist())
    assert all(each == found[0] for each in found)


def test_saving_the_state_is_no_change_that_would_dismiss_workers():
    data = pipeline(write("parquet"), split="hash")
    next(batches := iter(loader := data.loader("train")))
    before = Holdings(loader.dataset)
    list(batches), data.state_dict()
    assert before.matches(Holdings(loader.dataset))


def test_hashing_by_shard_holds_out_whole_files():
    val = pipeline(write("jsonl", (5,) * 20), split={"name": "hash", "by": "shard"}).indices("val")
    assert set(np.bincount(val // 5)) == {0, 5}
