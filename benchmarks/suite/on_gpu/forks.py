"""A process for each job, so that a crash, a hang or a CUDA fault loses no other.

They are forks, which need not import torch again. So this process must never start CUDA, nor
torch's threads.
"""

import atexit
import faulthandler
import json
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

_KEPT_OUTPUT = 12_000
_DUMP_SECONDS = 0.5


class Fork:
    def __init__(self, job: Callable[[], dict[str, Any]], cpus: list[int] | None = None) -> None:
        self._output, self._answer = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._began = time.monotonic()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(job, cpus)
        )
        self._process.start()
        atexit.register(self._end)  # Ctrl-C does not reach a group of its own

    def result(self, seconds: float, deadline: float = float("inf")) -> dict[str, Any]:
        """The job's own result, with a `status` of ok, skipped, failed or timed out."""
        limit = min(self._began + seconds, deadline)
        # Not join(), which would also wait for any worker that outlives a crash.
        while (is_stuck := self._process.is_alive()) and time.monotonic() < limit:
            time.sleep(0.02)
        if is_stuck:
            os.kill(self._process.pid, signal.SIGUSR1)
            time.sleep(_DUMP_SECONDS)
        self._end()
        with self._output, self._answer:
            self._output.seek(0)
            self._answer.seek(0)
            output, answer = self._output.read().decode(errors="replace"), self._answer.read()
        if answer:
            result = json.loads(answer)
        elif is_stuck:
            result = {"status": "timed out"}
        else:
            result = {"status": "failed", "why": f"exit code {self._process.exitcode}"}
        return result | {"output": output[-_KEPT_OUTPUT:]}

    def _end(self) -> None:
        atexit.unregister(self._end)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def _run(self, job: Callable[[], dict[str, Any]], cpus: list[int] | None) -> None:
        os.setsid()
        for descriptor in (1, 2):
            os.dup2(self._output.fileno(), descriptor)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        if cpus:
            os.sched_setaffinity(0, cpus)
            torch.set_num_threads(len(cpus))
        try:
            result = {"status": "ok"} | job()
        except ModuleNotFoundError as error:
            result = {"status": "skipped", "why": str(error)}
        except Exception as error:
            os.write(2, traceback.format_exc().encode())
            result = {"status": "failed", "why": f"{error!r:.200}"}
        result["seconds"] = round(time.monotonic() - self._began, 1)
        os.write(self._answer.fileno(), json.dumps(result).encode())
        os._exit(0)
