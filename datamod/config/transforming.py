"""The transform group: which steps run on each sample, and which on the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from datamod import transforms
from datamod.config.targets import build_callable
from datamod.datasets.views import Chain, OnField, OnImage, as_tensors, library_of
from datamod.transforms.base import ImageTransform
from datamod.transforms.steps import GreyToColour

Step = Callable[[Any], Any]
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Stages(NamedTuple):
    sample: Step | None
    batch: Step | None


class Transforming:
    def __init__(self, option: Any) -> None:
        self._option = option
        self._steps = {kind: _steps(option, kind) for kind in ("train", "eval")}

    @property
    def resizes(self) -> bool:
        """Whether images may come in any size. Others' transforms are trusted to see to that."""
        return self._option.per != "batch" and all(
            not all(map(_is_ours, steps)) or _sizing_steps(steps) for steps in self._steps.values()
        )

    def stages(self, kind: str, batched: bool, one_size: bool, to_tensors: bool) -> Stages:
        """With `to_tensors` a sample's arrays become tensors first, as they would in a batch."""
        steps, per = self._steps[kind], self._option.per
        cut = 0 if per == "batch" else len(steps)
        if per == "auto" and batched:
            cut = next((n for n, step in enumerate(steps) if _needs_batches(step)), cut)
            end = cut
            while cut and _is_ours(steps[cut - 1]):
                cut -= 1
            if cut or not one_size:
                cut += _sizing_steps(steps[cut:end])
        each = self._joined(steps[:cut])
        each = Chain([as_tensors, each]) if to_tensors and each is not None else each
        return Stages(each, self._joined(steps[cut:]))

    def _joined(self, steps: list[Any]) -> Step | None:
        runs: list[Any] = []
        for step in steps:  # ours are composed again, since Compose fuses them
            if _is_ours(step) and runs and _is_ours(runs[-1]):
                step = transforms.Compose([*_flat(runs.pop()), step])
            runs.append(step)
        placed = list(map(self._placed, runs))
        return Chain(placed) if len(placed) > 1 else next(iter(placed), None)

    def _placed(self, step: Any) -> Step:
        field = self._option.field
        if _is_ours(step) or library_of(step) in ("albumentations", "torchvision v1"):
            return OnImage(field, step)
        return step if field is None else OnField(field, step)  # type: ignore[no-any-return]


def _steps(option: Any, kind: str) -> list[Any]:
    given = getattr(option, kind)
    if given is None:
        given = _recipe(option, training=kind == "train")
    listed = given if isinstance(given, list | tuple) else [given]
    return [step for each in listed for step in _flat(build_callable(f"transform.{kind}", each))]


def _recipe(option: Any, training: bool) -> list[Any]:
    t = transforms
    if option.name == "imagenet":
        size, colours = option.size, [GreyToColour(), t.Normalize(*_IMAGENET)]
        if training:
            return [t.RandomResizedCrop(size), t.RandomHorizontalFlip(), *colours]
        return [t.Resize(round(size * 256 / 224)), t.CenterCrop(size), *colours]
    if option.name == "cifar":
        size = option.size
        moves = [t.RandomCrop(size, padding=size // 8), t.RandomHorizontalFlip()]
        return [t.Resize(size), t.CenterCrop(size), *moves * training, t.Normalize([0.5], [0.25])]
    return []


def _flat(step: Any) -> list[Any]:
    if type(step) is not transforms.Compose:
        return [step]
    return [inner for each in step.steps for inner in _flat(each)]


def _is_ours(step: Any) -> bool:
    return isinstance(step, ImageTransform)


def _needs_batches(step: Any) -> bool:
    return library_of(step) == "torchvision v2" and type(step).__name__ in ("MixUp", "CutMix")


def _sizing_steps(steps: Sequence[Any]) -> int:
    """How many of the first steps it takes to bring any image to one size; 0 if they never do."""
    counts = range(1, len(steps) + 1)
    return next((n for n in counts if transforms.Compose(list(steps[:n])).resizes), 0)
