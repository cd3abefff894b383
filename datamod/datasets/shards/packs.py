"""`dataset.pack` on shards. A pack's samples come from one block, so packs lie in blocks too."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.fields.traits import HasTokens
from datamod.datasets.reader import FieldSpec
from datamod.datasets.regrouping import packs
from datamod.datasets.regrouping.groups import Groups
from datamod.datasets.regrouping.packs import Packs, Pieces
from datamod.datasets.remote.storage import in_parallel
from datamod.datasets.shards.fetch.prefetch import BlockPrefetcher
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.index import Indexer
from datamod.datasets.shards.samples import ShardSamples
from datamod.epoch.splits import PARTS, Parts
from datamod.indices import Indices, count_below, rows_digest
from datamod.sources.ragged import Ragged, row_number
from datamod.sources.regrouped import Regrouped
from datamod.sources.views import FarRows

Marks = Callable[[int], tuple[np.ndarray | None, Indices]]  # a block's labels, and its breaks


class ShardPacks(Regrouped, FarRows):
    """The entry has the row, start and length of all `pieces`, and where each pack's `ends`."""

    def __init__(self, documents: ShardSamples, entry: Entry, width: int, pad_id: int) -> None:
        super().__init__(len(entry.arrays["ends"]), width, np.array(entry.meta["digest"]))
        self._documents, self._pad_id, self.worker_safe = documents, pad_id, True
        self._pieces, self._ends = entry.arrays["pieces"], entry.arrays["ends"]
        sources, counts = np.asarray(entry.arrays["blocks"]).T
        blocks = documents.placement.blocks.taken(sources, counts)
        self.placement = documents.placement._replace(blocks=blocks)

    def __getitem__(self, index: int) -> dict[str, Any]:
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
        def last_members(rows: Indices) -> Indices:
            return np.asarray(self._pieces)[np.asarray(self._ends)[rows] - 1, 0]  # type: ignore[no-any-return]

        return BlockPrefetcher(self._documents.store, share, last_members)

    def _pieces_of(self, index: int) -> Indices:
        row = row_number(index, len(self))
        return np.asarray(self._pieces)[
            self._ends.item(row - 1) if row else 0 : self._ends.item(row)
        ]


def pack_shards(
    indexer: Indexer,
    documents: ShardSamples,
    field: HasTokens,
    marks: Marks | None,
    spec: FieldSpec,
    rows: Parts,
    option: PackingOptions,
) -> Groups:
    size, store = option.pack or 0, documents.store
    parts = {part: rows[part] for part in PARTS if len(rows.get(part, ()))}

    def build(draft: Draft) -> dict[str, Any]:
        counts, digest, written, corrected = {}, hashlib.sha256(), 0, False
        for part, own in parts.items():
            total: Counter[str] = Counter()
            for block, pieces, members, figures in _packed(store, field, marks, own, option):
                total.update(figures)
                if len(members):
                    ends = members.cumsum()
                    draft.append("pieces", pieces)
                    draft.append("ends", written + ends)
                    draft.append("tokens", np.add.reduceat(pieces[:, 2], ends - members))
                    draft.append("blocks", np.array([[block, len(members)]], "<i8"))
                    digest.update(pieces.tobytes() + members.astype("<i8").tobytes())
                    written += len(pieces)
            packs.require_packs(total, part, option)
            corrected |= total["samples"] > len(own) or total["pieces_without_target"] > 0
            corrected |= packs.is_corrected(total, option)
            counts[part] = dict(total) | {"waste": total["padding"] / (total["packs"] * size)}
        return {"counts": counts, "digest": list(digest.digest()), "corrected": corrected}

    assert store.codec is not None
    settings = {
        "layout": 2,
        "tokens": store.codec.identity,
        "packing": [size, option.overlong, rows_digest(store.blocks.bounds)],
        "rows": {part: rows_digest(own) for part, own in parts.items()},
    }
    entry = indexer.entry("packs", settings, build)
    dataset, counts = ShardPacks(documents, entry, size, int(spec.pad or 0)), entry.meta["counts"]
    fields, notes = packs.pack_fields(spec, size), packs.pack_notes(counts, size)
    groups = Groups("packs", dataset, fields, np.asarray(entry.arrays["tokens"]), counts, notes)
    groups.corrected = entry.meta["corrected"]
    return groups


def _packed(
    store: ShardStore, field: HasTokens, marks: Marks | None, rows: Any, option: PackingOptions
) -> Iterator[tuple[int, Indices, Indices, dict[str, Any]]]:
    """For each block: its pieces, pack after pack; the number in each pack; and its figures."""
    every = field.lengths()
    bounds, firsts = store.blocks.bounds, count_below(rows, store.blocks.bounds)

    def packed(block: int) -> tuple[int, Indices, Indices, dict[str, Any]]:
        first, end = bounds[block : block + 2].tolist()
        lengths = every[first:end].astype(np.int64)
        starts = lengths.cumsum() - lengths

        def row_at(places: Any) -> Any:
            return first + np.searchsorted(starts, places, "right") - 1

        samples = Pieces(starts, lengths).only(rows[firsts[block] : firsts[block + 1]] - first)
        labels = None
        if marks is not None:
            labels, breaks = marks(block)
            samples = packs.samples_in(samples, breaks)
        cut, members, figures = packs.pack_samples(
            samples,
            labels,
            option,
            lambda place: store.index.place(int(row_at(place))),
            field.are_conversations,
        )
        owners = row_at(cut.starts)
        pieces = np.stack([owners, cut.starts - starts[owners - first], cut.lengths], axis=1)
        return block, pieces.astype("<i8"), members, figures

    return in_parallel(packed, np.flatnonzero(np.diff(firsts)).tolist(), store.threads)
