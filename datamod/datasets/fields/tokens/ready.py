"""Reading ready (pre-tokenised) ids and their *marks*: columns of labels, masks or pack bounds."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.collate.padding_values import IGNORED
from datamod.datasets.column_names import folded
from datamod.datasets.fields.tokens.ids import flat_ids, is_list, parsed_lists, row_of
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import spans

Where = Callable[[int], str]  # names a row for the user

# Each role of a mark column, with the names that transformers, TRL and other trainers give it.
_MARKS = {
    "labels": "labels",
    "loss": "assistant_masks assistant_mask completion_mask loss_mask label_mask response_mask",
    "attention": "attention_mask",  # 0 for padding; may also number a pack's samples 1, 2, ...
    "positions": "position_ids",
    "numbers": "seq_idx document_ids doc_ids",  # each token's sample
    "lengths": "seq_lengths seq_lens sequence_lengths doc_lens",
    "bounds": "cu_seqlens cu_seqlens_q cu_doc_lens",
}
_ROLES = {folded(name): role for role, names in _MARKS.items() for name in names.split()}
LOSS_ROLES = ("labels", "loss")


class Tokens(NamedTuple):
    """Some rows' tokens, end to end."""

    ids: np.ndarray
    lengths: Indices
    labels: np.ndarray | None  # None unless a column says which tokens are trained on
    is_break: np.ndarray  # true where a further sample begins within a row
    is_changed: bool = False  # padding was taken out, or a mask took the loss off a label

    @property
    def breaks(self) -> Indices:
        return np.flatnonzero(self.is_break)

    def cut(self, max_length: int | None) -> "Tokens":
        """The first `max_length` tokens of each row."""
        if max_length is None:
            return self
        lengths = np.minimum(self.lengths, max_length)
        return self._at(spans(_starts(self.lengths), lengths), lengths)

    def has_target(self) -> np.ndarray:
        """Whether each row has a token to train on. A sample's first token cannot be predicted."""
        labels = self.ids if self.labels is None else self.labels
        is_first = self.is_break | _is_first(self.lengths)
        return _row_sums((labels != IGNORED) & ~(is_first & (labels == self.ids)), self.lengths) > 0

    def without(self, is_padding: np.ndarray) -> "Tokens":
        if not is_padding.any():
            return self
        kept = self._at(~is_padding, _row_sums(~is_padding, self.lengths))
        return kept._replace(is_changed=True)

    def _at(self, places: np.ndarray, lengths: Indices) -> "Tokens":
        labels = None if self.labels is None else self.labels[places]
        return Tokens(self.ids[places], lengths, labels, self.is_break[places], self.is_changed)


def role_of(name: str) -> str | None:
    """The role (a key of `_MARKS`) of a column with this name, or None if it is not a mark."""
    return _ROLES.get(folded(name))


def mark_names(names: Iterable[str], with_loss: bool = True) -> list[str]:
    """Those names that are marks. Unless `with_loss`, labels and loss masks are left out."""
    return [n for n in names if (role := role_of(n)) and (with_loss or role not in LOSS_ROLES)]


def marks_in(sheet: Sheet, with_loss: bool = True) -> list[str]:
    """Those of `mark_names` whose columns hold lists."""
    names = mark_names(sheet.names, with_loss)
    return [name for name in names if sheet.holds_lists(name) or _spells_lists(sheet.text(name))]


def contents(sheet: Sheet, name: str) -> pa.Array:
    """A column of strings or of lists. A CSV file's cells may spell lists of ids."""
    if sheet.holds_lists(name) and is_list((lists := sheet.values(name)).type):
        return lists
    texts = sheet.text(name)
    return texts if texts.null_count == len(texts) else parsed_lists(name, texts, sheet.where)


