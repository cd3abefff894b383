"""The defaults for large data: compressed files, the split, and mixtures."""

import gzip
import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamod import DataPipeline
from datamod.datasets.shards.blocks import Blocks, Mixing, mixing_for
from datamod.datasets.shards.forecast import each_block_once
from datamod.epoch.block_splits import hold_out_blocks
from datamod.epoch.mixing import MixedPart, PartsSampler, Phase
from datamod.errors import ConfigError
from datamod.indices import RowSet
from datamod.pipeline.blocks import BlockSampler
from datamod.randomness.block_order import streamed_order
from tests.datasets.shards.support import data_bytes, epoch, numbers_in, pipeline, write

GOLDEN = json.loads((Path(__file__).parents[2] / "golden.json").read_text())["large data"]
SIZES = st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(any)
LARGE = "datamod.datasets.shards.blocks.LARGE"
FEW = settings(max_examples=25)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(LARGE, 60_000)


def fetched(server, loader, size=1000):
    """An epoch's rows, and the share of the data that it takes to read them with an empty cache."""
    for block in Path(".cache").rglob("*.block"):
        block.unlink()
    server.sent.clear()
    rows = epoch(loader, size)
    server.await_fetches()
    return rows, sum(server.sent) / data_bytes()


@FEW
@given(SIZES, st.integers(1, 6), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_a_streamed_order_has_each_row_once(sizes, in_a_file, lanes, window, fits):
    streams = np.arange(len(sizes)) // in_a_file * in_a_file
    order = streamed_order(np.cumsum([0, *sizes]), lanes, window, 1, streams=streams, fits=fits)
    assert sorted(order[:]) == list(range(sum(sizes)))


def test_a_lane_has_files_of_its_own_and_never_goes_back_by_more_than_a_window():
    streams = np.arange(9600) // 100 * 100
    blocks = streamed_order(np.arange(9601) * 5, 48, 4, 1, streams=streams, fits=False)[:] // 5
    for lane in blocks.reshape(-1, 48).T:
        files = set(lane // 100)
        assert len(files) == 2
        for own in (lane[lane // 100 == file] for file in files):
            assert (np.maximum.accumulate(own) - own).max() < 4
    assert len(set(blocks[2400:2448] // 100)) == 48


@pytest.mark.parametrize("files", [40, 77, 200])
def test_ranks_read_little_of_each_others_files_where_those_are_uneven(files):
    counts = np.random.default_rng(0).integers(25, 75, files)
    streams, sizes = (counts.cumsum() - counts).repeat(counts), np.ones(counts.sum(), int)
    blocks = Blocks(np.arange(len(sizes) + 1), sizes, sizes, streams=streams)
    mixing = mixing_for(sizes, len(sizes) // 4, streams=streams)
    rows = BlockSampler(blocks.bounds, mixing, streams=streams).order(0)[:]
    assert max(each_block_once(blocks, rows[n::8]).bytes for n in range(8)) < 1.2 * len(rows) / 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "limit", "workers"),
    [("jsonl.zst", "600kB", 2), ("tar.gz", "2MB", 0), ("jsonl.zst", "1GB", 2)],
)
def test_compressed_files_are_fetched_once_and_by_one_rank(server, format, limit, workers):
    url = server.url("http", write(format, [200] * 8) + "/")
    keys = {"cache_limit": limit, "block_size": "16kB"}
    data = pipeline(url, keys, num_workers=workers)
    rows, share = fetched(server, data.loader("train"))
    assert sorted(rows) == list(range(1600)) and share < 1.1
    assert fetched(server, pipeline(url, keys).loader("train", rank=1, world_size=4))[1] < 0.3

    data = pipeline(url, keys)
    first = [row for _, batch in zip(range(90), data.loader("train")) for row in numbers_in(batch)]
    (resumed := pipeline(url, keys)).load_state_dict(data.state_dict())
    server.await_fetches()
    rest, share = fetched(server, resumed.loader("train"))
    assert first + rest == rows and share < 1.3


def test_a_damaged_block_that_a_stream_has_passed_is_unpacked_again():
    data = pipeline(write("jsonl.zst", [40]), {"block_size": "4kB", "cache_limit": "38kB"})
    samples = data.factory().data.dataset
    assert samples[39]["n"] == 39
    waiting = list(Path(".cache").rglob("*-raw-*.block"))
    for file in waiting:
        file.write_bytes(file.read_bytes()[:-20] + bytes(20))
    assert waiting and [samples[row]["n"] for row in range(40)] == list(range(40))


@FEW
@given(SIZES, st.data(), st.booleans(), st.booleans())
def test_held_out_blocks_divide_the_rows(sizes, data, has_gaps, has_labels):
    bounds = np.cumsum([3, *sizes]) + np.arange(len(sizes) + 1) * 2
    rows = RowSet(3, int(bounds[-1]))
    rows = rows.where(lambda a, b: np.arange(a, b) % 4 > 0) if has_gaps else rows
    test = data.draw(st.integers(0, len(rows) // 3))
    counts = {"test": test, "val": data.draw(st.integers(0, len(rows) // 3))}
    labels = np.arange(bounds[-1]) // 7 if has_labels else None
    parts = hold_out_blocks(rows, bounds, counts, 0, labels)
    assert sorted(row for part in parts.values() for row in part) == list(rows)
    for name, part in parts.items():
        assert [part[at] for at in range(len(part))] == list(part)
        assert part.count_below(bounds).tolist() == np.searchsorted(part[:], bounds).tolist()
        assert list(part.where(lambda a, b: np.arange(a, b) % 2 == 0)) == [
            row for row in part if row % 2 == 0
        ]
        assert has_labels or name == "train" or len(part) == counts[name]
    assert labels is None or set(labels[parts["train"][:]]) == set(labels[rows[:]])
    alone = hold_out_blocks(rows, bounds, {"test": test}, 0, labels)
    assert list(alone.get("test", ())) == list(parts.get("test", ()))


@pytest.mark.parametrize("count", [2 * 10**8, 1000])
def test_a_billion_rows_are_held_out_evenly_and_from_few_blocks(count):
    bounds = np.arange(0, 10**9 + 1, 10**4)
    val = hold_out_blocks(RowSet(0, 10**9), bounds, {"val": count}, 0, None)["val"]
    assert np.diff(val.count_below(bounds[:: 10**5 // 8])) == pytest.approx(count / 8, rel=0.05)
    assert np.count_nonzero(np.diff(val.count_below(bounds))) == max(count // 10**4, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "counts"), [("tar", [800]), ("parquet", [400] * 2), ("jsonl.zst", [20] * 40)]
)
def test_validation_fetches_its_share_and_has_each_class_in_proportion(
    server, large, format, counts
):
    url = server.url("http", write(format, counts, classes=5, size=2000) + "/")
    data = pipeline(url, split=None)
    rows, share = fetched(server, data.loader("val"), 2000)
    assert np.bincount(np.array(rows) // 160).tolist() == [32] * 5 and share < 0.35
    assert sorted([*rows, *data.indices("train")]) == list(range(800))
    ranks = [fetched(server, data.loader("val", rank=n, world_size=3), 2000) for n in range(3)]
    assert [row for own, _ in ranks for row in own] == rows
    assert sum(share for _, share in ranks) < 0.4


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_the_split_goes_by_the_datas_size_alone(server, monkeypatch, caplog, format):
    def held_out(path, keys=(), **split):
        return pipeline(path, keys, split=split or None).indices("val").tolist()

    url, small = server.url("http", write(format, [200]) + "/"), {"cache_limit": "100kB"}
    by_rows = held_out("data")
    assert held_out(url) == by_rows and "Each validation" not in caplog.text
    assert held_out(url, small) == by_rows and "Each validation fetches" in caplog.text
    caplog.clear()
    monkeypatch.setattr(LARGE, data_bytes() // 2)
    assert held_out(url, small) == held_out("data") != by_rows
    assert "Each validation" not in caplog.text and held_out(url, blocks=False) == by_rows


def test_only_shards_have_blocks_to_hold_out():
    with pytest.raises(ConfigError, match=r"split\.blocks=true holds out the blocks of shards"):
        DataPipeline(list(range(20)), split={"blocks": True}).indices("val")


def mixture(sizes, schedule, draws, lanes=48, per_block=1):
    parts, first = {}, 0
    for number, size in enumerate(sizes):
        sampler = BlockSampler(np.r_[0:size:per_block, size], Mixing(lanes, 2))
        parts[str(number)], first = MixedPart(first, sampler, lanes), first + size
    phases = [Phase.of(start, list(map(Fraction, shares))) for start, shares in schedule.items()]
    return PartsSampler(parts, phases, draws, 0)


def order_of(mixing, number):
    mixing.set_epoch(number)
    return mixing.checked_order(0)


def test_each_rank_of_a_mixture_reads_an_eighth_of_the_blocks_in_every_epoch():
    mixing = mixture([50_000] * 2, {0: (7, 3)}, 30_001, per_block=20)
    for number in range(2):
        blocks = order_of(mixing, number)[:] // 20
        for own in (blocks[rank::8] for rank in range(8)):
            assert len(set(own)) <= 1.2 * len(blocks) / 20 / 8
            assert np.mean(own < 2500) == pytest.approx(0.7, abs=0.002)


@FEW
@given(st.integers(9, 60), st.integers(9, 60), st.integers(20, 70), st.integers(1, 139), st.data())
def test_lanes_keep_each_lap_whole_when_the_shares_change_at_a_resume(a, b, draws, stop, data):
    before, after = (mixture([a, b], {0: shares}, draws, 4) for shares in ((7, 3), (1, 4)))
    after.continue_from(before.history(), stop)
    then, now = (np.concatenate([order_of(m, n)[:] for n in range(3)]) for m in (before, after))
    assert now[:stop].tolist() == then[:stop].tolist()
    for own, size in ((now[now < a], a), (now[now >= a], b)):
        assert all(len(set(lap)) == len(lap) for lap in np.split(own, range(size, len(own), size)))
    place = data.draw(st.integers(0, draws - 1))
    assert order_of(after, 2)[place:].tolist() == now[2 * draws + place :].tolist()


def compressed():
    """Stored without compression, so that the files' sizes are the same with any zlib."""
    for file in Path(write("jsonl", [12] * 16, size=400)).glob("*.jsonl"):
        file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(file.read_bytes(), 0, mtime=0))
        file.unlink()
    return pipeline("data", {"cache_limit": "60kB", "block_size": "1kB"}, split=None)


def mixed():
    part = {"name": "shards", "cache_limit": "40kB"}
    parts = {n: part | {"path": write("jsonl", [120 + ord(n)], n, size=400)} for n in "ab"}
    return DataPipeline({"parts": parts}, sampler={"shares": [7, 3]}, batch_size=8, num_workers=0)


@pytest.mark.filterwarnings("error::datamod.errors.DataWarning")
@pytest.mark.parametrize("make", [compressed, mixed])
def test_a_seed_keeps_its_rows_and_a_run_of_release_0_1_goes_on_in_its_own(large, make):
    data, saved = make(), GOLDEN[make.__name__]
    assert epoch(data.loader("train"), 400)[:40] == saved["seeded"]
    assert data.indices("val").tolist() == saved["seeded val"]
    data.load_state_dict(saved["state of 0.1"])
    (again := make()).load_state_dict(json.loads(json.dumps(data.state_dict())))
    for resumed in (data, again):
        assert epoch(resumed.loader("train"), 400) == saved["rest"]
        assert resumed.indices("val").tolist() == saved["val"]
