"""Real sweeps. Each costs seconds, so each is asked several things."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

from datamod.system.cpus import usable_cpus
from tests.support import ROOT, environment, run, wait_until

pytestmark = pytest.mark.slow
TRAIN = ROOT / "train.py"
QUICK = [
    "trainer.max_steps=4",
    "trainer.accelerator=cpu",
    "dataset=custom",
    "dataset.source._target_=rows.points",
    "trainer.enable_progress_bar=false",
    "trainer.callbacks.witness._target_=mine.Witness",
]
FATE, FATES = "trainer.callbacks.witness.fate", "trainer.callbacks.witness.fates"


@pytest.fixture(autouse=True)
def users_modules(in_scratch_folder):
    for name in ("mine.py", "rows.py"):
        shutil.copy(Path(__file__).with_name(name), name)


def sweep(*overrides, status=0):
    output = run(TRAIN, *QUICK, *overrides, status=status)
    assert output.count("jobs done") == 1 and not Path("outputs").exists()
    return output, results()


def results():
    """The rows of the only sweep, once no process of its jobs is left."""
    (folder,) = Path("multirun").glob("*/*")
    pids = [pid for f in folder.glob("*/seen*.json") for pid in json.loads(f.read_text())["pids"]]
    assert pids
    wait_until(lambda: not any(map(is_running, pids)))
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def seen(row, rank=0):
    return json.loads(Path(row["folder"], f"seen{rank}.json").read_text())


def test_a_grid_is_ranked_and_outlives_errors_and_crashes():
    output, rows = sweep(
        "sweep=grid",
        "metric=val/acc",
        "lr=1,0,0.01",
        "loader.num_workers=0,2",
        "loader.backend=process",
        f"{FATES}={{job0:raise0,job1:kill}}",
        "loader.persistent_workers=true",
        "loader.prefetch_factor=2",
        status=1,
    )
    assert [row["status"] for row in rows] == ["done"] * 4 + ["failed"] * 2
    assert [row["lr"] for row in rows[:4]] == ["0.01", "0.01", "0", "0"]
    printed = re.findall(r"^ *(\d+) .* (done|failed) *$", output, re.MULTILINE)
    assert printed == [(row["job"], row["status"]) for row in rows]
    for row in rows[:4]:
        metrics = json.loads(Path(row["folder"], "metrics.json").read_text())
        assert float(row["val/acc"]) == metrics["val/acc"]
    assert rows[4]["cause"] == "RuntimeError: [bold]no luck" and "signal 9" in rows[5]["cause"]
    assert "job 0 failed: RuntimeError: [bold]no luck" in output and "4 of 6" in output
    assert "Traceback" in Path(rows[4]["folder"], "train.log").read_text()
    # Persistence and prefetch neither crash the job without workers nor change the batches.
    inline, forked = map(seen, rows[:2])
    assert (inline["started"], forked["started"]) == (0, 2 + 2)  # to train and validate
    assert inline["batches"] == forked["batches"] and len(inline["batches"]) == 4


def test_joblib_jobs_have_workers_and_share_the_cache_the_split_and_the_cpus():
    _, rows = sweep(
        "sweep=joblib",
        "dataset.source._target_=rows.five",
        "split.val=1",
        "loader.batch_size=1",
        "loader.num_workers=0,1,auto",
    )
    by_workers = {row["loader.num_workers"]: seen(row) for row in rows}
    assert [by_workers[count]["started"] for count in ("0", "1")] == [0, 1 + 1]
    assert by_workers["0"]["batches"] == by_workers["1"]["batches"]
    assert len({str(batch) for batch in by_workers["1"]["batches"]}) == 4
    assert by_workers["auto"]["workers"] <= max(usable_cpus() // 2, 1)
    assert len({Path(row["folder"], "split.npz").read_bytes() for row in rows}) == 1
    assert len(rows) == 3 and Path("builds").read_text() == "once"


def test_optuna_follows_the_metric_and_outlives_failed_and_nan_trials():
    _, rows = sweep(
        "sweep=optuna",
        "metric=luck",
        "direction=maximize",
        "lr=tag(log,interval(1e-4,1e-1))",
        "sampler=random,weighted",
        f"{FATES}={{job0:diverge,job2:raise0}}",
        "hydra.sweeper.n_trials=5",
        "hydra.sweeper.sampler.n_startup_trials=2",
        status=1,
    )
    assert [(row["job"], row["cause"]) for row in rows[3:]] == [
        ("0", "luck is NaN or infinite"),
        ("2", "RuntimeError: [bold]no luck"),
    ]
    rates = [float(row["lr"]) for row in rows[:3]]
    assert rates == sorted(set(rates), reverse=True)
    best = yaml.safe_load(next(Path("multirun").glob("*/*/optimization_results.yaml")).read_text())
    assert best["best_params"] == {"lr": rates[0], "sampler": rows[0]["sampler"]}


def test_optuna_gives_ranks_the_same_trial_and_wastes_none_on_a_metric_that_runs_lack():
    output, (*skipped, row) = sweep(
        "sweep=optuna",
        "metric=test/acc",
        "lr=interval(0.001,0.1)",
        "trainer.devices=2",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.sampler.seed=null",
        status=1,
    )
    assert seen(row, 0)["lr"] == seen(row, 1)["lr"] == float(row["lr"])
    assert seen(row, 0)["batches"] != seen(row, 1)["batches"] and float(row["val/acc"]) > 0
    assert [each["status"] for each in skipped] == ["not run"]
    assert "no metric=test/acc" in row["cause"] and "val/acc" in row["cause"]
    assert "Traceback" not in output


def test_submitit_runs_a_grid_from_a_file_with_the_users_modules():
    Path("conf/experiment").mkdir(parents=True)
    params = {FATE: "raise0,null", "lr": "1,2,3"}
    grid = yaml.safe_dump({"hydra": {"sweeper": {"params": params}}})
    Path("conf/experiment/grid.yaml").write_text(f"# @package _global_\n{grid}")
    _, rows = sweep(
        "sweep=submitit_local", "+experiment=grid", "lr=0.02", "--config-dir=conf", status=1
    )
    assert [(row[FATE], row["status"]) for row in rows] == [("null", "done"), ("raise0", "failed")]
    assert seen(rows[0])["lr"] == 0.02 and np.isfinite(float(rows[0]["val/loss"]))


def test_a_grid_outlives_a_failed_rank_and_ctrl_c_leaves_its_table_and_no_workers():
    grid = ["-m", "trainer.devices=2", f"{FATE}=raise1,wait,null", "loader.num_workers=1"]
    command = [sys.executable, TRAIN, *QUICK, *grid, "loader.backend=process"]
    with subprocess.Popen(
        command,
        env=environment(),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: all(Path(f"waiting{rank}").exists() for rank in (0, 1)), 200)
        finally:
            os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
    rows = results()
    assert [row["status"] for row in rows] == ["unfinished", "not run", "failed"]
    assert rows[2]["cause"] == "RuntimeError: [bold]no luck" and len(seen(rows[0])["pids"]) > 2
