"""What passes or fails: the GPU tests, and train.py."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from suite.on_gpu.setting import Setting

_ROOT = Path(__file__).resolve().parents[3]


def jobs(setting: Setting) -> dict[str, Callable[[], dict[str, Any]]]:
    return {"tests": partial(_tests, setting), "train.py": partial(_train, setting)}


def _tests(setting: Setting) -> dict[str, Any]:
    options = ["-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    summary = _python(setting, "-m", "pytest", _ROOT / "tests/gpu", *options)
    return {"status": "ok" if "passed" in summary[-1] else "skipped", "why": summary[-1]}


def _train(setting: Setting) -> dict[str, Any]:
    backend, steps = setting.sized("nccl", "gloo"), setting.sized(25, 1)
    overrides = {
        "loader.num_workers": setting.sized(2, 0),
        "split.val": setting.sized(64, 0.5),
        "trainer.accelerator": setting.device,
        "trainer.strategy": "ddp",
        "trainer.precision": "bf16-mixed",
        "trainer.max_epochs": 2,
        "trainer.limit_train_batches": steps,
        "trainer.enable_progress_bar": "false",
        "hydra.run.dir": f"run-{os.getpid()}",
    }
    given = [*setting.photo_overrides(), *(f"{key}={value}" for key, value in overrides.items())]
    lines = _python(setting, _ROOT / "train.py", *given)
    if not any(f"distributed_backend={backend}" in line for line in lines):
        raise RuntimeError(f"It did not use {backend}.")
    return {"why": f"loader=gpu, bf16, {backend}"}


def _python(setting: Setting, *arguments: Any) -> list[str]:
    """Its lines are passed on as they come, so that a hang leaves them behind."""
    paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    added = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=setting.folder,
        env=os.environ | added,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        lines = []
        for line in process.stdout:
            os.write(1, line)
            lines.append(line.decode(errors="replace").strip())
    if process.returncode:
        raise RuntimeError(lines[-1] if lines else f"exit code {process.returncode}")
    return lines
