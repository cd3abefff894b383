import json
import os
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils import data

from tests.support import wait_until

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
PEERS = ["torchdata", "spdl", "grain", "tensordict"]


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("suite.checks"), import_module("suite.workloads.catalog")


def repeat_a_row(batches):
    for field in batches[1]:
        field[0] = field[1]


def corrupt_a_value(batches):
    batches[1][0].view(-1)[3] += 1


def change_the_dtype(batches):
    batches[1][0] = batches[1][0].double()


def add_a_column(batches):
    batches[1][0] = torch.nn.functional.pad(batches[1][0], (0, 1))


@pytest.mark.parametrize("name", ["arrays", "tokens", "inline"])
@pytest.mark.parametrize(
    "fault", [repeat_a_row, corrupt_a_value, change_the_dtype, add_a_column, list.pop]
)
def test_the_check_rejects_wrong_batches(suite, name, fault):
    checks, catalog = suite
    load = catalog.make(name, 0.005)
    checker = checks.Checker(load)
    loader = data.DataLoader(load.dataset, load.batch_size, shuffle=True, collate_fn=load.collate)
    batches = [checks.fields_of(batch) for batch in loader]
    checker.equivalent(checker.read(batches))
    fault(batches)
    with pytest.raises(checks.NotEquivalent):
        checker.equivalent(checker.read(batches))


@pytest.mark.parametrize(
    "fault",
    [
        lambda images, labels: (images * 0.5, labels),
        lambda images, labels: (images.flip(1), labels),
        lambda images, labels: (images, labels.roll(1)),
    ],
)
def test_the_check_of_random_crops_rejects_wrong_pixels_and_labels(suite, fault):
    checks, _ = suite
    torch.manual_seed(0)
    labels = torch.arange(256) % 4
    tints = torch.randn(4, 3, 1, 1)[labels]

    def crops():
        return data.TensorDataset(tints + torch.randn(256, 3, 32, 32), labels)

    workload = import_module("suite.workloads.workload").Workload
    checker = checks.Checker(workload("", crops(), 64, 0, 1, None, is_random=True))
    batches = list(data.DataLoader(crops(), 64, shuffle=True))
    checker.equivalent(checker.read(batches))
    with pytest.raises(checks.NotEquivalent):
        checker.equivalent(checker.read(fault(*batch) for batch in batches))


@pytest.mark.slow
def test_a_quick_run_needs_no_peer(tmp_path):
    for peer in PEERS:  # hides those that are installed
        (tmp_path / f"{peer}.py").write_text("raise ModuleNotFoundError")
    paths = os.pathsep.join([str(tmp_path), str(BENCHMARKS.parent)])
    command = [sys.executable, BENCHMARKS / "loaders.py", "--quick", "arrays", "--json", "out.json"]
    text = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)
    assert all(f"is missing: pip install {peer}" in text for peer in PEERS)
    (row,) = json.loads(Path("out.json").read_text())["rows"]
    timed = {entry["family"] for entry in row["entries"] if entry["values"]}
    assert timed == {"torch", "index loop", "datamod.DataLoader", "DataModule, seeded", "limit"}


@pytest.mark.slow
def test_a_quick_sweep_of_batch_sizes(tmp_path):
    command = [sys.executable, BENCHMARKS / "batch_sizes.py", "arrays", "--quick", "--rounds", "1"]
    subprocess.run([*command, "--sizes", "8", "--json", tmp_path / "sweep.json"], check=True)
    [cell] = json.loads((tmp_path / "sweep.json").read_text())["rows"]["arrays"]
    assert cell["against `index_select`"] > 0 and min(cell["against torch"]) > 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_the_gpu_command_runs_all_that_it_can_on_the_cpu():
    command = [sys.executable, BENCHMARKS / "gpu.py", "--smoke"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(Path("gpu.json").read_text())
    assert "gloo" in found["checks"]["train.py"]["why"] and len(found["rows"]) == 7
    for row in found["rows"].values():
        for entry in row["entries"].values():
            assert entry.get("rate") or "torchvision" in entry["why"]
    assert len(found["rows"]["ready"]["verdicts"]) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_gpu_job_that_fails_or_hangs_is_reported_and_leaves_no_process(suite):
    def hang():
        if os.fork():
            Path("started").touch()
        signal.pause()
        signal.pause()

    fork = import_module("suite.on_gpu.forks").Fork
    raised, killed, hung = map(fork, [lambda: 1 / 0, lambda: os._exit(3), hang])
    assert "ZeroDivisionError" in raised.result(60)["output"]
    assert killed.result(60)["why"] == "exit code 3"
    wait_until(Path("started").exists)
    (worker,) = psutil.Process(hung._process.pid).children()
    result = hung.result(0)
    assert result["status"] == "timed out" and "in hang" in result["output"]
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_the_series_benchmark_finds_equal_batches():
    command = [sys.executable, BENCHMARKS / "series.py", "--windows", "600", "--features", "2"]
    output = subprocess.check_output([*command, "--sizes", "8", "--rounds", "1"])
    assert output.splitlines()[-1].split()[0] == b"8"
