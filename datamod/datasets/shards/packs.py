"""`dataset.pack` on shards: joins tokenised rows into packs of a fixed length.

A pack's rows come from one block (a run of rows of one file), so packs can be shuffled and fetched
by blocks too. A pack is a list of pieces, each a row with the start and length of its tokens that
the pack takes.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from datamod.aliases import Sample
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.reader import FieldSpec
from datamod.datasets.regrouping import packs
from datamod.datasets.regrouping.groups import Groups
from datamod.datasets.regrouping.packs import Packs, Pieces
from datamod.datasets.shards.fetch.prefetch import BlockPrefetcher
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.prepared.folder import key_of
from datamod.datasets.shards.prepared.indexer import Indexer
from datamod.datasets.shards.prepared.outlines import Outliner
from datamod.datasets.shards.prepared.packing import PackJob, PackRules
from datamod.datasets.shards.samples import ShardSamples
from datamod.epoch.splits import PARTS, Parts
from datamod.indices import Indices, RowSet, count_below, rows_digest
from datamod.sources.ragged import Ragged, row_number
from datamod.sources.regrouped import Regrouped
from datamod.sources.views import FarRows

_AT_ONCE = 1 << 20  # packs


class Packer:
    """Runs a `PackJob` for each file, merges the results, and looks up the pieces of a pack."""

    def __init__(
        self, indexer: Indexer, store: ShardStore, outliner: Outliner, rows: Parts, rules: PackRules
    ) -> None:
        self.index, self.rules = store.index, rules
        self._indexer, self._outliner = indexer, outliner
        self._rows = {part: rows[part] for part in PARTS if len(rows.get(part, ()))}
        self._bounds, starts = store.blocks.bounds, store.index.starts
        self._first_blocks = self._bounds.searchsorted(starts)
        self._before = {part: count_below(own, starts) for part, own in self._rows.items()}
        self._settings = {
            "packing": [rules.identity, outliner.key, rows_digest(self._bounds)],
            "rows": {part: [rows_digest(own), len(own)] for part, own in self._rows.items()},
        }

    def summary(self) -> Entry:
        """The merged results, without any array that grows with the rows or the packs.

        `jobs` has the key of each file's job. `blocks` has, for one split after another, each
        block's number, its first pack within its file, and its count of packs.
        """
        return self.index.remember("packs", self._settings, self._merged)

    def tokens(self) -> Indices:
        """The number of tokens in each pack, without padding."""

        def build(draft: Draft) -> dict[str, object]:
            for part in self._rows:
                for result in self.index.folder.map(self._result, self._files_of(part)):
                    pieces, members = _of_part(result, part)[:2]
                    if len(members):
                        firsts = members.cumsum() - members
                        draft.append("tokens", np.add.reduceat(pieces[:, 2], firsts))
            return {}

        return np.asarray(
            self.index.remember("pack lengths", self._settings, build).arrays["tokens"]
        )

    def pieces(self, key: str, shard: int, pack: int) -> Indices:
        """The row, start and length of each piece of one of a file's packs."""

        def make() -> Indices:
            """A flat array: an offset for each pack, and then the three numbers of each piece."""
            result = self.index.folder.read(f"files/{key}") or self._result(shard)
            ends = np.r_[0, result.arrays["members"].cumsum(dtype=np.int64)]
            return np.r_[len(ends) + 3 * ends, result.arrays["pieces"].ravel()]

        numbers = partial(self.index.folder.numbers, key, make)
        pieces = numbers(*numbers(pack, pack + 2).tolist()).reshape(-1, 3)
        return pieces + np.array([self.index.starts[shard], 0, 0])

    def _files_of(self, part: str) -> list[int]:
        return np.flatnonzero(np.diff(self._before[part])).tolist()

    def _job(self, shard: int) -> PackJob:
        index, scan = self.index, self._indexer.job(shard, self._outliner)
        first, end = index.starts[shard : shard + 2].tolist()
        sides = np.full(end - first, -1, np.int8)
        for part, rows in self._rows.items():
            start, stop = self._before[part][shard : shard + 2].tolist()
            own = slice(None) if stop - start == len(sides) else rows[start:stop] - first
            sides[own] = PARTS.index(part)
        bounds = self._bounds[self._first_blocks[shard] : self._first_blocks[shard + 1] + 1] - first
        tokens = key_of(self._outliner.key, scan.path_cells)
        file, content, zipped = scan.file, index.content(shard), zlib.compress(sides.tobytes(), 1)
        return PackJob(
            file, content, tokens, scan.key, bounds.tolist(), zipped, self.rules, index.folder
        )

    def _result(self, shard: int) -> Entry:
        """A file's packs. If they are not stored, they are made again, and so is any lost scan."""
        folder, job = self.index.folder, self._job(shard)
        if result := folder.read(f"files/{job.key}"):
            return result
        folder.result(self._indexer.job(shard, self._outliner))
        return folder.result(job)

    def _merged(self, draft: Draft) -> dict[str, object]:
        folder, option = self.index.folder, self.rules.option
        shards = sorted({shard for part in self._rows for shard in self._files_of(part)})
        jobs = {shard: self._job(shard) for shard in shards}
        missing = folder.missing(jobs.values())
        keys = {job.key for job in missing}
        unpacked = [self._indexer.job(n, self._outliner) for n in shards if jobs[n].key in keys]
        self._indexer.require("Tokenising", unpacked)
        folder.run("Packing", missing)
        every = (jobs[n].key if n in jobs else "" for n in range(len(self.index.shards.files)))
        draft.save("jobs", np.array(list(every), "S"))

        def result_of(shard: int) -> Entry:
            return folder.read(f"files/{jobs[shard].key}") or self._result(shard)

        counts, digest, corrected = {}, hashlib.sha256(), False
        for part, own in self._rows.items():
            total, shards = Counter[str](), self._files_of(part)
            for shard, result in zip(shards, folder.map(result_of, shards)):
                total.update(result.meta[part])
                pieces, members, blocks = _of_part(result, part)
                draft.append("blocks", blocks + np.array([self._first_blocks[shard], 0, 0]))
                pieces[:, 0] += self.index.starts[shard]
                # Checkpoints hold this digest, so it must be computed block by block.
                ends = blocks[:-1, 2].cumsum()
                for some, sizes in zip(
                    np.split(pieces, members.cumsum()[ends - 1]), np.split(members, ends)
                ):
                    digest.update(some.tobytes() + sizes.tobytes())
            packs.require_packs(total, part, option)
            corrected |= total["samples"] > len(own) or total["pieces_without_target"] > 0
            corrected |= packs.is_corrected(total, option)
            waste = total["padding"] / (total["packs"] * (option.pack or 0))
            counts[part] = dict(total) | {"waste": waste}
        ranges = {part: _digest_as_array(rows) for part, rows in _ranges(counts).items()}
        return {
            "counts": counts,
            "digest": list(digest.digest()),
            "corrected": corrected,
            "ranges": ranges,
        }


