import errno
import multiprocessing
import os
import pickle
import re
import signal
import time
from itertools import islice
from pathlib import Path

import pytest

from datamod.cli.commands.cache import main as cache_command
from datamod.datasets.shards.fetch.block_cache import BlockCache, BlockContent
from datamod.errors import ConfigError
from tests.datasets.shards.support import (
    cached_bytes,
    data_bytes,
    epoch,
    numbers_in,
    pipeline,
    write,
)

SMALL = {"cache_limit": "150kB"}


def remote(server, format="tar", scheme="s3", counts=(40, 40, 40), keys=(), **settings):
    """Once it is indexed."""
    if not Path("data").exists():
        write(format, counts)
    url = server.url(scheme, f"data/part-{{000..{len(counts) - 1:03}}}.{format}")
    (data := pipeline(url, keys, **settings)).factory()
    server.await_fetches()
    server.sent.clear()
    return data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "format"), [("s3", "tar"), ("http", "jsonl"), ("s3", "parquet")]
)
def test_forked_workers_read_the_right_bytes_after_their_parent_has(server, scheme, format):
    data = remote(server, format, scheme, keys=SMALL, num_workers=2)
    dataset = data.factory().data.dataset
    dataset.prefetcher = lambda share: None  # so that the workers fetch for themselves
    assert sorted(epoch(data.loader("train"))) == list(range(120))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_an_epoch_fetches_the_data_once_and_stays_within_the_limit(server, format):
    write(format, (200,) * 4)
    limit = data_bytes() // 4
    data, peak = remote(server, format, counts=(200,) * 4, keys={"cache_limit": limit}), 0
    for _ in range(2):
        rows = []
        for batch in data.loader("train"):
            rows += numbers_in(batch)
            peak = max(peak, cached_bytes()) if len(rows) % 80 == 0 else peak
        server.await_fetches()
        assert sorted(rows) == list(range(800)) and sum(server.sent) < 1.1 * data_bytes()
        server.sent.clear()
    assert limit / 2 < peak <= limit


def test_blocks_are_fetched_ahead_and_data_that_fits_only_once(server):
    next(batches := iter(remote(server).loader("train")))
    while len(server.sent) <= 8:  # more than the first batch needs; the test's timeout bounds it
        time.sleep(0.01)
    list(batches)
    assert len(epoch(remote(server).loader("train"))) == 120 and not server.sent


@pytest.mark.slow
def test_a_resume_with_another_limit_and_world_size_fetches_only_the_rest(server):
    data = remote(server, counts=(200, 200), keys={"cache_limit": "300kB"})
    whole = epoch(data.loader("train"))
    data = remote(server, counts=(200, 200), keys={"cache_limit": "300kB"})
    done = epoch(islice(data.loader("train"), 44))
    server.await_fetches()  # they must end with the pass; the test's timeout bounds it
    for block in Path(".cache").rglob("*.block"):
        block.unlink()
    rest, state = [], data.state_dict()
    for rank in range(3):  # more ranks than shards
        resumed = remote(server, counts=(200, 200))
        resumed.load_state_dict(state)
        rest += epoch(resumed.loader("train", rank=rank, world_size=3))
        assert sum(server.sent) < data_bytes() / 8
    assert done == whole[:352] and sorted(rest) == sorted(whole[352:])


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_errors_cuts_and_stalls_are_retried_and_then_named(server, scheme):
    dataset = remote(server, scheme=scheme, keys={"retries": 3}).factory().data.dataset
    server.faults += [500, "cut", 503]
    assert dataset[50]["id"] == 50 and not server.faults
    server.faults += [503] * 5
    with pytest.raises(ConfigError, match=r"bytes 0 to [\d,]+ of .*part-002\.tar, in 4 attempts"):
        dataset[80]
    assert len(server.faults) == 1


@pytest.mark.parametrize("scheme", [pytest.param("s3", marks=pytest.mark.slow), "http"])
def test_a_stall_is_given_up(server, scheme):
    dataset = remote(server, scheme=scheme, keys={"timeout": 0.5}).factory().data.dataset
    server.faults.append("stall")
    server.requests.clear()
    assert dataset[50]["id"] == 50
    assert [method for method, *_ in server.requests].count("GET") >= 2


