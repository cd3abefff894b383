"""Builds the configured transform, and decides which steps run per sample and which per batch."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeGuard

from datamod import transforms
from datamod.config.parse import read_option
from datamod.config.registry import builder_of
from datamod.config.schema.transform import CifarOptions, ImageNetOptions, TransformOptions
from datamod.config.targets import build_callable, is_spec
from datamod.datasets.column_names import listed
from datamod.datasets.reader import FieldSpec, ReadContext
from datamod.errors import ConfigError, Faults, conflict, show, suggest
from datamod.randomness.held_generators import HeldGenerators
from datamod.transforms import apply
from datamod.transforms.alignment import moves_pixels
from datamod.transforms.aspects import Aspects, InGroupShape
from datamod.transforms.base import ImageTransform, Step
from datamod.transforms.steps import GreyToColour
from datamod.transforms.together import OnScene, SceneFields


class Stages(NamedTuple):
    """A transform in two stages: one for each sample, and one for the collated batch."""

    sample: Step | None
    batch: Step | None


class TransformPlan:
    """The steps of the transform group, and the choice of where each one runs.

    Steps of `datamod.transforms` ("ours") run on the whole batch where they can, as that is faster.
    `reads_files` says that the samples are dicts of arrays from a reader, which other libraries'
    steps need converted. A `kind` is "train" or "eval".
    """

    def __init__(
        self, option: TransformOptions, reads_files: bool, aspects: Aspects | None = None
    ) -> None:
        self._option, self._reads_files, self.aspects = option, reads_files, aspects
        self._steps = {kind: _steps(option, kind) for kind in ("train", "eval")}
        self._own = {n: TransformPlan(own, reads_files, aspects) for n, own in _own_options(option)}

    def context(self, predicts: bool, skips: bool = False) -> ReadContext:
        """The context for a reader, which tells it how the steps will resize its images."""
        chosen, others = dict(self._own), {}
        if isinstance(self._option.field, str):
            chosen = {self._option.field: self} | chosen
            others = {"*": dict.fromkeys(self.resizing, False)}
        by_field = others | {name: plan.resizing for name, plan in chosen.items()}
        return ReadContext(
            skips=skips, predicts=predicts, by_field=by_field, aspects=self.aspects, **self.resizing
        )

    @property
    def resizing(self) -> dict[str, Any]:
        """The attributes of `ReadContext` that describe the resizing.

        The sizes are 0 unless both training and evaluation begin with a resize. Only then do
        images with fewer pixels give the same crops.
        """
        firsts = [_first_resize(steps) for steps in self._steps.values()]
        firsts = firsts if all(firsts) else []
        return {
            "resizes": self._resizes,
            "resamples": all(map(_begins_with_resize, self._steps.values())),
            "resized_side": max((max(listed(step.size)) for step in firsts), default=0),
            "detail_pixels": max(map(_detail_pixels, firsts), default=0),
        }

    @property
    def _resizes(self) -> bool:
        """Whether all images come out in one size. Other libraries' steps are assumed to resize."""
        if self.aspects:  # only our steps pick the aspect group, and they need the original image
            firsts = (list(takewhile(_is_ours, steps)) for steps in self._steps.values())
            return self._option.per != "batch" and all(map(_sizing_steps, firsts))
        return self._option.per != "batch" and all(
            _sizing_steps(steps) or not all(_is_ours(s) or apply.mixes_samples(s) for s in steps)
            for steps in self._steps.values()
        )

    def moves(self, kind: str) -> bool:
        return any(map(moves_pixels, self._steps[kind]))

    def stages(
        self, kind: str, batched: bool, one_size: bool, fields: Mapping[str, FieldSpec]
    ) -> Stages:
        """The stages for samples with `fields`. `one_size` says if stored inputs share a shape."""
        own, shared = self._by_image(fields)
        parts: list[Sequence[Step | None]] = []
        for name, plan in own.items():
            seen = _with_overlays(name, fields)
            if plan.moves(kind):  # so that a label that should move with the image is detected
                seen |= {n: spec for n, spec in _targets(fields).items() if spec.kind == "label"}
            pair = plan.of_steps(kind, batched, fields[name].has_one_size, seen)
            parts.append([stage and apply.OnFields(list(seen), stage) for stage in pair])
        if shared:
            parts.append(self.of_steps(kind, batched, one_size, fields))
        return Stages(*(_chained([step for part in parts if (step := part[n])]) for n in range(2)))

    def _by_image(self, fields: Mapping[str, FieldSpec]) -> tuple[dict[str, "TransformPlan"], bool]:
        """The per-field plans, and whether this plan also applies to the whole sample."""
        for name in self._own:
            if name not in fields or fields[name].kind in ("mask", "boxes"):
                known = [each for each in fields if each != name]
                raise ConfigError(
                    f"transform.fields.{name} is none of the dataset's fields, or one that moves "
                    f"with an image.\n{suggest(name, known)}"
                )
        steps = [step for each in self._steps.values() for step in each]
        images = [name for name, spec in fields.items() if spec.kind == "image"]
        is_for_an_image = steps and self._option.field is None and all(map(_takes_image, steps))
        if not (is_for_an_image and (len(images) > 1 or self._own)):
            return self._own, True
        others = [name for name in images if name not in self._own]
        if not others or (len(others) > 1 and any(map(moves_pixels, steps))):
            each = ",".join(f"{name}:{self._option.name}" for name in images)
            fault = "would move them apart, as it draws for each" if others else "is for none"
            raise ConfigError(
                f"Of the images {', '.join(images)}, the transform {fault}.\nGive each its own "
                f"instead, as in 'transform.fields={{{each}}}'. To move them alike, give a "
                "function of the whole sample."
            )
        own = dict(self._own)
        for name in others:
            own[name] = TransformPlan(option := copy(self._option), self._reads_files, self.aspects)
            option.field = name
        return own, False

    def of_steps(
        self, kind: str, batched: bool, one_size: bool, fields: Mapping[str, FieldSpec]
    ) -> Stages:
        """Like `stages`, but for this plan's steps alone, without transform.fields."""
        steps, per, scene = self._steps[kind], self._option.per, scene_fields(fields)
        images = [name for name, spec in fields.items() if spec.kind == "image"]
        image = images[0] if len(images) == 1 else None
        if image is not None and image != next(iter(fields)):
            one_size = fields[image].has_one_size
        if scene is not None:
            steps = [inner for step in steps for inner in _flat(step, every_v2=True)]
            if per == "batch" and (scene.boxes or not all(map(_is_ours, steps))):
                clash = f"transform.per=batch, but {scene.overlays[0]!r} moves with each sample"
                raise ConfigError(conflict(clash, "Remove transform.per"))
            per = "sample" if scene.boxes else per
        if self.aspects and images:
            steps = _in_group_shapes(steps, self.aspects)
        cut = 0 if per == "batch" else len(steps)
        if per == "auto" and batched:
            cut = next((n for n, step in enumerate(steps) if apply.mixes_samples(step)), cut)
            while cut and _is_ours(steps[cut - 1]):
                cut -= 1
            if cut or not one_size:
                cut += _sizing_steps(steps[cut:])
        targets = tuple(_targets(fields))
        each = self._joined(steps[:cut], scene, image, targets)
        if self._reads_files and each is not None:
            each = apply.Chain([apply.as_tensors, each], self._unread(kind, scene, image))
        return Stages(each, self._joined(steps[cut:], scene, image, targets))

    def _unread(self, kind: str, scene: SceneFields | None, image: str | None) -> list[str]:
        """The image field, if any, that our resize gets first, so only its crop need be decoded."""
        name = self._option.field or (scene.image if scene else image)
        is_first = _begins_with_resize(self._steps[kind]) and name not in self._own
        return [name] if isinstance(name, str) and is_first else []

    def _joined(
        self,
        steps: list[Step],
        scene: SceneFields | None,
        image: str | None,
        targets: tuple[str, ...],
    ) -> Step | None:
        runs: list[Step] = []
        for step in steps:  # our consecutive steps are put in a Compose, which fuses them
            if _is_ours(step) and runs and _is_ours(last := runs[-1]):
                runs[-1] = transforms.Compose([last, step])
            else:
                runs.append(step)
        return _chained([self._placed(step, scene, image, targets) for step in runs])

    def _placed(
        self, step: Step, scene: SceneFields | None, image: str | None, targets: tuple[str, ...]
    ) -> Step:
        """The step, wrapped so that it gets what it expects: the image, a field or the sample."""
        field, library = self._option.field, apply.library_of(step)
        if scene is not None and field in (None, scene.image):
            return OnScene(scene, field, step)
        if scene is not None and moves_pixels(step):
            clash = f"transform.field={field} would be moved without the image under it"
            raise ConfigError(conflict(clash, "Remove transform.field"))
        # On a user's own dataset, torchvision v2 gets the whole sample, to move several fields.
        takes_sample = library == "torchvision v2" and (
            apply.mixes_samples(step) or not self._reads_files
        )
        if _is_ours(step) or (library and not takes_sample):
            return apply.OnImage(field, step, image, targets)
        if takes_sample and field is None and moves_pixels(step) and not apply.mixes_samples(step):
            # A step's random generator is seeded from its attribute path, which a wrapper changes.
            return step if HeldGenerators(step=step).by_path else apply.OnSample(step)
        return step if field is None or apply.mixes_samples(step) else apply.OnField(field, step)


