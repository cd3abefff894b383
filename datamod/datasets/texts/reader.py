"""Texts, tokenised once into one ragged array."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.cache import arrays_of
from datamod.datasets.column_names import is_part_column, listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.fields import ids, words
from datamod.datasets.fields.tokenizer import TextTokenizer, checked_tokenizer, portable
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.tables import Sheet
from datamod.datasets.tables.io.files import search_root
from datamod.datasets.tables.io.lakes.partitions import partition_names
from datamod.datasets.tables.labels import read_labels
from datamod.datasets.tables.sheet_reader import Contents, SheetReader, sheet_contents
from datamod.datasets.texts.corpus import CorpusReader
from datamod.datasets.texts.reading import choose_columns, read_texts, text_files
from datamod.datasets.texts.token_files import WindowReader, token_files
from datamod.datasets.texts.tokenising import tokenise
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, show
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.ragged import Ragged

if TYPE_CHECKING:
    from datamod.config.schema.texts import TextOptions

LAYOUT = 7
_DEFAULTS = {"min_count": 1, "lowercase": True, "document": "line"}
# Each form of the data: how messages call it, and the keys that apply to it.
_FORMS = {
    "words": ("texts that are cut into words", "text max_length vocab_size min_count lowercase"),
    "pretrained": ("texts that dataset.tokenizer cuts", "text max_length tokenizer"),
    "ids": ("ready token ids", "text max_length vocab_size"),
    "windows": ("a flat token file", "window dtype vocab_size"),
    "documents": ("documents of text", "text tokenizer window pack end_token document"),
    "id_documents": ("documents without dataset.tokenizer", "text vocab_size window pack"),
}


class TextReader(SheetReader):
    """Tokenising does not depend on the split. `fit` only chooses which words get an id."""

    learns_inputs = False
    settled = ("vocab_size", "min_count", "lowercase")
    _option: "TextOptions"

    def __new__(cls, option: Any = None, context: Any = None) -> Any:
        if option is None:
            return super().__new__(cls)
        files = token_files(option)
        form = "windows" if files else _corpus_form(option, context.fitted or {})
        if form is None:
            return super().__new__(cls)
        labels = (None, "label") if files else (None, "none")
        if option.label not in labels or option.num_classes is not None:
            raise ConfigError(
                f"The label of {_FORMS[form][0]} is each next token.\n"
                "Remove dataset.label and dataset.num_classes."
            )
        _check_form(form, option, context)
        return WindowReader(option, context, files) if files else CorpusReader(option, context)

    def __init__(self, option: "TextOptions", context: ReadContext) -> None:
        self._option, self._context = option, context
        self._files, fitted = text_files(option.path), context.fitted or {}
        self._cutting = {
            "lowercase": fitted.get("lowercase", option.lowercase),
            "max_length": option.max_length or fitted.get("max_length"),
            "tokenizer": option.tokenizer or fitted.get("tokenizer"),
        }
        name, max_length = self._cutting["tokenizer"], self._cutting["max_length"]
        tokenizer = checked_tokenizer(name, max_length, fitted)
        entry = arrays_of(
            option.cache,
            "text",
            option.path or "",
            self._files,
            self._settings(tokenizer),
            lambda: self._tokenise(tokenizer),
            nbytes=sum(file.stat().st_size for file in self._files),
        )
        self._adopt(entry, self._files)
        self._arrays, meta = entry.arrays, entry.meta
        _check_form(meta["form"], option, context)
        self._codes, self._lengths = entry.arrays["codes"], np.asarray(entry.arrays["lengths"])
        self.learns_inputs = meta["form"] == "words"
        self._facts = tokenizer.facts if tokenizer else {}
        if meta["form"] == "ids":
            size = fitted.get("vocab_size", option.vocab_size)
            self._facts = ids.id_facts(meta["lowest"], meta["highest"], size)
            ids.require_within(meta["highest"], self._facts["vocab_size"], bool(fitted))
        if meta["form"] != "words":
            self.notes += ids.padding_notes(fitted or self._facts)

    def column(self, key: str, name: str) -> np.ndarray:
        if name == "length" and self._sheet.get(name) is None:
            return self._lengths
        return self._sheet.column(key, name)

    def fit(self, rows: Indices) -> Fitted:
        option, meta = self._option, self._meta
        fitted = {key: meta[key] for key in ("form", "text", "label", "styles")} | self._cutting
        if meta["form"] != "words":
            return fitted | self._facts | {"tokenizer": portable(option.tokenizer)}
        counts = self.training_words(rows)
        return fitted | words.fit_vocabulary(counts, option.vocab_size, option.min_count)

    def training_words(self, train: Indices) -> Counter[str]:
        """How often each word is in those rows; empty unless the texts are cut into words."""
        if self._meta["form"] != "words":
            return Counter()
        return words.count_words(self._words(), self._codes[self._tokens_of(train)])

    def dataset(self, fitted: Fitted) -> ArrayDataset:
        tokens = Ragged.from_flat(self._ids(fitted), self._lengths)
        return ArrayDataset(tokens=tokens, **({"label": self.labels.values} if self.labels else {}))

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return input_and_label("tokens", ids.token_field(fitted), self.label)

    def column_use(self, fitted: Fitted) -> ColumnUse:
        inputs = [self._meta["text"], *self._meta.get("marks", ())]
        return ColumnUse.of(self.column_names, inputs, listed(self._meta["label"]))

    def raw_inputs(self) -> Ragged:
        """The vocabulary makes texts equal that differ in rare words only."""
        return Ragged.from_flat(self._codes, self._lengths)

    def readable(self, row: int) -> dict[str, str]:
        names = filter(None, (self._meta["text"], self._meta["label"]))
        return {name: self._sheet.cell(name, row) for name in names}

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        unknown_id = fitted.get("unknown_id")
        is_unknown = self._ids(fitted) == (-1 if unknown_id is None else unknown_id)
        unseen = {
            part: float(is_unknown[tokens].mean())
            for part, rows in parts.items()
            if (tokens := self._tokens_of(rows)).any()
        }
        origins = {"words": "the training rows", "ids": "the file"}
        origin = origins.get(fitted["form"]) or fitted["tokenizer"]
        return [
            {
                "name": self._meta["text"],
                "kind": "text",
                "missing": self._meta["empty"],
                "unseen": unseen,
                "fitted": f"{fitted['vocab_size']:,} token ids, from {origin}",
            }
        ]

    def _read_sheet(self) -> Sheet:
        return read_texts(self._files, self._option, self._context)

    def _settings(self, tokenizer: TextTokenizer | None) -> dict[str, Any]:
        option, context = self._option, self._context
        applied_later = ("path", "cache", "fitted", "vocab_size", "min_count")
        left_out = (*applied_later, "pack", "overlong", "end_token", "document")  # for a corpus
        keys = {key: value for key, value in asdict(option).items() if key not in left_out}
        return keys | self._cutting | {
            "layout": LAYOUT,
            "partitions": partition_names(self._files, search_root(option.path)),
            "tokenizer": tokenizer and tokenizer.digest,
            "restored": context.fitted and [*map(context.fitted.get, ("text", "label", "styles"))],
            "predicts": context.predicts,
            "reserved": [name for name in context.reserved if is_part_column(str(name))],
            "classes": context.classes,
        }  # fmt: skip

    def _tokenise(self, tokenizer: TextTokenizer | None) -> Contents:
        sheet, option, context = self._sheet, self._option, self._context
        text, label = choose_columns(self._files, sheet, option, context)
        lowercase, max_length = self._cutting["lowercase"], self._cutting["max_length"]
        labels = read_labels(sheet, label, option, context)
        tokens, about_tokens = tokenise(sheet, text, tokenizer, lowercase, max_length)
        arrays, meta = sheet_contents(sheet, label, labels)
        meta["corrected"] |= about_tokens.pop("corrected", False)
        return arrays | tokens, meta | about_tokens | {"text": text}

    def _words(self) -> list[str]:
        return self._arrays["words"].tobytes().decode().split("\n")

    def _ids(self, fitted: Fitted) -> np.ndarray:
        if fitted["form"] != "words":
            return self._codes
        return words.ids_of(self._words(), fitted["vocabulary"])[self._codes]

    def _tokens_of(self, rows: Indices) -> np.ndarray:
        """A mask over all tokens."""
        is_chosen = np.zeros(self.size, bool)
        is_chosen[rows] = True
        return is_chosen.repeat(self._lengths)


def _corpus_form(option: "TextOptions", fitted: Fitted) -> str | None:
    """None unless the rows are documents for a language model."""
    if not (option.window or option.pack or fitted.get("form") in ("documents", "id_documents")):
        return None
    return "documents" if option.tokenizer or fitted.get("tokenizer") else "id_documents"


def _check_form(form: str, option: "TextOptions", context: ReadContext) -> None:
    """Refuses keys that would have no effect, and a checkpoint of another form."""
    what, applying = _FORMS[form]
    if context.fitted is not None and context.fitted["form"] != form:
        raise ConfigError(
            f"{option.path} holds {what}, but the checkpoint was trained on "
            f"{_FORMS[context.fitted['form']][0]}.\nGive it data of that form."
        )
    others = {key for _, keys in _FORMS.values() for key in keys.split()} - {*applying.split()}
    for key in sorted(others):
        if (value := getattr(option, key)) != _DEFAULTS.get(key):
            raise ConfigError(
                f"dataset.{key}={show(value)} has no effect on {what}.\nRemove it; the keys that "
                f"apply are {applying.replace(' ', ', ')}."
            )