def _of_part(result: Entry, part: str) -> tuple[Indices, Indices, Indices]:
    """One split's share of the `pieces`, `members` and `blocks` of a `PackJob`'s result."""
    sides, numbers, counts = result.arrays["blocks"].T
    members, is_own = result.arrays["members"], sides == PARTS.index(part)
    first = counts[sides < PARTS.index(part)].sum()
    own = members[first : first + counts[is_own].sum()].astype("<i8")
    pieces = result.arrays["pieces"][members[:first].sum() :][: own.sum()].astype("<i8")
    return pieces, own, np.stack([numbers, counts.cumsum() - counts, counts], axis=1)[is_own]


def _ranges(counts: Mapping[str, Mapping[str, float]]) -> dict[str, RowSet]:
    """The numbers of each split's packs."""
    ends = accumulate(int(each["packs"]) for each in counts.values())
    return {part: RowSet(end - int(counts[part]["packs"]), end) for part, end in zip(counts, ends)}


def _digest_as_array(rows: RowSet) -> str:
    """The digest that these rows would have as an array. Checkpoints hold it."""
    digest = hashlib.sha256()
    for start in range(rows.start, rows.stop, _AT_ONCE):
        digest.update(np.arange(start, min(start + _AT_ONCE, rows.stop), dtype="<i8").data)
    return digest.hexdigest()[:12]