def scene_fields(fields: Mapping[str, FieldSpec]) -> SceneFields | None:
    """The image with the masks and boxes that move with it, or None if there are none."""

    def named(kind: str) -> list[str]:
        return [name for name, spec in fields.items() if spec.kind == kind]

    overlays = [*named("mask"), *named("boxes")]
    if not (named("image") and overlays):
        return None
    image = fields[overlays[0]].over or named("image")[0]
    masks = {n: fields[n].pad or 0 for n in named("mask") if fields[n].over in (None, image)}
    return SceneFields(image, masks, next(iter(named("boxes")), None), (*named("per_box"),))


def _in_group_shapes(steps: list[Any], aspects: Aspects) -> list[Step]:
    """The steps, changed to give each image the shape of its aspect-ratio group."""
    changed: list[Step] = []
    for are_ours, each in groupby(steps, _is_ours):
        run = list(each)
        if are_ours and _sizing_steps(run):
            end = len(run) + 1 - _sizing_steps(run[::-1])
            run = [InGroupShape(run[:end], aspects), *run[end:]]
        elif name := next(filter(None, map(_forcing_one_size, run)), None):
            clash = (
                f"batch_sampler.by=aspect gives each group its own shape, but the transform's "
                f"{name} gives all images the same"
            )
            way_out = "Use transform=imagenet or datamod.transforms' steps, or remove that step"
            raise ConfigError(conflict(clash, way_out))
        changed += run
    return changed


