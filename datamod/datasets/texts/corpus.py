"""Documents for a language model, tokenised into the cache and packed or cut into windows."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from datamod.aliases import Cell
from datamod.config.schema.files.tables import TabularOptions
from datamod.config.schema.files.texts import TextOptions
from datamod.datasets.cache import Build, Draft, Entry, cached, fill_in_order
from datamod.datasets.column_names import Names, is_part_column, parts_are_corrected
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.fields.tokens import ids
from datamod.datasets.fields.tokens.ready import Tokens
from datamod.datasets.fields.tokens.tokenising import are_filled, text_runs, tokenised
from datamod.datasets.fields.tokens.tokenizer import TextTokenizer, portable
from datamod.datasets.identity import whole_checksums
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.regrouping.packs import pack
from datamod.datasets.regrouping.windows import cut_windows
from datamod.datasets.tables.io.files import left_out_notes, search_root
from datamod.datasets.tables.io.origins import Origins, short_names, sort_into_parts
from datamod.datasets.tables.io.partitions import partition_names
from datamod.datasets.tables.io.raw_sheet import abridged
from datamod.datasets.texts.documents import DocumentRun, Documents
from datamod.datasets.texts.reading import text_files
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.ragged import Ragged

LAYOUT = 3  # the version of the cached tokens; part of their cache key
_NOT_FOR_READING = ("path", "cache", "fitted", "label", "categorical")


class CorpusReader(DatasetReader):
    """Tokenises documents into the cache, and cuts them into windows or packs after the split.

    Its rows are the documents, so that no document is on both sides of a split.
    """

    size: int
    uses_cache = True
    learns_inputs = False
    settled = ("vocab_size",)

    def __init__(self, option: TextOptions, context: ReadContext) -> None:
        self._option, self._context, fitted = option, context, context.fitted or {}
        self._window = None if option.pack else option.window or fitted.get("window")
        self._field = "tokens" if self._window else "input_ids"
        self.notes: list[str] = left_out_notes(option.path)
        self._file_parts = sort_into_parts(files := text_files(option.path), self.notes)
        self.files = list(self._file_parts)
        self._tokenizer_name = option.tokenizer or fitted.get("tokenizer")
        self._end_token = option.end_token or fitted.get("end_token")
        tokenizer = end_id = None
        if self._tokenizer_name:
            tokenizer = TextTokenizer(self._tokenizer_name, None)
            tokenizer.require_as_trained(fitted)
            end_id = tokenizer.end_id(self._end_token)
        settings = self._settings(tokenizer, end_id)
        entry = self._cached("corpus", settings, partial(self._tokenise, tokenizer, end_id))
        self._meta = meta = entry.meta
        self._tokens = Ragged.from_flat(entry.arrays["ids"], np.asarray(entry.arrays["lengths"]))
        counted = zip(
            short_names(list(self._file_parts)), self._file_parts.values(), meta["counts"]
        )
        self._breaks = entry.arrays.get("breaks")
        self.corrected = meta["corrected"] or parts_are_corrected(short_names(files))
        self._origins = Origins(entry.arrays["rows"], list(counted), self._row_parts(settings))
        self.size, self.parts = len(self._tokens), self._origins.parts()
        self.column_names = list(dict.fromkeys([*meta["names"], "file", "length"]))
        self.notes += meta["notes"]
        if tokenizer:
            self._facts = tokenizer.facts | {"end_id": end_id}
        else:
            size = fitted.get("vocab_size", option.vocab_size)
            self._facts = ids.id_facts(meta["lowest"], meta["highest"], size)
            ids.require_within(meta["highest"], self._facts["vocab_size"], bool(fitted))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_decoder"}

    def fit(self, train: Indices) -> Fitted:
        return self._facts | {
            "form": "documents" if self._tokenizer_name else "id_documents",
            "text": self._meta["text"],
            "tokenizer": portable(self._tokenizer_name),
            "end_token": self._end_token,
            "window": self._window,
        }

    def dataset(self, fitted: Fitted) -> ArrayDataset:
        return ArrayDataset(**{self._field: self._tokens})

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        spec = FieldSpec("input", "tokens", pad=fitted["pad_id"], codes=(fitted["vocab_size"],))
        return {self._field: spec}

    def regrouped(self, fitted: Fitted, rows: Parts) -> DatasetReader | None:
        if self._option.pack:
            spec, option = self.fields(fitted)[self._field], self._option
            return pack(self.dataset(fitted), spec, rows, option, self._where, self._breaks)
        if not self._window:
            return None
        return cut_windows(self._tokens, fitted["vocab_size"], rows, self._window)

    def fingerprint(self) -> Iterator[bytes]:
        return whole_checksums(self.files, caches=True)

    def column_use(self, fitted: Fitted) -> ColumnUse:
        return ColumnUse.of(self._meta["names"], [self._meta["text"], *self._meta["marks"]], [])

    def column(self, key: str, name: str) -> np.ndarray:
        found = Names(self.column_names).find(key, name)
        if found in self._meta["names"]:
            return self._documents().sheet_of(found).column(key, found)
        if found == "length":
            return self._tokens.lengths
        return np.array(list(map(str, self._file_parts)), object).repeat(self._meta["counts"])

    def documents(self) -> Iterator[Cell]:
        """Each row's text, or its stored token ids. The files are read again."""
        for run, _, _ in self._documents():
            if isinstance(run, Tokens):
                yield from np.split(run.ids, run.lengths.cumsum())[:-1]
            else:
                yield from run.to_pylist()

    def readable(self, row: int) -> dict[str, str]:
        file = int(np.searchsorted(np.cumsum(self._meta["counts"]), row, "right"))
        return {"file": self._origins.files[file][0], "file_row": str(self._origins.rows[row])}

    def places(self) -> dict[str, Sequence[Cell]]:
        return self._origins.places()

    def decode(self, ids: list[int]) -> str | None:
        return self._decoder.decode(ids) if self._tokenizer_name else None

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        known = f"{fitted['vocab_size']:,} token ids, from {fitted['tokenizer'] or 'the file'}"
        line = {"name": self._meta["text"], "kind": "text", "missing": self._meta["empty"]}
        return [line | {"unseen": {}, "fitted": known}]

    @cached_property
    def _decoder(self) -> TextTokenizer:
        return TextTokenizer(self._tokenizer_name or "", None)

    def _cached(self, kind: str, settings: dict[str, object], build: Build) -> Entry:
        nbytes = sum(file.stat().st_size for file in self._file_parts)
        path = self._option.path or ""
        return cached(kind, path, self.files, settings, build, nbytes=nbytes, is_optional=False)

    def _row_parts(self, settings: dict[str, object]) -> np.ndarray | None:
        """Each row's split, if a column gives them. It is cached apart from the tokens."""
        names, context = Names(self._meta["names"]), self._context
        found = list(filter(is_part_column, names.names))
        if not found or context.predicts or set(found) & set(map(names.get, context.reserved)):
            return None

        def build(draft: Draft) -> dict[str, object]:
            for sheet in map(self._documents().sheet_of, found):
                if (parts := sheet.origins().row_parts) is not None:
                    draft.save("parts", parts)
                    return {"column": sheet.part_column, "corrected": sheet.corrected}
            return {"corrected": False}

        entry = self._cached("parts", settings, build)
        if entry.meta["corrected"]:
            self.corrected = True
            column = entry.meta["column"]
            self.notes.append(f"The column {column} says which rows are train, val and test.")
        return entry.arrays.get("parts")

    def _where(self, row: int) -> str:
        return "file {file}, file row {file_row}".format_map(self.readable(row))

    def _documents(self) -> Documents:
        return Documents(self._file_parts, self._option, self._context, bool(self._tokenizer_name))

    def _settings(self, tokenizer: TextTokenizer | None, end_id: int | None) -> dict[str, object]:
        """The cache key of the tokens.

        It lacks the window or pack size, so one entry serves all.
        """
        reading = [key.name for key in fields(TabularOptions) if key.name not in _NOT_FOR_READING]
        return {key: getattr(self._option, key) for key in [*reading, "text", "document"]} | {
            "layout": LAYOUT,
            "partitions": partition_names(list(self._file_parts), search_root(self._option.path)),
            "tokenizer": tokenizer and tokenizer.digest,
            "end_id": end_id,
            "ignores_labels": tokenizer is None and self._option.label == "none",
            "restored": self._context.fitted and self._context.fitted["text"],
        }

    def _tokenise(
        self, tokenizer: TextTokenizer | None, end_id: int | None, draft: Draft
    ) -> dict[str, object]:
        documents, total = self._documents(), sum(Path(f).stat().st_size for f in self.files)
        found: dict[str, Any] = {"lowest": 1, "highest": 0, "empty": 0, "corrected": False}
        if tokenizer is None:
            fill_in_order(draft, dict, _ready_arrays(documents, found), "Reading ids", total)
        else:

            def work(run: DocumentRun) -> dict[str, np.ndarray]:
                codes, lengths = tokenised(tokenizer, run.documents, end_id)
                return {"ids": codes, "lengths": lengths, "rows": run.rows}

            with tokenizer.on_our_threads():
                fill_in_order(draft, work, _short_runs(documents, found), "Tokenising", total)
        count, empty = documents.counts.total(), found["empty"]
        if empty == count:
            raise ConfigError(
                f"{self._option.path} has no text.\nCheck dataset.path, and dataset.text."
            )
        notes = abridged(list(dict.fromkeys(documents.notes)))
        return found | {
            "text": documents.text,
            "corrected": found["corrected"] or documents.corrected,
            "marks": list(documents.marks),
            "names": list(documents.names),
            "counts": [documents.counts[file] for file in self._file_parts],
            "notes": notes + ([f"{empty:,} of {count:,} texts are empty."] if empty else []),
        }


def _short_runs(documents: Documents, found: dict[str, Any]) -> Iterator[tuple[DocumentRun, float]]:
    """Yields texts in runs for the tokenizer, and counts the `empty` ones in `found`."""
    for texts, rows, progress in documents:
        found["empty"] += int(np.sum(~are_filled(texts)))
        for run, share in text_runs(texts):
            yield DocumentRun(texts[run], rows[run], 0), progress * share


def _ready_arrays(
    documents: Documents, found: dict[str, Any]
) -> Iterator[tuple[dict[str, np.ndarray], float]]:
    """Yields the cache's arrays for stored token ids, and updates the statistics in `found`."""
    before = 0
    for tokens, rows, progress in documents:
        found["lowest"] = int(tokens.ids.min(initial=found["lowest"]))
        found["highest"] = int(tokens.ids.max(initial=found["highest"]))
        found["empty"] += int(np.sum(tokens.lengths == 0))
        found["corrected"] |= tokens.is_changed
        arrays = {"ids": tokens.ids, "lengths": tokens.lengths, "rows": rows}
        yield arrays | {"breaks": before + tokens.breaks}, progress
        before += len(tokens.ids)
