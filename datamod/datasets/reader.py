"""The contract by which every dataset comes in. `datamod.register` adds one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import numpy as np

from datamod.datasets.file_labels import Labels, MultiLabelInfo
from datamod.datasets.identity import checksums
from datamod.epoch.margins import Timeline
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices
from datamod.transforms.aspects import Aspects

Fitted = dict[str, Any]  # JSON values only, as it goes into checkpoints
RowPlace = dict[str, Any]  # how the user finds a row, such as by its file and line
SEVERAL = "several_labels"  # the key in it that the pipeline adds for such labels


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
    consulted: tuple[str | int, ...] = ()  # other columns that the split or a sampler will ask for
    resized_side: int = 0  # the side that the transform's first step resizes to; 0 if it does not
    # `resizes`, `resamples` and the two sizes of fields that have a transform of their own; under
    # "*", those of all other fields.
    by_field: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    aspects: Aspects | None = None  # images are batched by their proportions
    detail_pixels: float = 0  # that an image needs for that first step to enlarge no crop

    def of_field(self, name: str) -> "ReadContext":
        """With what the transform of that field does."""
        return replace(self, **self.by_field.get(name, self.by_field.get("*", {})))

    @property
    def several(self) -> MultiLabelInfo | None:
        """What the checkpoint's labels are, if a row has several."""
        return MultiLabelInfo(**kept) if (kept := (self.fitted or {}).get(SEVERAL)) else None

    def class_count(self, given: int | None) -> int | None:
        """dataset.num_classes, or 0 if the checkpoint was trained on quantities."""
        return 0 if self.fitted is not None and self.classes is None else given

    def labels(self, column: Any, num_classes: int | None = None) -> Labels:
        """Classes or quantities from a value for each row, numbered as in any checkpoint.

        A row whose value is None or NaN has no label, and is in no split.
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
        """Predictions need no labels, so for them a fault in the labels only ends the block."""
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
    PER_BOX: Final = "per_box"  # [N]; a box that is dropped takes its value along
    # These have a value for each token.
    NEXT_TOKENS: Final = "next_tokens"  # as the target, it makes the model a language model
    TOKEN_LABELS: Final = "token_labels"  # padded with its own value, whatever collate.value is
    TOKEN_MASK: Final = "token_mask"  # likewise
    PACKED_POSITIONS: Final = "packed_positions"  # the rows are packs, which have their own collate
    RAW: Final = "raw"  # cells as they are, batched as a list
    CHAT_IMAGES: Final = "chat_images"  # a list of them, for the input's `processor`


class FieldSpec(NamedTuple):
    """What one field of the samples is.

    Attributes:
        role: a model is given the first "input", and learns the first "target".
        kind: one of `Kind`, or any other word.
        shape: of one sample, with None for an axis that varies; None if that is not declared.
            A first axis that varies is padded, and so is any other that alone varies.
        pad: what it is padded with. None if no value is free for that, which asks for a mask.
            For a "mask" it is the value of pixels that have no class.
        codes: how many there are of its token ids, or of the codes of each categorical column.
        over: the image that a "mask" lies over; None for the first.
        processor: of a chat's ids, what turns its images into the model's arguments. It is private.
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
        """0, or counted from the end, so that it holds if a transform adds an axis in front."""
        if self.shape and not self.shape[0]:
            return 0
        if self.shape and self.shape.count(None) == 1:
            return self.shape.index(None) - len(self.shape)
        return None


