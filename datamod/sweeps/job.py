"""What a launcher calls for each job.

Training runs in a process of its own. So a crash ends one job only, nothing is left over for the
next, and the ranks of a job never see the sweeper.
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
from datamod.sweeps.job_process import PROCESS_NAME, describe_job, lead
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
    import_path: list[str]  # the command's, where users' modules are
    script: dict[str, str]  # see `registering_script`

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
        if self.plan.is_search and run.status != "done":
            raise TrialFailed(run.cause)
        return run.metrics.get(goal.metric)  # a failure raised here would end a grid

    def _metric_never_comes(self) -> bool:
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
            describe_job(file, to_plain(config), self.plan, self.script)
            if status := self._supervise(run.number):
                self.records.blame(run.number, _ending(status))
            elif _is_first_task():
                run.metrics = self.records.metrics(run.number)
        except Exception as error:  # such as submitit's, when the time is up
            self.records.blame(run.number, f"{type(error).__name__}: {error}")
        run.cause = self.records.cause(run.number) or self.plan.goal.fault_in(run.metrics) or ""
        run.status = "failed" if run.cause else "done"
        run.seconds = time.monotonic() - began

    def _supervise(self, number: int) -> int | None:
        arguments = self.records.config_file(number), dict(os.environ)
        process = _context().Process(target=lead, args=arguments, name=PROCESS_NAME)
        process.start()
        try:
            while process.is_alive() and not self.records.cause(number):
                process.join(1)
            process.join(_GRACE_SECONDS)  # it may be waiting for a rank that has failed
        except KeyboardInterrupt:
            _signal_group(process, signal.SIGTERM)  # at which it saves its step
            process.join(_GRACE_SECONDS)
            raise
        finally:
            process.kill()
            _signal_group(process, getattr(signal, "SIGKILL", 0))
            process.join()
        return process.exitcode


def _is_first_task() -> bool:
    """Returns whether this call keeps the records, as Slurm calls the job once for each rank."""
    return os.environ.get("SLURM_PROCID", "0") == "0"


def _context() -> Any:
    if foreign_start_method():
        multiprocessing.set_start_method(None, force=True)
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    # The server imports torch once for all jobs. Unlike this process, it has run none of the
    # user's code, which may have started CUDA or threads that do not survive a fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _signal_group(process: Any, number: int) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)


def _ending(status: int) -> str:
    if status > 0:
        return f"The process ended with status {status}"
    ending = f"The process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"{ending}, as when memory runs out" if status == -9 else ending
