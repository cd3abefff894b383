"""A real torchrun job: two agents on loopback, each with a cache of its own."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import samples
from tests.support import ROOT, environment

MINE = """
import json, os, signal, lightning

class Watch(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        with open(f"{os.environ['ATTEMPT']}_{trainer.global_rank}.jsonl", "a") as file:
            print(json.dumps([trainer.global_step, batch["label"].tolist()]), file=file)
        if (os.environ["ATTEMPT"], trainer.node_rank, trainer.global_step) == ("lost", 1, 9):
            os.kill(os.getppid(), signal.SIGKILL)  # the node's agent
            os.kill(os.getpid(), signal.SIGKILL)
"""
JOB = (
    "dataset=table dataset.path=rows.csv dataset.num_classes=0 dataset.cache=true split.val=11 "
    "loader.batch_size=4 checkpoint_every=4 hydra.run.dir=run trainer.num_nodes=2 "
    "trainer.max_epochs=3 trainer.accelerator=cpu trainer.enable_progress_bar=false "
    "trainer.callbacks.watch._target_=mine.Watch"
)


def attempt(name, caches, *overrides):
    """The agents' exit statuses, and their output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port}"
    agents = []
    try:
        with open(f"{name}.log", "a") as log:
            for node, cache in enumerate(caches):
                command = [sys.executable, *launch.split(), f"--node-rank={node}"]
                command += ["--local-addr=127.0.0.1", ROOT / "train.py", *JOB.split(), *overrides]
                env = environment(ATTEMPT=name, DATAMOD_CACHE=str(Path(cache).absolute()))
                env["GLOO_SOCKET_IFNAME"] = "lo"
                agents.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        return [agent.wait(280) for agent in agents], Path(f"{name}.log").read_text()
    finally:
        for agent in agents:
            agent.terminate()  # which it passes on to its rank
            agent.wait()


def steps(name):
    """Each step's rows, on both ranks."""
    first, second = (
        dict(map(json.loads, Path(f"{name}_{rank}.jsonl").read_text().splitlines()))
        for rank in range(2)
    )
    return {step: first[step] + rows for step, rows in second.items()}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_job_that_loses_a_node_resumes_with_each_row_once():
    Path("mine.py").write_text(MINE)
    samples.write_csv("rows.csv", ["x", "label"], [(n % 7, n) for n in range(51)])
    statuses, output = attempt("lost", ["a", "b"])
    assert statuses == [1, -9] and not Path("run/metrics.json").exists(), output
    resume = "ckpt_path=run/checkpoints/last.ckpt", "loader.num_workers=1"
    statuses, output = attempt("resumed", ["a", "c"], *resume)
    assert statuses == [0, 0], output

    before, after = steps("lost"), steps("resumed")
    assert [*before] == [*range(10)] and [*after] == [*range(8, 15)]
    assert [before[8], before[9]] == [after[8], after[9]]
    epochs = np.reshape([*(before | after).values()], (3, 40)).tolist()
    assert [sorted(rows) for rows in epochs] == [sorted(np.load("run/split.npz")["train"])] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert all(any(Path(cache).glob("entries/*.entry")) for cache in "abc")
    assert json.loads(Path("run/metrics.json").read_text())["val/rmse"] > 0
