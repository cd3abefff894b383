"""An indexed column as values, or as labels or hashes that are worked out a stretch at a time."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.cache import Draft
from datamod.datasets.file_labels import Labels
from datamod.datasets.reader import ReadContext
from datamod.datasets.shards.formats.base import CellKind
from datamod.datasets.shards.index import Indexer, ShardIndex
from datamod.datasets.shards.keys import hash_texts
from datamod.datasets.shards.table import read_spelled
from datamod.datasets.tables.infer.columns import kind_of
from datamod.datasets.tables.infer.numbers import Style, Unclear
from datamod.errors import ConfigError
from datamod.randomness.permutations import random_bits

RowHashes = Callable[[int, int], np.ndarray]  # of the rows from one number to another
_MOST_CLASSES = 1_000_000
_FEW_CLASSES = 20
_MOST_NUMBERED = 100_000  # with more values than this, numbers are a quantity unless declared
_TYPES: dict[CellKind, list[pa.DataType]] = {
    "code": [pa.int64(), pa.float64()],
    "integer": [pa.int64(), pa.float64()],
    "float": [pa.float64()],
    "boolean": [pa.bool_()],
    "date": [pa.timestamp("us")],
}


def typed_texts(texts: pa.Array, kind: CellKind) -> np.ndarray:
    """Gaps are NaN, NaT or None. What cannot all be read as its kind stays text."""
    texts = pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts)
    for wanted in _TYPES.get(kind, ()):
        with suppress(pa.ArrowInvalid):
            return texts.cast(wanted).to_numpy(zero_copy_only=False)
    return texts.to_numpy(zero_copy_only=False)


def value_hashes(index: ShardIndex, key: str, name: str, unused: Any) -> RowHashes:
    """A gap is refused, unless its row is among the `unused`."""

    def hashes(start: int, stop: int) -> np.ndarray:
        texts = index.texts(name, start, stop)
        if len(gaps := start + np.flatnonzero(pc.equal(texts, ""))):
            for row in np.setdiff1d(gaps, unused)[:1]:
                raise ConfigError(f"{key}={name} has no value in {index.place(row)}.\nFill it in.")
        return hash_texts(texts)

    return hashes


def place_hashes(index: ShardIndex, by_file: bool) -> RowHashes:
    """Without a file's folder, which depends on the other files. Namesakes are then on one side."""
    names = [name.rpartition("/")[2] for name in index.shards.names]
    of_files = hash_texts(pa.array(names, pa.large_string()))

    def hashes(start: int, stop: int) -> np.ndarray:
        shards = index.shard_of(rows := np.arange(start, stop))
        return of_files[shards] + (0 if by_file else random_bits(0, rows - index.starts[shards]))

    return hashes


def mixed_fault(index: ShardIndex, name: str) -> ConfigError:
    found = sorted(index.layout.kinds_by_file(name).items(), key=lambda each: each[1])
    kinds = ", ".join(f"{kind} in {index.shards.names[file]}" for kind, file in found)
    return ConfigError(
        f"The column {name} has values of several kinds: {kinds}.\nMend it, or use dataset.drop."
    )


def read_labels(
    indexer: Indexer, index: ShardIndex, name: str, count: int | None, context: ReadContext
) -> Labels:
    """`count` is dataset.num_classes."""
    if context.fitted is not None and not context.predicts:
        with suppress(ConfigError):  # a resume finds those of its first run, and spares a pass
            if (first := _labels(indexer, index, name, count, None)).classes == context.classes:
                return first
    return _labels(indexer, index, name, context.class_count(count), context.classes)


