"""Timing one loader in the loop that a user would write."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from statistics import fmean, median
from time import perf_counter
from typing import Any

import torch

import datamod
from suite.on_gpu.entrants import TrainingStep
from suite.on_gpu.setting import Setting

_WINDOWS, _WINDOW_SECONDS, _WARM_SECONDS, _TUNING_SECONDS = 3, 0.6, 0.5, 6


@dataclass(frozen=True)
class Entrant:
    side: str  # "torch", "datamod" or "limit"
    name: str
    make: Callable[[], Any]
    workers: int = 0

    @property
    def label(self) -> str:
        return f"{self.side}: {self.name}"


@dataclass(frozen=True)
class GpuRow:
    title: str
    cpus: int
    shape: tuple[int, ...]  # of a batch's images
    entrants: list[Entrant]
    goals: dict[str, float]  # a multiple of the best "torch" or "limit", or the most "next_ms"
    step: Callable[[Setting], TrainingStep] | None = None


class _Loop:
    def __init__(self, loader: Any, step: TrainingStep | None, device: str) -> None:
        self._batches: Iterator[Any] = chain.from_iterable(repeat(loader))
        self._step, self._device = step, torch.device(device)

    def take(self) -> tuple[torch.Tensor, float]:
        """One step. Gives its images, and the seconds inside next()."""
        began = perf_counter()
        batch = next(self._batches)
        waited = perf_counter() - began
        images, labels = (batch["image"], batch["label"]) if type(batch) is dict else batch
        if images.is_cpu:
            images = images.to(self._device, non_blocking=True)
        if labels.is_cpu:
            labels = labels.to(self._device, non_blocking=True)
        if self._step:
            self._step(images, labels)
        return images, waited

    def window(self, seconds: float, wave: int) -> tuple[float, list[float]]:
        """Seconds for each step, and the waits. Workers answer in waves, so it takes whole ones."""
        began, waits = perf_counter(), []
        while not waits or perf_counter() - began < seconds:
            waits += [self.take()[1] for _ in range(wave)]
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return (perf_counter() - began) / len(waits), waits


def measure(setting: Setting, row: GpuRow, entrant: Entrant) -> dict[str, Any]:
    step = row.step and row.step(setting)
    if step:  # its first call chooses kernels, which would pass for a slow consumer
        labels = torch.zeros(row.shape[0], dtype=torch.long, device=setting.device)
        step(torch.randn(row.shape, device=setting.device), labels)
    loader = entrant.make()
    loop, is_ours = _Loop(loader, step, setting.device), isinstance(loader, datamod.DataLoader)
    _check(loop.take()[0], row.shape)
    limit = perf_counter() + setting.sized(_TUNING_SECONDS, 0)
    while is_ours and loader.stats().is_tuning and perf_counter() < limit:
        loop.take()
    wave = max(loader.stats().workers if is_ours else entrant.workers, setting.sized(4, 1))
    loop.window(setting.sized(_WARM_SECONDS, 0), 2 * wave)  # uses up what was prefetched
    windows = [loop.window(setting.sized(_WINDOW_SECONDS, 0), wave) for _ in range(_WINDOWS)]
    _check(loop.take()[0], row.shape)
    steps, waits = [each for each, _ in windows], [wait for _, own in windows for wait in own]
    return {
        "rate": row.shape[0] / median(steps),
        "rates": [row.shape[0] / each for each in steps],
        "step_ms": 1e3 * median(steps),
        "next_ms": 1e3 * fmean(waits),
        "median_next_ms": 1e3 * median(waits),
        "route": loader.explain() if is_ours else None,
    }


def _check(images: torch.Tensor, shape: tuple[int, ...]) -> None:
    """That all entrants do the same job. The tests check the bytes."""
    if images.shape != shape:
        raise ValueError(f"A batch has the shape {list(images.shape)}, not {list(shape)}.")
    if len(shape) == 4 and not (images.dtype == torch.float32 and 0.3 < images.std() < 2):
        raise ValueError("A batch is not normalised float32.")
