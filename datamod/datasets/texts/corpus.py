"""Documents for a language model, tokenised into the cache and regrouped after the split."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.config.schema.tables import TabularOptions
from datamod.datasets.cache import Draft, cached, fill_in_order
from datamod.datasets.column_names import Names
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.regrouping.windows import cut_windows
from datamod.datasets.tables.io.files import left_out_notes, search_root
from datamod.datasets.tables.io.lakes.partitions import partition_names
from datamod.datasets.tables.io.origins import Origins, short_names, sort_into_parts
from datamod.datasets.tables.io.sheet import abridged
from datamod.datasets.texts import ids
from datamod.datasets.texts.documents import DocumentRun, Documents
from datamod.datasets.texts.pretrained import Pretrained, checked_tokenizer, portable
from datamod.datasets.texts.reading import are_filled, text_files
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import ArrayDataset
from datamod.sources.ragged import Ragged

if TYPE_CHECKING:
    from datamod.config.schema.texts import TextOptions

LAYOUT = 1
_CHUNK_BYTES = 1 << 17  # a tokenizer needs about 50 times as much for it
_NOT_FOR_READING = ("path", "cache", "fitted", "label", "categorical")


class CorpusReader(DatasetReader):
    """Its rows are the documents, so that no document is on both sides of a split."""

    size: int
    uses_cache = True
    learns_inputs = False
    settled = ("vocab_size",)

    def __init__(self, option: "TextOptions", context: ReadContext) -> None:
        self._option, self._context, fitted = option, context, context.fitted or {}
        self._window = None if option.pack else option.window or fitted.get("window")
        self._field = "tokens" if self._window else "input_ids"
        self.notes = left_out_notes(option.path)
        self._homes = sort_into_parts(text_files(option.path), self.notes)
        self.files = list(self._homes)
        self._tokenizer_name = option.tokenizer or fitted.get("tokenizer")
        self._end_token = option.end_token or fitted.get("end_token")
        tokenizer = checked_tokenizer(self._tokenizer_name, None, fitted)
        end_id = tokenizer.end_id(self._end_token) if tokenizer else None
        entry = cached(
            "corpus",
            option.path or "",
            self.files,
            self._settings(tokenizer, end_id),
            partial(self._tokenise, tokenizer, end_id),
            nbytes=sum(file.stat().st_size for file in self._homes),
            is_optional=False,
        )
        self._meta = meta = entry.meta
        self._tokens = Ragged.from_flat(entry.arrays["ids"], np.asarray(entry.arrays["lengths"]))
        counted = zip(short_names(list(self._homes)), self._homes.values(), meta["counts"])
        self._origins = Origins(entry.arrays["rows"], list(counted))
        self.size, self.parts = len(self._tokens), self._origins.parts()
        self.column_names = list(dict.fromkeys([*meta["names"], "file", "length"]))
        self.notes += meta["notes"]
        if tokenizer:
            self._facts = tokenizer.facts | {"end_id": end_id}
        else:
            size = fitted.get("vocab_size", option.vocab_size)
            self._facts = ids.id_facts(meta["lowest"], meta["highest"], size)
            ids.require_within(meta["highest"], self._facts["vocab_size"], bool(fitted))

    def __getstate__(self) -> dict[str, Any]:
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
        return {self._field: ids.token_field(fitted)}

    def regrouped(self, fitted: Fitted, rows: Parts) -> DatasetReader | None:
        if not self._window:
            return None
        return cut_windows(self._tokens, fitted["vocab_size"], rows, self._window)

    def column(self, key: str, name: str) -> np.ndarray:
        found = Names(self.column_names).find(key, name)
        if found in self._meta["names"]:
            return self._documents().column(key, found)
        if found == "length":
            return self._tokens.lengths
        return np.array(list(map(str, self._homes)), object).repeat(self._meta["counts"])

    def readable(self, row: int) -> dict[str, str]:
        file = int(np.searchsorted(np.cumsum(self._meta["counts"]), row, "right"))
        return {"file": self._origins.files[file][0], "file_row": str(self._origins.rows[row])}

    def places(self) -> dict[str, Sequence[Any]]:
        return self._origins.places()

    def decode(self, ids: list[int]) -> str | None:
        return self._decoder.decode(ids) if self._tokenizer_name else None

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        known = f"{fitted['vocab_size']:,} token ids, from {fitted['tokenizer'] or 'the file'}"
        line = {"name": self._meta["text"], "kind": "text", "missing": self._meta["empty"]}
        return [line | {"unseen": {}, "fitted": known}]

    @cached_property
    def _decoder(self) -> Pretrained:
        return Pretrained(self._tokenizer_name or "", None)

    def _documents(self) -> Documents:
        return Documents(list(self._homes), self._option, self._context, bool(self._tokenizer_name))

    def _settings(self, tokenizer: Pretrained | None, end_id: int | None) -> dict[str, Any]:
        """Not the size of a window or pack, so that one entry serves them all."""
        reading = [key.name for key in fields(TabularOptions) if key.name not in _NOT_FOR_READING]
        return {key: getattr(self._option, key) for key in [*reading, "text", "document"]} | {
            "layout": LAYOUT,
            "partitions": partition_names(list(self._homes), search_root(self._option.path)),
            "tokenizer": tokenizer and tokenizer.digest,
            "end_id": end_id,
            "ignores_labels": tokenizer is None and self._option.label == "none",
            "restored": self._context.fitted and self._context.fitted["text"],
        }

    def _tokenise(
        self, tokenizer: Pretrained | None, end_id: int | None, draft: Draft
    ) -> dict[str, Any]:
        documents, total = self._documents(), sum(Path(f).stat().st_size for f in self.files)
        extremes, empties = [1, 0], []

        def work(run: DocumentRun) -> dict[str, np.ndarray]:
            if tokenizer is not None:
                codes, lengths = with_ends(tokenizer, run.documents, end_id or 0)
            else:
                codes, lengths = ids.flat_ids("", run.documents, str)
            return {"ids": codes, "lengths": lengths, "rows": run.rows}

        def chunks() -> Iterator[tuple[DocumentRun, float]]:
            for run in documents:
                if tokenizer is None:
                    codes = run.documents.flatten().to_numpy()
                    extremes[:] = codes.min(initial=extremes[0]), codes.max(initial=extremes[1])
                    empties.append(int(np.sum(_sizes(run.documents) == 0)))
                else:
                    empties.append(int(np.sum(~are_filled(run.documents))))
                yield from _chunks(run)

        with tokenizer.on_our_threads() if tokenizer else nullcontext():
            fill_in_order(draft, work, chunks(), "Tokenising", total)
        count, empty = documents.counts.total(), sum(empties)
        if empty == count:
            raise ConfigError(
                f"{self._option.path} has no text.\nCheck dataset.path, and dataset.text."
            )
        notes = abridged(list(dict.fromkeys(documents.notes)))
        return {
            "text": documents.text,
            "names": list(documents.names),
            "counts": [documents.counts[file] for file in self._homes],
            "lowest": int(extremes[0]),
            "highest": int(extremes[1]),
            "empty": empty,
            "notes": notes + ([f"{empty:,} of {count:,} texts are empty."] if empty else []),
        }


def _sizes(documents: pa.Array) -> Indices:
    measure = pc.list_value_length if ids.is_list(documents.type) else pc.binary_length
    return measure(documents).fill_null(0).to_numpy()  # type: ignore[no-any-return]


def _chunks(run: DocumentRun) -> Iterator[tuple[DocumentRun, float]]:
    if not len(run.rows):
        return
    ends = np.r_[0, np.cumsum(_sizes(run.documents) + 16)]
    cuts = np.searchsorted(ends, np.arange(0, ends[-1], _CHUNK_BYTES)).tolist()
    for start, stop in pairwise(sorted({*cuts, len(run.rows)})):
        share = run.progress * (ends[stop] - ends[start]) / ends[-1]
        yield DocumentRun(run.documents[start:stop], run.rows[start:stop], share), share


def with_ends(tokenizer: Pretrained, texts: pa.Array, end_id: int) -> tuple[np.ndarray, Indices]:
    """Each text ends in one end token, be it the tokenizer's own. A blank one has no tokens."""
    is_filled, lengths = are_filled(texts), np.zeros(len(texts), np.int64)
    codes, lengths[is_filled] = tokenizer.encode_run(texts.filter(is_filled))
    ends, is_open = lengths.cumsum(), lengths > 0
    is_open[is_open] = codes[ends[is_open] - 1] != end_id
    return np.insert(codes, ends[is_open], end_id), lengths + is_open
