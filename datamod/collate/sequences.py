"""Collates for fields that vary in length along one axis."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from datamod.aliases import Batch, Sample
from datamod.collate.axes import Axes, axis_of, turned
from datamod.collate.padding_values import safe_fill
from datamod.collate.stacking import Collate, FieldValues
from datamod.errors import ConfigError, is_integer, require_count
from datamod.indices import Indices
from datamod.nested import Key, Path, blame, dotted, name, require_fields, selection
from datamod.sources.ragged import ArrayOrTensor, Flat, flatten, prefer_numpy, spans

FieldNames = Sequence[str | int] | str | int | None


class Padded(NamedTuple):
    """A padded field of a batch, when `Pad` is asked for a mask or lengths.

    Attributes:
        values: [batch, width, ...], or with the width at the padded axis.
        mask: [batch, width], True on real items.
        lengths: [batch], without the padding.
    """

    values: torch.Tensor
    mask: torch.Tensor | None
    lengths: torch.Tensor | None


class Packed(NamedTuple):
    """A field's sequences end to end, as variable-length attention takes them.

    Attributes:
        values: [total, ...].
        offsets: [batch + 1] of int32. Sample i is `values[offsets[i]:offsets[i + 1]]`.
        position_ids: [total], from 0 in each sample.
        max_length: the length of the longest sequence.
    """

    values: torch.Tensor
    offsets: torch.Tensor
    position_ids: torch.Tensor
    max_length: int


class SequenceCollate(Collate):
    """Finds the sequence fields, flattens and truncates them, and stacks the other fields.

    On the loader's fast path, `combine` gets each field whole: as a stacked tensor, or a `Flat`.
    """

    tuple_type = tuple
    axis: Axes = 0

    def __init__(self, fields: FieldNames, max_length: int | None) -> None:
        self.fields = selection(fields)
        self.max_length = None if max_length is None else require_count("max_length", max_length)

    def _lay_out(self, sequences: dict[Path, Flat], axes: dict[Path, int]) -> dict[Path, Batch]:
        """Each field's part of the batch. `axes` has the axes that were moved to the front."""
        raise NotImplementedError

    def chooses(self, path: Path) -> bool:
        return self.fields is None or dotted(path) in self.fields

    def _is_whole(self, path: Path, values: Sequence[Sample]) -> bool:
        first = values[0]
        if not isinstance(first, list | tuple | range) or hasattr(first, "_fields"):
            return False
        item = next((value[0] for value in values if value), 0)
        if not path:  # the sample itself: a tuple holds fields, and so does a list of non-numbers
            return not isinstance(first, tuple) and all(map(_is_number, first))
        if isinstance(first, tuple):
            return self.chooses(path) and set(map(type, first)) <= {int, float, bool}
        return isinstance(item, str | bytes) or (self.chooses(path) and _holds_numbers(item))

    def combine(self, fields: list[FieldValues]) -> list[Batch]:
        require_fields(self.fields or (), (path for path, _ in fields))
        sequences: dict[Path, Flat] = {}
        others: dict[Path, Batch] = {}
        axes: dict[Path, int] = {}
        for path, values in fields:
            axis = self.axis and axis_of(self.axis, dotted(path))
            if axis and self.chooses(path) and (each := _each_sequence(values)):
                each, axes[path] = turned(each, axis, path)
                sequences[path] = _flatten(each, path, axis)
            elif isinstance(values, torch.Tensor):
                if values.ndim > 1 and self.chooses(path):
                    lengths = np.full(len(values), values.shape[1], np.int64)
                    sequences[path] = Flat(values.flatten(0, 1), lengths)
                else:
                    others[path] = values
            elif isinstance(values, Flat):
                sequences[path] = values
            elif _is_words(values):
                others[path] = list(values)
            elif self.chooses(path) and _is_sequence(values[0]):
                sequences[path] = _flatten(values, path)
            else:
                others[path] = self._stack(values, path)
        truncated = {path: self._truncate(flat) for path, flat in sequences.items()}
        others |= self._lay_out(truncated, axes)
        return [others[path] for path, _ in fields]

    def _truncate(self, flat: Flat) -> Flat:
        flat = Flat(prefer_numpy(flat.values), flat.lengths)
        if self.max_length is None or flat.lengths.max() <= self.max_length:
            return flat
        kept = np.minimum(flat.lengths, self.max_length)
        return Flat(flat.values[spans(flat.lengths.cumsum() - flat.lengths, kept)], kept)


