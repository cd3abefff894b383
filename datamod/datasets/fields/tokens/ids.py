"""Reading and checking token ids that are stored ready-made, as a list in each cell."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import State
from datamod.errors import ConfigError

MAX_ID = 2**31 - 2


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def row_of(place: int, lengths: np.ndarray) -> int:
    """The row that holds index `place`, when rows of these `lengths` are concatenated."""
    return int(np.searchsorted(lengths.cumsum(), place, "right"))


def parsed_lists(name: str, texts: pa.Array, where: Callable[[int], str]) -> pa.Array:
    """Lists of ids, if that is what a CSV's cells spell out; otherwise the texts."""
    is_named = name.lower().endswith("ids")
    numbers = r"\s*(-?\d{1,18}(,\s*|\s+))*(-?\d{1,18}\s*)?"
    bracketed = rf"\[{numbers}\]\s*"
    form = f"{bracketed}|{numbers}" if is_named else bracketed
    fits = pc.match_substring_regex(texts, rf"^\s*({form})$").fill_null(True)
    if pc.all(fits).as_py():
        bare = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r"[\[\],]", " "))
        bare = pc.if_else(pc.equal(bare, ""), pa.scalar(None, bare.type), bare)
        return pc.utf8_split_whitespace(bare).cast(pa.large_list(pa.int64()))
    if is_named:
        row = pc.index(fits, False).as_py()
        raise ConfigError(
            f"{where(row)}: {name} holds {texts[row].as_py()[:60]!r}, not a list of token ids.\n"
            "Write them all out, as in [5, 17, 2], or rename the column if it holds text."
        )
    return texts


def flat_ids(
    name: str, lists: pa.Array, where: Callable[[int], str]
) -> tuple[np.ndarray, np.ndarray]:
    """All ids end to end, and each row's length. A row that is null is empty."""
    if pa.types.is_null(lists.type):
        return np.empty(0, np.int32), np.zeros(len(lists), np.int64)
    values = pc.list_flatten(lists)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    if not len(values):
        return np.empty(0, np.int32), lengths
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        raise ConfigError(
            f"{name} holds lists of {values.type}, not of token ids.\n"
            "Join each row's words into one text, or give whole numbers."
        )
    ids = values.to_numpy(zero_copy_only=False)
    is_id = (ids >= 0) & (ids <= np.int64(MAX_ID))
    if ids.dtype.kind == "f":
        is_id &= ids == np.round(ids)
    if not is_id.all():
        place = int(is_id.argmin())
        row = row_of(place, lengths)
        raise ConfigError(
            f"{where(row)}: {name} holds {values[place].as_py()}, which is no token id.\n"
            f"Ids are whole numbers from 0 to {MAX_ID:,}; leave padding to the collate."
        )
    return ids.astype(np.int32, copy=False), lengths


def id_facts(lowest: int, highest: int, vocab_size: int | None) -> State:
    """The fitted state for stored token ids. They are padded with 0 if no text uses that id.

    Any other free id might be past the end of a model's embedding.
    """
    return {"vocab_size": vocab_size or highest + 1, "pad_id": 0 if lowest > 0 else None}


def padding_notes(facts: State) -> list[str]:
    if facts["pad_id"] is not None:
        return []
    return ["No token id is free for padding; collate=pad collate.mask=true tells it from text."]


def require_within(highest: int, vocab_size: int, is_restored: bool) -> None:
    """Refuses a token id that is too high for the vocabulary."""
    if highest >= vocab_size and is_restored:
        raise ConfigError(
            f"The data has the token id {highest}, but the checkpoint knows {vocab_size} ids.\n"
            "Tokenise it as the training data was, or train with a larger vocabulary."
        )
    if highest >= vocab_size:
        raise ConfigError(
            f"dataset.vocab_size={vocab_size}, but the data has the token id {highest}.\n"
            f"Raise it to {highest + 1} or more, or remove it."
        )