class DatasetReader:
    """Reads one kind of dataset. It works in steps, because what is fitted must await the split:

        reader = MyReader(options, context)   find the rows; the split can use labels and columns
        fitted = reader.fit(training_rows)    left out if a checkpoint has given `context.fitted`
        dataset = reader.dataset(fitted)

    A reader must set `size` and `files`, and define `dataset` and `fields`. Rows keep the numbers
    that they have in the files, also where some have no label.
    """

    size: int | None  # the number of rows; None for a stream
    files: Sequence[str | Path] = ()  # all that it reads, by which a change of the data is noticed
    labels: Labels | None = None  # from `context.labels`; the target field must hold its `values`
    target_classes: list[Any] | None = None  # their names, if a row has many, as a mask has
    columns: Mapping[str, Any] = {}  # a value for each row, for keys such as split.by
    parts: Parts | None = None  # the rows of train, val and test, if the files come in those
    dropped: Sequence[int] | Indices = ()  # rows that are in no split; a note should say why
    sets: Mapping[str, range] = {}  # the rows of each set that is scored apart, such as "val/web"
    timeline: Timeline | None = None  # if rows overlap in time, so that splits need a margin
    notes: Sequence[str] = ()  # what the user should know about how the files were read
    settled: tuple[str, ...] = ()  # keys beside the label's that must stay as in a checkpoint
    version: int = 1  # raise it when the same files give other samples, to renew their cache
    uses_cache = False  # it obeys dataset.cache itself; otherwise its samples are cached for it
    reads_urls = False  # otherwise it is given a copy in the cache of what a URL names
    guesses_classes = True  # whole numbers might be classes or quantities
    corrected = False  # release 0.1 made other rows, labels, splits or packs from these very files

    def __init__(self, options: Any, context: ReadContext) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define __init__(options, context).")

    def fit(self, train: Indices) -> Fitted:
        """Whatever is learnt from the training rows, such as a scaling. Checkpoints keep it."""
        return {}

    def dataset(self, fitted: Fitted) -> Any:
        """A map-style dataset of `size` dicts, or a stream; or a dict of either by part.

        A sample must not be random: that is for transforms. A `sources.ArrayDataset` is fastest.
        """
        raise NotImplementedError(f"{type(self).__name__} must define dataset(fitted).")

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        """The samples' fields by name. Those that are left out have the role "other"."""
        raise NotImplementedError(f"{type(self).__name__} must define fields(fitted).")

    def regrouped(self, fitted: Fitted, rows: Parts) -> "DatasetReader | None":
        """A reader of new rows that are made from each split's `rows`, for the loaders to draw.

        Its `parts` say which split each belongs to. None leaves the rows as they are.
        """
        return None

    @property
    def learns_inputs(self) -> bool:
        """Whether `fit` decides how the inputs are encoded, so that a model needs its own."""
        return type(self).fit is not DatasetReader.fit

    def fingerprint(self) -> Iterable[bytes]:
        """Enough to tell these rows from others, and the same for a copy on any machine."""
        return checksums(self.files)

    # For a reader that reads its columns only when they are asked for.

    column_names: Sequence[str] = ()

    def column(self, key: str, name: str) -> np.ndarray:
        """Numbers, text or datetime64 for the setting `key`. Gaps are NaN, NaT or None."""
        if name not in self.columns:
            known = [*self.columns, *self.column_names]
            raise ConfigError(f"{key}={name} is not a column.\n{suggest(name, known)}")
        return np.asarray(self.columns[name])

    def release(self) -> None:
        """Let go of what was read for `column` or `readable` alone."""

    # For `datamod inspect` and `datamod predict`, which also work without them.

    def readable(self, row: int) -> dict[str, str]:
        """A row as the user knows it: its text, its cells or its file's name."""
        return {}

    def places(self) -> dict[str, Sequence[Any]]:
        """Columns by which the user finds each row in the files."""
        return {}

    def places_of(self, rows: Indices) -> list[RowPlace]:
        """The `places` of some rows, with their file. Override it if there are too many to list."""
        columns = self.places() or {"index": range(self.size or 0)}
        is_one_file = len(self.files) == 1 and "path" not in columns
        file = {"file": Path(self.files[0]).name} if is_one_file else {}
        return [file | {name: each[row] for name, each in columns.items()} for row in rows.tolist()]

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        """For each column: `name`, `kind`, `missing`, `unseen` by part, and `fitted` in words."""
        return []

    truncation: Mapping[str, int] | None = None  # what a limit on the tokens in a row has cut

    def decode(self, ids: list[int]) -> str | None:
        """The text of some token ids, with its special tokens."""
        return None

    def row_files(self) -> Sequence[str] | None:
        """Each row's own file, if it has one. Copies are then found without decoding them."""
        return None

    cuts_files = False  # a row is a part of its file, which other rows may share

    def raw_inputs(self) -> Any:
        """Each row's input as an array or `Ragged`, if what is fitted makes unequal ones equal."""
        return None

    def require_every_row(self) -> None:
        """Raises if a row that no split has could not be read, as prediction takes them all."""


def input_and_label(name: str, spec: FieldSpec, label: str | None) -> dict[str, FieldSpec]:
    """The fields of most datasets."""
    return {name: spec} if label is None else {name: spec, label: FieldSpec("target", "label")}