def _labels(
    indexer: Indexer, index: ShardIndex, name: str, count: int | None, known: list[Any] | None
) -> Labels:
    def build(draft: Draft) -> dict[str, Any]:
        kind, named = index.layout.kinds[name], index.meta["classes"].get(name)
        if kind == "date":
            raise ConfigError(f"dataset.label={name} holds dates.\nChoose another column.")
        if kind == "mixed":
            raise mixed_fault(index, name)
        words, labels = _by_word(index, name, kind, named, count, known)
        for start, stop in index.spans():
            texts = index.texts(name, start, stop)
            if labels is None:
                own = Labels.of(typed_texts(texts, "float"), 0)
                values, is_missing = own.values, np.isin(np.arange(len(texts)), own.missing)
            else:
                places = pc.index_in(texts, words).to_numpy()
                values, is_missing = labels.values[places], np.isin(places, labels.missing)
            draft.append("values", values.astype("<i4" if values.dtype.kind == "i" else "<f4"))
            draft.append("missing", start + np.flatnonzero(is_missing))
        return {"classes": labels and labels.classes}

    entry = indexer.entry("labels", {"column": name, "count": count, "known": known}, build)
    return Labels(
        entry.arrays["values"], entry.meta["classes"], np.asarray(entry.arrays["missing"])
    )


def _by_word(
    index: ShardIndex,
    name: str,
    kind: CellKind,
    named: list[str] | None,
    count: int | None,
    known: list[Any] | None,
) -> tuple[pa.Array, Labels | None]:
    """The distinct texts and their labels, or None for a quantity of very many values."""
    is_numeric = kind in ("integer", "float", "code") and not (count or known)
    trained = sum(np.diff(index.starts)[np.equal(index.shards.homes, "train")]) or len(index)
    seen: Counter[str] = Counter()
    for start, stop in index.spans():
        seen.update(pc.unique(index.texts(name, start, stop)).to_pylist())
        if is_numeric and len(seen) > _MOST_NUMBERED:
            return pa.array([]), None
        if len(seen) > _MOST_CLASSES:
            raise ConfigError(
                f"dataset.label={name} has over {_MOST_CLASSES:,} values, which is too many for "
                "classes.\nChoose another column."
            )
    texts = pa.array(sorted(seen), pa.large_string())
    absent = np.array(pc.equal(texts, ""))
    if absent.all():
        raise ConfigError(f"dataset.label={name} has no value in any row.\nChoose another column.")
    is_named = bool(known) and not named and isinstance((known or [0])[0], str)
    values = typed_texts(texts.filter(~absent), "text" if is_named else kind)
    if kind == "text" and not is_named and (numbers := _spelled_numbers(texts, count)) is not None:
        absent = np.isnan(numbers)
        values = numbers[~absent]
    column = np.zeros(len(texts), values.dtype)
    column[~absent] = values
    if named and count != 0:  # Hugging Face numbers its classes, and hides a label as -1
        if column.max() >= len(named):
            raise ConfigError(f"{name} has the label {column.max()}, but names {len(named)}.")
        absent |= column < 0
        column, known = np.array(named, object)[np.maximum(column, 0)], known or named
    elif "-1" in seen and not _has(index, name, "-1", int(trained)) and -1 not in (known or ()):
        absent |= np.array(pc.equal(texts, "-1"))
    # Whether values are classes also depends on how many rows share them.
    filler = np.full(max(min(len(index), 2 * len(texts) + 2) - len(texts), 0), absent.argmin())
    padded = np.r_[np.arange(len(texts)), filler]
    return texts, Labels.of(column[padded], count, known, absent[padded])


def _spelled_numbers(texts: pa.Array, count: int | None) -> np.ndarray | None:
    """The numbers, with NaN for gaps; None for words, and for a plain numbering of classes."""
    with suppress(Unclear):
        values = read_spelled(texts, None, Style())
        if kind_of(values) == "numeric":
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            has_words = values.null_count > pc.sum(pc.equal(texts, "")).as_py()
            is_whole = pa.types.is_integer(values.type) and count != 0
            is_numbering = is_whole and (
                len(texts) <= _FEW_CLASSES or np.nanmax(np.abs(numbers)) <= len(texts)
            )
            return None if is_numbering and not has_words else numbers
    return None


def _has(index: ShardIndex, name: str, text: str, stop: int) -> bool:
    return any(
        pc.any(pc.equal(index.texts(name, *at), text)).as_py() for at in index.spans(0, stop)
    )
