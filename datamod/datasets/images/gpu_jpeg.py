"""The experiment `gpu_jpeg`: workers only read the files, and torchvision decodes a whole batch."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import ExifTags

from datamod.config.parse import Settings
from datamod.datasets.fields.image import Images
from datamod.datasets.images.decoding import MAX_PIXELS, open_image
from datamod.datasets.samples import Lazy, Samples
from datamod.engine.device.copy import resolve_device
from datamod.errors import import_extra
from datamod.indices import Indices
from datamod.sources import PackedList
from datamod.sources.views import split_view

_START, _END = b"\xff\xd8", b"\xff\xd9"


def decoded_on(
    device: Any, settings: Settings, dataset: Any, rows: Indices | None, each: Any, rest: Any
) -> tuple[Any, Any] | None:
    """A view and its batch transform, if nothing but our own recipe would see the images.

    `each` and `rest` are the recipe's steps for a sample and for a batch.
    """
    recipe = settings.transform
    is_ours = recipe.name == "imagenet" and recipe.train is None and settings.collate.name == "auto"
    if not (is_ours and type(dataset) is Samples and each and rest and not recipe.fields):
        return None
    images = dataset.columns.get("image")
    is_alone = sum(isinstance(column, Lazy) for column in dataset.columns.values()) == 1
    if not (is_alone and isinstance(images, Images) and isinstance(images.media, PackedList)):
        return None
    # A damaged file fails its whole batch there, so it could not be skipped.
    if settings.loader.on_error == "skip" or images.shape != (3, None, None) or images.form.shapes:
        return None
    encoded = Samples(dataset.columns | {"image": EncodedFiles(images)})
    place = str(resolve_device(device) or "cpu")
    return split_view(encoded, rows, None), DecodeBatch(place, each, rest)


class EncodedFiles(Lazy):
    """Bytes for each image: an ordinary JPEG's own, or any other file's pixels as .npy."""

    def __init__(self, images: Images) -> None:
        self._images, self.least_seconds = images, images.least_seconds

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, row: int) -> bytes:
        if (raw := _ordinary_jpeg(str(self._images.media[row]))) is None:
            np.save(file := io.BytesIO(), np.ascontiguousarray(self._images[row]))
            return file.getvalue()
        return raw


def _ordinary_jpeg(path: str) -> bytes | None:
    """None leaves the file to the usual decoder, which also names any fault."""
    with suppress(Exception), open(path, "rb") as file, open_image(file) as image:
        is_plain = image.format == "JPEG" and image.mode == "RGB"
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if is_plain and is_upright and image.width * image.height <= MAX_PIXELS:
            file.seek(0)
            return raw if (raw := file.read()).endswith(_END) else None
    return None


class DecodeBatch:
    """Decodes a batch of `EncodedFiles` on `device`, brings each image to size, and goes on."""

    def __init__(self, device: str, each: Callable[[Any], Any], rest: Callable[[Any], Any]) -> None:
        self._device, self._each, self._rest = device, each, rest

    def __call__(self, batch: dict[str, Any]) -> Any:
        codecs = import_extra("torchvision.io", "The experiment gpu_jpeg")
        jpegs = [_as_tensor(raw) for raw in batch["image"] if raw.startswith(_START)]
        mode = codecs.ImageReadMode.RGB
        decoded = iter(codecs.decode_jpeg(jpegs, mode, self._device) if jpegs else ())
        images = [
            next(decoded) if raw.startswith(_START) else self._loaded(raw) for raw in batch["image"]
        ]
        sized = [self._each({"image": image})["image"] for image in images]
        return self._rest(batch | {"image": torch.stack(sized)})

    def _loaded(self, raw: bytes) -> torch.Tensor:
        return torch.from_numpy(np.load(io.BytesIO(raw))).to(self._device)


def _as_tensor(raw: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)
