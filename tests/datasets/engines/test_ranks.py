"""Real ranks. Each has a folder of its own for results, as if they shared no disk."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from datamod.datasets.engines import ranks
from datamod.datasets.tasks import run_tasks, using
from datamod.errors import ConfigError
from tests.datasets.engines.toys import missing, runs, toys
from tests.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharing")]


def read(tasks):
    with ranks.reading_together():
        run_tasks("Indexing", tasks, threads=1)
    return missing(tasks)


def share(rank):
    lacking = read(toys(16, f"node-{rank}", usual="meets another"))
    dist.barrier()
    return lacking, runs()


def fail(rank):
    tasks = toys(8, f"node-{rank}", faults={3: "raises"})
    with pytest.raises(ConfigError, match="file-3: KeyError"):
        read(tasks)
    return missing(tasks)


def outlast_a_timeout(rank):
    """Rank 0 has all results, and rank 1 takes longer than a collective would wait."""
    hasty = dist.new_group(backend="gloo", timeout=timedelta(seconds=1))
    with ranks.reading_together():
        dist.barrier()
        time.sleep(2.5 * rank)
    dist.barrier(hasty)


def lose_a_rank(rank):
    """Rank 1 falls silent once it has claimed its first tasks."""

    def vanish(work):
        Path("claimed").touch()
        raise InterruptedError

    if rank == 1:
        with pytest.raises(InterruptedError), using(vanish):
            read(toys(8, "node-1"))
        return []
    while not Path("claimed").exists():
        time.sleep(0.01)
    return read(toys(8, "node-0"))


def read_alone(rank):
    return read(toys(8, "node-0")) if rank == 0 else []


def scenes(folder):
    dist.init_process_group("gloo")
    del os.environ["LOCAL_WORLD_SIZE"]
    results = {}
    for scene in (share, fail, outlast_a_timeout, lose_a_rank, read_alone):
        (own := folder / scene.__name__).mkdir(exist_ok=True)
        os.chdir(own)
        ranks.PATIENCE = 2.0 if scene in (outlast_a_timeout, lose_a_rank) else 60.0
        results[scene.__name__] = scene(dist.get_rank())
        dist.barrier()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return [result for result, _ in on_ranks(2, scenes, tmp_path_factory.mktemp("ranks"))]


def test_each_task_runs_once_and_every_rank_gets_all_results(results):
    for lacking, done in (each["share"] for each in results):
        assert not lacking and len(done) == 16 and {rank for _, rank in done} == {"0", "1"}


def test_every_rank_names_a_failing_file(results):
    assert [each["fail"] for each in results] == [["file-3"]] * 2


def test_a_rank_that_is_ready_waits_outside_the_collectives(results):
    assert all("outlast_a_timeout" in each for each in results)


@pytest.mark.parametrize("scene", ["lose_a_rank", "read_alone"])
def test_no_rank_waits_for_one_that_is_dead_or_does_not_read(results, scene):
    assert results[0][scene] == []
