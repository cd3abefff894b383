"""What a model needs to know about the data: the `info` of a DataModule or a DataPipeline."""

from dataclasses import dataclass, field

import torch

from datamod.aliases import Cell
from datamod.errors import ConfigError

Shape = tuple[int | None, ...]


@dataclass
class FieldInfo:
    """One field of a dataset of files.

    Attributes:
        kind: Such as "image", "tokens", "table" or "label".
        role: "input", "target" or "other".
        shape: Its shape in one training sample; None if it has subfields, like a table's features.
        vocab_size: The number of token ids.
        pad_id: What the field is padded with.
        categories: The number of codes in each categorical column.
        num_classes: The number of a label's classes.
    """

    kind: str
    role: str
    shape: Shape | None
    vocab_size: int | None = None
    pad_id: int | None = None
    categories: tuple[int, ...] = ()
    num_classes: int | None = None


@dataclass
class Info:
    """What a model needs to know about the data.

    Fields go by their keys, or in a tuple by their positions: "0", "1" and so on. From `kind` on,
    the attributes are known only for the datasets that datamod reads.

    Attributes:
        sizes: The rows in train, val and test; None for a stream of unknown length.
        shapes: Each field's shape in one training sample, with None for an axis that varies.
        input: The field that the model gets.
        label: The field that the model learns to predict.
        classes: The classes' names, or else their labels; None for regression.
        labels: The value that stands for each class in the samples.
        kind: Such as "image", "segmentation", "audio", "text" or "table".
        categories: The number of codes in each categorical column.
        vocab_size: The number of token ids in the first input.
        pad_id: The token id that pads the first input.
        ignore_index: The mask value of pixels that have no class.
        multilabel: Whether the label has a 0 or 1 for each of `classes`.
        targets: The names of the regression targets, if there are several.
        fields: Each field by its name, for a model with several inputs.
    """

    sizes: dict[str, int | None]
    shapes: dict[str, Shape]
    input: str | None
    label: str | None
    classes: list[Cell] | None
    labels: list[Cell] | None
    kind: str | None = None
    categories: tuple[int, ...] = ()
    vocab_size: int | None = None
    pad_id: int | None = None
    version: int = field(default=1, repr=False)  # checkpoints may pickle this class by path
    ignore_index: int | None = None
    multilabel: bool = False
    targets: list[str] | None = None
    fields: dict[str, FieldInfo] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        fields = self.fields or {}
        for name, each in fields.items():
            if isinstance(each, dict):  # as `asdict` has left it in a checkpoint
                fields[name] = FieldInfo(**each)

    @property
    def num_classes(self) -> int | None:
        """The number of classes; None for regression."""
        return None if self.classes is None else len(self.classes)

    @property
    def input_shape(self) -> Shape | None:
        """The shape of one sample's input."""
        return self.shapes.get(self.input) if self.input is not None else None

    @property
    def has_pairs(self) -> bool:
        """Whether a sample is a chosen and a rejected answer."""
        return {"chosen_labels", "rejected_labels"} <= self.shapes.keys()

    def refuse_pairs(self, learner: str) -> None:
        """Raises a ConfigError if the samples are pairs, which `learner` cannot train on."""
        if self.has_pairs:
            raise ConfigError(
                f"The samples are preference pairs, and {learner} does not compare answers.\n"
                "Use TRL's DPOTrainer with TrainerMixin, or your own LightningModule. To train on "
                "the chosen answers alone, set dataset.completion to their column, or "
                "dataset.messages if it has whole conversations."
            )


torch.serialization.add_safe_globals([Info, FieldInfo])  # saved hyperparameters hold these
