"""Runs data preparation tasks on processes of this machine (`prepare.engine=local`)."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from datamod.datasets.tasks import FileTask, TaskOutcome, Work, attempt, on_threads
from datamod.errors import ConfigError

ONE_CORE = {"TOKENIZERS_PARALLELISM": "false"}  # the environment of a worker


def on_cores(work: Work, cores: int) -> Generator[TaskOutcome, None, None]:
    """Runs the tasks on a process per core. Too few tasks to fill the cores run on threads."""
    return on_threads(work) if 2 * len(work.tasks) <= cores else on_processes(work, cores)


def on_processes(work: Work, count: int) -> Generator[TaskOutcome, None, None]:
    """Runs the tasks on `count` processes. Unlike in a Pool, a dead worker fails only its task."""
    waiting = sorted(work.tasks, key=lambda task: task.size)  # taken from the end, largest first
    workers: dict[Connection, multiprocessing.Process] = {}
    running: dict[Connection, FileTask] = {}
    try:
        while waiting or running:
            while waiting and len(running) < count:
                pipe = next((pipe for pipe in workers if pipe not in running), None)
                if pipe is None:
                    pipe, theirs = multiprocessing.Pipe()
                    worker = multiprocessing.Process(target=_serve, args=(theirs,), daemon=True)
                    worker.start()
                    theirs.close()
                    workers[pipe] = worker
                running[pipe] = waiting.pop()
                with suppress(OSError):  # if the worker has died, `_answer` reports it
                    pipe.send(running[pipe])
            answered = wait(running)
            for ready in [pipe for pipe in running if pipe in answered]:
                yield running.pop(ready), _answer(ready, workers)
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()


def _answer(
    pipe: Connection, workers: dict[Connection, multiprocessing.Process]
) -> ConfigError | None:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        worker = workers.pop(pipe)
        worker.join()
        return ConfigError(
            f"Its worker died with status {worker.exitcode}. If memory ran out, lower "
            "prepare.workers."
        )


def _serve(pipe: Connection) -> None:
    os.environ.update(ONE_CORE)
    for name in ("SIGINT", "SIGUSR2"):  # Ctrl-C and Slurm's notice are for the parent to act on
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            pipe.send(attempt(pipe.recv()))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL if os.name == "posix" else signal.SIGTERM)
