"""What a model needs to know about the data."""

from dataclasses import dataclass, field
from typing import Any

import torch

from datamod.errors import ConfigError

Shape = tuple[int | None, ...]


@dataclass
class FieldInfo:
    """One field of a dataset of files."""

    kind: str  # such as "image", "tokens", "table" or "label"
    role: str  # "input", "target" or "other"
    shape: Shape | None  # of one training sample; None if it has parts, as a table's features do
    vocab_size: int | None = None
    pad_id: int | None = None
    categories: tuple[int, ...] = ()
    num_classes: int | None = None


@dataclass
class Info:
    """Fields go by their keys, or in a tuple by their positions: "0", "1", ..."""

    sizes: dict[str, int | None]  # rows in train, val and test; None for a stream of unknown length
    shapes: dict[str, Shape]  # of one training sample; None for an axis that varies
    input: str | None
    label: str | None
    classes: list[Any] | None  # their names, or else their labels
    labels: list[Any] | None  # what each class is in the samples
    # The rest is known for built-in datasets only.
    kind: str | None = None  # such as "image", "segmentation", "audio", "text" or "table"
    categories: tuple[int, ...] = ()  # the number of codes in each categorical column
    vocab_size: int | None = None
    pad_id: int | None = None  # what texts are padded with
    version: int = field(default=1, repr=False)  # checkpoints may hold it, under this module's name
    ignore_index: int | None = None  # what a mask holds where a pixel has no class
    multilabel: bool = False  # the label has a 0 or 1 for each of `classes`
    targets: list[str] | None = None  # the names of the label's quantities, if it has several
    # Each field by its name, where `input`, `kind` and `vocab_size` describe only the first input.
    fields: dict[str, FieldInfo] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, each in (self.fields or {}).items():
            if isinstance(each, dict):  # as `asdict` has left it in a checkpoint
                self.fields[name] = FieldInfo(**each)  # type: ignore[index]

    @property
    def num_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def input_shape(self) -> Shape | None:
        return self.shapes.get(self.input) if self.input is not None else None

    @property
    def has_pairs(self) -> bool:
        """Whether a sample is a chosen and a rejected answer."""
        return {"chosen_labels", "rejected_labels"} <= self.shapes.keys()

    def refuse_pairs(self, learner: str) -> None:
        if self.has_pairs:
            raise ConfigError(
                f"The samples are preference pairs, and {learner} does not compare answers.\n"
                "Use TRL's DPOTrainer with TrainerMixin, or your own LightningModule. To train on "
                "the chosen answers alone, set dataset.completion to their column, or "
                "dataset.messages if it has whole conversations."
            )


torch.serialization.add_safe_globals([Info, FieldInfo])  # models' hyperparameters hold them
