"""`DatasetReader`, the contract between any kind of dataset and the pipeline.

Users add a reader with `datamod.register`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from datamod.aliases import Cell
from datamod.datasets.file_labels import Labels, MultiLabelInfo
from datamod.datasets.identity import checksums
from datamod.epoch.margins import Timeline
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices
from datamod.sources.ragged import Ragged
from datamod.transforms.aspects import Aspects

Fitted = dict[str, Any]  # what `fit` learnt; JSON values only, because checkpoints store it
RowPlace = dict[str, Any]  # how the user finds a row, such as by its file and line
SEVERAL = "several_labels"  # the key in `Fitted` for a label's `MultiLabelInfo`


@dataclass(frozen=True)
class ReadContext:
    """What a reader is told about the rest of the run.

    Attributes:
        fitted: what `fit` returned, if a checkpoint has it. The files may then lack the label.
        classes: the classes of that checkpoint, or of all the parts of a mixture.
        skips: whether loader.on_error is "skip".
        resizes: whether the transform brings images to one size.
        resamples: whether the transform starts with a datamod resize, which takes any layout.
        reserved: columns that decide the split or weigh the rows, and so are no inputs.
        predicts: whether the files are read only for a checkpoint's predictions.
        consulted: other columns that the split, a sampler or a filter will ask for.
        resized_side: the side that the transform's first step resizes to; 0 if it does not.
        by_field: the resizing of fields with a transform of their own. "*" is for all others.
        aspects: set if images are batched by their aspect ratio.
        detail_pixels: how many pixels an image needs so that the first step enlarges no crop.
    """

    fitted: Fitted | None = None
    classes: list[Cell] | None = None
    skips: bool = False
    resizes: bool = False
    resamples: bool = False
    reserved: tuple[str | int, ...] = ()
    predicts: bool = False
    consulted: tuple[str | int, ...] = ()
    resized_side: int = 0
    by_field: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    aspects: Aspects | None = None
    detail_pixels: float = 0

    def of_field(self, name: str) -> "ReadContext":
        """This context, with the resizing that the transform of the field `name` does."""
        return replace(self, **self.by_field.get(name, self.by_field.get("*", {})))

    @property
    def several(self) -> MultiLabelInfo | None:
        """The checkpoint's description of its label, if that has several values in each row."""
        return MultiLabelInfo(**kept) if (kept := (self.fitted or {}).get(SEVERAL)) else None

    def class_count(self, given: int | None) -> int | None:
        """The `given` dataset.num_classes, or 0 if the checkpoint was trained on quantities."""
        return 0 if self.fitted is not None and self.classes is None else given

    def labels(self, column: ArrayLike, num_classes: int | None = None) -> Labels:
        """A reader's `labels`: classes (numbered as in the checkpoint, if any) or quantities.

        Args:
            column: a value for each row. A row with None or NaN has no label, and is in no split.
            num_classes: dataset.num_classes. 0 means quantities, and None decides by the values.
        """
        values = np.asarray(column)
        absent = np.zeros(len(values), bool)
        if values.dtype == object:  # the values that are there decide the type
            absent = np.array([value is None for value in values], bool)
            present = np.array(values[~absent].tolist())
            values = np.zeros(len(values), present.dtype)
            values[~absent] = present
        return Labels.of(values, self.class_count(num_classes), self.classes, absent)

    @contextmanager
    def reading_labels(self, notes: list[str]) -> Iterator[None]:
        """Wraps the reading of labels. When only predicting, a ConfigError becomes a note."""
        try:
            yield
        except ConfigError as error:
            if not self.predicts:
                raise
            notes.append(f"The labels are not used. {str(error).splitlines()[0]}")


class Kind:
    """The kinds of field that change what the pipeline does. Any other word only describes one."""

    # As the first input, these choose the default model.
    IMAGE: Final = "image"
    AUDIO: Final = "audio"
    TOKENS: Final = "tokens"
    TABLE: Final = "table"
    SERIES: Final = "series"
    # Transforms move these with the image, and the last two are batched as lists.
    MASK: Final = "mask"  # [H, W]
    BOXES: Final = "boxes"  # [N, 4]
    PER_BOX: Final = "per_box"  # [N]; a value is dropped when its box is
    # These have a value for each token.
    NEXT_TOKENS: Final = "next_tokens"  # as the target, it makes the model a language model
    TOKEN_LABELS: Final = "token_labels"  # padded with the spec's `pad`, not with collate.value
    TOKEN_MASK: Final = "token_mask"  # likewise
    PACKED_POSITIONS: Final = "packed_positions"  # marks packed rows, which have their own collate
    RAW: Final = "raw"  # cells as they are, batched as a list
    CHAT_IMAGES: Final = "chat_images"  # a list of images, for the input's `processor`


class FieldSpec(NamedTuple):
    """What one field of the samples is.

    Attributes:
        role: a model is given the first "input", and learns the first "target".
        kind: one of `Kind`, or any other word.
        shape: one sample's shape, with None for an axis that varies; None if undeclared.
            A first axis that varies is padded, and so is any other that alone varies.
        pad: the padding value. None if any value could be real data, so a padding mask is needed.
            For a "mask" it is the value of pixels that have no class.
        codes: the vocabulary size, or the number of codes of each categorical column.
        over: the image that a "mask" lies over; None for the first.
        processor: private. For a chat's token ids, turns the images into the model's arguments.
    """

    role: Literal["input", "target", "other"]
    kind: str = "array"
    shape: tuple[int | None, ...] | None = None
    pad: float | None = 0
    codes: tuple[int, ...] = ()
    over: str | None = None
    processor: Any = None

    @property
    def has_one_size(self) -> bool:
        """Whether `shape` is declared, and no axis of it varies."""
        return self.shape is not None and None not in self.shape

    @property
    def padded_axis(self) -> int | None:
        """The axis that varies and is padded: 0, or else counted from the end. None if none is."""
        if self.shape and not self.shape[0]:
            return 0
        if self.shape and self.shape.count(None) == 1:
            return self.shape.index(None) - len(self.shape)
        return None


