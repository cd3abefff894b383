"""The job that packs one shard's tokenised rows into sequences of a fixed length.

It needs only the rows' stored token counts (their outlines), so it does not read the shard.
"""

import hashlib
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import Entry
from datamod.datasets.regrouping.packs import Pieces, pack_samples, samples_in
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import changed
from datamod.datasets.shards.formats.streamed import place
from datamod.datasets.shards.prepared.folder import IndexFolder, key_of
from datamod.datasets.shards.prepared.scanning import outlines_in
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError
from datamod.indices import Indices

VERSION = 1  # of a `PackJob`'s result


@dataclass(frozen=True)
class PackRules:
    """The settings of packing, which are the same for all files."""

    option: PackingOptions
    has_breaks: bool
    has_labels: bool
    are_conversations: bool

    @property
    def identity(self) -> list[object]:
        flags = [self.has_breaks, self.has_labels, self.are_conversations]
        return [VERSION, self.option.pack, self.option.overlong, flags]


@dataclass(frozen=True)
class PackJob:
    """Packs the rows of one file, block by block. Rows and blocks are numbered within the file.

    A piece is the span of one row's tokens that a pack takes. The result has, for one split after
    another: in `pieces` the row, start and length of each piece, in `members` the number of pieces
    of each pack, and in `blocks` each block's split, number and count of packs.

    Attributes:
        content: the digest of the file's content.
        tokens: the digest of the settings that tokenise the file.
        scan: the key of the scan that has the file's outlines.
        bounds: the first row of each block, and the end of the last.
        sides: zlib-compressed, a byte for each row with the number of its split, or -1.
    """

    file: StoredFile
    content: str
    tokens: str
    scan: str
    bounds: list[int]
    sides: bytes
    rules: PackRules
    folder: IndexFolder

    @cached_property
    def key(self) -> str:
        sides = hashlib.sha256(zlib.decompress(self.sides)).hexdigest()
        return key_of(self.content, self.tokens, self.bounds, sides, self.rules.identity)

    def run(self, threads: int) -> Entry:
        lengths, breaks, labels = self._outline()
        offsets = np.r_[0, lengths.cumsum()]
        sides = np.frombuffer(zlib.decompress(self.sides), "i1")
        pieces, members, blocks = [np.empty((0, 3), "<i4")], [np.empty(0, "<i4")], []
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for side, part in enumerate(PARTS):
            for block, (first, end) in enumerate(pairwise(self.bounds)):
                if not len(rows := np.flatnonzero(sides[first:end] == side)):
                    continue
                starts = offsets[first:end] - offsets[first]

                def row_at(at: Indices | int, first: int = first, starts: Indices = starts) -> Any:
                    return first + np.searchsorted(starts, at, "right") - 1

                samples = Pieces(starts, lengths[first:end]).only(rows)
                cut, sizes, figures = pack_samples(
                    samples_in(samples, breaks - offsets[first]),
                    None if labels is None else labels[offsets[first] : offsets[end]],
                    self.rules.option,
                    lambda at: place(self.file.url, int(row_at(at)), None),
                    self.rules.are_conversations,
                )
                counts[part].update(figures)
                if len(sizes):
                    owners = row_at(cut.starts)
                    within = cut.starts - starts[owners - first]
                    pieces.append(np.stack([owners, within, cut.lengths], axis=1).astype("<i4"))
                    members.append(sizes.astype("<i4"))
                    blocks.append([side, block, len(sizes)])
        arrays = {"pieces": np.concatenate(pieces), "members": np.concatenate(members)}
        return Entry(arrays | {"blocks": np.array(blocks, "<i8").reshape(-1, 3)}, dict(counts))

    def _outline(self) -> tuple[Indices, Indices, np.ndarray | None]:
        """The rows' lengths, the sample starts inside rows, and dummy labels for the loss mask."""
        if (result := self.folder.read(f"files/{self.scan}")) is None:
            raise ConfigError(
                f"The token counts of {self.file.url} are damaged or out of reach.\nDelete "
                f"files/{self.scan} in {self.folder.url or self.folder.local}, and run again."
            )
        if result.meta["content"] != self.content:
            raise changed(self.file.url)
        breaks, labels, total = [np.empty(0, np.int64)], [], 0
        for outline in outlines_in(result):
            arrays, count = outline.arrays, int(outline.arrays["lengths"].sum())
            if self.rules.has_breaks and "breaks" in arrays:
                breaks.append(total + arrays["breaks"])
            if self.rules.has_labels:
                labels.append(np.zeros(count, np.int8))
                if "targets" in arrays:
                    labels[-1][np.unpackbits(arrays["targets"], count=count) == 0] = IGNORED
            total += count
        lengths = result.arrays["outline/lengths"].astype(np.int64)
        return lengths, np.concatenate(breaks), np.concatenate(labels) if labels else None
