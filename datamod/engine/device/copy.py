"""Delivering batches on a device. Copying the next batch overlaps the consumer's work."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from datamod import batch_memory
from datamod.aliases import Batch
from datamod.engine.device import cuda
from datamod.engine.device.pinning import raise_error
from datamod.engine.fetch.samples import BatchTransform
from datamod.engine.messages import Delivery, EpochSetup, Executor, FetchSpec
from datamod.epoch.position import Task
from datamod.nested import map_leaves

Due = Callable[[], Delivery | None]  # waits for a batch's copy, and returns the batch


def resolve_device(device: str | int | torch.device | None) -> torch.device | None:
    """The device that a `device` argument names, or None for the CPU, which needs no copy."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else None
    if device is None or (named := torch.device(device)).type == "cpu":
        return None
    if named.type == "cuda" and named.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return named


def narrowed(leaf: Batch, device: torch.device) -> Batch:
    """`leaf` in a dtype that the device supports. Apple's MPS has no float64."""
    is_too_wide = device.type == "mps" and torch.is_tensor(leaf) and leaf.dtype == torch.float64
    return leaf.float() if is_too_wide else leaf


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
        if (delivery := self._executor.next()) is None:
            return None
        mark, batch, report = delivery
        if not self._has_arrived(batch):
            batch = map_leaves(batch, "to", self._moved)
        elif self._spec.transform is None:
            return delivery
        return mark, self._transform(batch, mark.position, report), report

    def _moved(self, leaf: Batch) -> Batch:
        return narrowed(leaf, self._device).to(self._device)

    def _has_arrived(self, batch: Batch) -> bool:
        """Whether a flat batch is on the device already. `map_leaves` is slow for small batches."""
        parts = batch.values() if type(batch) is dict else batch if type(batch) is list else [batch]
        for part in parts:
            if type(part) is not torch.Tensor or part.device != self._device:
                return False
        return True


class CopiedAhead(Executor):
    """An executor that copies tensors to the GPU one batch ahead, on a separate CUDA stream.

    Every copy is made from torch's pinned allocator, which reuses no block until its copies have
    ended. So a worker's shared memory can be reused as soon as its batch is in pinned memory.

    Without `reads_ahead`, a batch is read and copied only when it is asked for.
    """

    def __init__(self, executor: Executor, device: torch.device, reads_ahead: bool = True) -> None:
        self._executor, self._device, self._stream = executor, device, cuda.side_stream(device)
        self._reads_ahead = reads_ahead

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._executor.start(setup, tasks, first_worker)
        self._ahead: Due | None = None

    def next(self) -> Delivery | None:
        due, self._ahead = self._ahead or self._stage(), None
        if (delivery := due()) is not None and self._reads_ahead:
            self._ahead = self._stage()
        return delivery

    def _stage(self) -> Due:
        """Read the next batch and start its copy. An error is raised when that batch is due."""
        try:
            delivery = self._read()
            return (lambda: None) if delivery is None else self._begin(delivery)
        except Exception as error:
            return partial(raise_error, error)

    def _read(self) -> Delivery | None:
        pinned: dict[int, torch.Tensor] = {}

        def allocate(nbytes: int) -> np.ndarray | None:
            """Pinned memory, so that a batch made in this thread needs no staging copy."""
            if not nbytes:
                return None
            block = cuda.pinned_bytes(nbytes)
            pinned[block.data_ptr()] = block
            return block.numpy()

        self._pinned = pinned
        with batch_memory.built_in(allocate):
            return self._executor.next()

    def _begin(self, delivery: Delivery) -> Due:
        mark, batch, report = delivery
        copies: list[torch.Tensor] = []
        with cuda.on_stream(self._stream):
            batch = map_leaves(batch, "to", partial(self._copy, copies))
        copied = mark, batch, report
        return partial(_hand_over, self._device, self._stream.record_event(), copies, copied)

    def _copy(self, copies: list[torch.Tensor], leaf: Batch) -> Batch:
        # Anything but a plain tensor is left to `OnDevice`, which uses the consumer's stream.
        if type(leaf) is not torch.Tensor or leaf.layout != torch.strided or leaf.is_nested:
            return leaf
        if not leaf.is_cpu or leaf.requires_grad or leaf.is_quantized:
            return leaf
        copies.append(self._send(leaf))
        return copies[-1]

    def _send(self, leaf: torch.Tensor) -> torch.Tensor:
        block = self._pinned.get(leaf.data_ptr())
        if block is None or block.nbytes != leaf.nbytes or not leaf.is_contiguous():
            source = cuda.pinned_copy(leaf)
        else:  # copy from the pinned tensor itself, or its allocator would not track the copy
            source = block.view(leaf.dtype).view(leaf.shape)
        return cuda.start_copy(source, self._device)


def _hand_over(
    device: torch.device, arrived: torch.cuda.Event, copies: list[torch.Tensor], delivery: Delivery
) -> Delivery:
    stream = cuda.current_stream(device)
    stream.wait_event(arrived)
    for tensor in copies:
        cuda.used_on(tensor, stream)  # or its memory could be reused while the step still reads it
    return delivery
