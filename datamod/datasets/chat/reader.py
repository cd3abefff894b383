"""`dataset=chat`: `input_ids`, and `labels` that leave out all but the answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.config.schema.tables import TabularOptions
from datamod.datasets.cache import Draft, Entry, cached
from datamod.datasets.chat.ready import ready_rows
from datamod.datasets.chat.sheets import changes_reading, choose_columns, sheet_records, sheet_use
from datamod.datasets.column_names import listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.fields.chat.columns import Columns
from datamod.datasets.fields.chat.field import Chat
from datamod.datasets.fields.chat.tokenising import Arrays
from datamod.datasets.fields.chat.tokenizer import ChatTokenizer
from datamod.datasets.fields.tokenizer import portable
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.regrouping.packs import pack
from datamod.datasets.tables import Sheet, read_sheet, table_files
from datamod.datasets.tables.io.files import search_root
from datamod.datasets.tables.io.lakes.partitions import partition_names
from datamod.datasets.tables.sheet_reader import SheetReader, sheet_contents
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.ragged import Ragged

if TYPE_CHECKING:
    from datamod.config.schema.chat import ChatOptions

Append = Callable[[str, np.ndarray], None]  # adds rows to an array of the cache's entry
LAYOUT = 4
_KEPT = ("tokenizer", "template", "template_args", "train_on", "max_length")  # in a checkpoint
_KEPT_LISTS = ("drop", "template_drops")
_READING = [key.name for key in fields(TabularOptions) if key.name not in ("path", "fitted")]


class ChatReader(SheetReader):
    """Nothing is fitted. Rows with no token to train on are in no split."""

    learns_inputs = False
    settled = ("train_on", "max_length")

    def __init__(self, option: "ChatOptions", context: ReadContext) -> None:
        self._option, self._context, self._files = option, context, table_files(option.path)
        fitted = context.fitted or {}
        kept: dict[str, Any] = {key: getattr(option, key) or fitted.get(key) for key in _KEPT}
        kept["train_on"] = fitted.get("train_on", option.train_on)
        kept |= {key: listed(getattr(option, key) or fitted.get(key)) for key in _KEPT_LISTS}
        self._kept = kept
        self._tokenizer = tokenizer = (
            ChatTokenizer(kept["tokenizer"], kept["template"], kept["template_args"])
            if kept["tokenizer"]
            else None
        )
        if tokenizer:
            tokenizer.require_as_trained(fitted)
        entry = self._entry()
        self._adopt(entry, self._files)
        self._arrays, self.truncation = entry.arrays, entry.meta["truncation"]
        self.dropped = np.flatnonzero(~entry.arrays["has_target"])

    def column(self, key: str, name: str) -> np.ndarray:
        if name == "length" and name not in self.column_names:
            return np.asarray(self._arrays["lengths"])
        return self._sheet.column(key, name)

    def column_use(self, fitted: Fitted) -> ColumnUse:
        return ColumnUse(*self._meta["column_use"])

    def fit(self, rows: Indices) -> Fitted:
        tokenizer, kept = self._tokenizer, self._kept
        return kept | {
            "tokenizer": portable(kept["tokenizer"]),
            "template": portable(kept["template"]),
            "fingerprint": tokenizer and tokenizer.fingerprint,
            "tools_fingerprint": tokenizer and tokenizer.tools_fingerprint,
            "vocabulary_digest": tokenizer and tokenizer.vocabulary_digest,
            "vocab_size": tokenizer.vocab_size if tokenizer else self._meta["highest"] + 1,
            "pad_id": tokenizer.pad_id if tokenizer else 0,
        }

    def dataset(self, fitted: Fitted) -> ArrayDataset:
        column = partial(Ragged.from_flat, lengths=self._arrays["lengths"])
        ids, labels = self._arrays["input_ids"], self._arrays["token_labels"]
        return ArrayDataset(input_ids=column(ids), labels=column(labels))

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        codes = (fitted["vocab_size"],)
        return {
            "input_ids": FieldSpec("input", "tokens", (None,), fitted["pad_id"], codes),
            "labels": FieldSpec("target", "token_labels", (None,), pad=IGNORED),
        }

    def regrouped(self, fitted: Fitted, rows: Parts) -> DatasetReader | None:
        if not self._option.pack:
            return None
        return pack(
            self.dataset(fitted),
            self.fields(fitted)["input_ids"],
            rows,
            self._option,
            lambda row: self._sheet.where(row),
            breaks=self._arrays.get("breaks"),
            are_conversations="breaks" not in self._arrays,
        )

    def decode(self, ids: list[int]) -> str | None:
        return self._tokenizer.decode(ids) if self._tokenizer else None

    def _read_sheet(self) -> Sheet:
        return read_sheet(self._files, self._option, self._context, keeps_json=True)

    def _entry(self) -> Entry:
        option = self._option
        if not option.cache:
            pieces: dict[str, list[np.ndarray]] = {}
            meta = self._build(lambda name, rows: pieces.setdefault(name, []).append(rows))
            return Entry({name: np.concatenate(each) for name, each in pieces.items()}, meta)

        def build(draft: Draft) -> dict[str, Any]:
            return self._build(draft.append)

        keys = (*_READING, "messages", "prompt", "completion")
        settings = {key: getattr(option, key) for key in keys} | {
            "layout": LAYOUT,
            "partitions": partition_names(self._files, search_root(option.path)),
            "tokenizer": self._tokenizer and self._tokenizer.digest,
            **{key: self._kept[key] for key in ("train_on", "max_length", *_KEPT_LISTS)},
            "reserved": [name for name in self._context.reserved if changes_reading(name)],
            "predicts": self._context.predicts,
            "skips": self._context.skips,
            "packs": bool(option.pack),
        }
        nbytes = sum(file.stat().st_size for file in self._files)
        return cached("chat", option.path or "", self._files, settings, build, nbytes)

    def _build(self, append: Append) -> dict[str, Any]:
        sheet, kept, tokenizer = self._sheet, self._kept, self._tokenizer
        texts, flags = choose_columns(
            sheet, self._option, self._context, kept["drop"], has_tokenizer=tokenizer is not None
        )
        chat = Chat(texts | flags, sheet.where, self._context.skips, kept["max_length"])
        samples: Iterable[Arrays]
        if texts:
            samples = self._tokenised(chat, texts | flags)
            use = sheet_use(sheet, texts | flags)
        else:
            samples, use = self._ready(chat, flags, append)
        for arrays in samples:
            for name, rows in arrays.items():
                append(name, rows)
        if tokenizer and chat.tally.highest >= tokenizer.vocab_size:
            raise ConfigError(
                f"The data has the token id {chat.tally.highest}, but dataset.tokenizer knows "
                f"{tokenizer.vocab_size} ids.\nGive the tokenizer that made the input_ids."
            )
        if not chat.tally.usable:
            raise ConfigError(
                f"No row of {self._option.path} has a token to train on. {' '.join(chat.losses())}"
                "\nMend the rows, raise dataset.max_length, or set dataset.train_on=all."
            )
        notes = [*sheet.notes, *chat.notes, *chat.losses()]
        arrays, meta = sheet_contents(sheet, None, None)
        for name, rows in arrays.items():
            append(name, rows)
        truncation = {"max_length": kept["max_length"], "rows": len(sheet), **chat.tally.counts}
        return meta | {
            "notes": notes,
            "highest": chat.tally.highest,
            "truncation": truncation if kept["max_length"] else None,
            "column_use": use,
            "corrected": meta["corrected"] or chat.corrected,
        }

    def _tokenised(self, chat: Chat, columns: Columns) -> Iterator[Arrays]:
        if self._tokenizer is None:
            raise ConfigError(
                f"{self._option.path} holds text, so dataset=chat needs a tokenizer.\n"
                "Set dataset.tokenizer to the name or the folder of the model."
            )
        if self._sheet.get("input_ids"):
            chat.notes.append("The column input_ids is not used, as dataset.tokenizer is set.")
        keys = {key: self._kept[key] for key in ("train_on", *_KEPT_LISTS)}
        return chat.tokenised(sheet_records(self._sheet, columns), self._tokenizer, **keys)

    def _ready(self, chat: Chat, flags: Columns, append: Append) -> tuple[list[Arrays], ColumnUse]:
        sheet, option, kept = self._sheet, self._option, self._kept
        for key in ("template", "template_args", "template_drops"):
            if getattr(option, key):
                raise ConfigError(f"dataset.{key} has no effect on ready input_ids.\nRemove it.")
        ready = ready_rows(
            sheet, kept["train_on"], kept["max_length"], bool(option.pack), kept["drop"]
        )
        append("breaks", ready.breaks)
        chat.corrected |= ready.corrected
        used = [sheet.find("dataset.path", "input_ids"), *ready.marks]
        target = next((name for name in used if name == sheet.get("labels")), used[0])
        use = sheet_use(sheet, flags, [name for name in used if name != target], [target])
        return [chat.screened(sheet_records(sheet, flags), ready.block)], use
