"""Shares data preparation tasks among the ranks of a job, through torch's key-value store.

No collective is used, so none can time out, and a rank that reads the data alone waits for nobody.
The tasks fall into a few groups for each rank. A rank claims a group, runs it, and posts the
results. Meanwhile it increments a heartbeat counter, and if the counter stops, another rank takes
the group over.
"""

import itertools
import json
import logging
import os
import threading
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import torch.distributed as dist

from datamod.compat.torch import default_store
from datamod.config.urls import is_url
from datamod.datasets.tasks import Engine, FileTask, TaskOutcome, Work, engine_in_force, using
from datamod.system.atomic_write import write_atomically

PATIENCE = 60.0  # seconds without a heartbeat, after which a rank counts as dead
_POLL = 0.05  # seconds
_GROUPS = 4  # groups of tasks for each rank
_MOST_POSTED = 2 << 30  # bytes of results, which stay in the memory of the store's host
_CHUNK = 4 << 20  # the store takes values of up to 8 MB
_reads = itertools.count()  # all ranks run one program, so they number their reads alike
# The (store, rank, size) that `meet_ranks` has set up under srun.
_met: list[tuple[dist.Store, int, int]] = []
log = logging.getLogger("datamod")


def meet_ranks() -> int:
    """Lets the ranks of torchrun or srun find each other before they have a process group.

    All of them must call it. Returns their number.
    """
    if not (job := _job()):
        size = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
        if size == 1 or "TORCHELASTIC_RUN_ID" in os.environ:
            return 1
        from lightning.fabric.plugins.environments import SLURMEnvironment

        # A later process group on the same port shares this server. SLURMEnvironment.__init__ is
        # skipped, because it refuses srun --ntasks.
        slurm = object.__new__(SLURMEnvironment)
        rank, address = slurm.global_rank(), (slurm.main_address, slurm.main_port)
        job = dist.TCPStore(*address, None, rank == 0, multi_tenant=True), rank, size
        _met.append(job)
    store, _, size = job
    store.add("datamod/arrived", 1)
    deadline = time.monotonic() + PATIENCE
    while store.add("datamod/arrived", 0) % size and time.monotonic() < deadline:
        time.sleep(_POLL)
    return size


@contextmanager
def reading_together() -> Iterator[None]:
    """Shares the tasks of a `with` block among the ranks, and waits for all at its end.

    Otherwise a rank with a warm cache would go ahead to a collective, and time out there.
    """
    if not (job := _job()):
        yield
        return
    store, rank, size = job
    store = dist.PrefixStore(f"datamod/{next(_reads)}", store)
    store.add("readers", 1)
    try:
        with _beating(store, "beat"), using(partial(_shared, store, rank, size, engine_in_force())):
            yield
    finally:
        with suppress(RuntimeError):  # the store's host may have finished, and left
            store.add("readers", -1)
    with suppress(RuntimeError):
        pulses = _Pulses(store)
        while store.add("readers", 0) and pulses.is_alive("beat"):
            time.sleep(_POLL)


def _job() -> tuple[dist.Store, int, int] | None:
    """The store, this rank and the number of ranks; None unless there are several."""
    if _met or not dist.is_available():
        return _met[0] if _met else None
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _torchruns_store(os.getpid()), int(os.environ["RANK"]), size
    if dist.is_initialized() and dist.get_world_size() > 1:
        return default_store(), dist.get_rank(), dist.get_world_size()
    return None


@cache
def _torchruns_store(process: int) -> dist.Store:
    """A client of torchrun's store, cached by `process` so that a fork gets its own client."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def _shared(
    store: dist.Store, rank: int, size: int, engine: Engine, work: Work
) -> Generator[TaskOutcome, None, None]:
    """The engine that runs the groups that this rank claims, and receives the others' results."""
    # A task's group depends only on its own key, because ranks may lack different results.
    groups, count = defaultdict(list), _GROUPS * size
    for task in work.tasks:
        groups[zlib.crc32(_key(task).encode()) % count].append(task)
    left = sorted(groups, key=lambda number: (number - _GROUPS * rank) % count)
    store, me = dist.PrefixStore(ascii(work.title), store), uuid.uuid4().hex
    pulses = _Pulses(store)
    with _beating(store, me):
        while left:
            for number in list(left):
                tasks = groups[number]
                if store.check([f"{number}/made"]):
                    made = json.loads(store.get(f"{number}/made"))
                    lacking = []
                    for task in tasks:
                        if _receive(store, task, made):
                            yield task, None
                        else:
                            lacking.append(task)
                    if lacking:
                        yield from engine(Work(work.title, lacking, work.threads))
                elif _claim(store, f"{number}/owner", me, pulses):
                    made = {}
                    for task, failure in engine(Work(work.title, tasks, work.threads)):
                        if failure is None:
                            made[_key(task)] = _post(store, task, size)
                        yield task, failure
                    store.set(f"{number}/made", json.dumps(made))
                else:
                    continue
                left.remove(number)
            time.sleep(_POLL * len(left))  # poll less often when many groups are left


def _claim(store: dist.Store, key: str, me: str, pulses: "_Pulses") -> bool:
    """Tries to claim a group that is free or whose owner has died. Returns whether it succeeded."""
    owner = store.compare_set(key, "", me).decode()
    if owner != me and not pulses.is_alive(owner):
        owner = store.compare_set(key, owner, me).decode()
    return owner == me


def _key(task: FileTask) -> str:
    """A result's name, which is the same on every machine."""
    return ascii(os.path.basename(task.output))


def _post(store: dist.Store, task: FileTask, size: int) -> int:
    """Puts a result in the store, for machines without this disk. Returns its number of chunks."""
    if is_url(task.output) or os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        return 0
    nbytes = os.path.getsize(task.output)
    if (posted := store.add("posted", nbytes)) > _MOST_POSTED:
        if posted - nbytes <= _MOST_POSTED:
            log.warning(
                "The index is too large to send between machines, so those that do not share its "
                "folder each make the rest. To spare that, set dataset.index to a shared place."
            )
        return 0
    content, starts = Path(task.output).read_bytes(), range(0, nbytes + 1, _CHUNK)
    for number, start in enumerate(starts):
        store.set(f"{_key(task)}/{number}", content[start : start + _CHUNK])  # type: ignore[arg-type]
    return len(starts)


def _receive(store: dist.Store, task: FileTask, made: dict[str, int]) -> bool:
    """Fetches a result that another rank has made, and returns whether it is now in place."""
    if is_url(task.output):
        return _key(task) in made
    if not os.path.exists(task.output) and (chunks := made.get(_key(task))):
        content = b"".join(store.get(f"{_key(task)}/{number}") for number in range(chunks))
        write_atomically(Path(task.output), content)
    return os.path.exists(task.output)


@contextmanager
def _beating(store: dist.Store, key: str) -> Iterator[None]:
    """Increments the store's `key` on a thread, to show other ranks that this rank is alive."""
    is_over = threading.Event()

    def beat() -> None:
        with suppress(RuntimeError):
            while not is_over.wait(PATIENCE / 12):
                store.add(key, 1)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


class _Pulses:
    """Tells whether a heartbeat has moved lately, by this machine's clock alone."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._first_seen: dict[tuple[str, int], float] = {}

    def is_alive(self, key: str) -> bool:
        beat, now = (key, self._store.add(key, 0)), time.monotonic()
        return now - self._first_seen.setdefault(beat, now) < PATIENCE
