"""Which columns the presets take for a text and its label."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow.compute as pc

from datamod.config.schema.files.texts import TextOptions
from datamod.datasets.column_names import TOKEN_NAMES, Names, choose_label
from datamod.datasets.fields.tokens.ids import is_list
from datamod.datasets.fields.tokens.ready import LOSS_ROLES, contents, marks_in, role_of
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables import Sheet
from datamod.datasets.texts.reading import are_lines
from datamod.errors import ConfigError, suggest

TEXT_NAMES = ("text", "texts", "sentence", "review", "content", "body", "message", "document")
_LABEL_NAMES = ("category", "sentiment")  # in addition to `column_names.LABEL_NAMES`
_PAIRS = [
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("text", "sentence", "question")
      for a, b in (("", "_pair"), ("", "2"), ("1", "2"), ("_a", "_b"))),
    *((first, second) for first in ("question", "query")
      for second in ("context", "passage", "sentence", "text", "document")),
    ("premise", "hypothesis"),
    ("text", "hypothesis"),
]  # fmt: skip


def refuse_text_pair(columns: Iterable[str], text: str | None) -> None:
    """Refuses columns such as premise and hypothesis, of which a guess would keep only one."""
    names = Names(columns)
    for first, second in ([*map(names.get, pair)] for pair in _PAIRS):
        if first and second and text in (None, first, second):
            raise ConfigError(
                f"{first} and {second} are a pair of texts, but a sample has one.\nJoin them in "
                f"one column, or set dataset.text={text or first} to learn from that one alone."
            )


def require_no_columns(option: TextOptions, context: ReadContext) -> None:
    if context.fitted is None and (option.text is not None or option.label not in (None, "none")):
        raise ConfigError(
            f"{option.path} is read as one text a line, so it has no columns.\nRemove "
            "dataset.text and dataset.label, or read it as a table with dataset.delimiter."
        )


def choose_columns(
    files: list[Path], sheet: Sheet, option: TextOptions, context: ReadContext
) -> tuple[str, str | None]:
    """The names of the text's column, and of the label's if there is one."""
    fitted, is_restored = context.fitted or {}, context.fitted is not None
    if are_lines(files, option):
        require_no_columns(option, context)
        return "text", None
    text = None if option.text is None else sheet.find("dataset.text", option.text)
    label = choose_label(sheet, option.label, context, unless=text, also=_LABEL_NAMES)
    taken = (text, label, sheet.part_column, *sheet.partition_names)
    others = [name for name in sheet.names if name not in taken]
    text = text or Names(others).first(fitted.get("text"), *TEXT_NAMES, *TOKEN_NAMES)
    if option.text is None and not is_restored:
        refuse_text_pair(others, text)
    if text is None and len(others) != 1:
        raise ConfigError(
            f"No column of {option.path} is named like a text.\nName it with dataset.text. "
            f"{suggest('', sheet.names)}"
        )
    text = text or others[0]
    if option.label is None and not is_restored and Names([text]).first(*TOKEN_NAMES):
        marks = marks_in(sheet)
        if label is None or (label in marks and _are_as_long(sheet, text, label)):
            refuse_loss_marks(marks, option)
    is_unlabelled = label is None and option.label is None and not is_restored
    if is_unlabelled and set(others) - {text, *marks_in(sheet)}:
        raise ConfigError(
            f"No column of {option.path} is named like a label.\nName it with dataset.label, or "
            f"set dataset.label=none. {suggest('', sheet.names)}"
        )
    if text == label:
        raise ConfigError(f"The column {text} is both the text and the label.\nChoose two columns.")
    sheet.require_in_all_parts(text)
    return text, label


def refuse_loss_marks(marks: list[str], option: TextOptions) -> None:
    if loss := [name for name in marks if role_of(name) in LOSS_ROLES]:
        raise ConfigError(
            f"{option.path} has a column {loss[0]}, but dataset=text trains on every token.\n"
            "Use dataset=chat to obey it, or set dataset.label=none to ignore it."
        )


def _are_as_long(sheet: Sheet, one: str, other: str) -> bool:
    lists = [contents(sheet, name) for name in (one, other)]
    return (
        all(is_list(each.type) for each in lists)
        and pc.all(pc.equal(*map(pc.list_value_length, lists))).as_py()
    )
