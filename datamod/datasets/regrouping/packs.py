"""`dataset.pack`: whole samples, fitted into rows of one length."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from datamod import state_codec
from datamod.collate.padding_values import IGNORED
from datamod.datasets.cache import arrays_of
from datamod.datasets.reader import FieldSpec
from datamod.datasets.regrouping.best_fit import best_fit
from datamod.datasets.regrouping.groups import Groups
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import Ragged, row_number, spans
from datamod.sources.regrouped import Regrouped

if TYPE_CHECKING:
    from datamod.config.schema.packing import PackingOptions

_CACHED_FROM = 200_000  # pieces; fewer are packed in about the time that an entry takes to write


class Pieces(NamedTuple):
    """Samples, or the parts of those that are split, by their places among all tokens."""

    starts: Indices
    lengths: Indices


class Packs(Regrouped):
    """Rows of `input_ids`, `labels` and `position_ids`, with the padding as a last sample.

    Positions start at 0 in each sample. Labels are not shifted, so a sample's first one is ignored:
    it would be predicted from the sample before.
    """

    def __init__(
        self,
        ids: Ragged,
        labels: Ragged | None,
        pieces: Pieces,
        counts: Indices,
        width: int,
        pad_id: int,
    ) -> None:
        super().__init__(len(counts), width, *pieces, counts)
        self._ids, self._labels, self._pieces, self._pad_id = ids, labels, pieces, pad_id
        self._firsts = np.r_[0, counts.cumsum()]

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        starts, lengths = self._pieces_of(index)
        places = spans(starts, lengths)
        real, padding = len(places), self.width - len(places)
        ids, labels = (np.full(self.width, pad, np.int64) for pad in (self._pad_id, IGNORED))
        ids[:real] = self._ids.values[places]
        labels[:real] = ids[:real] if self._labels is None else self._labels.values[places]
        positions = np.concatenate([places - starts.repeat(lengths), np.arange(padding)])
        labels[positions == 0] = IGNORED
        return {"input_ids": ids, "labels": labels, "position_ids": positions}

    def members(self, row: int) -> Indices:
        return np.searchsorted(self._ids.offsets, self._pieces_of(row).starts, "right") - 1

    def real_tokens(self) -> Indices:
        return np.add.reduceat(self._pieces.lengths, self._firsts[:-1])

    def _pieces_of(self, index: int) -> Pieces:
        row = row_number(index, len(self))
        own = slice(self._firsts[row], self._firsts[row + 1])
        return Pieces(self._pieces.starts[own], self._pieces.lengths[own])


def pack(
    dataset: Any,
    spec: FieldSpec,
    rows: Parts,
    option: "PackingOptions",
    where: Callable[[int], str] = "row {}".format,
) -> Groups:
    """Each split's rows as packs. `spec` is that of `input_ids`, and `where` names a row."""
    ids, labels = _token_columns(dataset)
    size, counts, packed = option.pack or 0, {}, []
    for part in (part for part in PARTS if len(rows.get(part, ()))):
        starts = ids.offsets[rows[part]]
        samples = Pieces(starts, ids.offsets[rows[part] + 1] - starts)
        if not samples.lengths.any():
            raise ConfigError(
                f"All {len(starts):,} rows of the {part} split are empty, so there is nothing to "
                "pack.\nCheck dataset.path, and the split."
            )
        if option.overlong == "refuse":
            refuse_long(samples.lengths, rows[part], size, where)
        pieces = cut_pieces(samples, size, splits=option.overlong == "split")
        if option.overlong == "truncate" and labels is not None:
            pieces = _with_a_target(pieces, samples, labels, part)
        order, members = _arranged(pieces.lengths, option)
        packed.append((pieces.starts[order], pieces.lengths[order], members))
        counts[part] = pack_counts(samples, pieces, labels, len(members), size)
    starts, lengths, members = map(np.concatenate, zip(*packed))
    packed.clear()
    packs = Packs(ids, labels, Pieces(starts, lengths), members, size, int(spec.pad or 0))
    fields, notes = pack_fields(spec, size), pack_notes(counts, size)
    return Groups("packs", packs, fields, packs.real_tokens(), counts, notes)


def pack_fields(spec: FieldSpec, size: int) -> dict[str, FieldSpec]:
    return {
        "input_ids": spec._replace(shape=(size,), pad=spec.pad or 0),
        "labels": FieldSpec("target", "token_labels", (size,), pad=IGNORED),
        "position_ids": FieldSpec("other", "packed_positions", (size,)),
    }


def _token_columns(dataset: Any) -> tuple[Ragged, Ragged | None]:
    columns = getattr(dataset, "columns", None)
    ids, labels = map((columns if isinstance(columns, dict) else {}).get, ("input_ids", "labels"))
    if not isinstance(ids, Ragged) or not isinstance(labels, Ragged | None):
        raise ConfigError(
            "dataset.pack needs an ArrayDataset whose input_ids, and any labels, are Ragged.\n"
            "Give that from the reader's dataset(), or remove dataset.pack."
        )
    if labels is not None and not np.array_equal(ids.offsets, labels.offsets):
        row = int((ids.lengths != labels.lengths).argmax())
        raise ConfigError(
            f"Row {row} has {ids.lengths[row]:,} input_ids and {labels.lengths[row]:,} labels.\n"
            f"dataset.pack needs a label for each token; {IGNORED} leaves one out of the loss."
        )
    return ids, labels


