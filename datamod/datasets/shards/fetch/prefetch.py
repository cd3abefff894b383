"""Prefetches blocks of shard rows into the cache, on threads of the loader's main process."""

import logging
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamod.datasets.cache.places import show_size
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.indices import Indices

log = logging.getLogger("datamod")
_CLAIMED_SHARE = 0.85  # of the cache; the rest is slack, because ranks drift apart
_STREAMED_SHARE = 0.6  # the same for compressed files, whose skipped blocks are cached too


class ForkGate:
    """Makes a fork wait for running fetches, so that no worker inherits a library's held lock."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._entry, self._idle, self._inside = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def passing(self) -> Iterator[None]:
        with self._entry, self._idle:
            self._inside += 1
        try:
            yield
        finally:
            with self._idle:
                self._inside -= 1
                self._idle.notify_all()

    def close(self) -> None:
        self._entry.acquire()
        with self._idle:
            self._idle.wait_for(lambda: not self._inside)

    def reopen(self) -> None:
        self._entry.release()


_gate = ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.close, after_in_parent=_gate.reopen, after_in_child=_gate.reset
    )


class Fetches:
    """A queue of blocks, and the threads that fetch them into the cache.

    Blocks wait here and not in the thread pool, because Python runs a pool's whole queue at exit.
    """

    def __init__(self, store: ShardStore) -> None:
        # A fetch that fails here is made again, with all its retries, by the batch that needs it.
        storage = replace(store.storage, retries=min(store.storage.retries, 1), longest_wait=0)
        self._store = replace(store, storage=storage)
        self._idle = threading.Semaphore(store.threads)
        self._pool = ThreadPoolExecutor(store.threads, "datamod-prefetch")
        self._waiting: deque[int] = deque()

    def add(self, blocks: Iterable[int]) -> None:
        self._waiting.extend(blocks)
        for _ in range(len(self._waiting)):
            if not self._idle.acquire(blocking=False):
                break
            self._submit()

    def finish(self, block: int) -> None:
        """Fetches a block now. A failure is left for the batch that needs the block to report."""
        with suppress(Exception):
            self._store.open(block).close()

    def stop(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _submit(self) -> None:
        with suppress(RuntimeError):  # the pass or the program has ended
            self._pool.submit(self._fetch_one)

    def _fetch_one(self) -> None:
        try:
            block = self._waiting.popleft()
        except IndexError:
            self._idle.release()
            return
        with _gate.passing():
            self.finish(block)
        self._submit()


class BlockPrefetcher:
    """Fetches the blocks of the coming batches, for one pass of one rank.

    The loader calls `want` for coming steps, `release` for finished ones, and then `fetch`. The
    rank may claim `share` of the cache. `to_rows` maps the drawn rows, which may be packs, to rows
    of the store in the same blocks.
    """

    def __init__(
        self, store: ShardStore, share: float, to_rows: Callable[[Indices], Indices] = np.asarray
    ) -> None:
        assert store.cache is not None
        self._to_rows = to_rows
        self._store, self._fetches = store, Fetches(store)
        self._cache, self._sizes = store.cache, store.blocks.stored
        claimable = _CLAIMED_SHARE if store.blocks.streams is None else _STREAMED_SHARE
        self._room = self._cache.limit * share * claimable
        # Each claimed block's last step, in order.
        self._last_use: OrderedDict[int, int] = OrderedDict()
        self._claimed, self._has_news, self._has_warned = 0, False, False
        self._to_fetch: list[int] = []
        self._first_uses: deque[tuple[int, int]] = deque()  # (step, block), for compressed files
        self._due: int | None = None  # the step that is handed out after the next `fetch`
        self._reader = self._cache.new_reader()
        self._finalizer = weakref.finalize(self, _end, os.getpid(), self._fetches, self._reader)

    def want(self, step: int, rows: Indices, is_due: bool) -> bool:
        """Claims the blocks of a step's rows, and returns whether all fitted in the cache.

        The blocks of a step that `is_due` are claimed even if they do not fit.
        """
        is_whole, self._due = True, step if self._due is None else self._due
        for block in dict.fromkeys(self._store.blocks.of(self._to_rows(rows)).tolist()):
            if block not in self._last_use:
                size = self._sizes.item(block)
                if not is_due and self._claimed + size > self._room:
                    is_whole = False
                    continue
                self._claimed += size
                self._to_fetch.append(block)
                if self._store.blocks.streams is not None:
                    self._first_uses.append((step, block))
            self._last_use[block] = step
            self._last_use.move_to_end(block)
        return is_whole

    def release(self, step: int) -> None:
        """Gives up the blocks that no step after this one has wanted."""
        while self._last_use and next(iter(self._last_use.values())) <= step:
            block, _ = self._last_use.popitem(last=False)
            self._claimed -= self._sizes.item(block)
            self._cache.release(block)
            self._has_news = True

    def fetch(self) -> None:
        """Publishes the claims, and starts to fetch the newly wanted blocks."""
        if self._has_news or self._to_fetch:
            self._cache.claim(self._reader, list(self._last_use))
        self._fetches.add(block for block in self._to_fetch if not self._cache.has(block))
        self._to_fetch, self._has_news = [], False
        if self._due is not None:
            # Wait for these blocks, or a worker would decompress their file from its start.
            while self._first_uses and self._first_uses[0][0] <= self._due:
                self._fetches.finish(self._first_uses.popleft()[1])
            self._due += 1
        if self._claimed > 1.25 * self._cache.limit and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The batches under way need %s of blocks, so some are fetched twice. Raise "
                "dataset.cache_limit=%s, or lower loader.num_workers.",
                *map(show_size, (self._claimed, self._cache.limit)),
            )

    def close(self) -> None:
        self._finalizer()


def _end(owner: int, fetches: Fetches, reader: Path) -> None:
    if os.getpid() == owner:  # not in a forked worker, which inherits this finalizer
        fetches.stop()
        with suppress(OSError):
            reader.unlink()
