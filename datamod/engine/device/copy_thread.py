"""The experiment `copy_thread`: a thread copies each batch to pinned memory, one batch ahead.

Only the copy moves there. Samplers, datasets and forks stay in the consumer's thread.
"""

import torch

from datamod.engine.device import cuda
from datamod.engine.device.ahead import Due, OneAhead
from datamod.engine.device.copy import CopiedAhead
from datamod.engine.device.pinning import pin
from datamod.engine.messages import Delivery, Executor
from datamod.system import experiments


def can_pin_ahead() -> bool:
    return experiments.is_on("copy_thread") and torch.cuda.is_available()


class PinnedInThread(OneAhead):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._thread = cuda.copying_thread(None)

    def _begin(self, delivery: Delivery) -> Due:
        return self._thread.submit(lambda: delivery._replace(batch=pin(delivery.batch))).result


class CopiedInThread(CopiedAhead):
    def __init__(self, executor: Executor, device: torch.device) -> None:
        super().__init__(executor, device)
        self._thread = cuda.copying_thread(device)

    def _begin(self, delivery: Delivery) -> Due:
        started = self._thread.submit(super()._begin, delivery)
        return lambda: started.result()()
