"""The field `array`: the numbers in each cell, or in the file that it names or holds."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from datamod.aliases import Cell, Sample, State
from datamod.collate.padding_values import IGNORED
from datamod.config.schema.files.arrays import ArrayKeys
from datamod.datasets.arrays.columns import column_of, common_dtype, in_numpy
from datamod.datasets.arrays.row_files import load
from datamod.datasets.cache import Entry
from datamod.datasets.fields.base import FieldContext, ParsedField
from datamod.datasets.fields.decoded import Decoded, MediaField, attempt
from datamod.datasets.fields.traits import Panels, Piece
from datamod.datasets.reader import FieldSpec, Kind
from datamod.datasets.rows.base import Media
from datamod.datasets.samples import SampleColumn
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import Ragged
from datamod.transforms.edit import MAX_COLOURS

_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
_CHECKED_BYTES = 32 << 20  # how much of a stored array is checked at once
_PROBED = 128  # files, at most, to find one that can be read
_SUFFIX = re.compile(r"\.(?![eE]\d)[a-zA-Z]\w*\s*$")  # of a path, and not of the number 1.e5


class ArrayField(ParsedField[ArrayKeys]):
    """Numbers from a stored array, from cells, or from a file for each row.

    Without a `dtype`, a stored array keeps its own, and cells become int64 or float32.
    """

    def __init__(self, options: ArrayKeys, context: FieldContext) -> None:
        super().__init__(options, context)
        self.targets = self.columns if options.target else ()
        self._parsed: Entry | None = None
        self._files: _FileField | None = None
        has_files = options.key is not None or options.root is not None
        if self.rows.stored(self.columns[0]):
            self._refuse_keys("key", "root", "pad")
        elif self.rows.is_held and not has_files:  # rows not in memory would need a full pass
            (block,) = self.rows.parsed(self)
            self._parsed, has_files = block.parsed, "has_files" in block.parsed.meta
        if has_files:
            self._files = _FileField(options, context)
            self.notes = self._files.notes
            self.paths, self.cuts_files = self._files.paths, options.key is not None

    def _refuse_keys(self, *keys: str) -> None:
        for key in keys:
            if getattr(self.options, key) is not None:
                raise ConfigError(
                    f"{self.context.key(key)} has no effect, as {self.columns[0]} is one array of "
                    "numbers.\nRemove it."
                )

    @property
    def identity(self) -> object:
        return [3, self.options.dtype]

    def convert(self, cell: Cell) -> Sample:
        dtype = self.options.dtype
        if isinstance(cell, bytes):
            cell = load(io.BytesIO(cell), None, dtype)
        elif _is_file(cell):
            raise ValueError(f"for the paths of files, set {self.context.key('root')}")
        elif isinstance(cell, str):  # as in a CSV file
            cell = json.loads(cell)
        if cell is None and dtype is not None and np.dtype(dtype).kind == "f":
            cell = np.nan
        if isinstance(cell, np.ndarray):
            return _converted(cell, dtype)[()]
        values = np.asarray(cell)
        return _converted(values, dtype or _DTYPES.get(values.dtype.kind))[()]

    def parse(self, cells: Sheet) -> Entry:
        cells.require_in_all_parts(name := self.columns[0])
        column = cells.raw(name)
        if _is_file(next(filter(None, (cell.as_py() for cell in column[:_PROBED])), None)):
            return Entry({}, {"has_files": True})
        with suppress(ValueError):  # on failure, convert cell by cell to name the bad row
            return self._entry(*_flattened(column))
        rows: list[np.ndarray] = []
        for row, cell in enumerate(column.to_pylist()):
            try:
                rows.append(value := np.asarray(self.convert(cell)))
                if value.ndim != rows[0].ndim or value.shape[1:] != rows[0].shape[1:]:
                    raise ValueError(f"its shape is {value.shape}, after {rows[0].shape}")
            except ValueError as error:
                raise ConfigError(
                    f"{cells.where(row)}: {name} is {cell!r:.60}: {error}.\nWrite numbers, in "
                    "lists that differ at most in the length of the outermost. If the cells are "
                    f"paths, set {self.context.key('root')}."
                ) from None
        if not rows[0].ndim:
            return self._entry(np.stack(rows), None)
        ragged = Ragged(rows)
        return self._entry(ragged.values, ragged.lengths)

    def _entry(self, values: np.ndarray, lengths: np.ndarray | None) -> Entry:
        """The entry of these values. If `lengths` are given, the rows lie end to end in them."""
        values = _converted(values, self.options.dtype or _DTYPES.get(values.dtype.kind))
        if lengths is None:
            return Entry({"values": values}, {})
        if len(np.unique(lengths)) == 1:
            shape = (len(lengths), lengths[0], *values.shape[1:])
            return Entry({"values": values.reshape(shape)}, {})
        return Entry({"values": values, "lengths": lengths}, {})

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        values, lengths = parsed.arrays["values"], parsed.arrays.get("lengths")
        return {self.name: values if lengths is None else Ragged.from_flat(values, lengths)}

    def observe(self, train: Indices) -> None:
        if self._files is not None:
            self._files.observe(train)

    def values(self, state: State) -> Mapping[str, SampleColumn]:
        if self._files is not None:
            return self._files.values(state)
        if pieces := self.rows.stored(self.columns[0]):
            return {self.name: column_of(pieces, self._dtype_of(pieces))}
        return super().values(state)

    def _dtype_of(self, pieces: Sequence[Cell]) -> np.dtype | None:
        """The dtype for a stored array. Its values are checked only if they might not fit."""
        own = common_dtype(pieces)
        dtype = np.dtype(self.options.dtype) if self.options.dtype else own
        if dtype == np.uint64 and pieces[0].ndim == 1:  # torch cannot stack uint64 scalars
            dtype = np.dtype(np.int64)
        if dtype is None or (own is not None and np.can_cast(own, dtype)):
            return dtype
        if dtype.kind == "f" and dtype.itemsize >= 4 and (own is None or own.kind != "c"):
            return dtype
        for piece in pieces:
            step = _CHECKED_BYTES // (piece[:1].nbytes + 1) + 1
            for start in range(0, len(piece), step):
                try:
                    _converted(in_numpy(piece[start : start + step]), dtype)
                except ValueError as error:
                    raise ConfigError(
                        f"Cannot read the array {self.columns[0]}: {error}.\nDeclare it with "
                        "another dtype in dataset.fields, or save it as text, with "
                        f"array.astype(str), or set dataset.drop={self.columns[0]}."
                    ) from None
        return dtype

    def specs(self, state: State) -> dict[str, FieldSpec]:
        spec = FieldSpec("target", "label") if self.targets else FieldSpec("other")
        if (pad := self.options.pad) is not None:
            kind = Kind.TOKEN_LABELS if pad == IGNORED else Kind.TOKEN_MASK
            spec = spec._replace(kind=kind, shape=(None,), pad=pad)
        if self._parsed is not None and "lengths" in self._parsed.arrays:
            spec = spec._replace(shape=(None, *self._parsed.arrays["values"].shape[1:]))
        return {self.name: spec}

    def show(self, row: int, sample: Mapping[str, Sample], state: State) -> Panels:
        """A volume's middle slice across its thinnest side. Short axes are taken as channels."""
        shape = tuple(np.shape(sample[self.name]))
        axes = [axis for axis, side in enumerate(shape) if side > MAX_COLOURS][:3]
        if len(axes) < 3 or 0 in shape:
            return {}
        index = [slice(None) if axis in axes else 0 for axis in range(len(shape))]
        cut = min(reversed(axes), key=shape.__getitem__)
        index[cut] = shape[cut] // 2
        values = in_numpy(sample[self.name][tuple(index)]).real.astype(np.float64)
        finite = values[np.isfinite(values)]
        black, white = (finite.min(), finite.max()) if len(finite) else (0, 0)
        shares = np.nan_to_num((values - black) / (white - black or 1), posinf=0, neginf=0)
        place = ", ".join(str(each) if isinstance(each, int) else ":" for each in index)
        note = f"[{place}], from {black:.4g} to {white:.4g}"
        title = f"{self.name}: {' × '.join(map(str, shape))}"
        return {title: [Piece((255 * shares).round().astype(np.uint8), note)]}


