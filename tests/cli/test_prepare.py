import multiprocessing
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
from hydra.core.hydra_config import HydraConfig

from datamod import DataPipeline, cli, compose
from datamod.cli.commands import prepare as command
from datamod.datasets.cache.places import places
from datamod.datasets.engines import local
from tests import corpora, samples
from tests.support import environment

PACKED = f"dataset.path=web {corpora.PACKED}"


@pytest.fixture
def prepare(monkeypatch, capsys):
    """The command in this process. Returns what it prints."""
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(overrides, status=0):
        monkeypatch.setattr(sys, "argv", ["datamod", "prepare", *overrides.split()])
        ended = 0
        try:
            cli.main()
        except SystemExit as end:
            ended = end.code
        output = "".join(capsys.readouterr())
        assert ended == status, output
        return output

    return call


def contents(index):
    return {path.name: path.read_bytes() for path in Path(index).glob("*/*")}


@pytest.mark.slow
def test_a_rerun_reads_only_what_is_missing_and_a_bad_file_is_named(prepare):
    bad = corpora.write(files=4)[2]
    whole = bad.read_bytes()
    bad.write_bytes(whole[:-40])
    overrides = f"{PACKED} dataset.index=web.index prepare.workers=2"
    output = prepare(overrides, status=2)
    assert "failed for 1 of 4 files" in output and bad.name in output
    bad.write_bytes(whole)
    assert len(contents("web.index")) == 3
    kept = {path: path.stat().st_ino for path in Path("web.index/files").iterdir()}
    output = prepare(overrides)
    assert "Indexing web: 1 file " in output and "index:   web.index" in output
    assert all(path.stat().st_ino == inode for path, inode in kept.items())
    assert "tasks:   none" in prepare(overrides)


@pytest.mark.slow
def test_it_fills_the_caches_of_a_mixtures_parts_as_a_run_would(prepare):
    samples.image_folder()
    part = "{name:image_folder,path:images,cache:true}"
    overrides = f"dataset=mixture dataset.parts={{a:{part},b:{part.replace('images', 'others')}}}"
    shutil.copytree("images", "others")
    assert "new entries" in prepare(overrides)
    filled = [place.id for place in places()]
    pipeline = DataPipeline.from_config(compose(overrides.split()))
    assert all(len([*pipeline.loader(split)]) for split in ("train", "val"))
    assert len(filled) >= 2 and [place.id for place in places()] == filled


def test_it_says_so_if_nothing_is_kept(prepare):
    assert "set dataset.cache=true" in prepare(f"dataset=table {samples.table()}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("prepare.engine=rey", "local or slurm or ray"),
        ("prepare.engine=ray", "only dataset=shards has tasks"),
        ("prepare.slurm.partition=cpu", "set prepare.engine=slurm"),
        ("prepare.engine=slurm prepare.slurm.time=2h", "Give it in minutes"),
    ],
)
def test_faults_in_its_keys_are_refused(prepare, overrides, words):
    assert words in prepare(overrides, status=2)


def test_results_that_this_machine_cannot_see_are_refused(prepare, monkeypatch):
    def elsewhere(work, cores):
        yield from ((task, None) for task in work.tasks)

    corpora.write(files=2)
    monkeypatch.setattr(local, "on_cores", elsewhere)
    monkeypatch.setattr(command, "_LONGEST_LAG", 0)
    assert "Set dataset.index to a URL" in prepare(PACKED, status=2)


def under_srun(variables, rank):
    sys.stderr = sys.__stderr__  # for a traceback
    os.environ.clear()
    os.environ.update(variables, SLURM_PROCID=str(rank), DATAMOD_CACHE=f"node-{rank}")
    command.main(f"{PACKED} prepare.workers=1".split())


@pytest.mark.slow
def test_the_tasks_of_srun_share_the_work_and_each_gets_what_one_process_makes(prepare):
    corpora.write(files=6)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    variables = environment(SLURM_STEP_NUM_TASKS="2", SLURM_NTASKS="2", SLURM_NNODES="2", **place)
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=under_srun, args=(variables, rank)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    prepare(f"{PACKED} prepare.workers=2")
    made = [
        {path.name: path.read_bytes() for path in Path(cache).glob("entries/*/files/*")}
        for cache in ("node-0", "node-1", ".cache")
    ]
    assert len(made[0]) >= 6 and made[0] == made[1] == made[2]