def sheet_tokens(
    sheet: Sheet,
    name: str,
    marks: list[str],
    allows_tags: bool = False,
    keeps_padding: bool = False,
) -> Tokens:
    """As `ready_tokens`, for the columns of a sheet."""
    for each in (name, *marks):
        sheet.require_in_all_parts(each)
    if not is_list((lists := contents(sheet, name)).type):
        raise ConfigError(
            f"The column {name} does not hold a list of numbers in each row.\n"
            "Write them all out, as in [5, 17, 2]."
        )
    marking = {each: contents(sheet, each) for each in marks}
    return ready_tokens(name, lists, marking, sheet.where, allows_tags, keeps_padding)


def ready_tokens(
    name: str,
    lists: pa.Array,
    marks: Mapping[str, pa.Array],
    where: Where,
    allows_tags: bool = False,
    keeps_padding: bool = False,
) -> Tokens:
    """The ids in the column `name`, without their padding, and with what `marks` say of them.

    A token is trained on only if the labels and all masks agree on that. `allows_tags` also accepts
    labels that are not the tokens themselves, such as a class for each. `keeps_padding` only takes
    the loss off the padding.
    """
    ids, lengths = flat_ids(name, lists, where)
    tokens = Tokens(ids, lengths, None, np.zeros(len(ids), bool))

    def per_token(role: str) -> list[np.ndarray]:
        named = [mark for mark in marks if role_of(mark) == role]
        return [_per_token(mark, marks[mark], lengths, where) for mark in named]

    attention = per_token("attention")
    is_padding = attention[0] == 0 if attention else np.zeros(len(ids), bool)
    for labels in per_token("labels"):
        tokens = tokens._replace(labels=labels)
        _check_labels(ids, labels, lengths, is_padding, where, allows_tags)
    for mask in per_token("loss"):
        before = ids if tokens.labels is None else tokens.labels
        is_changed = tokens.is_changed or bool(np.any((mask == 0) & (before != IGNORED)))
        tokens = tokens._replace(labels=np.where(mask == 0, IGNORED, before), is_changed=is_changed)
    padded, tokens = tokens, tokens.without(is_padding)

    is_break = np.zeros(len(tokens.ids), bool)
    for numbers in (*attention, *per_token("numbers")):
        is_break[1:] |= np.diff(numbers[~is_padding]) != 0
    for positions in per_token("positions"):
        is_break[1:] |= np.diff(positions[~is_padding]) <= 0
    for mark in marks:
        if role_of(mark) in ("lengths", "bounds"):
            is_break |= _sample_starts(mark, marks[mark], lengths, is_padding, where)
    is_break &= ~_is_first(tokens.lengths)
    if not keeps_padding:
        return tokens._replace(is_break=is_break)
    padded.is_break[~is_padding] = is_break
    if padded.labels is None or np.all(padded.labels[is_padding] == IGNORED):
        return padded
    return padded._replace(labels=np.where(is_padding, IGNORED, padded.labels), is_changed=True)


def _check_labels(
    ids: np.ndarray,
    labels: np.ndarray,
    lengths: Indices,
    is_padding: np.ndarray,
    where: Where,
    allows_tags: bool,
) -> None:
    """Refuses labels that are shifted, or other than their token unless `allows_tags`."""
    is_labelled = (labels != IGNORED) & ~is_padding
    wrong = np.flatnonzero(is_labelled & (labels != ids))
    if not len(wrong):
        return
    has_next = is_labelled[:-1] & ~(_is_first(lengths) | is_padding)[1:]
    is_shifted = has_next.any() and np.array_equal(labels[:-1][has_next], ids[1:][has_next])
    if is_shifted or not allows_tags:
        place = wrong[0]
        raise ConfigError(
            f"{where(row_of(place, lengths))}: the token {ids[place]} has the label "
            f"{labels[place]}.\nA label is its own token, or {IGNORED} for no loss. Do not shift "
            "them: the model does that."
        )
    # A translation that is padded to the width of its source is no label for each token.
    padded = np.flatnonzero(is_padding & (labels != IGNORED))
    if len(np.unique(labels[padded])) > 1:
        raise ConfigError(
            f"{where(row_of(padded[0], lengths))}: there are labels where attention_mask marks "
            f"padding.\nMake them {IGNORED}. If they are a text of their own, use "
            "dataset=huggingface."
        )


