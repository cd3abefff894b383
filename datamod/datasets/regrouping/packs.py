"""`dataset.pack`: sequence packing, which fits several samples into each fixed-length row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamod import state_codec
from datamod.aliases import Sample
from datamod.collate.padding_values import IGNORED
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import arrays_of
from datamod.datasets.reader import FieldSpec, Kind
from datamod.datasets.regrouping.best_fit import best_fit
from datamod.datasets.regrouping.groups import Groups
from datamod.datasets.samples import Lazy
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import Ragged, row_number, spans
from datamod.sources.regrouped import Regrouped

_CACHED_FROM = 200_000  # pieces; packing fewer takes about as long as writing a cache entry


class Pieces(NamedTuple):
    """Samples, or pieces of long ones, as ranges of the dataset's tokens laid end to end."""

    starts: Indices
    lengths: Indices

    def only(self, chosen: np.ndarray) -> "Pieces":
        return Pieces(self.starts[chosen], self.lengths[chosen])


class Packs(Regrouped):
    """Rows of `input_ids`, `labels` and `position_ids`, with the padding as a last sample.

    Positions start at 0 in each sample. Labels are not shifted, so a sample's first one is ignored:
    it would be predicted from the sample before. A row also has any `images` of its samples.
    """

    def __init__(
        self,
        ids: Ragged,
        labels: Ragged | None,
        pieces: Pieces,
        counts: Indices,
        width: int,
        pad_id: int,
        images: Lazy | Sequence[list[np.ndarray]] | None = None,
    ) -> None:
        super().__init__(len(counts), width, *pieces, counts)
        self._ids, self._labels, self._pieces, self._pad_id = ids, labels, pieces, pad_id
        self._firsts, self._images = np.r_[0, counts.cumsum()], images

    def __getitem__(self, index: int) -> dict[str, Sample]:
        starts, lengths = self._pieces_of(index)
        places = spans(starts, lengths)
        real, padding = len(places), self.width - len(places)
        ids, labels = (np.full(self.width, pad, np.int64) for pad in (self._pad_id, IGNORED))
        ids[:real] = self._ids.values[places]
        labels[:real] = ids[:real] if self._labels is None else self._labels.values[places]
        positions = np.concatenate([places - starts.repeat(lengths), np.arange(padding)])
        labels[positions == 0] = IGNORED
        row: dict[str, Sample] = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if self._images is not None:
            row["images"] = [each for n in self.members(index).tolist() for each in self._images[n]]
        return row

    def members(self, row: int) -> Indices:
        return np.searchsorted(self._ids.offsets, self._pieces_of(row).starts, "right") - 1

    def real_tokens(self) -> Indices:
        return np.add.reduceat(self._pieces.lengths, self._firsts[:-1])

    def _pieces_of(self, index: int) -> Pieces:
        row = row_number(index, len(self))
        own = slice(self._firsts[row], self._firsts[row + 1])
        return Pieces(self._pieces.starts[own], self._pieces.lengths[own])


class Packing(NamedTuple):
    """The result of packing some samples."""

    pieces: Pieces  # pack after pack
    members: Indices  # the number of pieces in each pack
    counts: dict[str, Any]


def pack(
    dataset: Any,
    spec: FieldSpec,
    rows: Parts,
    option: PackingOptions,
    where: Callable[[int], str] = "row {}".format,
    breaks: Indices | None = None,
    are_conversations: bool = False,
) -> Groups:
    """Each split's rows as packs. `spec` is that of `input_ids`, and `where` names a row.

    `breaks` are the offsets, among all tokens, where a new sample begins inside a row.
    """
    ids, labels = _token_columns(dataset)
    size, counts, packed, corrected = option.pack or 0, {}, [], False

    def row_at(place: int) -> str:
        return where(int(np.searchsorted(ids.offsets, place, "right")) - 1)

    for part in (part for part in PARTS if len(rows.get(part, ()))):
        starts = ids.offsets[rows[part]]
        samples = samples_in(Pieces(starts, ids.offsets[rows[part] + 1] - starts), breaks)
        flat = None if labels is None else labels.values
        pieces, members, counts[part] = pack_samples(
            samples, flat, option, row_at, are_conversations
        )
        require_packs(counts[part], part, option)
        packed.append((*pieces, members))
        corrected |= len(samples.starts) > len(starts) or is_corrected(counts[part], option)
    starts, lengths, members = map(np.concatenate, zip(*packed))
    packed.clear()
    images = dataset.columns["images"] if spec.processor else None
    packs = Packs(ids, labels, Pieces(starts, lengths), members, size, int(spec.pad or 0), images)
    fields, notes = pack_fields(spec, size), pack_notes(counts, size)
    groups = Groups("packs", packs, fields, packs.real_tokens(), counts, notes)
    groups.corrected = corrected
    return groups


