"""The field `text` with `tags`, for token classification. A word's first token gets its class."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np

from datamod.aliases import Cell, Sample, State
from datamod.collate.padding_values import IGNORED
from datamod.config.schema.files.texts import TextKeys
from datamod.datasets.cache import Entry
from datamod.datasets.fields.base import FieldContext
from datamod.datasets.fields.text import Observed, TextField
from datamod.datasets.fields.tokens.ids import is_list, row_of
from datamod.datasets.fields.traits import Panels, Piece
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d++|null|None"""
_LIST = re.compile(rf"\s*\[(?:\s*+(?:{_ITEM}),?)*+\s*\]\s*")  # as JSON, Python or NumPy write one
_NUMBER = re.compile(r"\d{1,9}")
_NO_TAG = re.compile(r"|-\d+")
_MOST_CLASSES = 100_000


class TaggedField(TextField):
    """A text field over lists of words. `parse` adds `words`, their count in each row.

    For each word, `starts` has the index of its first token in the row, and `tags` the index of its
    tag in the metadata's list. Either is -1 if the word has no token or no tag.
    """

    target_classes: list[Cell]

    def __init__(self, options: TextKeys, context: FieldContext) -> None:
        super().__init__(options, context)
        own = (context.saved or {}).get("classes") or context.run.classes
        self.target_classes = own or self._classes()
        unknown = [tag for tag in self._scan.meta["tags"] if self._numbers([tag])[0] == IGNORED]
        if unknown and not context.run.predicts:
            raise ConfigError(
                f"The column {self.targets[0]} has the tag {unknown[0]}, which is none of the "
                f"classes.\n{suggest(unknown[0], list(map(str, self.target_classes)))}"
            )

    def _further_columns(self) -> list[str]:
        """The column of tags, which rows to predict on may lack."""
        names, wish = self.rows.names, self.options.tags
        if self.context.saved is None or names.get(wish):
            self.targets = [names.find(self.context.key("tags"), wish)]
        return list(self.targets)

    def parse(self, cells: Sheet) -> Entry:
        cells.require_in_all_parts(self.columns[0])
        sentences = [[word or "" for word in row or ()] for row in _lists(cells, self.columns[0])]
        counts = np.fromiter(map(len, sentences), np.int64, len(sentences))
        arrays = self._encoded(sentences, 8 * counts) | {"words": counts}
        tags, names = self._tags(cells, counts) if self.targets else ([], None)
        found = sorted(tag for tag in set(tags) if not _NO_TAG.fullmatch(tag))
        if self.targets:
            places = {tag: place for place, tag in enumerate(found)}
            arrays["tags"] = np.array([places.get(tag, -1) for tag in tags], np.int32)
            is_trained = (arrays["tags"] >= 0) & (arrays["starts"] >= 0)
            rows = np.arange(len(counts))
            arrays["untrained"] = np.setdiff1d(rows, rows.repeat(counts)[is_trained])
        if names and all(map(_NUMBER.fullmatch, found)):
            if beyond := [tag for tag in found if int(tag) >= len(names)]:
                raise ConfigError(
                    f"{cells.where(row_of(tags.index(beyond[0]), counts))} has the tag "
                    f"{beyond[0]}, but {self.targets[0]} names only {len(names)} classes.\n"
                    "Save it with all their names."
                )
            found = [names[int(tag)] for tag in found]
        empty = int(np.sum(counts == 0))
        return Entry(
            arrays, {"empty": empty, "missing": empty, "tags": found, "names": names or []}
        )

    def fit(self, observed: Sequence[Observed]) -> State:
        return super().fit(observed) | {"classes": self.target_classes}

    def word_starts(self) -> Iterator[np.ndarray]:
        """For each row, the place of each word's first token, or -1 if it has none."""
        for _, _, parsed in self.rows.parsed(self):
            yield from np.split(parsed.arrays["starts"], np.cumsum(parsed.arrays["words"])[:-1])

    def show(self, row: int, sample: Mapping[str, Sample], state: State) -> Panels:
        if not self.targets:
            return {}
        ids, labels = sample[self.name].tolist(), np.asarray(sample["labels"])
        starts = np.flatnonzero(labels != IGNORED).tolist()
        end = len(ids) - len(self._tokenizer.added_tokens()[-1])
        words = [
            Piece(self._tokenizer.decode(ids[a:b]).strip(), str(state["classes"][labels[a]]), True)
            for a, b in pairwise([*starts, end])
        ]
        return {f"{self.columns[0]}, with {self.targets[0]}": words}

    def _tags(self, cells: Sheet, counts: Indices) -> tuple[list[str], list[str] | None]:
        """Each word's tag as it is written, and the file's names for numeric tags, if any."""
        (name,) = self.targets
        rows = _lists(cells, name)
        for number, (row, count) in enumerate(zip(rows, counts.tolist())):
            if row is None:
                rows[number] = [None] * count
            elif len(row) != count:
                raise ConfigError(
                    f"{cells.where(number)}: there are {count:,} words in {self.columns[0]}, but "
                    f"{len(row):,} tags in {name}.\nGive one for each word."
                )
        return [(tag or "").strip() for tag in chain(*filter(None, rows))], cells.tag_names(name)

    def _classes(self) -> list[Cell]:
        """The names that the files give, numbers from 0, or else the tags in sorted order."""
        tags, names = self._scan.meta["tags"], self._scan.meta["names"]
        if not tags:
            raise ConfigError(
                f"The column {self.targets[0]} has no tag in any row.\n"
                f"Choose another {self.context.key('tags')}."
            )
        if names or not all(map(_NUMBER.fullmatch, tags)):
            return list(names or sorted(tags))
        if (highest := max(map(int, tags))) >= _MOST_CLASSES:
            raise ConfigError(
                f"The column {self.targets[0]} has the tag {highest}, but there may be only "
                f"{_MOST_CLASSES:,} classes.\nNumber them from 0, or give their names."
            )
        return list(range(highest + 1))

    def _numbers(self, tags: list[str]) -> np.ndarray:
        """Each tag's class, or IGNORED. A number that names no class is a class index."""
        known = {str(place): place for place in range(len(self.target_classes))}
        known |= {str(name): place for place, name in enumerate(self.target_classes)}
        return np.array([known.get(tag, IGNORED) for tag in tags], np.int64)

    def _labels(self, parsed: Entry) -> np.ndarray:
        lengths, starts = parsed.arrays["lengths"], parsed.arrays["starts"]
        numbers = self._numbers([*parsed.meta["tags"], ""])[parsed.arrays["tags"]]
        places = starts + (lengths.cumsum() - lengths).repeat(parsed.arrays["words"])
        labels = np.full(lengths.sum(), IGNORED, np.int64)
        labels[places[starts >= 0]] = numbers[starts >= 0]
        return labels


def _lists(cells: Sheet, name: str) -> list[list[str | None] | None]:
    """A column's lists, with their items as text. A text cell may spell out a list."""
    if cells.holds_lists(name) and is_list((lists := cells.raw(name)).type):
        rows = lists.to_pylist()
    else:
        rows = [text and _items(text) for text in cells.text(name).to_pylist()]
    for number, row in enumerate(rows):
        if row and not all(type(item) is str for item in row):
            if any(isinstance(item, list | dict | bytes) for item in row):
                raise ConfigError(
                    f"{cells.where(number)}: {name} holds {str(row)[:60]}.\n"
                    "Give a flat list, with a text or a number for each word."
                )
            rows[number] = [_as_text(item) for item in row]
    return rows


def _as_text(item: Cell) -> str | None:
    if item is None or item != item:  # pandas stores integers with missing values as floats
        return None
    return str(int(item) if isinstance(item, float) and item.is_integer() else item)


def _items(text: str) -> list[Cell]:
    if not _LIST.fullmatch(text):
        return text.split()
    try:
        return list(json.loads(text))
    except ValueError:
        try:
            return [ast.literal_eval(item) for item in re.findall(_ITEM, text)]
        except (ValueError, SyntaxError):
            return text.split()
