"""Picks the image or text field by which rows are compared in the search for near duplicates.

Reading the field needs no split and no fitted state.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datamod.aliases import Sample
from datamod.datasets.cache import Entry
from datamod.datasets.composed import ComposedReader
from datamod.datasets.fields.array import ArrayField
from datamod.datasets.fields.chat.field import ChatField
from datamod.datasets.fields.chat.screen import cells_of
from datamod.datasets.fields.decoded import attempt
from datamod.datasets.fields.image import ImageField
from datamod.datasets.fields.text import TextField
from datamod.datasets.images.decoding import grey_square
from datamod.datasets.reader import DatasetReader
from datamod.datasets.ready.scan import FieldScanner, named_values
from datamod.datasets.samples import samples_of
from datamod.datasets.similar.images import SIDE, as_image, cluster_images, thumbnail
from datamod.datasets.similar.search import Clusters
from datamod.datasets.similar.texts import cluster_texts, joined, word_runs
from datamod.datasets.tables import Sheet
from datamod.datasets.texts.corpus import CorpusReader
from datamod.errors import ConfigError
from datamod.indices import spread
from datamod.sources.ragged import Ragged

_THUMBNAIL = np.dtype((np.uint16, (SIDE, SIDE)))
_TEXT_NAMES = ("text", "messages", "input_ids", "tokens")
_BATCH_ROWS = 1024  # rows that are converted to Python objects at a time
_TITLE = "Looking for near copies"


class RandomSamples(ConfigError):
    """A dataset augments its own samples, which hides copies."""


class Input(NamedTuple):
    name: str  # of the field
    is_image: bool
    read: Callable[[], Any]  # all rows' thumbnails, or their `word_runs`


def find_clusters(inputs: Sequence[Input]) -> Clusters:
    """The clusters among the rows of some datasets, end to end. All have images, or all texts."""
    if inputs[0].is_image:
        return cluster_images(np.concatenate([each.read() for each in inputs]))
    return cluster_texts(joined(each.read() for each in inputs))


def input_of(
    reader: DatasetReader, samples: FieldScanner | None, scanner: Callable[[Any], FieldScanner]
) -> Input | None:
    """The first image, text or chat field that is no target. `samples` may not be known yet."""
    if isinstance(reader, CorpusReader):
        return Input("text", False, lambda: word_runs(reader.documents()))
    if not isinstance(reader, ComposedReader):
        if samples is None and type(reader).fit is DatasetReader.fit:
            samples = scanner(reader.dataset({}))
        return None if samples is None else _in_samples(samples)
    for name, field in reader.opened.items():
        if isinstance(field, ImageField):
            return Input(name, True, partial(_of_files, field))
        if isinstance(field, ChatField):
            return Input(name, False, partial(_of_cells, field, field.spoken_columns))
        if field.options.is_target:
            continue
        if isinstance(field, TextField):
            texts = field.columns[: len(field.wanted())]
            return Input(name, False, partial(_of_cells, field, texts))
        is_array = isinstance(field, ArrayField) and reader.rows.is_held
        if is_array and (found := _in_samples(scanner(samples_of(field.values({}))))):
            return found
    return None


def _of_files(field: ImageField) -> np.ndarray:
    def of_row(row: int) -> np.ndarray:
        return thumbnail(attempt(lambda row: grey_square(field.media[row], 2 * SIDE), row))

    def read() -> np.ndarray:
        return np.fromiter(field.read_all(of_row, range(field.rows.size), _TITLE), _THUMBNAIL)

    return field.remember_array("thumbnails", read)


class _Runs:
    """A parser that gives the `word_runs` of some columns."""

    identity = 1

    def __init__(self, columns: list[str]) -> None:
        self.columns = columns

    def parse(self, cells: Sheet) -> Entry:
        table = pa.table({name: cells_of(cells, name) for name in self.columns})
        batches = table.to_batches(_BATCH_ROWS)
        runs = word_runs(row for each in batches for row in zip(*each.to_pydict().values()))
        return Entry({"values": runs.values, "lengths": runs.lengths}, {})


def _of_cells(field: Any, columns: list[str]) -> Ragged:
    blocks = field.rows.parsed(_Runs(columns))
    return joined(Ragged.from_flat(**block.parsed.arrays) for block in blocks)


def _in_samples(samples: FieldScanner) -> Input | None:
    for name, value in samples.sample.items():
        is_image = as_image(value) is not None
        is_text = name in _TEXT_NAMES or (isinstance(value, str) and len(value.split()) > 3)
        if name != samples.label and (is_image or is_text):
            return Input(name, is_image, partial(_of_samples, samples, name, is_image))
    return None


def _of_samples(samples: FieldScanner, name: str, is_image: bool) -> Any:
    def read(rows: list[int]) -> Any:
        found = samples.measured(partial(_reduced, name, is_image), _TITLE, rows)
        if is_image:
            blank = thumbnail(None)
            return np.fromiter((found.get(row, blank) for row in rows), _THUMBNAIL)
        return word_runs([found.get(row) for row in rows])

    probed = spread(len(samples.dataset), 8)
    if not all(map(np.array_equal, read(probed), [*read(probed[::-1])][::-1])):
        raise RandomSamples(
            "A row's sample differs from read to read, so its near copies cannot be found.\n"
            "Move the dataset's augmentation to transform.train."
        )
    return read(list(range(len(samples.dataset))))


def _reduced(name: str, is_image: bool, sample: Sample) -> Sample:
    value = named_values(sample).get(name)
    return thumbnail(as_image(value)) if is_image else value