def samples_in(rows: Pieces, breaks: Indices | None) -> Pieces:
    """The rows, each cut at the sorted `breaks` that lie within it."""
    if breaks is None or not len(breaks):
        return rows
    stops = rows.starts + rows.lengths
    firsts = np.searchsorted(breaks, rows.starts)
    counts = np.searchsorted(breaks, stops) - firsts
    inner, owners = breaks[spans(firsts, counts)], np.arange(len(counts)).repeat(counts)
    starts = np.insert(rows.starts, owners + 1, inner)
    return Pieces(starts, np.insert(stops, owners, inner) - starts)


def pack_samples(
    samples: Pieces,
    labels: np.ndarray | None,
    option: PackingOptions,
    where: Callable[[int], str],
    are_conversations: bool = False,
) -> Packing:
    """Packs one split's samples, after cutting or refusing those that are too long.

    `labels` are those of all tokens end to end, and `where` names the row that has a token. Pieces
    with no token to train on are left out, because a pack of only those would have a loss of NaN.
    """
    size = option.pack or 0
    is_long = samples.lengths > size
    long = samples.only(is_long)
    if option.overlong == "refuse" and is_long.any():
        raise ConfigError(
            f"{is_long.sum():,} samples are longer than dataset.pack={size}, such as "
            f"{where(long.starts[0])}, with {long.lengths[0]:,} tokens.\nRaise dataset.pack to "
            f"{long.lengths.max()}, or set dataset.overlong to split or truncate."
        )
    has_prompt, late = _prompts_and_late_targets(long, labels, size)
    has_prompt |= are_conversations
    splits = np.full(len(is_long), option.overlong == "split")
    if option.overlong == "auto":
        splits[is_long] = ~has_prompt
    pieces = cut = cut_pieces(samples, size, splits)
    if labels is not None:  # single tokens are judged by the pack that they end up in
        pieces = cut.only(_have_targets(cut, labels) | (cut.lengths == 1))
    order, members = _arranged(pieces.lengths, option)
    pieces = pieces.only(order)
    if labels is not None or is_long.any():  # documents that all fit keep their seeded packs
        is_trained = np.add.reduceat(pieces.lengths, members.cumsum() - members) > members
        pieces, members = pieces.only(is_trained.repeat(members)), members[is_trained]
    tokens, is_split = int(pieces.lengths.sum()), splits[is_long]
    counts = {
        "samples": len(is_long),
        "packs": len(members),
        "tokens": tokens,
        "padding": len(members) * size - tokens,
        "waste": 1 - tokens / (len(members) * size) if len(members) else 0.0,
        "split": int(is_split.sum()),
        "truncated": int((~is_split).sum()),
        "dropped_tokens": int(samples.lengths.sum()) - tokens,
        "dropped_targets": int(late[~is_split].sum()),
        # Targets cut off from their prompt.
        "parted_targets": int(late[is_split & has_prompt].sum()),
        "pieces_without_target": len(cut.starts) - len(pieces.starts),
        "empty": int(np.sum(samples.lengths == 0)),
    }
    return Packing(pieces, members, counts)


def require_packs(counts: Mapping[str, Any], part: str, option: PackingOptions) -> None:
    if counts["empty"] == counts["samples"]:
        raise ConfigError(
            f"All {counts['samples']:,} rows of the {part} split are empty, so there is nothing to "
            "pack.\nCheck dataset.path, and the split."
        )
    if not counts["packs"]:
        way_out = "Raise dataset.pack" if counts["truncated"] else "Check its rows and labels"
        raise ConfigError(
            f"dataset.pack={option.pack} leaves the {part} split no token to train on.\n{way_out}."
        )