def _forcing_one_size(step: object) -> str | None:
    """The name of another library's crop or resize to one size, if the step is or holds one."""
    name = type(step).__name__
    if type(step).__module__.partition(".")[0] not in ("torchvision", "albumentations", "timm"):
        return None
    if "Crop" in name or (name == "Resize" and len(listed(getattr(step, "size", None))) != 1):
        return name
    return next(filter(None, map(_forcing_one_size, getattr(step, "transforms", ()))), None)


def _with_overlays(name: str, fields: Mapping[str, FieldSpec]) -> dict[str, FieldSpec]:
    """The field `name`, and the masks, boxes and per-box values that move with it."""
    first_image = next((each for each, spec in fields.items() if spec.kind == "image"), None)
    return {name: fields[name]} | {
        each: spec
        for each, spec in fields.items()
        if spec.kind in ("mask", "boxes", "per_box") and (spec.over or first_image) == name
    }


def _targets(fields: Mapping[str, FieldSpec]) -> dict[str, FieldSpec]:
    return {name: spec for name, spec in fields.items() if spec.role == "target"}


def _own_options(option: TransformOptions) -> list[tuple[str, TransformOptions]]:
    """Each entry of transform.fields, as a transform of that field."""
    faults, options = Faults(), []
    for name, given in (option.fields or {}).items():
        own = read_option("transform", given, faults, f"transform.fields.{name}")
        faults.raise_if_any()
        own.field = str(name)
        options.append((str(name), own))
    return options


