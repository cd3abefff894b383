"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando Research), from their IDX files."""

import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamod.aliases import Cell
from datamod.config.schema.files.arrays import MnistOptions
from datamod.datasets.cache import arrays_of, cache_folder
from datamod.datasets.file_labels import Labels
from datamod.datasets.identity import buffer_checksums
from datamod.datasets.mnist.download import DownloadError, download
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables.io.content import read_bytes
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_SIDE, _CLASSES = 28, 10
_REPLACE = "Replace it, or delete it to have it downloaded."


class Edition(NamedTuple):
    folder: str  # torchvision's name for it
    url: str
    checksums: tuple[str, ...]  # the MD5s of FILES, gzipped as they are published
    classes: list[Cell]
    first_labels: list[int]  # tells the editions apart, because their file names are the same


EDITIONS = {
    "mnist": Edition(
        "MNIST",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        list(range(_CLASSES)),
        [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    ),
    "fashion_mnist": Edition(
        "FashionMNIST",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(","),
        [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
    ),
}


class MnistReader(DatasetReader):
    """Reads either edition, and downloads it if need be. Its published test rows stay apart."""

    size: int
    uses_cache = True
    guesses_classes = False
    labels: Labels

    def __init__(self, option: MnistOptions, context: ReadContext) -> None:
        if option.label not in (None, "label") or option.num_classes not in (None, _CLASSES):
            raise ConfigError(
                f"dataset={option.name} has one label, of {_CLASSES} classes.\n"
                "Remove dataset.label and dataset.num_classes."
            )
        files = _obtain(option)
        folder = files[0].parent
        read = arrays_of(option.cache, "mnist", folder, files, {"layout": 1}, lambda: _read(files))
        self._images, codes = read.arrays["image"], read.arrays["label"]
        for name, other in EDITIONS.items():
            if name != option.name and codes[:10].tolist() == other.first_labels:
                raise ConfigError(
                    f"dataset={option.name}, but the files in {folder} are {other.folder}'s.\n"
                    f"Use dataset={name}, or another dataset.path."
                )
        classes = EDITIONS[option.name].classes
        self._names = np.array(classes)[codes]
        self.columns = {"label": self._names}
        self.labels = Labels.of(self._names, known=context.classes or classes)
        self.size, rows, cut = len(codes), np.arange(len(codes)), read.meta["training_rows"]
        self.parts = {"train": rows[:cut], "val": rows[:0], "test": rows[cut:]}

    def dataset(self, fitted: Fitted) -> ArrayDataset:
        return ArrayDataset(image=self._images, label=self.labels.values)

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return {"image": FieldSpec("input", "image"), "label": FieldSpec("target", "label")}

    def fingerprint(self) -> list[bytes]:
        return list(buffer_checksums([self._images]))  # the same for gzipped files

    def readable(self, row: int) -> dict[str, str]:
        return {"label": str(self._names[row])}


def require_files(name: str, path: str) -> None:
    """Refuses a `path` that lacks any of the IDX files, where nothing may be downloaded."""
    folder = _folder_in(stored_path(path), EDITIONS[name])
    if absent := [file for file in FILES if not _find(folder, file)]:
        raise ConfigError(
            f"This run reads IDX files (dataset={name}), and dataset.path={path} lacks "
            f"{', '.join(absent)}.\nGive a folder that has them. To predict image files, train "
            "with dataset=image_folder."
        )


def _obtain(option: MnistOptions) -> list[Path]:
    """The paths of the four IDX files, of which the missing ones are downloaded."""
    edition = EDITIONS[option.name]
    root = cache_folder() / "downloads" if option.path is None else stored_path(option.path)
    if root.is_file():
        raise ConfigError(
            f"dataset.path={option.path} is a file.\nGive the folder that holds the four IDX files."
        )
    folder = _folder_in(root, edition)
    published = zip(FILES, edition.checksums)
    if absent := {f"{name}.gz": md5 for name, md5 in published if not _find(folder, name)}:
        try:
            download(option.url or edition.url, absent, folder)
        except DownloadError as error:
            raise ConfigError(
                f"dataset={option.name} is not in {root}, and the download failed: {error}.\n"
                f"Put {', '.join(absent)} into {folder}, set dataset.path to a folder that has "
                "them, or name a mirror with dataset.url."
            ) from None
    return [_find(folder, name) or folder / name for name in FILES]


def _folder_in(root: Path, edition: Edition) -> Path:
    # If no folder has any file, the first is chosen, because it keeps the two editions apart.
    folders = [root / edition.folder / "raw", root / edition.folder, root / "raw", root]
    return max(folders, key=lambda each: sum(bool(_find(each, name)) for name in FILES))


def _find(folder: Path, name: str) -> Path | None:
    spellings = (name, name.replace("-idx", ".idx"))
    paths = (folder / f"{each}{suffix}" for each in spellings for suffix in ("", ".gz"))
    return next(filter(Path.is_file, paths), None)


def _read(files: list[Path]) -> tuple[dict[str, np.ndarray], dict[str, object]]:
    images, labels = [], []
    for image_file, label_file in (files[:2], files[2:]):
        images.append(_read_idx(image_file, (_SIDE, _SIDE)))
        labels.append(_read_idx(label_file, ()))
        if len(images[-1]) != len(labels[-1]):
            raise ConfigError(
                f"{image_file} has {len(images[-1]):,} images, but {label_file} has "
                f"{len(labels[-1]):,} labels.\nUse files that belong together."
            )
        if (highest := labels[-1].max(initial=0)) >= _CLASSES:
            raise ConfigError(f"{label_file} has the label {highest}, not 0 to 9.\n{_REPLACE}")
    arrays = {"image": np.concatenate(images)[:, None], "label": np.concatenate(labels)}
    return arrays, {"training_rows": len(labels[0])}


def _read_idx(path: Path, row_shape: tuple[int, ...]) -> np.ndarray:
    try:
        content, _ = read_bytes(path)  # gzipped or not, whatever its name says
    except ConfigError as error:
        raise ConfigError(f"{error} {_REPLACE}") from None
    try:
        return _parse_idx(content, row_shape)
    except (ValueError, struct.error) as error:
        raise ConfigError(f"Cannot read {path}: {error}.\n{_REPLACE}") from None


def _parse_idx(content: bytes, row_shape: tuple[int, ...]) -> np.ndarray:
    axes = 1 + len(row_shape)
    if content[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"it is not an IDX file of {'images' if row_shape else 'labels'}")
    shape = struct.unpack_from(f">{axes}I", content, 4)
    if shape[1:] != row_shape:
        raise ValueError(f"its images are {shape[1]}×{shape[2]}, not {_SIDE}×{_SIDE}")
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * axes)
    if len(values) != math.prod(shape):
        fault = "is cut short of" if len(values) < math.prod(shape) else "has more than"
        raise ValueError(f"it {fault} the {shape[0]:,} rows that its header states")
    return values.reshape(shape)
