"""Protocols for what only some fields offer. The reader and `inspect` check for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from datamod.aliases import Cell, Sample, State
from datamod.datasets.file_labels import Labels
from datamod.indices import Indices
from datamod.sources.ragged import Ragged


@runtime_checkable
class HasLabels(Protocol):
    """A class or a quantity for each row, by which a split stratifies and a sampler weighs."""

    labels: Labels
    guesses_classes: bool  # whole numbers might have been classes or quantities


@runtime_checkable
class HasManyClasses(Protocol):
    """A target with many classes in each row, as a mask has."""

    target_classes: list[Cell]


@runtime_checkable
class HasFiles(Protocol):
    """A field that decodes a file for each row."""

    paths: Sequence[str] | None  # None if the files lie in the cells
    cuts_files: bool  # a row is a part of its file


@runtime_checkable
class HasTokens(Protocol):
    """Token ids, which can be packed. They are the first of the field's values."""

    truncation: Mapping[str, int] | None  # what a limit on the tokens in a row has cut
    are_conversations: bool  # if so, packing does not split a long row by default
    is_marked: bool  # its values may have `labels`, and its parsed arrays `breaks` within rows

    def lengths(self) -> Indices:
        """The number of tokens in each row."""

    def decode(self, ids: list[int], state: State) -> str | None: ...


@runtime_checkable
class HasRawValues(Protocol):
    def raw_values(self) -> Ragged | None:
        """As `DatasetReader.raw_inputs`."""


class Piece(NamedTuple):
    """Some text or a picture, as a part of a sample that `inspect` shows."""

    content: str | np.ndarray  # a picture is uint8 [H, W] or [H, W, 3]
    note: str = ""  # a caption below the content, such as a word's tag
    is_trained: bool = False  # the model trains on it, so it is highlighted


Panels = dict[str, list[Piece]]  # by title; the panels are shown side by side


@runtime_checkable
class ShowsSamples(Protocol):
    """A field that `inspect` cannot show well as numbers or as the file's cells."""

    def show(self, row: int, sample: Mapping[str, Sample], state: State) -> Panels:
        """Its part of a sample, from before transforms and packing. Empty for the usual view."""
