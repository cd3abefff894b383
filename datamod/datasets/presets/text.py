"""dataset=text: one text with its label. Documents and token files have readers of their own."""

from dataclasses import replace
from typing import Any

from datamod.aliases import State
from datamod.config.fields import Declaration
from datamod.config.schema.files.tables import LabelKeys
from datamod.config.schema.files.texts import TextKeys, TextOptions
from datamod.datasets.cache import Entry
from datamod.datasets.composed import ComposedReader
from datamod.datasets.presets.text_columns import choose_columns
from datamod.datasets.reader import Fitted, ReadContext
from datamod.datasets.rows.table import TableRows
from datamod.datasets.tables import Sheet
from datamod.datasets.texts.corpus import CorpusReader
from datamod.datasets.texts.reading import read_texts, text_files
from datamod.datasets.texts.token_files import WindowReader, token_files
from datamod.errors import ConfigError, show

# Each form of the data: how messages call it, and the keys that apply to it.
_FORMS = {
    "rows": (
        "texts in rows",
        "text max_length vocab_size min_count lowercase tokenizer fields keep pack end_token",
    ),
    "windows": ("a flat token file", "window dtype vocab_size"),
    "documents": ("documents of text", "text tokenizer window pack end_token document"),
    "id_documents": ("documents without dataset.tokenizer", "text vocab_size window pack"),
}


class TextRows(TableRows):
    """A table, or .txt files with a row for each line."""

    option: TextOptions

    def read_sheet(self) -> Sheet:
        return read_texts(self.found, self.option, self.context)


class TextPreset(ComposedReader):
    """Reads texts in rows. For documents and token files, `__new__` returns another reader."""

    option: TextOptions
    rows: TextRows
    settled = ("vocab_size", "min_count", "lowercase")

    def __new__(cls, option: Any = None, context: Any = None) -> Any:
        if option is None:  # it is being unpickled
            return super().__new__(cls)
        files = token_files(option)
        form = "windows" if files else _form_of_texts(option, context.fitted or {})
        _check_form(form, option, context)
        if form == "rows":
            return super().__new__(cls)
        labels = (None, "label") if files else (None, "none")
        if option.label not in labels or option.num_classes is not None:
            raise ConfigError(
                f"The label of {_FORMS[form][0]} is each next token.\n"
                "Remove dataset.label and dataset.num_classes."
            )
        return WindowReader(option, context, files) if files else CorpusReader(option, context)

    def open_rows(self, saved: State | None) -> TextRows:
        return TextRows(self.option, self.context, saved, files=text_files(self.option.path))

    def propose(self) -> Declaration:
        option, (text, label) = self.option, self._columns(None)
        keys = TextKeys(
            column=text,
            tokenizer=option.tokenizer,
            max_length=option.max_length,
            vocab_size=option.vocab_size,
            min_count=option.min_count,
            lowercase=option.lowercase,
            end_token=option.end_token,
        )
        if label is None:
            return {"tokens": keys}
        return {"tokens": keys, "label": LabelKeys(column=label, num_classes=option.num_classes)}

    def revise(self, trained: Declaration) -> Declaration:
        keys, option = trained.get("tokens"), self.option
        if not isinstance(keys, TextKeys):
            return trained
        label = trained["label"].column if "label" in trained else None
        text, found = self._columns({"text": keys.column, "label": label})
        tokenizer, max_length = option.tokenizer or keys.tokenizer, option.max_length
        keys = replace(
            keys, column=text, tokenizer=tokenizer, max_length=max_length or keys.max_length
        )
        is_lost = label is not None and found is None
        kept = {name: each for name, each in trained.items() if not (name == "label" and is_lost)}
        return kept | {"tokens": keys}

    def readable(self, row: int) -> dict[str, str]:
        used = (name for field in self.opened.values() for name in field.columns)
        return {name: self.rows.sheet.cell(name, row) for name in used}

    def _columns(self, trained: Fitted | None) -> tuple[str, str | None]:
        """The columns of the text and of the label. `trained` has those of a checkpoint."""
        option, context = self.option, replace(self.context, fitted=trained)

        def choose(sheet: Sheet) -> Entry:
            return Entry({}, {"chosen": choose_columns(self.rows.found, sheet, option, context)})

        text, label = self.rows.from_sheet(["text", option.text, trained], choose).meta["chosen"]
        return text, label


def _form_of_texts(option: TextOptions, fitted: Fitted) -> str:
    """The key in `_FORMS`. With a window or a pack, the rows are a language model's documents."""
    is_declared = option.fields is not None or "fields" in fitted
    is_corpus = option.pack or fitted.get("form") in ("documents", "id_documents")
    if not (option.window or (is_corpus and not is_declared)):
        return "rows"
    return "documents" if option.tokenizer or fitted.get("tokenizer") else "id_documents"


def _check_form(form: str, option: TextOptions, context: ReadContext) -> None:
    """Refuses keys that would have no effect, and a checkpoint of another form."""
    what, applying = _FORMS[form]
    if context.fitted is not None and (trained := context.fitted.get("form", "rows")) != form:
        raise ConfigError(
            f"{option.path} holds {what}, but the checkpoint was trained on "
            f"{_FORMS[trained][0]}.\nGive it data of that form."
        )
    others = {key for _, keys in _FORMS.values() for key in keys.split()} - {*applying.split()}
    unset = TextOptions()
    for key in sorted(others):
        if (value := getattr(option, key)) != getattr(unset, key):
            raise ConfigError(
                f"dataset.{key}={show(value)} has no effect on {what}.\nRemove it; the keys that "
                f"apply are {applying.replace(' ', ', ')}."
            )
