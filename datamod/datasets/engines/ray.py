"""Runs data preparation tasks on Ray (`prepare.engine=ray`): the user's cluster, or a local one."""

import logging
import os
import sys
import tempfile
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from datamod.config.schema.prepare import PrepareOptions
from datamod.datasets.engines.local import ONE_CORE
from datamod.datasets.tasks import FileTask, TaskOutcome, Work, attempt
from datamod.errors import ConfigError, import_extra
from datamod.system.cpus import usable_cpus

# By default, Ray sends usage statistics, and contacts a public address to find its own IP.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_MOST_SUBMITTED = 10_000
log = logging.getLogger("datamod")


class OnRay(ExitStack):
    """Runs tasks on Ray. It connects on first use, and disconnects when its `with` block ends."""

    def __init__(self, option: PrepareOptions) -> None:
        super().__init__()
        self._address = option.address or os.environ.get("RAY_ADDRESS") or "local"
        self._workers, self._remote = option.workers, None
        self._environment = dict(ONE_CORE)
        if self._address == "local":
            self._environment["HOME"] = str(Path.home())  # where credentials may lie

    def __call__(self, work: Work) -> Generator[TaskOutcome, None, None]:
        remote = self._remote = self._remote or self._connect()
        ended: SimpleQueue[Future[ConfigError | None]] = SimpleQueue()
        # Each task's ObjectRef is kept, because Ray drops a result that has no reference.
        running: dict[Future[ConfigError | None], tuple[FileTask, object]] = {}
        waiting = iter(sorted(work.tasks, key=lambda task: -task.size))
        # A local cluster has just the workers' cores, and so limits the tasks by itself.
        most = self._workers if self._workers and self._address != "local" else _MOST_SUBMITTED
        for _ in work.tasks:
            for task in islice(waiting, most - len(running)):
                reference = remote.remote(task, self._environment)
                running[future := reference.future()] = task, reference
                future.add_done_callback(ended.put)
            future = ended.get()
            task, _ = running.pop(future)
            error = future.exception()
            yield task, ConfigError(f"Ray gave it up: {error}") if error else future.result()

    def _connect(self) -> Any:
        if self._address == "local":
            ray = self._start()
        else:
            ray = import_extra("ray", "prepare.engine=ray")
            try:
                ray.init(address=self._address, logging_level="warning")
            except (ConnectionError, ValueError) as error:
                raise ConfigError(
                    f"Cannot join the Ray cluster at {self._address}: {error}\n"
                    "Check prepare.address, or unset it and RAY_ADDRESS to use this machine."
                ) from None
        self.callback(ray.shutdown)
        return ray.remote(num_cpus=1)(_run)  # Ray tries a task again if its worker or node dies

    def _start(self) -> ModuleType:
        if "ray" in sys.modules and not _QUIET.items() <= os.environ.items():
            raise ConfigError(
                "Ray has been imported already, so a cluster that is started now would contact "
                "other machines.\nName a cluster with prepare.address, or use prepare.engine=local."
            )
        log.info("Starting Ray on this machine. To join a cluster, set prepare.address.")
        home = self.enter_context(tempfile.TemporaryDirectory())
        # Without this file in its home, Ray asks the clouds' metadata services where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(_QUIET)
        with _home_at(home):
            ray = import_extra("ray", "prepare.engine=ray")
            ray.init(
                address="local",
                _node_ip_address="127.0.0.1",
                include_dashboard=False,
                num_cpus=self._workers or usable_cpus(),
                num_gpus=0,
                resources={"TPU": 0},
                object_store_memory=100 << 20,
                logging_level="warning",
            )
        return ray


@contextmanager
def _home_at(folder: str) -> Iterator[None]:
    own, os.environ["HOME"] = str(Path.home()), folder
    try:
        yield
    finally:
        os.environ["HOME"] = own


def _run(task: FileTask, environment: dict[str, str]) -> ConfigError | None:
    os.environ.update(environment)
    return attempt(task)
