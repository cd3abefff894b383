"""What the factory needs from a dataset that datamod reads itself.

It is built in steps, because whatever is fitted has to wait for the split:

    source = Source(option, context)    read the files; now the split can use columns and labels
    fitted = source.fit(training_rows)  left out if a checkpoint has given `context.fitted`
    dataset = source.dataset(fitted)
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from datamod.datasets.digests import file_samples
from datamod.datasets.file_labels import Labels
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices

Fitted = dict[str, Any]  # JSON values only, as it goes into checkpoints


@dataclass(frozen=True)
class ReadContext:
    """What the rest of the run means for the dataset."""

    fitted: Fitted | None = None  # from a checkpoint; the files may then lack the label
    classes: list[Any] | None = None  # from that checkpoint
    skips: bool = False  # loader.on_error=skip
    resizes: bool = False  # the transform brings images to one size
    resamples: bool = False  # and begins with a resize of ours, which takes any memory layout
    reserved: tuple[str | int, ...] = ()  # columns that assign rows to splits or weigh them
    predicts: bool = False  # the files are read only for a checkpoint's predictions

    def class_count(self, given: int | None) -> int | None:
        """dataset.num_classes, or 0 if the checkpoint was trained on quantities."""
        return 0 if self.fitted is not None and self.classes is None else given

    @contextmanager
    def reading_labels(self, notes: list[str]) -> Iterator[None]:
        """Predictions need no labels, so for them a fault in the labels only ends the block."""
        try:
            yield
        except ConfigError as error:
            if not self.predicts:
                raise
            notes.append(f"The labels are not used. {str(error).splitlines()[0]}")


class Facts(NamedTuple):
    """What a model must know beside the samples' shapes."""

    categories: tuple[int, ...] = ()  # the number of codes in each categorical column
    vocab_size: int | None = None
    pad_id: int | None = None  # an id that no text has


class DatasetReader:
    """Rows keep the numbers that they have in the files, also where some have no label."""

    kind: Literal["image", "text", "windows", "table"] | None = None  # chooses the default model
    input: str | None = None  # the field that a model is given
    label: str | None = "label"  # the field that holds `labels`, if the samples have it
    size: int
    labels: Labels | None = None
    parts: Parts | None = None  # the train, val and test parts that the files come in
    column_names: Sequence[str] = ()
    notes: Sequence[str] = ()  # what the user should know about how the files were read
    files: Sequence[Path] = ()  # those that hold the rows
    settled: tuple[str, ...] = ()  # keys beside the label's that a checkpoint has settled
    guesses_classes = True  # whether whole numbers might be classes or quantities
    mixed_sizes = True  # whether its images may differ in size, unless they are in one array
    learns_inputs = False  # whether `fit` decides how the inputs are encoded

    def column(self, key: str, name: str) -> np.ndarray:
        """A value for each row, for the setting `key`: numbers, text or datetime64.

        Gaps are NaN, NaT, or None in an array of objects.
        """
        raise ConfigError(f"{key}={name} is not a column.\n{suggest(name, self.column_names)}")

    def fit(self, rows: Indices) -> Fitted:
        return {}

    def dataset(self, fitted: Fitted) -> Any:
        """A map-style dataset of `size` dicts."""
        raise NotImplementedError

    def facts(self, fitted: Fitted) -> Facts:
        return Facts()

    def readable(self, row: int) -> dict[str, str]:
        """A row as the user knows it: its text, its cells or its file's name."""
        return {}

    def places(self) -> dict[str, Sequence[Any]]:
        """Columns by which the user finds each row in the files."""
        return {}

    def content(self) -> Iterable[bytes]:
        """Enough to tell these inputs from others, and the same for a copy on any machine."""
        return file_samples(self.files)

    def require_every_row(self) -> None:
        """Raises if a row that no split has could not be read, as prediction takes them all."""

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        """For each column: `name`, `kind`, `missing`, `unseen` by part, and `fitted` in words."""
        return []
