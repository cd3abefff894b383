"""Builds the collate function that the config chooses, and measures rows for batch samplers."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from datamod import collate
from datamod.aliases import Sample
from datamod.collate.axes import Axes
from datamod.collate.packs import stack_packs
from datamod.collate.padding_values import IGNORED, holds_ignored
from datamod.collate.tuples import AsTuple
from datamod.config.parse import Settings
from datamod.config.registry import builder_of
from datamod.config.schema.base import ColumnRef
from datamod.config.schema.collate import (
    AsListOptions,
    AutoCollateOptions,
    CollateOptions,
    CustomCollateOptions,
    PackOptions,
    PadOptions,
)
from datamod.config.targets import build_callable
from datamod.datasets.reader import Kind
from datamod.datasets.ready import offered
from datamod.errors import ConfigError, conflict, show, suggest
from datamod.indices import Indices
from datamod.pipeline.data.dataset import SplitData
from datamod.sources.views import split_view
from datamod.transforms.base import Step

_BY = "batch_sampler.by"
_BESIDE_TOKENS = (Kind.TOKEN_LABELS, Kind.TOKEN_MASK)  # a scalar collate.value skips these


class CollateContext:
    """One split's `collate`, and what is known of its samples after `transform`.

    `Factory` makes one context for each split. The `build_` functions below inspect the samples
    through it, and batch samplers take the rows' lengths from it.
    """

    def __init__(self, settings: Settings, data: SplitData, transform: Step | None) -> None:
        self.fields = data.fields  # as the dataset's reader declares them
        self._data, self._batching = data, settings.batch_sampler
        self._stored = self._transformed = data.samples
        if transform is not None:
            self._transformed = data.source.scanner(split_view(data.dataset, None, transform))
        self._by_length = self._batching.name in ("bucket", "token_budget")
        self._limit = np.inf  # the longest sequence allowed; set by batch_sampler.truncate
        option = settings.collate
        self._as_tuple = isinstance(option, CollateOptions) and option.as_tuple
        self._is_custom = option.name == "custom"
        self._is_resident = settings.loader.resident
        self.axes = _axes(getattr(option, "axis", None), data)  # the padded axes
        if self._batching.name == "token_budget" and self._batching.truncate:
            self._limit = self._batching.max_tokens
            if not isinstance(option, AutoCollateOptions | PackOptions):
                clash = (
                    "batch_sampler.truncate=true sets the collate's max_length, but "
                    f"collate={option.name} has no such key"
                )
                way_out = "Use collate=pad, or give your Pad a max_length instead"
                raise ConfigError(conflict(clash, way_out))
        if self.has_packs and option.name in ("default", "pad", "pack", "list"):
            clash = (
                f"dataset.pack needs the collate that keeps its samples apart, but collate="
                f"{option.name} is another"
            )
            raise ConfigError(conflict(clash, "Remove collate"))
        boxes = self.named(Kind.BOXES, Kind.PER_BOX) if option.name == "auto" else []
        self.listed = [*boxes, *self.named(Kind.RAW)]  # these fields stay lists in a batch
        self.collate = builder_of("collate", option.name)(option, self)
        if self.listed and option.name in ("auto", "pad", "pack"):
            self.collate.listed = self.listed
        if data.input.processor and not self._is_custom:
            self._require_whole_images(option.name)
        if boxes:  # images with boxes may differ in size
            self.collate.lists_uneven = {*self._unlisted(self._transformed.sample)} - {*self.ragged}
        if isinstance(self.collate, collate.Pad):  # a user's own Pad may have other axes
            self.axes = self.collate.axis

    def _require_whole_images(self, name: str) -> None:
        if name not in ("auto", "pad") or getattr(self.collate, "max_length", None):
            clash = "dataset.processor needs whole rows, and the collate would cut or not pad them"
            way_out = "Use the default collate or collate=pad, and cut rows with dataset.max_length"
            raise ConfigError(conflict(clash, way_out))

    def named(self, *kinds: str) -> list[str]:
        """The names of the fields of these kinds."""
        return [name for name, spec in self.fields.items() if spec.kind in kinds]

    @property
    def has_packs(self) -> bool:
        return bool(self.named(Kind.PACKED_POSITIONS))

    @property
    def ragged(self) -> list[str]:
        """The fields that are known to vary in length, and do not stay lists."""
        return self._unlisted(self._stored.ragged)

    def _unlisted(self, names: Iterable[str]) -> list[str]:
        apart = [*self.listed, *self.named(Kind.CHAT_IMAGES)]
        return [name for name in names if name.partition(".")[0] not in apart]

    @property
    def needs_padding(self) -> bool:
        return bool(self.ragged) or (self._by_length and not self.named(Kind.BOXES))

    def pad(
        self, value: float | Mapping[str, float] | None = None, **arguments: Any
    ) -> collate.Pad:
        """A Pad that pads each field with its declared value, unless `value` overrules that."""
        is_for_all = not (value is None or isinstance(value, Mapping))
        declared = {
            name: spec.pad or 0
            for name, spec in self.fields.items()
            if not is_for_all or spec.kind in _BESIDE_TOKENS
        }
        # A declared 0 may only be the reader's default, so a value seen in the sample overrides it.
        evident = {
            name: own for name, own in self._evident_pads().items() if not declared.get(name)
        }
        if not isinstance(value, Mapping | None) and value < 0:  # the user's pad value for labels
            evident = {name: own for name, own in evident.items() if own != IGNORED}
        arguments["axis"] = self.axes
        arguments.setdefault("side", self._data.input_state.get("padding_side", "right"))
        pad = collate.Pad(
            value=(self._data.input.pad or 0) if value is None else value, **arguments
        )
        pad.declared = declared | evident
        return pad

    def _evident_pads(self) -> dict[str, float]:
        """Pad values inferred from the first sample: -100 for fields with -100, 0 for masks."""
        sample = {} if self._data.is_stream else self._transformed.sample
        masks = {name: 0.0 for name in sample if name.endswith("attention_mask")}
        return masks | {name: IGNORED for name, value in sample.items() if _has_ignored(value)}

    @cached_property
    def tuple_names(self) -> list[str] | None:
        """The fields that collate.as_tuple asks for, in their order."""
        if not (wish := self._as_tuple):
            return None
        sample = self._transformed.sample
        if not isinstance(self._transformed.first_of(self._transformed.dataset), Mapping):
            raise ConfigError("collate.as_tuple needs samples that are dicts.\nRemove it.")
        present = list(dict.fromkeys(name.partition(".")[0] for name in sample))
        may_lack = self._data.is_restored  # files to predict on need no target
        if wish is True:
            first, target = (self._data.field_name(role) for role in ("input", "target"))
            if not self.fields:
                target = self._transformed.label
                first = next((name for name in self._transformed.sequences if name != target), None)
            if first is None or not (target or may_lack):
                raise ConfigError(
                    "collate.as_tuple=true, but the samples do not have an input and a target.\n"
                    f"List the fields, as in collate.as_tuple=[{','.join(present)}]."
                )
            return [first.partition(".")[0], target or ""]
        if not may_lack and (unknown := [name for name in wish if name not in present]):
            raise ConfigError(
                f"collate.as_tuple names {unknown[0]}, which is not a field.\n"
                f"{suggest(unknown[0], present)}"
            )
        return list(wish)

    def steps(self, transform: Step | None, batched: bool) -> dict[str, Any]:
        """The loader's arguments `collate_fn` and `batch_transform`, given the batch transform."""
        collates = self.collate if batched or self._is_custom else None
        if (processor := self._data.input.processor) and batched and not self._is_custom:
            from datamod.datasets.fields.chat.images.batches import WithImages  # imports Pillow

            collates = WithImages(self.collate, processor)
        if names := self.tuple_names:
            # Several batches of arrays are gathered at once only if there is no batch transform.
            if transform is None and batched and self._data.has_arrays and not self._is_resident:
                collates = AsTuple(names, collates)
            else:
                transform = AsTuple(names, transform)
        return {"collate_fn": collates, "batch_transform": transform}

    @property
    def varying(self) -> list[str]:
        """The fields whose length differs between samples, where the collate allows that."""
        return self._varying if isinstance(self.collate, collate.Pad | collate.Pack) else []

    def lengths(self) -> Indices:
        """Each row's length, by which batch samplers group the rows."""
        if self._given_lengths is not None:
            return self._given_lengths
        samples, by = self._transformed, self._by
        if getattr(self.collate, "shared", False):
            names = getattr(self.collate, "fields", None) or samples.sequences
        else:
            names = (self._varying or samples.sequences) if by is None else [str(by)]
        return samples.longest(_BY, names, self.axes)

    def padded_lengths(self) -> Indices:
        """Each row's length after the collate's rounding and truncation."""
        lengths, pads = self.lengths(), self.collate
        if isinstance(pads, collate.Pad):
            lengths = -(-lengths // pads.multiple_of) * pads.multiple_of
        limit = pads.max_length if isinstance(pads, collate.Pad | collate.Pack) else None
        return np.minimum(lengths, limit) if limit else lengths

    def sequence_arguments(self, given: dict[str, Any], chooses_fields: bool) -> dict[str, Any]:
        """The arguments of Pad or Pack. With `chooses_fields`, only varying fields are padded."""
        arguments, is_limited = dict(given), self._limit < np.inf
        if is_limited:
            arguments["max_length"] = min(given.get("max_length") or self._limit, self._limit)
        if given.get("fields") is None and (chooses_fields or is_limited):
            arguments["fields"] = self._fields_to_pad(self._limit)
        return arguments

    @property
    def _by(self) -> ColumnRef | None:
        return self._batching.by if self._by_length else None

    @cached_property
    def _given_lengths(self) -> Indices | None:
        """The lengths that the user or the dataset supplies; None if the samples must be read."""
        if (by := self._by) is None:
            # Lengths from before a transform are good enough for sorting, but not for a budget.
            will_do = self._transformed is self._stored or self._batching.name == "bucket"
            stated = offered.attribute(self._stored.dataset, "lengths") if will_do else None
        elif isinstance(by, str | int) and str(by) in self._transformed.sequences:
            stated = None
        else:
            stated = self._data.source.column(_BY, by, whole=True)
        if stated is not None and (stated.ndim != 1 or stated.dtype.kind not in "iu"):
            raise ConfigError(
                f"{_BY}={show(by)} holds {stated.dtype}, not lengths.\n"
                "Name a field of lists or arrays, or a column of whole numbers."
            )
        return stated

    @cached_property
    def _varying(self) -> list[str]:
        scans = self._by_length and self._given_lengths is None
        return self._unlisted(self._transformed.varying(_BY, scans, self.axes))

    def _fields_to_pad(self, limit: float) -> list[str] | None:
        """The fields that vary in length, and lists up to `limit`, which torch would transpose."""
        sample = self._transformed.sample.items()
        lists = [name for name, value in sample if isinstance(value, list) and len(value) <= limit]
        return list(dict.fromkeys([*self._varying, *self._unlisted(lists)])) or None


def require_known_padding(options: object) -> None:
    """Refuses left padding without a mask, because a causal model would read it as text."""
    if getattr(options, "side", None) == "left" and not getattr(options, "mask", False):
        raise ConfigError(
            "With collate.side=left, the model would read the padding as text.\n"
            "Add collate.mask=true, or remove collate.side."
        )


def _axes(given: int | Mapping[str, int] | None, data: SplitData) -> Axes:
    """Each field's padded axis: from collate.axis, or else as the reader declares it."""
    if given is not None and not isinstance(given, Mapping):
        return int(given)
    declared = {name: spec.padded_axis for name, spec in data.fields.items() if spec.padded_axis}
    return declared | {str(name): axis for name, axis in (given or {}).items()} or 0


def _has_ignored(value: Sample) -> bool:
    is_numbers = isinstance(value, list) and all(type(item) is int for item in value)
    return holds_ignored(np.array(value) if is_numbers else value)


def _own_keys(options: PackOptions) -> dict[str, Any]:
    return {key: value for key, value in asdict(options).items() if key != "as_tuple"}


def build_auto(options: AutoCollateOptions, samples: CollateContext) -> Step:
    if samples.has_packs:
        return stack_packs
    if not samples.needs_padding:
        return collate.Collate() if samples.listed else collate.auto
    fields = samples.fields.items()
    masked = [name for name, spec in fields if spec.pad is None]
    pad = samples.pad(mask=bool(masked), **samples.sequence_arguments({}, chooses_fields=True))
    pad.unmasked = {name for name, spec in fields if spec.kind not in _BESIDE_TOKENS} - {*masked}
    return pad


def build_default(options: CollateOptions, samples: CollateContext) -> Step:
    return collate.default


def build_pad(options: PadOptions, samples: CollateContext) -> collate.Pad:
    return samples.pad(**samples.sequence_arguments(_own_keys(options), chooses_fields=False))


def build_pack(options: PackOptions, samples: CollateContext) -> collate.Pack:
    return collate.Pack(**samples.sequence_arguments(_own_keys(options), chooses_fields=False))


def build_list(options: AsListOptions, samples: CollateContext) -> collate.AsList:
    return collate.AsList(options.fields)


def build_custom(options: CustomCollateOptions, samples: CollateContext) -> Step | None:
    return build_callable("collate.source", options.source)
