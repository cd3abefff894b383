"""The conversations of a table: its columns, and its rows as records."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from datamod.datasets.column_names import Names, is_part_column
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.fields.chat.columns import (
    MESSAGE_KEYS,
    RECORDS,
    TEXTS,
    Columns,
    flag_columns,
    inputs_and_targets,
    no_conversations,
    text_columns,
)
from datamod.datasets.fields.chat.flags import LOSS_FLAGS
from datamod.datasets.fields.chat.records import Record, records
from datamod.datasets.fields.ready import marks_in
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError
from datamod.system.progress import progress_bar

if TYPE_CHECKING:
    from datamod.config.schema.chat import ChatOptions

_RECORDS = Names(RECORDS)


def choose_columns(
    sheet: Sheet, option: "ChatOptions", context: ReadContext, drop: list[Any], has_tokenizer: bool
) -> tuple[Columns, Columns]:
    """The columns of the texts, which are none for ready token ids, and those of the flags."""
    whole = Names(dict.fromkeys(map(_record_or_column, sheet.names)))

    def find(key: str, name: Any) -> str:
        return sheet.get(name) or whole.find(f"dataset.{key}", name)

    wishes = {key: getattr(option, key) for key in TEXTS}
    named = {key: find(key, wish) for key, wish in wishes.items() if wish is not None}
    # A key of messages need not be a column, and a file to try a checkpoint on may lack any.
    dropped = [
        find("drop", name)
        for name in drop
        if whole.get(name) or not (name in MESSAGE_KEYS or context.fitted)
    ]
    names = Names(name for name in whole.names if name not in dropped)
    may_be_ready = names.get("input_ids") and not named
    texts = {} if may_be_ready and not has_tokenizer else text_columns(names, named)
    if not texts and not may_be_ready:
        raise no_conversations(option.path, names)
    for part in texts.keys() & TEXTS:
        sheet.require_in_all_parts(texts[part])
    used = list(texts.values()) or marks_in(sheet)
    others = Names(name for name in names.names if name not in used)
    reserved = list(map(sheet.get, context.reserved))
    return texts, flag_columns(others, partial(_cells, sheet), reserved)


def changes_reading(name: str | int) -> bool:
    """Whether this column would be a flag or give the parts, if no split or sampler went by it."""
    return isinstance(name, int) or is_part_column(name) or bool(Names(LOSS_FLAGS).get(name))


def sheet_use(
    sheet: Sheet, columns: Columns, inputs: Sequence[str] = (), targets: Sequence[str] = ()
) -> ColumnUse:
    """How the `columns` are used, after any other `inputs` and `targets`."""
    given, learnt = (
        [leaf for name in names for leaf in _leaves(sheet, name)]
        for names in inputs_and_targets(columns)
    )
    return ColumnUse.of(sheet.names, [*inputs, *given], [*targets, *learnt])


def sheet_records(sheet: Sheet, columns: Columns) -> Iterator[Record]:
    with progress_bar("Tokenising", len(sheet)) as advance:
        for record in records({part: _cells(sheet, name) for part, name in columns.items()}):
            yield record
            advance(1)


def _leaves(sheet: Sheet, name: str) -> list[str]:
    """The column, or those that the sheet has made of its records, such as chosen.content."""
    return [each for each in sheet.names if name in (each, _record_or_column(each))]


def _record_or_column(name: str) -> str:
    record = name.partition(".")[0]
    return record if _RECORDS.get(record) else name


def _cells(sheet: Sheet, name: str) -> pa.Array:
    """Texts as they are written, or else lists, records or bytes."""
    if name not in sheet.names:
        fields = {each.partition(".")[2]: sheet.raw(each) for each in _leaves(sheet, name)}
        return pa.StructArray.from_arrays(fields.values(), list(fields))
    try:
        return sheet.text(name)
    except ConfigError:
        return sheet.raw(name)