class _FileField(MediaField[ArrayKeys]):
    """What an `ArrayField` hands its work to if each row has a file."""

    def observe(self, train: Indices) -> None:
        """Raises if no file can be read, as when a package is missing. Skipping would not help."""
        files, rows = _ArrayFiles(self.media, self.options), self.rows.probes(train, _PROBED)
        if rows and all(attempt(files.__getitem__, row) is None for row in rows):
            files.read(self.media[rows[0]])

    def values(self, state: State) -> Mapping[str, SampleColumn]:
        files, stored = _ArrayFiles(self.media, self.options), None
        first = next(self.sampled(files.read, _PROBED), None) if self.context.caches else None
        if first is not None:
            files.dtype, files.shape = first.dtype, (None,) * first.ndim
            keys = [self.options.key, self.options.dtype, first.dtype.name, first.ndim]
            stored = self.cached(files, keys)
        stacked = stored and stored.stacked()
        return {self.name: (stored or files) if stacked is None else stacked}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        return {}  # they are those of `ArrayField`


class _ArrayFiles(Decoded):
    uncached = "cannot be read, or differ from the first in their dtype or number of axes"

    def __init__(self, media: Sequence[Media], keys: ArrayKeys) -> None:
        super().__init__(media)
        self._keys = keys

    def __getitem__(self, row: int) -> np.ndarray:
        return self.read(self.media[row])

    def for_cache(self, row: int) -> np.ndarray | None:
        values = self[row]
        return values if (values.dtype, values.ndim) == (self.dtype, len(self.shape)) else None

    def read(self, file: Media) -> np.ndarray:
        try:
            return _converted(load(file, self._keys.key, self._keys.dtype), self._keys.dtype)
        except ValueError as error:
            raise ConfigError(
                f"Cannot read the array {file}: {str(error).rstrip('.')}.\nIf the other files "
                "can be read, replace this one, or leave its row out with loader.on_error=skip."
            ) from None


