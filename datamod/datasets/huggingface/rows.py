"""The rows of a Hugging Face dataset as samples, read a batch at a time."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image
from torch.utils.data import Dataset

from datamod.datasets.fields.ids import is_list
from datamod.datasets.huggingface.tokens import LossMasks
from datamod.datasets.images.decoding import BadImage, decode, open_image
from datamod.datasets.images.depth import ValueRange
from datamod.sources.mapped import WatchedFile
from datamod.sources.ragged import Ragged, row_number

GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")


class ArrowRows(Dataset[dict[str, Any]]):
    """`images` maps each image column to its channels. `labels` has the label's field, if any."""

    def __init__(
        self,
        rows: Any,
        numbers: list[str],
        images: dict[str, int],
        labels: dict[str, np.ndarray],
        files: list[WatchedFile],
    ) -> None:
        self._files = files
        self._count, self._channels, self._labels = len(rows), images, labels
        self._numbers = rows.select_columns(numbers).with_format("numpy") if numbers else None
        self._images = rows.select_columns(list(images)).with_format("arrow") if images else None
        self.size: tuple[int, int] | None = None
        self.may_lose_colour = False
        self.value_range: ValueRange | None = None
        self.loss: LossMasks | None = None
        self.lengths: np.ndarray | None = None  # of the tokens; spares batch samplers a scan

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if not (rows := [row_number(index, self._count) for index in indices]):
            return []
        for file in self._files:
            file.check()
        columns: dict[str, Any] = {}
        if self._images is not None:
            for name, cells in self._images[rows].to_pydict().items():
                columns[name] = [self._pixels(name, *each) for each in zip(rows, cells)]
        if self._numbers is not None:
            for name, values in self._numbers[rows].items():
                columns[name] = [np.array(value)[()] for value in values]  # each owns its memory
        for name, values in self._labels.items():
            columns[name] = values[rows]
        samples = [dict(zip(columns, sample)) for sample in zip(*columns.values())]
        if self.loss is not None:
            return [sample | {"labels": self.loss.labels(sample)} for sample in samples]
        return samples

    def _pixels(self, name: str, row: int, cell: Any) -> torch.Tensor:
        file, channels = ImageCell(name, row, cell), self._channels[name]
        if file.header()[0] not in GREY_MODES and channels == 1 and not self.may_lose_colour:
            raise BadImage(
                f"The image {file} is in colour, unlike the others that were looked at.\n"
                "Set dataset.channels=3, or dataset.channels=1 to make it grey."
            )
        return torch.from_numpy(decode(file, channels, self.size, value_range=self.value_range))


def in_memory(column: pa.ChunkedArray) -> np.ndarray | Ragged | None:
    """Numbers or flat lists of them, in the dtypes that `ArrowRows` gives; otherwise None."""
    values = pc.list_flatten(column) if is_list(column.type) else column
    if not pa.types.is_primitive(values.type):
        return None
    array = values.to_numpy()
    array = array.astype(
        {"i": np.int64, "u": np.int64, "f": np.float32}.get(array.dtype.kind, bool)
    )
    if values is column:
        return array
    return Ragged.from_flat(array, pc.list_value_length(column).to_numpy())


class ImageCell(io.BytesIO):
    """An image's bytes, which messages call by their column and row."""

    def __init__(self, name: str, row: int, cell: Any) -> None:
        self._place = f"in row {row} of the column {name}"
        try:
            if cell is None:
                raise OSError("there is none")
            if (content := cell["bytes"]) is None:
                with open(cell["path"] or "", "rb") as file:
                    content = file.read()
        except OSError as error:
            raise self._unreadable(error) from None
        super().__init__(content)

    def __str__(self) -> str:
        return self._place

    def header(self) -> tuple[str, tuple[int, int]]:
        """Its mode and its size."""
        try:
            with open_image(self) as image:
                return image.mode, image.size
        except Image.UnidentifiedImageError:
            raise self._unreadable("it is damaged, or no image") from None
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, cause: object) -> BadImage:
        return BadImage(
            f"Cannot read the image {self}: {cause}.\nReplace or remove it. In training, but "
            "not in prediction, loader.on_error=skip leaves such rows out."
        )
