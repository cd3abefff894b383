"""The timed rows: who takes part, and what each row aims for."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from suite.on_gpu import entrants
from suite.on_gpu.entrants import ReadyImages, small_arrays
from suite.on_gpu.measuring import Entrant, GpuRow
from suite.on_gpu.setting import ONE_SIZE, Setting

_WAYS = ["device", "pin_memory"]


def ready(setting: Setting) -> GpuRow:
    size, counts = setting.sized(64, 2), _counts(setting, 4, 8, 14)
    field = [Entrant("limit", "pinned copy", partial(entrants.one_batch, setting, size, "pinned"))]
    field += [_torch(setting, size, ReadyImages, count) for count in counts]
    for way in _WAYS:
        tried = counts[-2:] if way == "device" else counts[-2:][:1]
        field += [_ours(setting, size, ReadyImages, count, way) for count in tried]
    goals = {"limit": 0.8, "torch": 3}
    return GpuRow("ready float32 images", 16, _images(setting, size), field, goals)


def inside_next(setting: Setting) -> GpuRow:
    size, (count,) = setting.sized(64, 2), _counts(setting, 8)
    field = [_torch(setting, size, ReadyImages, count)]
    field += [_ours(setting, size, ReadyImages, count, way) for way in _WAYS]
    title = "ready float32 images, for a slow consumer"
    return GpuRow(title, 16, _images(setting, size), field, {"next_ms": 0.3}, entrants.idle_step)


def resident(setting: Setting) -> GpuRow:
    field = [_torch(setting, 64, small_arrays, count) for count in (0, *_counts(setting, 4))]
    for way in ("device", "resident"):
        field.append(_ours(setting, 64, small_arrays, 0, way))
    return GpuRow("28×28 uint8 in a TensorDataset", 16, (64, 28, 28), field, {"torch": 30})


def jpeg(cpus: int, setting: Setting) -> GpuRow:
    size, (count,) = setting.sized(64, 2), _counts(setting, cpus)
    ours, fixed = partial(_our_photos, setting, size), f"loader.num_workers={count}"
    field = [_torch_photos(setting, size, count, as_bytes) for as_bytes in (False, True)]
    field += [ours(), ours(fixed)]
    return GpuRow("JPEGs to augmented batches", cpus, _images(setting, size), field, {"torch": 2})


def resnet_cached(setting: Setting) -> GpuRow:
    size, (count,) = setting.sized(256, 2), _counts(setting, 4)
    ours, cache = partial(_our_photos, setting, size), "dataset.cache=true"
    field = [
        Entrant("limit", "no loading", partial(entrants.one_batch, setting, size, "device")),
        _torch_photos(setting, size, count, as_bytes=True, cached=True),
        ours(cache),
        ours(cache, ONE_SIZE, "loader.resident=true"),
    ]
    title, step = "ResNet-18 in bf16 from cached images", entrants.resnet_step
    return GpuRow(title, 4, _images(setting, size), field, {"limit": 0.95}, step)


def resnet_jpeg(setting: Setting) -> GpuRow:
    size, (count,) = setting.sized(128, 2), _counts(setting, 14)
    field = [_torch_photos(setting, size, count, as_bytes=True)]
    field.append(_our_photos(setting, size))
    title, step = "ResNet-18 in bf16 from JPEGs", entrants.resnet_step
    return GpuRow(title, 16, _images(setting, size), field, {"torch": 1}, step)


ROWS: dict[str, Callable[[Setting], GpuRow]] = {
    "ready": ready,
    "next": inside_next,
    "resident": resident,
    "jpeg4": partial(jpeg, 4),
    "resnet": resnet_cached,
    "jpeg16": partial(jpeg, 16),
    "resnet_jpeg": resnet_jpeg,
}


def verdicts(row: GpuRow, entries: dict[str, Any]) -> Iterator[str]:
    """Our best entrant against each goal."""
    timed = {label: entry for label, entry in entries.items() if "rate" in entry}
    ours = [label for label, entry in timed.items() if entry["side"] == "datamod"]
    for against, goal in row.goals.items() if ours else ():
        if against == "next_ms":
            spent, best = min((timed[label]["next_ms"], label) for label in ours)
            yield f"{spent:.3f} ms in next(), goal under {goal}: {best}"
        elif rates := [each["rate"] for each in timed.values() if each["side"] == against]:
            rate, best = max((timed[label]["rate"], label) for label in ours)
            yield f"{rate / max(rates):.2f}× {against}, goal {goal}×: {best}"


def _counts(setting: Setting, *wanted: int) -> list[int]:
    return sorted({min(count, len(setting.cpus)) for count in wanted})


def _images(setting: Setting, size: int) -> tuple[int, ...]:
    return size, 3, setting.side, setting.side


def _torch(setting: Setting, size: int, dataset: Any, workers: int) -> Entrant:
    make = partial(entrants.by_torch, setting, size, dataset, workers)
    return Entrant("torch", f"{workers} workers", make, workers)


def _ours(setting: Setting, size: int, dataset: Any, workers: int, way: str) -> Entrant:
    make = partial(entrants.by_datamod, setting, size, dataset, workers, way)
    return Entrant("datamod", f"{way}, {workers} workers", make, workers)


def _torch_photos(
    setting: Setting, size: int, workers: int, as_bytes: bool, cached: bool = False
) -> Entrant:
    make = partial(entrants.photos_by_torch, setting, size, workers, as_bytes, cached)
    name = f"{'uint8' if as_bytes else 'float32'}, {workers} workers"
    return Entrant("torch", name, make, workers)


def _our_photos(setting: Setting, size: int, *overrides: str) -> Entrant:
    make = partial(entrants.photos_by_datamod, setting, size, *overrides)
    own = [each.removeprefix("loader.") for each in overrides if each != "dataset.cache=true"]
    return Entrant("datamod", " ".join(own) or "loader=gpu", make)
