import multiprocessing
import os
import re
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest

from datamod.config.schema.prepare import PrepareOptions
from datamod.datasets.engines import local, slurm
from datamod.datasets.tasks import on_threads, run_tasks, using
from datamod.errors import ConfigError
from tests.datasets.engines.toys import missing, runs, toys
from tests.support import ROOT, run

ON_TWO_CORES = partial(local.on_cores, cores=2)
# The cluster is the quiet one that OnRay starts. A second Python then joins it as a user's.
ON_RAY = """
import subprocess, sys
from datamod.config.schema.prepare import PrepareOptions
from datamod.datasets.engines.ray import OnRay
from datamod.datasets.tasks import run_tasks, using
from tests.datasets.engines.toys import toys

with OnRay(PrepareOptions("ray", 2, *sys.argv[1:])) as engine, using(engine):
    if sys.argv[1:]:
        run_tasks("Joining", toys(3, "joined"))
        sys.exit()
    try:
        run_tasks("Indexing", toys(6, faults={2: "dies", 3: "raises"}))
    except ValueError as error:
        print(error)
    address = sys.modules["ray"].get_runtime_context().gcs_address
    print("at", address)
    subprocess.run([sys.executable, __file__, address], check=True)
"""


def run_on(engine, tasks):
    with using(engine):
        run_tasks("Indexing", tasks)


def on_slurm(workers, **keys):
    return partial(slurm.on_slurm, option=PrepareOptions("slurm", workers, slurm=keys))


@pytest.fixture
def stand_in_slurm(monkeypatch):
    monkeypatch.setenv("PATH", f"{ROOT / 'tests/programs/slurm'}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("submitit.core.core.Job._results_timeout_s", 0)  # for a slow disk


@pytest.mark.parametrize("engine", [on_threads, ON_TWO_CORES])
def test_failing_tasks_are_named_and_the_rest_is_kept(engine):
    tasks = toys(8, faults={0: "raises", 5: "raises"})
    with pytest.raises(ConfigError, match="Indexing failed for 2 of 8 files") as raised:
        run_on(engine, tasks)
    assert "file-0: KeyError: 'text'\nfile-5: KeyError: 'text'" in str(raised.value)
    assert missing(tasks) == ["file-0", "file-5"] and len(runs()) == 8


def test_a_message_names_only_the_first_of_many_failures():
    with pytest.raises(ConfigError, match="10 more files failed") as raised:
        run_on(on_threads, toys(30, usual="raises"))
    assert str(raised.value).count("KeyError") == 20 and "is kept" not in str(raised.value)


def test_local_workers_last_for_many_tasks_and_then_end():
    before = multiprocessing.active_children()
    run_on(ON_TWO_CORES, tasks := toys(8, usual="meets another"))
    assert not missing(tasks) and len(runs()) == 8
    assert len({process for _, process in runs()} - {str(os.getpid())}) == 2
    assert not {*multiprocessing.active_children()} - {*before}


def test_a_local_worker_that_dies_costs_only_its_own_file():
    tasks = toys(6, faults={1: "dies"})
    with pytest.raises(ConfigError, match="file-1: Its worker died with status -9"):
        run_on(ON_TWO_CORES, tasks)
    assert missing(tasks) == ["file-1"]


def test_many_files_make_an_array_that_slurm_takes(monkeypatch):
    submitted = []

    def submit(shares, folder, keys):
        submitted.extend(shares)
        raise InterruptedError

    monkeypatch.setattr(slurm, "_submit", submit)
    tasks = [SimpleNamespace(size=n) for n in range(20_000)]
    with pytest.raises(InterruptedError):
        run_on(on_slurm(workers=5000), tasks)
    sizes = [[task.size for task in share.work.tasks] for share in submitted]
    assert len(sizes) == 1000 and sorted(chain(*sizes)) == [*range(20_000)]
    assert max(map(sum, sizes)) < 1.2 * min(map(sum, sizes))


def test_a_key_that_submitit_lacks_is_refused(stand_in_slurm):
    with pytest.raises(ConfigError, match=r"(?s)\['partiton'\].*check the keys of prepare.slurm"):
        run_on(on_slurm(2, partiton="cpu"), toys(2))
    assert not any(Path("outputs/prepare").iterdir())


@pytest.mark.slow
def test_a_slurm_job_that_is_requeued_goes_on_where_it_was(stand_in_slurm):
    tasks = toys(6, faults={2: "is preempted"})
    run_on(on_slurm(2, partition="cpu"), tasks)
    assert not missing(tasks) and not any(Path("outputs/prepare").iterdir())
    assert Counter(name for name, _ in runs()) == {t.name: 1 for t in tasks} | {"file-2": 2}
    (script,) = (path.read_text() for path in Path(".slurm").glob("*.sh"))
    assert "--array=0-1%2" in script and "--partition=cpu" in script


@pytest.mark.slow
def test_a_lost_slurm_job_names_the_files_that_it_had_left(stand_in_slurm):
    tasks = toys(6, faults={2: "kills its job", 3: "raises"})
    with pytest.raises(ConfigError, match="failed for 3 of 6") as raised:
        run_on(on_slurm(2), tasks)
    assert missing(tasks) == ["file-2", "file-3", "file-4"]
    assert re.findall(r"(file-\d): Slurm job", str(raised.value)) == ["file-2", "file-4"]
    assert "file-3: KeyError" in str(raised.value) and any(Path("outputs/prepare").iterdir())


@pytest.mark.slow
def test_ray_gives_up_a_task_that_keeps_dying_and_a_cluster_can_be_joined(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "test")
    Path("on_ray.py").write_text(ON_RAY)
    output = run("on_ray.py")
    assert "failed for 2 of 6" in output and "at 127.0.0.1:" in output
    assert "file-2: Ray gave it up" in output and "file-3: KeyError" in output
    assert [name for name, _ in runs()].count("file-2") > 1
    assert missing(toys(6)) == ["file-2", "file-3"] and not missing(toys(3, "joined"))
