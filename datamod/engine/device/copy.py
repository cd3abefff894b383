"""Delivering batches on a device. The copy of the next one overlaps the consumer's work."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from datamod import batch_memory
from datamod.engine.fetch.samples import BatchTransform
from datamod.engine.messages import Delivery, EpochSetup, Executor, FetchSpec, Nothing
from datamod.epoch.position import Task
from datamod.nested import map_leaves


def resolve_device(device: Any) -> torch.device | None:
    """None for the CPU, where there is nothing to deliver to."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else None
    if device is None or (device := torch.device(device)).type == "cpu":
        return None
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device  # type: ignore[no-any-return]


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


class OnDevice(Executor):
    """An executor whose batches are moved to `device`, and transformed there."""

    def __init__(self, executor: Executor, spec: FetchSpec, device: torch.device) -> None:
        self._executor, self._spec, self._device = executor, spec, device

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._executor.start(setup, tasks, first_worker)
        generator = None
        if self._device.type == "cuda":
            torch.cuda.init()
            generator = torch.cuda.default_generators[self._device.index]
        self._transform = BatchTransform(self._spec, "inline", setup.epoch, generator)

    def next(self) -> Delivery | None:
        if (delivery := self._fetch()) is None or isinstance(delivery.batch, Nothing):
            return delivery
        mark, batch, report = delivery
        batch = map_leaves(batch, "to", lambda leaf: leaf.to(self._device))
        return Delivery(mark, self._transform(batch, mark.position, report), report)

    def _fetch(self) -> Delivery | None:
        return self._executor.next()


class OnDeviceAhead(OnDevice):
    """Copies tensors one batch ahead, on a stream of its own.

    Every copy is from torch's pinned allocator, which reuses no block until its copies have ended.
    Workers' slots are never pinned, so they are free as soon as the batch has been staged.
    """

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        super().start(setup, tasks, first_worker)
        self._module: Any = torch.get_device_module(self._device)
        self._stream = _side_stream(self._device)
        self._ahead: Callable[[], Delivery | None] | None = None

    def _fetch(self) -> Delivery | None:
        due, self._ahead = self._ahead or self._stage(), None
        if (delivery := due()) is not None:
            self._ahead = self._stage()
        return delivery

    def _stage(self) -> Callable[[], Delivery | None]:
        """Start a batch's copy. An error waits for its turn, so the batch before it is not lost."""
        self._pinned: dict[int, torch.Tensor] = {}
        try:
            with batch_memory.built_in(self._allocate):
                if (delivery := self._executor.next()) is None:
                    return lambda: None
            mark, batch, report = delivery
            copies: list[torch.Tensor] = []
            with self._module.stream(self._stream):
                batch = map_leaves(batch, "to", partial(self._copy, copies))
            arrived = self._module.Event()
            arrived.record(self._stream)
        except Exception as error:
            return partial(_raise, error)
        return partial(self._hand_over, arrived, copies, Delivery(mark, batch, report))

    def _allocate(self, nbytes: int) -> np.ndarray | None:
        """Lets a batch that is made in this thread be built where it will be copied from."""
        if not nbytes:
            return None
        block = _pinned_bytes(nbytes)
        self._pinned[block.data_ptr()] = block
        return block.numpy()

    def _copy(self, copies: list[torch.Tensor], leaf: Any) -> Any:
        # Other things are moved on the consumer's stream, since their tensors cannot be reached.
        if type(leaf) is not torch.Tensor or leaf.layout != torch.strided or leaf.is_nested:
            return leaf
        if not leaf.is_cpu or leaf.requires_grad or leaf.is_quantized:
            return leaf
        block = self._pinned.get(leaf.data_ptr())
        if block is None or block.nbytes != leaf.nbytes or not leaf.is_contiguous():
            source = _pin(leaf)
        else:  # through the block itself, or the allocator would not know of the copy
            source = block.view(leaf.dtype).view(leaf.shape)
        copies.append(source.to(self._device, non_blocking=True))
        return copies[-1]

    def _hand_over(self, arrived: Any, copies: list[torch.Tensor], delivery: Delivery) -> Delivery:
        stream = self._module.current_stream(self._device)
        arrived.wait(stream)
        for tensor in copies:
            _used_on(tensor, stream)  # or its memory could be reused while the step still reads it
        return delivery


_streams: dict[torch.device, Any] = {}


def _side_stream(device: torch.device) -> Any:
    """One for all passes, since the device's allocator keeps a pool for each stream."""
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)
    return _streams[device]


def _pinned_bytes(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    # Not pin_memory(), which would pass on a view of a block that the allocator does not follow.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _used_on(tensor: torch.Tensor, stream: Any) -> None:
    tensor.record_stream(stream)


def _raise(error: Exception) -> Any:
    raise error
