"""Builds the arrays and metadata of a `ShardIndex`, by merging the scan of each shard."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.cache import Draft, Entry
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.shards.formats.base import Schema
from datamod.datasets.shards.keys import gaps, text_buffers
from datamod.datasets.shards.layout import joined
from datamod.datasets.shards.prepared.scanning import columns_in
from datamod.datasets.tables.io.page import check_width
from datamod.errors import ConfigError


class IndexWriter:
    """Writes an index to a cache entry: `add` each file's scan in order, and then `finish`."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._counts: list[int] = []
        self._rows = 0
        self._columns: list[str] = []
        self._partial: set[str] = set()  # columns that the scans of some files have not kept
        self._ends: Counter[int] = Counter()  # the bytes of each column so far
        self._sizes: list[int] = []
        self._contents: list[str] = []
        self._schemas: dict[str, int] = {}  # each distinct schema as JSON, and its number
        self._schema_numbers: list[int] = []
        self._group_sizes: list[np.ndarray] = []
        self._classes: dict[str, list[str]] = {}
        # Columns with conflicting class numbers, and the first file in conflict.
        self._renumbered: dict[str, str] = {}
        self._faults: dict[str, str] = {}
        self._digest = hashlib.sha256()
        self._identity = hashlib.sha256()

    def add(self, file: StoredFile, scan: Entry) -> None:
        arrays, meta, columns = scan.arrays, scan.meta, columns_in(scan)
        rows, schema = meta["rows"], meta["schema"]
        check_width(len(schema), Path(file.url))
        if "group_sizes" in arrays:  # Parquet; the sizes are written once all columns are known
            self._group_sizes.append(arrays["group_sizes"])
            for name in ("footers", "group_counts", "group_rows"):
                self._draft.append(name, arrays[name])
        else:
            self._draft.append("bad_rows", arrays["bad_rows"] + self._rows)
        for name, classes in meta["classes"].items():
            numbers = self._class_numbers(name, classes, file)
            if name in columns and name in self._renumbered:
                columns[name] = _renumbered(columns[name], numbers, name, file)
        for name in columns:
            if name not in self._columns:
                self._columns.append(name)
                for count in self._counts:
                    self._append_texts(name, gaps(count))
        for name in self._columns:
            self._append_texts(name, columns[name] if name in columns else gaps(rows))
        self._partial |= schema.keys() - columns.keys() if rows else set()
        self._counts.append(rows)
        self._sizes.append(int(arrays["lengths"].sum()) if "lengths" in arrays else 0)
        self._contents.append(meta["content"])
        self._rows += rows
        self._schema_numbers.append(
            self._schemas.setdefault(json.dumps(schema), len(self._schemas))
        )
        self._faults = meta["faults"] | self._faults
        extent, checksums = b"%d:%d:" % (file.size or 0, rows), arrays["checksums"]
        self._digest.update(extent + arrays.get("footers", checksums).tobytes())
        self._identity.update(extent + checksums.tobytes())

    def finish(self, label: str) -> dict[str, object]:
        """The index's metadata. `label` is what messages call the shards."""
        if not self._rows:
            raise ConfigError(f"dataset.path={label} has no rows.\nCheck how it was written.")
        schemas: list[Schema] = list(map(json.loads, self._schemas))
        every = {name: place for place, name in enumerate(joined(schemas))}
        for number, own in zip(self._schema_numbers, self._group_sizes):
            sizes = np.full((*own.shape[:2], len(every)), -1, "<i8")  # -1: the file lacks it
            sizes[..., [every[name] for name in schemas[number]]] = own
            self._draft.append("group_fetched", sizes[0])
            self._draft.append("group_decoded", sizes[1])
        self._draft.save("counts", np.array(self._counts, "<i8"))
        self._draft.save("schemas", np.array(self._schema_numbers, "<i4"))
        self._draft.save("sizes", np.array(self._sizes, "<i8"))
        self._draft.save("contents", np.array(self._contents, "S"))
        return {
            "content": hashlib.sha256("".join(self._contents).encode()).hexdigest(),
            "columns": self._columns,
            "partial": sorted(self._partial.intersection(self._columns)),
            "every": list(every),
            "schemas": schemas,
            "classes": self._classes,
            "renumbered": self._renumbered,
            "faults": self._faults,
            "identity": self._identity.hexdigest(),
            "digest": self._digest.hexdigest(),  # the identity in checkpoints of release 0.1
        }

    def _class_numbers(self, name: str, classes: list[str], file: StoredFile) -> list[int]:
        """The number that each of a file's classes has among those of all files."""
        every = self._classes.setdefault(name, [])
        if classes[: len(every)] == every[: len(classes)]:  # also where two classes share a name
            every += classes[len(every) :]
            return list(range(len(classes)))
        self._renumbered.setdefault(name, file.url)
        known = set(every)
        every += [each for each in dict.fromkeys(classes) if each not in known]
        places = {each: place for place, each in enumerate(every)}
        return [places[each] for each in classes]

    def _append_texts(self, name: str, texts: pa.Array) -> None:
        number, (content, bounds) = self._columns.index(name), text_buffers(texts)
        self._draft.append(f"{number}/bytes", content)
        self._draft.append(f"{number}/ends", bounds[1:].astype("<i8") + self._ends[number])
        self._ends[number] += len(content)


def _renumbered(texts: pa.Array, numbers: list[int], name: str, file: StoredFile) -> pa.Array:
    """A file's class numbers, mapped to the common `numbers`. Gaps and -1 (no label) are kept."""
    old, new = (["", "-1", *map(str, each)] for each in (range(len(numbers)), numbers))
    places = pc.index_in(texts, pa.array(old, texts.type))
    if places.null_count:
        raise ConfigError(
            f"{name} has the label {texts.filter(places.is_null())[0]} in {file.url}, which names "
            f"{len(numbers)} classes.\nWrite the file again."
        )
    return pa.array(new, texts.type).take(places)