class ShardPacks(Regrouped, FarRows):
    """The dataset of packs. Which rows a pack has is looked up when it is read."""

    def __init__(
        self, documents: ShardSamples, packer: Packer, summary: Entry, pad_id: int
    ) -> None:
        self._sources, self._firsts, counts = np.array(summary.arrays["blocks"]).T
        width = packer.rules.option.pack or 0
        super().__init__(int(counts.sum()), width, np.array(summary.meta["digest"]))
        self._documents, self._packer, self._pad_id = documents, packer, pad_id
        self._jobs, self.worker_safe = np.array(summary.arrays["jobs"]), True
        blocks = documents.placement.blocks.taken(self._sources, counts)
        self.placement = documents.placement._replace(blocks=blocks)

    def __getitem__(self, index: int) -> dict[str, Sample]:
        pieces = self._pieces_of(index)
        cut = [(self._documents[row], slice(at, at + n)) for row, at, n in pieces.tolist()]
        lengths = pieces[:, 2]
        images = [each.pop("images") for each, _ in cut if isinstance(each.get("images"), list)]
        held = {
            name: Ragged.from_flat(
                np.concatenate([each[name][span] for each, span in cut]), lengths
            )
            for name in cut[0][0]
        }
        own = Pieces(lengths.cumsum() - lengths, lengths)
        ids, count = next(iter(held.values())), np.array([len(lengths)])
        labels = held.get("labels")
        return Packs(ids, labels, own, count, self.width, self._pad_id, images or None)[0]

    def members(self, row: int) -> Indices:
        return self._pieces_of(row)[:, 0]

    def prefetcher(self, share: float) -> BlockPrefetcher:
        return BlockPrefetcher(self._documents.store, share, self._first_documents)

    def _first_documents(self, rows: Any) -> Any:
        """The first row of the block that each of these packs is made from."""
        return self._documents.placement.blocks.bounds[
            self._sources[self.placement.blocks.of(rows)]
        ]

    def _pieces_of(self, index: int) -> Indices:
        row: Any = row_number(index, len(self))
        block = self.placement.blocks.of(row)
        shard = int(self._packer.index.shard_of(self._first_documents(row)))
        pack = int(self._firsts[block] + row - self.placement.blocks.bounds[block])
        return self._packer.pieces(self._jobs.item(shard).decode(), shard, pack)


class _PackTokens:
    """A lazy array of the number of tokens in each pack."""

    def __init__(self, packer: Packer, size: int) -> None:
        self._packer, self._size = packer, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Indices:
        return self._values

    @cached_property
    def _values(self) -> Indices:
        return self._packer.tokens()


def pack_shards(packer: Packer, documents: ShardSamples, spec: FieldSpec) -> Groups:
    """The packs of all splits, as a reader whose rows are packs."""
    summary = packer.summary()
    counts = summary.meta["counts"]
    dataset = ShardPacks(documents, packer, summary, int(spec.pad or 0))
    fields, notes = packs.pack_fields(spec, dataset.width), packs.pack_notes(counts, dataset.width)
    parts: dict[str, Any] = dict.fromkeys(PARTS, np.arange(0)) | _ranges(counts)
    for part, digest in summary.meta["ranges"].items():
        parts[part].digest = digest
    tokens: Any = _PackTokens(packer, len(dataset))
    groups = Groups("packs", dataset, fields, tokens, counts, notes, parts)
    groups.corrected = summary.meta["corrected"]
    return groups