def _is_file(cell: Cell) -> bool:
    if isinstance(cell, dict):  # as Hugging Face stores a file
        return cell.keys() == {"bytes", "path"}
    return isinstance(cell, bytes) or (isinstance(cell, str) and bool(_SUFFIX.search(cell)))


def _converted(values: np.ndarray, dtype: DTypeLike | None) -> np.ndarray:
    """The values as `dtype`. Raises ValueError if a value changes, but floats may round."""
    if values.dtype.kind not in "biufc":
        raise ValueError("it has gaps, or values that are not numbers")
    dtype = np.dtype(dtype or common_dtype([values]))
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"{dtype} cannot hold complex numbers")
    if dtype.kind == "f":
        with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return values.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype, copy=False)
    if converted is not values:
        is_lost = (
            np.isinf(converted) & ~np.isinf(values) if dtype.kind in "fc" else converted != values
        )
        if is_lost.any():
            raise ValueError(f"{values[is_lost][0]} is too large or too fine for {dtype}")
    return converted


def _flattened(column: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The numbers in a column and the lengths of its lists. Raises ValueError for other cells."""
    types, lengths = pa.types, None
    is_list = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    if any(test(column.type) for test in is_list) and not column.null_count:
        column, lengths = column.flatten(), np.array(pc.list_value_length(column), np.int64)
    shape = [len(column)]
    while any(test(column.type) for test in is_list) and not column.null_count:
        (width,) = pc.list_value_length(column).unique().to_pylist()  # or a ValueError
        column, shape = column.flatten(), [*shape, width]
    is_plain = (types.is_integer, types.is_floating, types.is_boolean)
    if column.null_count or not any(test(column.type) for test in is_plain):
        raise ValueError("they are not plain numbers")
    return np.array(column).reshape(shape), lengths