def refuse_long(lengths: Indices, rows: Indices, size: int, where: Callable[[int], str]) -> None:
    if len(long := np.flatnonzero(lengths > size)):
        raise ConfigError(
            f"{len(long):,} samples are longer than dataset.pack={size}, such as "
            f"{where(int(rows[long[0]]))}, with {lengths[long[0]]:,} tokens.\nRaise dataset.pack "
            f"to {lengths.max()}, or set dataset.overlong to split or truncate."
        )


def cut_pieces(samples: Pieces, size: int, splits: bool) -> Pieces:
    """Pieces of 1 to `size` tokens: all of each sample, or only its first."""
    if np.all((samples.lengths > 0) & (samples.lengths <= size)):
        return samples
    counts = -(-samples.lengths // size) if splits else np.minimum(samples.lengths, 1)
    skipped = spans(np.zeros_like(counts), counts) * size
    starts, lengths = (each.repeat(counts) for each in samples)
    return Pieces(starts + skipped, np.minimum(lengths - skipped, size))


def _with_a_target(cut: Pieces, samples: Pieces, labels: Ragged, part: str) -> Pieces:
    """Without the samples that truncation left with none, whose packs would have a loss of NaN."""
    is_kept = cut.lengths == samples.lengths[samples.lengths > 0]
    for place in np.flatnonzero(~is_kept):
        start = cut.starts[place]
        is_kept[place] = _targets(labels, start + 1, start + cut.lengths[place]) > 0
    if not is_kept.any():
        raise ConfigError(
            f"dataset.overlong=truncate leaves the {part} split no token to train on.\n"
            "Raise dataset.pack."
        )
    return Pieces(cut.starts[is_kept], cut.lengths[is_kept])


def _targets(labels: Ragged, start: int, stop: int) -> int:
    return int(np.count_nonzero(labels.values[start:stop] != IGNORED))


def _arranged(lengths: Indices, option: Any) -> tuple[Indices, Indices]:
    def arrange() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return dict(zip(("order", "members"), best_fit(lengths, option.pack))), {}

    is_cached = getattr(option, "cache", False) and len(lengths) >= _CACHED_FROM
    settings = {"layout": 1, "size": option.pack, "lengths": state_codec.digest(lengths)}
    label = str(getattr(option, "path", ""))
    arrays = arrays_of(is_cached, "packs", label, [], settings, arrange).arrays
    return np.asarray(arrays["order"]), np.asarray(arrays["members"])


def pack_counts(
    samples: Pieces, pieces: Pieces, labels: Ragged | None, packs: int, size: int
) -> dict[str, Any]:
    tokens, long = int(pieces.lengths.sum()), samples.lengths > size
    dropped, untrained, late = int(samples.lengths.sum()) - tokens, 0, 0
    if labels is not None:
        too_long = Pieces(samples.starts[long], samples.lengths[long])
        cut = cut_pieces(too_long, size, splits=not dropped)
        untrained = sum(not _targets(labels, at + 1, at + n) for at, n in zip(*cut))
        late = sum(_targets(labels, at + size, at + n) for at, n in zip(*too_long))
    return {
        "samples": len(long),
        "packs": packs,
        "tokens": tokens,
        "padding": packs * size - tokens,
        "waste": 1 - tokens / (packs * size) if packs else 0.0,
        "split": 0 if dropped else int(long.sum()),
        "truncated": int(long.sum()) if dropped else 0,
        "dropped_tokens": dropped,
        "dropped_targets": late if dropped else 0,
        "parted_targets": 0 if dropped else late,  # from the start of their sample
        "pieces_without_target": untrained,  # of the samples that were split or truncated
        "empty": int(np.sum(samples.lengths == 0)),
    }


def pack_notes(counts: dict[str, dict[str, Any]], size: int) -> list[str]:
    total = {key: sum(each[key] for each in counts.values()) for key in next(iter(counts.values()))}
    long = f"of {total['samples']:,} samples are longer than dataset.pack={size}"
    dropped = total["dropped_tokens"]
    said = {
        "split": f"{long}, and are split into pieces that do not see each other "
        "(dataset.overlong).",
        "truncated": f"{long}, and lose {dropped:,} tokens: "
        f"{dropped / (dropped + total['tokens']):.1%} of all.",
        "dropped_targets": "of the lost tokens were to be trained on.",
        "parted_targets": "tokens to train on are cut off from the start of their conversation, "
        "so answers are learnt without their questions. Raise dataset.pack, or set "
        "dataset.overlong=truncate.",
        "pieces_without_target": "pieces of the long samples have no token to train on"
        + (", and are dropped." if dropped else "."),
        "empty": "samples have no tokens, and are in no pack.",
    }
    return [f"{total[key]:,} {rest}" for key, rest in said.items() if total[key]]