def require_single_samples(tokens: Tokens, where: Where) -> None:
    """Refuses rows that are packed already, where nothing would keep their samples apart."""
    if tokens.is_break.any():
        row = row_of(tokens.breaks[0], tokens.lengths)
        raise ConfigError(
            f"{where(row)} is packed already: its columns mark several samples, which would attend "
            f"to each other.\ndataset.pack={tokens.lengths.max()} keeps them apart."
        )


def _spells_lists(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, r"^\s*(\[|-?\d+[\s,]+-?\d)")).as_py())


def _numbers(name: str, lists: pa.Array, where: Where) -> tuple[np.ndarray, Indices]:
    """All values end to end, and how many each row has."""
    if pa.types.is_null(lists.type):
        return np.empty(0, np.int64), np.zeros(len(lists), np.int64)
    try:
        values = pc.list_flatten(lists).cast(pa.int64()) if is_list(lists.type) else None
    except pa.ArrowException:
        values = None
    if values is None:
        raise ConfigError(
            f"The column {name} does not hold a list of whole numbers in each row.\n"
            "Write them all out, as in [5, 17, 2]."
        )
    counts = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    if values.null_count:
        row = row_of(pc.index(values.is_null(), True).as_py(), counts)
        raise ConfigError(f"{where(row)}: {name} has a gap.\nFill it with a whole number.")
    return values.to_numpy(), counts


def _per_token(name: str, lists: pa.Array, lengths: Indices, where: Where) -> np.ndarray:
    values, counts = _numbers(name, lists, where)
    if len(wrong := np.flatnonzero(counts != lengths)):
        row = int(wrong[0])
        raise ConfigError(
            f"{where(row)}: there are {lengths[row]:,} input_ids, but {counts[row]:,} values in "
            f"{name}.\nGive one for each token."
        )
    return values


def _sample_starts(
    name: str, lists: pa.Array, lengths: Indices, is_padding: np.ndarray, where: Where
) -> np.ndarray:
    """Marks the real tokens that begin a sample, from a column of lengths or bounds."""
    sizes, counts = _numbers(name, lists, where)
    if role_of(name) == "bounds":
        sizes = np.where(_is_first(counts), sizes, np.diff(sizes, prepend=0))
    real, totals = _row_sums(~is_padding, lengths), _row_sums(sizes, counts)
    is_wrong = (counts > 0) & (totals != real) & (totals != lengths)
    if len(wrong := np.flatnonzero(is_wrong | (_row_sums(sizes < 0, counts) > 0))):
        row = int(wrong[0])
        raise ConfigError(
            f"{where(row)}: {name} does not divide its {real[row]:,} tokens into samples.\n"
            "Make it cover all of them, and mark any padding with attention_mask."
        )
    within = _starts(sizes) - _starts(totals).repeat(counts)
    real_before = np.r_[0, np.cumsum(~is_padding)]
    places = np.where(
        (totals == real).repeat(counts),
        _starts(real).repeat(counts) + within,
        real_before[_starts(lengths).repeat(counts) + within],
    )
    is_start = np.zeros(real.sum() + 1, bool)
    is_start[places] = True
    return is_start[:-1]


def _starts(lengths: Indices) -> Indices:
    return lengths.cumsum() - lengths


def _is_first(lengths: Indices) -> np.ndarray:
    is_first = np.zeros(lengths.sum(), bool)
    is_first[_starts(lengths)[lengths > 0]] = True
    return is_first


def _row_sums(values: np.ndarray, lengths: Indices) -> Indices:
    return np.diff(np.r_[0, values.cumsum()][np.r_[0, lengths.cumsum()]])
