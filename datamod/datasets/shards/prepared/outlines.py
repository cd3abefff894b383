"""Outlines: what the index keeps of tokenised rows, which is enough to count and pack them.

An outline has the rows' lengths, where samples start within a row, and which tokens are trained on,
but not the ids.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from datamod.aliases import State
from datamod.collate.padding_values import IGNORED
from datamod.datasets.cache import Entry
from datamod.datasets.rows.base import Encoder, Parser
from datamod.datasets.samples import SampleColumn
from datamod.datasets.shards.columns import from_cells, sheet_of
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import Cells
from datamod.datasets.shards.formats.streamed import place
from datamod.datasets.shards.index import ShardIndex
from datamod.datasets.shards.prepared.folder import key_of
from datamod.datasets.shards.prepared.scanning import ScanJob, outlines_in
from datamod.system.atomic_write import replacing

_KEPT = ("lengths", "breaks", "untrained", "reasons")


class Outliner:
    """Tokenises a field's cells in any process, and reduces the result to an outline.

    `stored` are the names of the field's columns in the index. If the folder `spare` exists on the
    process's machine, the ids of plain texts are left there, to be cached by `cache_spare_ids`.
    """

    def __init__(
        self, parser: Parser, stored: list[str], index: ShardIndex, spare: Path | None
    ) -> None:
        self.stored, self.spare, self._parser = stored, spare, _without_rows(parser)
        self.from_paths = [name for name in stored if name in index.layout.partitions]
        self._kinds = [index.layout.kinds[name] for name in stored]
        self._classes = {n: each for n, each in index.meta["classes"].items() if n in stored}
        self.key = key_of(parser.identity, parser.columns, stored, self._kinds, self._classes)

    def parse(self, job: ScanJob, first: int, count: int, cells: Cells) -> Entry:
        """What the field parses from `count` rows of the job's file, from its row `first` on."""
        cells = {**cells, **{name: [cell] * count for name, cell in job.path_cells.items()}}
        values = [from_cells(cells[name], kind) for name, kind in zip(self.stored, self._kinds)]

        def where(row: int) -> str:
            return place(job.file.url, first + row, None)

        return self._parser.parse(sheet_of(self._parser.columns, values, self._classes, where))

    def outline(self, job: ScanJob, first: int, count: int, cells: Cells) -> Entry:
        """As `parse`, but only the minimum and maximum of the token ids are kept."""
        parsed = self.parse(job, first, count, cells)
        arrays = {name: np.asarray(parsed.arrays[name]) for name in _KEPT if name in parsed.arrays}
        for name, ids in parsed.arrays.items():
            if name.endswith(("codes", "input_ids")):
                arrays[name] = np.array([ids.min(), ids.max()] if len(ids) else [], "<i8")
        if "labels" in parsed.arrays:
            arrays["targets"] = np.packbits(parsed.arrays["labels"] != IGNORED)
        if self.spare and self.spare.is_dir() and parsed.arrays.keys() == {"codes", "lengths"}:
            with suppress(OSError), replacing(self.spare / f"{job.key}-{first}") as draft:
                draft.write_bytes(parsed.arrays["codes"].astype("<i4").tobytes())
        return Entry(arrays, parsed.meta | {"rows": count})


def cache_spare_ids(
    spare: Path, jobs: list[ScanJob], store: ShardStore, parser: Encoder, state: State
) -> None:
    """Caches the blocks whose ids the scans have left in `spare`, to save tokenising them again."""
    left, starts = {path.name.partition("-")[0] for path in spare.glob("*")}, store.index.starts
    firsts = store.blocks.bounds.searchsorted(starts).tolist()
    for shard, job in enumerate(jobs):
        if job.key in left:
            own = store.blocks.bounds[firsts[shard] : firsts[shard + 1] + 1] - starts[shard]
            outlines = outlines_in(store.index.folder.result(job))
            values = _spare_blocks(spare, job.key, outlines, own.tolist(), parser, state)
            for block, each in enumerate(values, firsts[shard]):
                store.keep(block, each)


def _spare_blocks(
    spare: Path, key: str, outlines: list[Entry], bounds: list[int], parser: Encoder, state: State
) -> Iterator[Mapping[str, SampleColumn]]:
    """Yields each block's values for one file, until a block's ids are missing from `spare`."""
    lengths = np.concatenate([each.arrays["lengths"] for each in outlines])
    stretches, row, ids = iter(outlines), 0, np.empty(0, np.int32)
    for first, end in pairwise(bounds):
        pieces = [ids]
        while row < end:
            own = next(stretches).arrays["lengths"]
            try:
                pieces.append(np.fromfile(spare / f"{key}-{row}", "<i4"))
            except OSError:
                return
            if len(pieces[-1]) != own.sum():
                return
            row += len(own)
        codes, ids = np.split(np.concatenate(pieces), [lengths[first:end].sum()])
        yield parser.encode(Entry({"codes": codes, "lengths": lengths[first:end]}, {}), state)


def _without_rows(field: Any) -> Parser:
    """A copy of a field that can only parse, and so is small enough to send with a job."""
    if not hasattr(field, "rows"):
        return field
    bare, rows = copy.copy(field), SimpleNamespace(is_held=False)
    bare.rows, bare.context = rows, replace(field.context, rows=rows, earlier={})
    for name in ("_scan", "_lengths", "unusable"):
        vars(bare).pop(name, None)
    return bare
