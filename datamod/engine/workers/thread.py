"""A worker thread, with the interface of a worker process."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence

from datamod.engine.fetch.samples import MapFetcher
from datamod.engine.messages import EpochSetup, Fetched, FetchSpec
from datamod.engine.workers.main import Identity, stack_of
from datamod.epoch.position import Keys

_Request = tuple[EpochSetup | None, Keys, int]
_GRACE_SECONDS = 1.0


class ThreadWorker:
    """A `PoolWorker` that reads in a thread. The threads of a pool share `answered`."""

    has_started, has_deferred = True, False

    def __init__(self, spec: FetchSpec, identity: Identity, answered: threading.Condition) -> None:
        self.identity, self.answered = identity, answered
        self._fetcher = MapFetcher(spec, "thread")
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self.answers: deque[Callable[[], Fetched]] = deque()
        self._stopped = False
        name = f"datamod-worker-{identity.id}"
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        init, setup = self.identity.init, None
        while (request := self._requests.get()) and not self._stopped:
            new_setup, indices, position = request
            setup = new_setup or setup
            try:
                if init is not None:
                    init(self.identity.id)
                    init = None
                if setup is not None:
                    self._fetcher.begin(setup)
                    setup = None
                # Popped from a list, so that the answer drops its reference to the batch.
                self._answer([self._fetcher.fetch(indices, position)].pop)
            except BaseException as error:
                self._answer(_raiser([error]))

    def _answer(self, answer: Callable[[], Fetched]) -> None:
        with self.answered:
            self.answers.append(answer)
            self.answered.notify_all()

    def submit(self, setup: EpochSetup | None, indices: Keys, position: int) -> None:
        self._requests.put((setup, indices, position))

    @staticmethod
    def ready(workers: Sequence["ThreadWorker"], seconds: float) -> "ThreadWorker | None":
        def first_to_answer() -> "ThreadWorker | None":
            return next((worker for worker in workers if worker.answers), None)

        with workers[0].answered:
            return workers[0].answered.wait_for(first_to_answer, seconds)

    def receive(self) -> Callable[[], Fetched]:
        return self.answers.popleft()

    def sample_position(self) -> int:
        return self._fetcher.note[0]

    def stack(self) -> str:
        return stack_of(self.thread)

    @staticmethod
    def stop(workers: Sequence["ThreadWorker"], patient: bool = True) -> None:
        """Ask the threads to end. A thread cannot be killed, so a stuck thread is left running."""
        for worker in workers:
            worker.ask_to_end()
        for worker in workers:
            if worker.thread is not threading.current_thread():
                worker.thread.join(_GRACE_SECONDS if patient else 0)

    def ask_to_end(self) -> None:
        self._stopped = True
        self._requests.put(None)


def _raiser(held: list[BaseException]) -> Callable[[], Fetched]:
    def answer() -> Fetched:
        raise held.pop()  # popped, so that the traceback's frames form no reference cycle

    return answer