class Pad(SequenceCollate):
    """Pads one axis of list, array and tensor fields to the longest in the batch.

    Args:
        side: where the padding goes.
        value: what it is filled with; or a mapping from field to value, with 0 for the rest.
            Unless the mapping names them, token labels get -100 and attention masks 0.
        shared: one width for all sequence fields.
        multiple_of: round the width up to a multiple of this.
        max_length: cut longer sequences at their end. The width never exceeds it.
        mask: each padded field becomes a `Padded` that has a mask.
        lengths: each padded field becomes a `Padded` that has the lengths.
        fields: the names or positions of the fields to pad. By default, all that have an axis.
        axis: the axis of a sample that varies, such as -1 for [channels, time]; or a mapping from
            field to axis, with 0 for the rest.
    """

    takes_gathered = True
    declared: Mapping[str, float] = {}  # fields' own padding values; a mapping overrides them
    unmasked: Collection[str] = ()  # the fields that `mask` is not meant for

    def __init__(
        self,
        side: Literal["left", "right"] = "right",
        value: float | Mapping[Key, float] = 0,
        *,
        shared: bool = False,
        multiple_of: int = 1,
        max_length: int | None = None,
        mask: bool = False,
        lengths: bool = False,
        fields: FieldNames = None,
        axis: int | Mapping[Key, int] = 0,
    ) -> None:
        super().__init__(fields, max_length)
        if side not in ("left", "right"):
            raise ConfigError(f"side={side} must be left or right.")
        self.side, self.shared, self.mask, self.lengths = side, shared, mask, lengths
        self.value = {str(k): v for k, v in value.items()} if isinstance(value, Mapping) else value
        self.multiple_of = require_count("multiple_of", multiple_of)
        self.axis = {str(k): v for k, v in axis.items()} if isinstance(axis, Mapping) else axis
        if not all(map(is_integer, axis.values() if isinstance(axis, Mapping) else [axis])):
            raise ConfigError(
                f"axis={axis} must be a whole number, or a mapping of fields to such."
            )

    def _lay_out(self, sequences: dict[Path, Flat], axes: dict[Path, int]) -> dict[Path, Batch]:
        for by_field in (self.value, self.axis):
            if isinstance(by_field, dict):
                require_fields(by_field, sequences)
        longest = {path: int(flat.lengths.max()) for path, flat in sequences.items()}
        if self.shared:
            longest = dict.fromkeys(longest, max(longest.values(), default=0))
        return {
            path: self._pad(path, flat, longest[path], axes.get(path, 0))
            for path, flat in sequences.items()
        }

    def width_for(self, longest: int) -> int:
        width = longest + -longest % self.multiple_of
        return min(width, self.max_length) if self.max_length else width

    def _pad(self, path: Path, flat: Flat, longest: int, axis: int) -> Padded | torch.Tensor:
        values, lengths = flat
        width = self.width_for(longest)
        places = np.arange(width) if self.side == "right" else np.arange(width - 1, -1, -1)
        real = places < lengths[:, None]
        shape, fill = (*real.shape, *values.shape[1:]), self.fill_value(path, values)
        if axis:
            padded = self._pad_within(flat, width, fill, axis)
        elif isinstance(values, np.ndarray):
            array = np.full(shape, fill, values.dtype)
            array[real] = values
            padded = torch.from_numpy(array)
        else:
            padded = values.new_full(shape, fill)
            padded[torch.from_numpy(real).to(values.device)] = values
        if not (self.masks(path) or self.lengths):
            return padded
        return Padded(
            padded,
            torch.from_numpy(real) if self.masks(path) else None,
            torch.from_numpy(lengths) if self.lengths else None,
        )

    def _pad_within(self, flat: Flat, width: int, fill: float, axis: int) -> torch.Tensor:
        """Pad an axis other than the first, row by row: a mask would copy an item at a time."""
        values, lengths = torch.as_tensor(flat.values), flat.lengths.tolist()
        rest = values.shape[1:]
        padded = values.new_full((len(lengths), *rest[:axis], width, *rest[axis:]), fill)
        for at, row in enumerate(values.split(lengths)):
            start = 0 if self.side == "right" else width - len(row)
            padded[at].narrow(axis, start, len(row)).copy_(row.movedim(0, axis))
        return padded

    def masks(self, path: Path) -> bool:
        return self.mask and dotted(path) not in self.unmasked

    def value_for(self, field: str) -> float:
        """The padding value that was given or declared for this field."""
        if isinstance(self.value, dict):
            return self.value.get(field, self.declared.get(field, 0))
        return self.declared.get(field, self.value)  # type: ignore[arg-type]

    def fill_value(self, path: Path, values: ArrayOrTensor) -> float:
        """What this field is padded with: `value_for`, unless that would spoil a mask or labels."""
        fill = self.value_for(field := dotted(path))
        is_named = isinstance(self.value, dict) and field in self.value
        # A declared 0 is only a reader's default. With a mask or lengths, any padding is safe.
        is_clear = is_named or self.declared.get(field) or self.masks(path) or self.lengths
        if not is_clear and (safe := safe_fill(field, values, fill)) != fill:
            return safe
        self.check_padding(path, values)
        return fill

    def check_padding(self, path: Path, values: ArrayOrTensor) -> None:
        """Refuse a padding value that the field's dtype cannot hold."""
        fill = self.value_for(dotted(path))
        dtype = _dtype(values) if fill else None
        if dtype and not (dtype.is_floating_point or dtype.is_complex):
            limits = None if dtype == torch.bool else torch.iinfo(dtype)
            low, high = (limits.min, limits.max) if limits else (0, 1)
            if not low <= fill <= high or fill != int(fill):
                raise ConfigError(
                    f"The padding value {fill} does not fit {name(path)}, which is {dtype}.\n"
                    "Choose another value, give one for each field, or widen the field's dtype."
                )


