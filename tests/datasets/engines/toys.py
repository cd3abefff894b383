"""Tasks for the engines' tests. Workers import them from here, without torch."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from datamod.system.atomic_write import write_atomically


@dataclass(frozen=True)
class Toy:
    """Writes its name as its result, and notes each run in `log`."""

    name: str
    output: str
    log: str
    fault: str = ""
    size: int = 1

    def __call__(self):
        is_first = self.name not in [name for name, _ in runs(self.log)]
        with open(self.log, "a") as file:
            file.write(f"{self.name} {os.environ.get('RANK', os.getpid())}\n")
        if self.fault == "raises":
            raise KeyError("text")
        if self.fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "kills its job":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(100)
        if self.fault == "is preempted" and is_first:
            os.kill(os.getppid(), signal.SIGUSR2)
            time.sleep(100)
        if self.fault == "meets another":  # so that no one process can do all
            while len({process for _, process in runs(self.log)}) < 2:
                time.sleep(0.01)
        write_atomically(Path(self.output), self.name.encode())


def toys(count, folder="results", faults=(), usual=""):
    """`faults` maps a task's number to its fault. The first is the largest."""
    folder, log, faults = Path(folder).absolute(), os.path.abspath("runs.log"), dict(faults)
    return [
        Toy(f"file-{n}", str(folder / f"{n}.result"), log, faults.get(n, usual), count - n)
        for n in range(count)
    ]


def runs(log="runs.log"):
    """The task and the process or rank of each run so far."""
    return (
        [line.split() for line in Path(log).read_text().splitlines()] if Path(log).exists() else []
    )


def missing(tasks):
    """The names of those without the right result."""
    return [
        task.name
        for task in tasks
        if not Path(task.output).exists() or Path(task.output).read_text() != task.name
    ]
