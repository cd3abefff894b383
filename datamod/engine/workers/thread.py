"""A worker thread, with the interface of a worker process."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from datamod.engine.fetch.samples import MapFetcher
from datamod.engine.messages import EpochSetup, FetchSpec
from datamod.engine.workers.main import Identity, stack_of

_GRACE_SECONDS = 1.0


class ThreadWorker:
    has_started, has_deferred = True, False

    def __init__(self, spec: FetchSpec, identity: Identity, answered: threading.Condition) -> None:
        self.identity, self._answered = identity, answered
        self._fetcher = MapFetcher(spec, "thread")
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: deque[Callable[[], Any]] = deque()
        self._stopped = False
        name = f"datamod-worker-{identity.id}"
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        init, setup = self.identity.init, None
        while (request := self._requests.get()) and not self._stopped:
            setup = request[0] or setup
            try:
                if init is not None:
                    init(self.identity.id)
                    init = None
                if setup is not None:
                    self._fetcher.begin(setup)
                    setup = None
                self._answer([self._fetcher.fetch(*request[1:])].pop)
            except BaseException as error:
                self._answer(_raiser([error]))

    def _answer(self, answer: Callable[[], Any]) -> None:
        with self._answered:
            self._answers.append(answer)
            self._answered.notify_all()

    def submit(self, setup: EpochSetup | None, indices: Any, position: int) -> None:
        self._requests.put((setup, indices, position))

    @staticmethod
    def ready(workers: Sequence["ThreadWorker"], seconds: float) -> "ThreadWorker | None":
        with (answered := workers[0]._answered):
            return answered.wait_for(
                lambda: next((w for w in workers if w._answers), None), seconds
            )

    def receive(self) -> Callable[[], Any]:
        return self._answers.popleft()

    def sample_position(self) -> int:
        return self._fetcher.note[0]

    def stack(self) -> str:
        return stack_of(self._thread)

    @staticmethod
    def stop(workers: Sequence["ThreadWorker"], patient: bool = True) -> None:
        """A thread cannot be killed: one that is stuck is left to end by itself."""
        for worker in workers:
            worker._stopped = True
            worker._requests.put(None)
        for worker in workers:
            if worker._thread is not threading.current_thread():
                worker._thread.join(_GRACE_SECONDS * patient)


def _raiser(held: list[BaseException]) -> Callable[[], Any]:
    def answer() -> Any:
        raise held.pop()  # popped, so that the traceback's frames do not keep it in a cycle

    return answer