def is_corrected(counts: Mapping[str, Any], option: PackingOptions) -> bool:
    """Whether release 0.1 packed differently: it split chats and kept pieces with no target."""
    if option.overlong == "truncate":
        return bool(counts["pieces_without_target"] > counts["truncated"])
    return bool(counts["truncated"] or counts["pieces_without_target"])


def pack_fields(spec: FieldSpec, size: int) -> dict[str, FieldSpec]:
    return {
        "input_ids": spec._replace(shape=(size,), pad=spec.pad or 0),
        "labels": FieldSpec("target", "token_labels", (size,), pad=IGNORED),
        "position_ids": FieldSpec("other", "packed_positions", (size,)),
        **({"images": FieldSpec("other", Kind.CHAT_IMAGES)} if spec.processor else {}),
    }


def _token_columns(dataset: object) -> tuple[Ragged, Ragged | None]:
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


def cut_pieces(samples: Pieces, size: int, splits: bool | np.ndarray) -> Pieces:
    """Cuts the samples to at most `size` tokens. The rest is kept only where `splits` is set."""
    if np.all((samples.lengths > 0) & (samples.lengths <= size)):
        return samples
    counts = np.where(splits, -(-samples.lengths // size), np.minimum(samples.lengths, 1))
    skipped = spans(np.zeros_like(counts), counts) * size
    starts, lengths = (each.repeat(counts) for each in samples)
    return Pieces(starts + skipped, np.minimum(lengths - skipped, size))


def _prompts_and_late_targets(
    long: Pieces, labels: np.ndarray | None, size: int
) -> tuple[np.ndarray, Indices]:
    """For each sample: whether untrained tokens precede a target, and its targets past `size`."""
    has_prompt, late = np.zeros(len(long.starts), bool), np.zeros(len(long.starts), np.int64)
    if labels is not None:
        for number, (start, length) in enumerate(zip(*long)):
            is_target = labels[start + 1 : start + length] != IGNORED
            has_prompt[number] = np.any(is_target[1:] & ~is_target[:-1])
            late[number] = is_target[size - 1 :].sum()
    return has_prompt, late


def _have_targets(pieces: Pieces, labels: np.ndarray) -> np.ndarray:
    """Whether each piece has a token to train on after its first."""
    order = pieces.starts.argsort()  # reduceat also runs over the gaps between the pieces
    starts, lengths = pieces.only(order)
    bounds = np.column_stack([starts + 1, starts + lengths]).ravel()
    found = np.empty(len(order), bool)
    found[order] = np.logical_or.reduceat(np.append(labels != IGNORED, False), bounds)[::2]
    return found


def _arranged(lengths: Indices, option: PackingOptions) -> tuple[Indices, Indices]:
    """`best_fit`, through the cache if the pieces are many."""

    def arrange() -> tuple[dict[str, np.ndarray], dict[str, object]]:
        return dict(zip(("order", "members"), best_fit(lengths, option.pack or 0))), {}

    is_cached = getattr(option, "cache", False) and len(lengths) >= _CACHED_FROM
    settings = {"layout": 1, "size": option.pack, "lengths": state_codec.digest(lengths)}
    label = str(getattr(option, "path", ""))
    arrays = arrays_of(is_cached, "packs", label, [], settings, arrange).arrays
    return np.asarray(arrays["order"]), np.asarray(arrays["members"])


def pack_notes(counts: dict[str, dict[str, Any]], size: int) -> list[str]:
    total = {key: sum(each[key] for each in counts.values()) for key in next(iter(counts.values()))}
    long = f"of {total['samples']:,} samples are longer than dataset.pack={size}"
    dropped = total["dropped_tokens"]
    said = {
        "split": f"{long}, and are split into pieces that do not see each other "
        "(dataset.overlong).",
        "truncated": f"{long}, and lose {dropped:,} tokens: "
        f"{dropped / (dropped + total['tokens']):.1%} of all. Raise dataset.pack to keep them.",
        "dropped_targets": "of the lost tokens were to be trained on.",
        "parted_targets": "tokens to train on are cut off from the start of their conversation, "
        "so answers are learnt without their questions. Remove dataset.overlong=split.",
        "pieces_without_target": "samples or pieces have no token to train on, and are in no pack.",
        "empty": "samples have no tokens, and are in no pack.",
    }
    return [f"{total[key]:,} {rest}" for key, rest in said.items() if total[key]]