class DatasetReader:
    """The base class of whatever reads one kind of dataset.

    It works in steps, because fitting must wait for the split:

        reader = MyReader(options, context)   # finds the rows, their labels and their columns
        fitted = reader.fit(training_rows)    # skipped if a checkpoint gave `context.fitted`
        dataset = reader.dataset(fitted)

    A reader must set `size` and `files`, and define `dataset` and `fields`. Rows keep the numbers
    that they have in the files, even if some have no label.

    Args:
        options: the dataset's keys, as an instance of the options class that was registered.
        context: what the reader needs to know about the rest of the run.

    Attributes:
        size: the number of rows, or None for a stream.
        files: all files that it reads, so that a change of the data is noticed.
        labels: the result of `context.labels`. The target field must hold its `values`.
        columns: named columns with a value for each row, for keys such as split.by.
        parts: the rows of train, val and test, if the files come in those.
        dropped: rows that are in no split. A note should say why.
        notes: what the user should know about how the files were read.
    """

    size: int | None
    files: Sequence[str | Path] = ()
    labels: Labels | None = None
    target_classes: list[Cell] | None = None  # class names, if a row has many, as a mask has
    columns: Mapping[str, ArrayLike] = {}
    parts: Parts | None = None
    dropped: Sequence[int] | Indices = ()
    sets: Mapping[str, range] = {}  # the rows of each set that is scored apart, such as "val/web"
    timeline: Timeline | None = None  # if rows overlap in time, so that splits need a margin
    notes: Sequence[str] = ()
    settled: tuple[str, ...] = ()  # dataset keys that, like label, must match the checkpoint's
    version: int = 1  # raise it when the same files give other samples, to renew their cache
    uses_cache = False  # it obeys dataset.cache itself; otherwise the pipeline caches its samples
    reads_urls = False  # it opens URLs itself; otherwise it is given local copies
    guesses_classes = True  # it guesses whether integer labels are classes, so the user gets a note
    corrected = False  # release 0.1 misread these files, so its checkpoints restart their epoch

    def __init__(self, options: Any, context: ReadContext) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define __init__(options, context).")

    def fit(self, train: Indices) -> Fitted:
        """Returns what it learns from the rows `train`, such as a scaling, as JSON values."""
        return {}

    def dataset(self, fitted: Fitted) -> Any:
        """The samples, given what `fit` returned.

        That is a map-style dataset of `size` dicts, or a stream, or a dict of either by part. A
        sample must not be random: that is for transforms. A `sources.ArrayDataset` is fastest.
        """
        raise NotImplementedError(f"{type(self).__name__} must define dataset(fitted).")

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        """A spec for each field of the samples. Those that are left out have the role "other"."""
        raise NotImplementedError(f"{type(self).__name__} must define fields(fitted).")

    def regrouped(self, fitted: Fitted, rows: Parts) -> "DatasetReader | None":
        """A reader of new rows that are made from each split's `rows`, for the loaders to draw.

        Its `parts` give each new row's split. None leaves the rows as they are.
        """
        return None

    @property
    def learns_inputs(self) -> bool:
        """Whether `fit` decides how inputs are encoded, so a model needs the state it trained
        on."""
        return type(self).fit is not DatasetReader.fit

    def fingerprint(self) -> Iterable[bytes]:
        """Bytes that tell this data from other data, and are the same for a copy of it."""
        return checksums(self.files)

    # For a reader that reads its columns only when they are asked for.

    column_names: Sequence[str] = ()

    def column(self, key: str, name: str) -> np.ndarray:
        """The column `name` as numbers, text or datetime64. Errors name the setting `key`.

        Missing values are NaN, NaT or None.
        """
        if name not in self.columns:
            known = [*self.columns, *self.column_names]
            raise ConfigError(f"{key}={name} is not a column.\n{suggest(name, known)}")
        return np.asarray(self.columns[name])

    def release(self) -> None:
        """Frees whatever was read only for `column` or `readable`."""

    # Optional members, for `datamod inspect` and `datamod predict`.

    def readable(self, row: int) -> dict[str, str]:
        """A row as the user knows it: its text, its cells or its file's name."""
        return {}

    def places(self) -> dict[str, Sequence[Cell]]:
        """Columns by which the user finds each row in the files."""
        return {}

    def places_of(self, rows: Indices) -> list[RowPlace]:
        """The `places` of some rows, with their file. Override it if there are too many to list."""
        columns = self.places() or {"index": range(self.size or 0)}
        is_one_file = len(self.files) == 1 and "path" not in columns
        file = {"file": Path(self.files[0]).name} if is_one_file else {}
        return [file | {name: each[row] for name, each in columns.items()} for row in rows.tolist()]

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        """A dict for each column: `name`, `kind`, `missing`, `unseen` by part, and `fitted`."""
        return []

    truncation: Mapping[str, int] | None = None  # what a limit on the tokens in a row has cut

    def decode(self, ids: list[int]) -> str | None:
        """The text of some token ids, with its special tokens."""
        return None

    def row_files(self) -> Sequence[str] | None:
        """Each row's own file, if it has one. Duplicates are then found without decoding."""
        return None

    cuts_files = False  # a row is a part of its file, which other rows may share

    def raw_inputs(self) -> np.ndarray | Ragged | None:
        """Each row's input before it is encoded, if encoding can make different inputs equal."""
        return None

    def require_every_row(self) -> None:
        """Raises if any row was dropped as unreadable, since prediction needs them all."""
