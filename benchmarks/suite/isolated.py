"""A process for each contender, so that none shares threads, a heap or exit hooks with another."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from suite.contenders.feed import Feed
from suite.timing import settle

_USUAL_THREADS = torch.get_num_threads()
_EXIT_SECONDS = 20


class IsolatedFeed:
    """Starts a contender in a fork of this process, and waits without CPU between calls.

    This process must keep torch to one thread: a fork hangs in OpenMP threads that it inherits.
    """

    def __init__(self, start: Callable[[], Feed]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(start, theirs))
        self._process.start()
        theirs.close()
        if refusal := self._pipe.recv():
            raise refusal

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result of `function(feed, *arguments)` there."""
        self._pipe.send((function, arguments))
        return self._pipe.recv()

    def rate(self, steps: int | None = None, seconds: float = 0) -> float:
        settle()
        return self.call(Feed.rate, steps, seconds)

    def close(self) -> None:
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join(_EXIT_SECONDS)
        self._process.kill()

    def _serve(self, start: Callable[[], Feed], pipe: Connection) -> None:
        self._pipe.close()
        torch.set_num_threads(_USUAL_THREADS)
        try:
            feed = start()
        except ImportError as error:
            pipe.send(error)
            return
        try:
            pipe.send(None)
            for function, arguments in iter(pipe.recv, None):
                pipe.send(function(feed, *arguments))
        finally:
            feed.close()