def _takes_image(step: Step) -> bool:
    return _is_ours(step) or (bool(apply.library_of(step)) and not apply.mixes_samples(step))


def _chained(steps: list[Step]) -> Step | None:
    return apply.Chain(steps) if len(steps) > 1 else next(iter(steps), None)


def given_steps(option: TransformOptions) -> dict[str, str]:
    """The names of what transform.train and transform.eval are set to."""

    def name(step: Any) -> str:
        if isinstance(step, list | tuple):
            return f"[{','.join(map(name, step))}]"
        return show(step["_target_"] if is_spec(step) else step).rpartition(".")[2]

    given = {kind: getattr(option, kind) for kind in ("train", "eval")}
    return {kind: name(steps) for kind, steps in given.items() if steps is not None}


def _steps(option: TransformOptions, kind: str) -> list[Step]:
    given = getattr(option, kind)
    if given is None:
        given = builder_of("transform", option.name)(option, kind == "train")
    listed = given if isinstance(given, list | tuple) else [given]
    return [step for each in listed for step in _flat(build_callable(f"transform.{kind}", each))]


def build_none(options: TransformOptions, training: bool) -> list[Step]:
    return []


def build_imagenet(options: ImageNetOptions, training: bool) -> list[Step]:
    size, colours = options.size, [GreyToColour(), transforms.Normalize(options.mean, options.std)]
    if training:
        return [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), *colours]
    return [transforms.Resize(round(size * 256 / 224)), transforms.CenterCrop(size), *colours]


def build_cifar(options: CifarOptions, training: bool) -> list[Step]:
    size = options.size
    steps: list[Step] = [transforms.Resize(size), transforms.CenterCrop(size)]
    if training:
        steps += [transforms.RandomCrop(size, padding=size // 8), transforms.RandomHorizontalFlip()]
    return [*steps, transforms.Normalize(options.mean, options.std)]


def _flat(step: Any, every_v2: bool = False) -> list[Step]:
    """The inner steps of our Compose, or of a Compose with MixUp or CutMix; or else `[step]`."""
    if type(step) is transforms.Compose:
        return list(step.steps)
    is_wanted = every_v2 and apply.library_of(step) == "torchvision v2"
    if type(step).__name__ == "Compose" and (is_wanted or apply.mixes_samples(step)):
        return [inner for each in step.transforms for inner in _flat(each, every_v2)]
    return [step]


def _begins_with_resize(steps: list[Step]) -> bool:
    """Whether the first step is exactly our Resize or RandomResizedCrop, and no subclass."""
    return bool(steps) and type(steps[0]) in (transforms.Resize, transforms.RandomResizedCrop)


def _first_resize(steps: list[Any]) -> Any:
    """The first step, if it is our or torchvision's resize to a given size."""
    step = steps[0] if steps else None
    name, library = type(step).__name__, apply.library_of(step) or ""
    if step is None or not (_is_ours(step) or library.startswith("torchvision")):
        return None
    if name == "Compose":
        return _first_resize(step.transforms)
    return step if name in ("Resize", "RandomResizedCrop") and listed(step.size) else None


def _detail_pixels(resize: Any) -> float:
    """How many pixels an image needs so that not even this step's smallest crop is enlarged."""
    narrowest, widest = getattr(resize, "ratio", (1, 1))
    least_area = max(getattr(resize, "scale", [1])[0], 1e-9)  # torchvision allows 0
    return float(max(listed(resize.size)) ** 2 * max(widest, 1 / narrowest) / least_area)


def _is_ours(step: object) -> TypeGuard[ImageTransform]:
    return isinstance(step, ImageTransform)


def _sizing_steps(steps: Sequence[Step]) -> int:
    """How many leading steps give all images one size; 0 if none of our steps does so."""
    return next((n for n, step in enumerate(steps, 1) if _is_ours(step) and step.resizes), 0)