@pytest.mark.parametrize("where", ["disk", "s3"])
@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize("fault", ["has changed", "has been cut short", "has gone missing"])
def test_a_shard_that_changes_under_a_run_is_refused_and_not_skipped(server, where, format, fault):
    write(format, (10, 10))
    path = Path(f"data/part-001.{format}")
    data = pipeline("s3://data" if where == "s3" else "data", on_error="skip")
    loader, content = data.loader("train"), path.read_bytes()
    if fault == "has gone missing":
        path.unlink()
    else:
        changed = re.sub(rb"[0-9a-f]{64}", lambda digits: digits[0][::-1], content)
        path.write_bytes(changed if fault == "has changed" else content[:3000])
        os.utime(path, (2e9, 2e9))
    with pytest.raises(ConfigError, match=rf"part-001\.{format} {fault}"):
        list(loader)


def test_a_server_without_ranges_is_refused(server):
    data = remote(server, scheme="http")
    server.has_ranges = False
    with pytest.raises(ConfigError, match="sends the whole file"):
        list(data.loader("train"))


def test_a_damaged_block_is_fetched_again(server):
    data = remote(server, counts=(10, 10))
    expected = epoch(data.loader("predict"))
    server.await_fetches()
    for block in Path(".cache").rglob("*.block"):
        block.write_bytes(bytes(block.stat().st_size))
    assert epoch(data.loader("predict")) == expected


def test_a_run_outlasts_a_cleared_cache(server):
    data = remote(server, counts=(10, 10))
    cache_command(["clear"])
    assert epoch(data.loader("predict")) == list(range(20))


def test_too_small_a_limit_is_refused_with_one_that_works(server):
    with pytest.raises(ConfigError, match="too small") as refusal:
        remote(server, "parquet", keys={"cache_limit": "20kB"})
    needed = re.search(r"cache_limit=(\w+) or more", str(refusal.value))[1]
    assert (
        len(epoch(remote(server, "parquet", keys={"cache_limit": needed}).loader("train"))) == 120
    )


def test_an_order_that_fetches_many_times_over_is_refused_with_the_figure(server):
    write("jsonl", (300,) * 3)
    keys = {"cache_limit": "100kB", "block_size": "10kB"}
    with pytest.raises(
        ConfigError, match=r"sampler=random would fetch .* [7-9]\.\d times the data"
    ):
        remote(server, "jsonl", keys=keys, sampler="random")
    assert pipeline("data", keys, sampler="random").loader("train")  # a disk serves any order


def test_an_exported_index_spares_the_scan_and_serves_other_shards(server, monkeypatch):
    expected = epoch(remote(server, counts=(30, 9), keys={"index": "shared/index"}).loader("train"))
    monkeypatch.setenv("DATAMOD_CACHE", "other node")
    server.await_fetches()
    server.requests.clear()
    data = remote(server, counts=(30, 9), keys={"index": "s3://shared/index"})
    assert not [path for method, path, _ in server.requests if method == "GET" and "001" in path]
    assert epoch(islice(data.loader("train"), 3)) == expected[:24]
    fewer = pipeline(["data/part-000.tar"], {"index": "shared/index"})
    assert epoch(fewer.loader("predict")) == list(range(30))


def test_a_pipeline_is_pickled_without_its_clients(server):
    data = remote(server, counts=(10, 10))
    expected = epoch(data.loader("predict"))
    assert epoch(pickle.loads(pickle.dumps(data)).loader("predict")) == expected


def killed_while_writing(cache, block):
    def chunks():
        yield b"x"
        os.kill(os.getpid(), signal.SIGKILL)

    cache.claim(cache.new_reader(), [block])
    cache.open(block, lambda: BlockContent(400, chunks()))


def test_the_cache_needs_no_repair_after_a_kill_or_a_full_disk():
    def full_disk():
        yield b"x"
        raise OSError(errno.ENOSPC, "No space left on device")

    Path(".cache").mkdir()
    cache = BlockCache(Path(".cache"), 1000, "v")
    for block in range(3):
        (
            process := multiprocessing.Process(target=killed_while_writing, args=(cache, block))
        ).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL and 0 < cached_bytes() <= 1000
    with pytest.raises(ConfigError, match=r"No space left on device.\nFree some space"):
        cache.open(3, lambda: BlockContent(400, full_disk()))
    for block in range(5):
        with cache.open(block, lambda n=block: BlockContent(500, [bytes([n]) * 500])) as file:
            assert file.read() == bytes([block]) * 500 and cached_bytes() <= 1000
    assert not list(Path(".cache").glob("*.claims"))


def test_what_any_reader_claims_outlasts_the_other_blocks():
    Path(".cache").mkdir()
    cache = BlockCache(Path(".cache"), 1000, "v")
    cache.claim(cache.new_reader(), [0])
    cache.claim(cache.new_reader(), [2])
    for block in range(9):
        cache.open(block, lambda: BlockContent(300, [bytes(300)])).close()
        cache.release(block)
    assert [block for block in range(9) if cache.has(block)] == [0, 2, 8]
