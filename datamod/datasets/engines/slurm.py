"""Runs data preparation tasks as a Slurm job array (`prepare.engine=slurm`), through submitit."""

import logging
import math
import shutil
import tempfile
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from datamod.config.schema.prepare import PrepareOptions
from datamod.datasets.engines.local import on_processes
from datamod.datasets.tasks import TaskOutcome, Work
from datamod.errors import ConfigError, import_extra

MOST_JOBS = 1000  # Slurm's default MaxArraySize is 1001
_WORKERS = 64  # the default of prepare.workers
_DEFAULTS = {"job_name": "datamod-prepare", "time": 240, "cpus_per_task": 1}
_POLL = 0.5  # seconds
log = logging.getLogger("datamod")


@dataclass
class _ArrayJob:
    """One job's tasks. Finished ones are logged in `journal`, for progress and for a requeue."""

    work: Work
    cores: int
    journal: Path

    def __call__(self) -> dict[str, ConfigError]:
        """Runs the unfinished tasks, and returns their errors by output path."""
        numbers = {task.output: number for number, task in enumerate(self.work.tasks)}
        finished, failures = self.finished(), {}
        left = [task for task in self.work.tasks if numbers[task.output] not in finished]
        outcomes = on_processes(Work(self.work.title, left, 1), self.cores)
        with closing(outcomes):
            for task, failure in outcomes:
                if failure is None:
                    with self.journal.open("a") as file:
                        file.write(f"{numbers[task.output]}\n")
                else:
                    failures[task.output] = failure
        return failures

    def finished(self) -> set[int]:
        lines = self.journal.read_text().split("\n")[:-1]  # the last may be half written
        return {int(line) for line in lines if line.isdigit()}

    def checkpoint(self) -> object:
        """With this method, submitit requeues a job that is preempted or runs out of time."""
        return _submitit().helpers.DelayedSubmission(self)


def on_slurm(work: Work, option: PrepareOptions) -> Generator[TaskOutcome, None, None]:
    """Deals the tasks to the jobs of an array, and yields each outcome as it becomes known."""
    keys: dict[str, Any] = _DEFAULTS | (option.slurm or {})
    parent = Path(keys.pop("folder", "outputs/prepare")).expanduser().absolute()
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=parent, prefix=time.strftime("%Y-%m-%d_%H-%M-%S_")))
    cores, tasks = keys["cpus_per_task"], sorted(work.tasks, key=lambda task: -task.size)
    count = min(math.ceil(min(option.workers or _WORKERS, len(tasks)) / cores), MOST_JOBS)
    shares = [
        _ArrayJob(Work(work.title, tasks[number::count], 1), cores, folder / f"{number}.done")
        for number in range(count)
    ]
    for share in shares:
        share.journal.touch()
    jobs = _submit(shares, folder, {"array_parallelism": count} | keys)
    log.info("Submitted an array of %d to Slurm. Its logs are in %s.", count, folder)
    running = {job: (share, set[int]()) for job, share in zip(jobs, shares)}
    has_failed = False
    try:
        while running:
            time.sleep(_POLL)
            for job, (share, reported) in list(running.items()):
                is_over = job.done()
                for number in share.finished() - reported:
                    reported.add(number)
                    yield share.work.tasks[number], None
                if is_over:
                    del running[job]
                    for task, failure in _last_outcomes(job, share, reported):
                        has_failed |= failure is not None
                        yield task, failure
    finally:
        for job in running:
            job.cancel(check=False)
    if not has_failed:
        shutil.rmtree(folder, ignore_errors=True)


def _last_outcomes(job: Any, share: _ArrayJob, reported: set[int]) -> list[TaskOutcome]:
    """The outcomes of an ended job's tasks that have not been `reported` yet."""
    rest = [task for number, task in enumerate(share.work.tasks) if number not in reported]
    if rest and job.exception():
        lost = ConfigError(f"Slurm job {job.job_id} ended early. See {job.paths.stderr}.")
        return [(task, lost) for task in rest]
    failures = job.result() if rest else {}
    return [(task, failures.get(task.output)) for task in rest]


def _submit(shares: list[_ArrayJob], folder: Path, keys: dict[str, Any]) -> list[Any]:
    submitit = _submitit()
    try:
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(**keys)
        with submitit.helpers.clean_env():  # in case this is itself a Slurm job
            return executor.submit_array(shares)
    except (RuntimeError, ValueError, OSError) as error:
        shutil.rmtree(folder)
        raise ConfigError(
            f"prepare.engine=slurm cannot submit its jobs: {error}\n"
            "Run it where sbatch works, and check the keys of prepare.slurm."
        ) from None


def _submitit() -> ModuleType:
    return import_extra("submitit", "prepare.engine=slurm")
