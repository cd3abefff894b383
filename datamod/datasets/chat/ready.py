"""Conversations that come as token ids, with labels or a mask."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.collate.padding_values import IGNORED
from datamod.datasets.chat.tokenising import Block
from datamod.datasets.tables import Sheet
from datamod.datasets.texts.ids import flat_ids, is_list
from datamod.datasets.texts.reading import contents
from datamod.errors import ConfigError
from datamod.indices import Indices

_MASKS = ("assistant_masks", "completion_mask")  # as transformers and TRL name them


def ready_block(sheet: Sheet, train_on: str) -> Block:
    """Padding that an attention_mask marks is taken out."""
    name = sheet.find("dataset.path", "input_ids")
    ids, lengths = flat_ids(name, _lists(sheet, name), sheet.where)
    is_trained = np.ones(len(ids), bool)
    marking = sheet.first("labels", *_MASKS)
    if train_on == "last" or (train_on == "answers" and marking is None):
        raise ConfigError(
            f"dataset.train_on={train_on}, but ready input_ids do not show which tokens those "
            f"are.\nUse train_on=answers with a column labels that holds {IGNORED} where there is "
            "no loss, or set dataset.train_on=all."
        )
    if train_on == "answers" and marking is not None:
        marks = _for_each_token(sheet, marking, lengths)
        is_trained = marks != 0
        if marking == sheet.get("labels"):
            is_trained = marks != IGNORED
            _require_unshifted(sheet, ids, marks, lengths)
    if mask := sheet.get("attention_mask"):
        is_real = _for_each_token(sheet, mask, lengths) != 0
        lengths = np.diff(np.r_[0, is_real.cumsum()][np.r_[0, lengths.cumsum()]])
        ids, is_trained = ids[is_real], is_trained[is_real]
    return Block(ids, is_trained, lengths)


def _lists(sheet: Sheet, name: str) -> pa.Array:
    sheet.require_in_all_parts(name)
    if not is_list((lists := contents(sheet, name)).type):
        raise ConfigError(
            f"The column {name} does not hold a list of numbers in each row.\n"
            "Write them all out, as in [5, 17, 2]."
        )
    return lists


def _for_each_token(sheet: Sheet, name: str, lengths: Indices) -> np.ndarray:
    lists = _lists(sheet, name)
    own = pc.list_value_length(lists).fill_null(0).to_numpy()
    if len(wrong := np.flatnonzero(own != lengths)):
        row = int(wrong[0])
        raise ConfigError(
            f"{sheet.where(row)}: there are {lengths[row]:,} input_ids, but {own[row]:,} values "
            f"in {name}.\nGive one for each token."
        )
    return pc.list_flatten(lists).to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def _require_unshifted(sheet: Sheet, ids: np.ndarray, labels: np.ndarray, lengths: Indices) -> None:
    if len(wrong := np.flatnonzero((labels != IGNORED) & (labels != ids))):
        place = int(wrong[0])
        row = int(np.searchsorted(lengths.cumsum(), place, "right"))
        raise ConfigError(
            f"{sheet.where(row)}: the token {ids[place]} has the label {labels[place]}.\nA label "
            f"is its own token, or {IGNORED} for no loss. Do not shift them: the model does that."
        )
