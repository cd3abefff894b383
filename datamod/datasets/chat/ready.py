"""Conversations that come as token ids, with labels or a mask."""

from typing import NamedTuple

from datamod.collate.padding_values import IGNORED
from datamod.datasets.fields.chat.tokenising import Block
from datamod.datasets.fields.ready import LOSS_ROLES, require_single_samples, role_of
from datamod.datasets.tables import Sheet
from datamod.datasets.texts.reading import marks_in, sheet_tokens
from datamod.errors import ConfigError
from datamod.indices import Indices


class ReadyRows(NamedTuple):
    block: Block  # without the padding
    marks: list[str]  # the columns that mark the loss, padding and packed samples
    breaks: Indices  # where further samples begin within rows, once those are cut to max_length
    corrected: bool


def ready_rows(
    sheet: Sheet, train_on: str, max_length: int | None, packs: bool, drop: list[str | int]
) -> ReadyRows:
    dropped = set(map(sheet.get, drop))
    marks = [name for name in marks_in(sheet, train_on == "answers") if name not in dropped]
    tokens = sheet_tokens(sheet, sheet.find("dataset.path", "input_ids"), marks)
    if train_on != "all" and tokens.labels is None:
        raise ConfigError(
            f"dataset.train_on={train_on}, but ready input_ids do not show which tokens those "
            f"are.\nUse train_on=answers with a column labels that holds {IGNORED} where there is "
            "no loss, or set dataset.train_on=all."
        )
    if not packs:
        require_single_samples(tokens, sheet.where, "Setting")
    is_trained = ~tokens.is_break
    if tokens.labels is not None:
        is_trained &= tokens.labels != IGNORED
    breaks = tokens.cut(max_length).breaks
    targets = [name for name in marks if role_of(name) in LOSS_ROLES]
    return ReadyRows(
        Block(tokens.ids, is_trained, tokens.lengths),
        marks,
        breaks,
        corrected=len(breaks) > 0 or (len(targets) > 1 and tokens.is_changed),
    )