class Pack(SequenceCollate):
    """Joins each sequence field end to end into a `Packed`, with no padding.

    Args:
        max_length: cut longer sequences at their end.
        fields: the names or positions of the fields to join. By default, all that have an axis.
    """

    takes_gathered = True

    def __init__(self, *, max_length: int | None = None, fields: FieldNames = None) -> None:
        super().__init__(fields, max_length)

    def _lay_out(self, sequences: dict[Path, Flat], axes: dict[Path, int]) -> dict[Path, Batch]:
        return {path: _pack(*flat) for path, flat in sequences.items()}


def _pack(values: ArrayOrTensor, lengths: Indices) -> Packed:
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    positions = torch.from_numpy(spans(np.zeros_like(lengths), lengths))
    return Packed(torch.as_tensor(values), torch.from_numpy(offsets), positions, int(lengths.max()))


def _dtype(values: ArrayOrTensor) -> torch.dtype:
    """torch's dtype for these values, without its warning about read-only arrays."""
    is_array = isinstance(values, np.ndarray)
    return torch.as_tensor(np.empty_like(values[:0]) if is_array else values).dtype


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number | np.bool_)


def _holds_numbers(item: object) -> bool:
    if isinstance(item, list | tuple):
        return not item or _holds_numbers(item[0])
    return _is_number(item) or isinstance(item, np.ndarray | torch.Tensor)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _is_words(values: Sequence[Sample]) -> bool:
    return isinstance(values[0], list) and any(
        isinstance(value[0], str | bytes) for value in values if value
    )


def _each_sequence(values: Sample) -> Sequence[Sample]:
    """A field's value in each sample, also if it is gathered. Empty unless they are sequences."""
    if isinstance(values, Flat):
        return np.split(values.values, values.lengths.cumsum()[:-1])
    return list(values) if _is_sequence(values[0]) and not _is_words(values) else []


def _flatten(values: Sequence[Sample], path: Path, axis: int = 0) -> Flat:
    try:
        flat = flatten(values)
        if isinstance(flat.values, np.ndarray) and flat.values.dtype.kind not in "biufc":
            raise TypeError(f"it holds {flat.values.dtype}, not numbers")
        return flat
    except (TypeError, ValueError, RuntimeError) as cause:
        along = f"axis {axis}" if axis else "first axis"
        error = RuntimeError(
            f"Cannot join {name(path)} along its {along}: {cause}\nOnly that axis may vary. Give "
            "Pad another `axis`, name the sequence fields with `fields`, or use collate.AsList "
            "(collate=list)."
        )
        raise blame(error, values, _trailing_shape) from None


def _trailing_shape(value: Sample) -> object:
    return tuple(value.shape[1:]) if hasattr(value, "shape") else type(value)
