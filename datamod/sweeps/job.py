"""Runs one job of a sweep. Hydra's launcher calls `SweepJob` for each.

Training runs in a process of its own. So a crash ends one job only, nothing is left over for the
next, and the ranks that Lightning starts do not run the whole sweep again.
"""

import logging
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from datamod.config.parse import to_plain
from datamod.sweeps.job_process import PROCESS_NAME, run_job, save_job
from datamod.sweeps.plan import SweepPlan
from datamod.sweeps.records import Records, Run
from datamod.system.cpus import foreign_start_method

_GRACE_SECONDS = 10  # for a job that has failed or been interrupted to end by itself
_PRELOADED = [
    "lightning",
    "torch._dynamo",
    "sklearn.model_selection",
    "datamod.training.run",
    "datamod.sweeps.job_process",
]


class TrialFailed(RuntimeError):
    """Raised to make Optuna mark a trial as failed. Returning NaN would end the study."""


@dataclass(frozen=True)
class SweepJob:
    """Hydra's task function: trains one job in a child process, and returns its metric."""

    plan: SweepPlan
    records: Records
    import_path: list[str]  # the sweep command's sys.path, for importing users' modules
    script: dict[str, str]  # the user's main module, which the job imports if it registers options

    def __call__(self, config: DictConfig) -> float | None:
        hydra, goal = HydraConfig.get(), self.plan.goal
        run = Run(hydra.job.num, self.plan.settings_in(list(hydra.overrides.task)))
        sys.path.extend([each for each in self.import_path if each not in sys.path])
        if self.plan.is_search and self._metric_never_comes():
            run.cause = f"An earlier trial had no metric={goal.metric}"
        else:
            run.status, run.folder = "unfinished", hydra.runtime.output_dir
            self._warn_of_a_shared_folder(run)
            self._save(run)
            self._train(run, config)
        self._save(run)
        # Optuna goes on after an exception, but a grid would end, so a failed grid job returns.
        if self.plan.is_search and run.status != "done":
            raise TrialFailed(run.cause)
        return run.metrics.get(goal.metric)

    def _metric_never_comes(self) -> bool:
        """Whether earlier trials had metrics but never the goal's, which is then misnamed."""
        reported = [run.metrics for run in self.records.runs() if run.metrics]
        return bool(reported) and not any(self.plan.goal.metric in each for each in reported)

    def _warn_of_a_shared_folder(self, run: Run) -> None:
        others = [each for each in self.records.runs() if each.number != run.number]
        if any(each.folder == run.folder for each in others):
            logging.getLogger("datamod").warning(
                "Job %d overwrites another job's files in %s.\nPut ${hydra.job.num} in "
                "hydra.sweep.subdir.",
                run.number,
                run.folder,
            )

    def _save(self, run: Run) -> None:
        if _is_first_task():
            self.records.save(run)

    def _train(self, run: Run, config: DictConfig) -> None:
        began = time.monotonic()
        try:
            file = self.records.config_file(run.number)
            save_job(file, to_plain(config), self.plan, self.script)
            if exit_code := self._supervise(run.number):
                self.records.blame(run.number, _exit_in_words(exit_code))
            elif _is_first_task():
                run.metrics = self.records.metrics(run.number)
        except Exception as error:  # submitit raises one at Slurm's time limit
            self.records.blame(run.number, f"{type(error).__name__}: {error}")
        run.cause = self.records.cause(run.number) or self.plan.goal.fault_in(run.metrics) or ""
        run.status = "failed" if run.cause else "done"
        run.seconds = time.monotonic() - began

    def _supervise(self, number: int) -> int | None:
        """Run the job's process until it ends or a rank fails, and return its exit code."""
        arguments = self.records.config_file(number), dict(os.environ)
        process = _context().Process(target=run_job, args=arguments, name=PROCESS_NAME)
        process.start()
        try:
            while process.is_alive() and not self.records.cause(number):
                process.join(1)
            process.join(_GRACE_SECONDS)  # it may be waiting for a rank that has failed
        except KeyboardInterrupt:
            _signal_group(process, signal.SIGTERM)  # the job then saves a checkpoint
            process.join(_GRACE_SECONDS)
            raise
        finally:
            process.kill()
            _signal_group(process, getattr(signal, "SIGKILL", 0))
            process.join()
        return process.exitcode


def _is_first_task() -> bool:
    """Whether this is Slurm's task 0, or no Slurm job. Slurm runs the job once for each rank."""
    return os.environ.get("SLURM_PROCID", "0") == "0"


def _context() -> Any:
    if foreign_start_method():  # joblib sets "loky", under which no ordinary child can start
        multiprocessing.set_start_method(None, force=True)
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    # A fork server imports torch once for all jobs. Unlike this process, it has run none of the
    # user's code, which may have started CUDA or threads that do not survive a fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _signal_group(process: Any, signal_number: int) -> None:
    """Signal the job and all its ranks. `run_job` has given them a process group of their own."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal_number)


def _exit_in_words(exit_code: int) -> str:
    if exit_code > 0:
        return f"The process ended with status {exit_code}"
    ending = f"The process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"{ending}, as when memory runs out" if exit_code == -9 else ending
