"""From a row's cells to its sample."""

import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from datamod.datasets.cache import Entry
from datamod.datasets.images.decoding import BadImage, decode
from datamod.datasets.images.depth import ValueRange
from datamod.datasets.shards.blocks import Placement
from datamod.datasets.shards.fetch.prefetch import BlockPrefetcher
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import BadShardRow, CellKind
from datamod.sources.ragged import row_number
from datamod.sources.views import FarRows
from datamod.transforms.edit import Size


class ImageForm(NamedTuple):
    channels: int = 3
    size: Size | None = None
    any_layout: bool = False
    value_range: ValueRange | None = None


class ShardRows(FarRows):
    """`fields` gives each field's column and kind. Without them, a row's cells are its sample."""

    gives_copies = True

    def __init__(
        self,
        store: ShardStore,
        placement: Placement,
        fields: Mapping[str, tuple[str, CellKind]] | None,
        labels: Mapping[str, np.ndarray],
        images: ImageForm,
        measure: Callable[[], Entry] | None = None,
    ) -> None:
        self._measure = measure
        self.store, self.placement, self.worker_safe = store, placement, True
        self._fields, self._labels, self._images = fields, labels, images

    def __len__(self) -> int:
        return len(self.store.index)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = cells = self.store.record(row := row_number(index, len(self)))
        if self._fields is not None:
            fields = self._fields.items()
            sample = {
                field: self._value(row, name, kind, cells[name]) for field, (name, kind) in fields
            }
        for field, values in self._labels.items():
            sample[field] = (np.int64 if values.dtype.kind == "i" else np.float32)(values.item(row))
        return sample

    @property
    def lengths(self) -> np.ndarray | None:
        """Of the tokens. The first call may take a pass over the data."""
        return None if self._measure is None else self._measure().arrays["lengths"]

    def prefetcher(self, share: float) -> BlockPrefetcher | None:
        return None if self.store.cache is None else BlockPrefetcher(self.store, share)

    def _value(self, row: int, name: str, kind: CellKind, cell: Any) -> Any:
        try:
            if kind == "image" and cell is not None:
                return decode(NamedBytes(cell, name), *self._images)
            return _converted(cell, kind)
        except BadImage as error:
            cause, _, way_out = str(error).partition("\n")
            fault = cause.replace("Cannot read the image", "in its", 1)
            if "dataset.range" in way_out:
                place = self.store.place(row)
                raise BadShardRow(f"Cannot read {place}: {fault}\n{way_out}") from None
        except (ValueError, TypeError, OverflowError) as error:
            fault = (
                f"its {name} {error}" if cell is None else f"its {name} is {cell!r:.60}: {error}"
            )
        raise self.store.bad_row(row, fault.rstrip("."))


class NamedBytes(io.BytesIO):
    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self._name = name

    def __str__(self) -> str:
        return self._name


def _converted(cell: Any, kind: CellKind) -> Any:
    if cell is None:
        if kind not in ("text", "date", "float"):
            raise ValueError("is missing; dataset.drop leaves a column out")
        return np.float32("nan") if kind == "float" else ""
    if kind in ("text", "date"):
        return str(cell)
    if kind == "code":
        return np.int64(cell) if cell.lstrip("-").isdecimal() else cell
    if kind in ("bytes", "other", "mixed"):
        return cell
    if kind == "array" and isinstance(cell, np.ndarray):
        return cell
    values = np.array(cell)
    fitting = "biu" if kind in ("integer", "integers", "boolean") else "biuf"
    if values.size and values.dtype.kind not in fitting:
        raise ValueError("it has gaps, or values of another kind")
    is_float = kind in ("float", "floats") or (kind == "array" and values.dtype.kind == "f")
    return values.astype(np.float32 if is_float else bool if kind == "boolean" else np.int64)[()]
