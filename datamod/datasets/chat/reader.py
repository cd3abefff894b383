"""`dataset=chat`: `input_ids`, and `labels` that leave out all but the answers."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.config.schema.tables import TabularOptions
from datamod.datasets.cache import Draft, Entry, cached
from datamod.datasets.chat.forms import choose_columns
from datamod.datasets.chat.ready import ready_rows
from datamod.datasets.chat.tokenising import Block, Tally, blocks, written_rows
from datamod.datasets.chat.tokenizer import ChatTokenizer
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

LAYOUT = 2
_KEPT = ("tokenizer", "template", "template_args", "train_on", "max_length")  # in a checkpoint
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
        self._kept = kept
        self._tokenizer = tokenizer = (
            ChatTokenizer(kept["tokenizer"], kept["template"], kept["template_args"])
            if kept["tokenizer"]
            else None
        )
        if tokenizer:
            tokenizer.require_as_trained(fitted, "vocabulary or chat template")
        entry = self._entry()
        self._adopt(entry, self._files)
        self._arrays, self.truncation = entry.arrays, entry.meta["truncation"]
        self.dropped = np.flatnonzero(~entry.arrays["has_target"])
        self.corrected = entry.meta["corrected"]

    def column(self, key: str, name: str) -> np.ndarray:
        if name == "length" and name not in self.column_names:
            return np.asarray(self._arrays["lengths"])
        return self._sheet.column(key, name)

    def fit(self, rows: Indices) -> Fitted:
        tokenizer, kept = self._tokenizer, self._kept
        return kept | {
            "tokenizer": portable(kept["tokenizer"]),
            "template": portable(kept["template"]),
            "fingerprint": tokenizer and tokenizer.fingerprint,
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
            "train_on": self._kept["train_on"],
            "max_length": self._kept["max_length"],
            "skips": self._context.skips,
            "packs": bool(option.pack),
        }
        nbytes = sum(file.stat().st_size for file in self._files)
        return cached("chat", option.path or "", self._files, settings, build, nbytes)

    def _build(self, append: Callable[[str, np.ndarray], None]) -> dict[str, Any]:
        sheet, tally = self._sheet, Tally(self._kept["max_length"])
        notes, had_target = list(sheet.notes), []
        about: dict[str, Any] = {"corrected": False}
        for block in self._blocks(tally, notes, append, about):
            arrays = tally.arrays(block)
            had_target.append(arrays.pop("had_target"))
            for name, rows in arrays.items():
                append(name, rows)
        if self._tokenizer and tally.highest >= self._tokenizer.vocab_size:
            raise ConfigError(
                f"The data has the token id {tally.highest}, but dataset.tokenizer knows "
                f"{self._tokenizer.vocab_size} ids.\nGive the tokenizer that made the input_ids."
            )
        has_none = np.flatnonzero(~np.concatenate(had_target))
        losses = _losses(sheet, tally, np.setdiff1d(has_none, list(tally.bad)), self._kept)
        if len(has_none) + tally.counts["cut_to_no_target"] == len(sheet):
            raise ConfigError(
                f"No row of {self._option.path} has a token to train on. {' '.join(losses)}\n"
                "Mend the rows, raise dataset.max_length, or set dataset.train_on=all."
            )
        arrays, meta = sheet_contents(sheet, None, None)
        append("rows", arrays["rows"])
        truncation = self._kept["max_length"] and {
            "max_length": self._kept["max_length"],
            "rows": len(sheet),
            **tally.counts,
        }
        meta |= about
        return meta | {"notes": notes + losses, "highest": tally.highest, "truncation": truncation}

    def _blocks(
        self,
        tally: Tally,
        notes: list[str],
        append: Callable[[str, np.ndarray], None],
        about: dict[str, Any],
    ) -> Iterable[Block]:
        sheet, tokenizer, train_on = self._sheet, self._tokenizer, self._kept["train_on"]
        if (columns := choose_columns(sheet, self._option, tokenizer is not None)) is None:
            if self._option.template or self._option.template_args:
                raise ConfigError("dataset.template has no effect on ready input_ids.\nRemove it.")
            ready = ready_rows(sheet, train_on, self._kept["max_length"], bool(self._option.pack))
            append("breaks", ready.breaks)
            about["corrected"] = ready.corrected
            yield ready.block
            return
        if tokenizer is None:
            raise ConfigError(
                f"{self._option.path} holds text, so dataset=chat needs a tokenizer.\n"
                "Set dataset.tokenizer to the name or the folder of the model."
            )
        if sheet.get("input_ids"):
            notes.append("The column input_ids is not used, as dataset.tokenizer is set.")
        writer = tokenizer.writer(finds_answers=train_on != "all")
        rows = written_rows(
            sheet, columns, writer, train_on, tally.bad if self._context.skips else None
        )
        yield from blocks(rows, tokenizer.encode, tokenizer.added)
        notes += writer.notes()


def _losses(sheet: Sheet, tally: Tally, unanswered: Indices, kept: dict[str, Any]) -> list[str]:
    """A sentence for each way in which rows or tokens were left out."""
    notes, counts, of_all = [], tally.counts, f"of {len(sheet):,} rows"
    if tally.bad:
        first = next(iter(tally.bad.values()))
        notes.append(f"{len(tally.bad):,} {of_all} are malformed and dropped, such as {first}")
    if len(unanswered):
        notes.append(
            f"{len(unanswered):,} {of_all} have no answer to train on and are dropped, such as "
            f"{sheet.where(int(unanswered[0]))}."
        )
    if counts["cut_rows"]:
        notes.append(
            f"dataset.max_length={kept['max_length']} cuts {counts['cut_rows']:,} {of_all}, and "
            f"{counts['cut_targets'] / max(counts['targets'], 1):.1%} of the tokens to train on. "
            f"The longest row has {tally.longest:,} tokens."
        )
    if emptied := counts["cut_to_no_target"]:
        notes.append(f"{emptied:,} {of_all} are cut before their first answer, and are dropped.")
    return notes
