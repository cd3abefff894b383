"""The JPEG rows."""

import atexit
import os
import shutil
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from suite.workloads import limits
from suite.workloads.generated import write_photos
from suite.workloads.limits import CACHED_SIDE, MEAN, SIDE, STD
from suite.workloads.workload import Workload

_IMAGES, _FEWEST = 512, 128


def workload(photos: str, scale: float, cache: bool) -> Workload:
    folder = _selection(photos, max(_FEWEST, round(_IMAGES * scale)))
    variants = _torchvision_datasets(folder)
    dataset = variants["v2, decode_image"]
    kilobytes = np.mean([os.path.getsize(path) for path, _ in dataset.samples]) / 1e3
    notes = [f"The files have {kilobytes:.0f} kB on average."]
    if cache:
        notes.append(
            f"Ours crops from a copy of the whole image (with a shorter side of {CACHED_SIDE} "
            "where sizes differ), and torch from the original. No peer has such a cache; the jpeg "
            "row has their figures."
        )
    else:
        notes.append("datamod.DataLoader is given torchvision's dataset here, as a drop-in.")
    title = f"{len(dataset):,} JPEGs to normalised {SIDE}² crops, batch 64, two workers"
    source = {"name": "image_folder", "path": folder, "cache": cache}
    return Workload(
        f"{title}, with dataset.cache" if cache else title,
        dataset,
        batch_size=64,
        workers=2,
        goal=20 if cache else 1.5,
        limit=partial(limits.crop_decoded if cache else limits.decode, dataset.samples),
        torch_workers=(2,),
        variants=variants,
        module={"dataset": source, "transform": "imagenet"},
        is_random=True,
        has_peers=not cache,
        trial=4,
        rounds=3,
        notes=notes,
    )


def camera(photos: str, count: int, cache: bool) -> Workload:
    folder = _selection(photos, count)
    dataset = _torchvision_datasets(folder)["v2, decode_image"]
    source = {"name": "image_folder", "path": folder, "cache": cache}
    return Workload(
        f"{count:,} camera JPEGs to normalised {SIDE}² crops, no workers",
        dataset,
        batch_size=64,
        workers=0,
        goal=50 if cache else 2.5,
        limit=partial(limits.crop_decoded if cache else limits.decode_for_crop, dataset.samples),
        module={"dataset": source, "transform": "imagenet"},
    )


def generate(folder: str, scale: float) -> None:
    write_photos(folder, max(_FEWEST, round(_IMAGES * scale)))


def _selection(photos: str, count: int) -> str:
    """A folder of `count` of the JPEGs, which repeats them if there are fewer."""
    files = sorted(p for p in Path(photos).glob("*/**/*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise SystemExit(f"--photos {photos} has no JPEGs in class folders.")
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    for number, row in enumerate(islice(cycle(np.random.default_rng(0).permutation(files)), count)):
        target = Path(folder, row.relative_to(photos).parts[0], f"{number}.jpg")
        target.parent.mkdir(exist_ok=True)
        target.symlink_to(row.resolve())
    return folder


def _torchvision_datasets(folder: str) -> dict[str, Any]:
    def crop(library: Any) -> list[Any]:
        return [library.RandomResizedCrop(SIDE), library.RandomHorizontalFlip()]

    old = [*crop(transforms), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    new = [*crop(v2), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return {
        "v1": ImageFolder(folder, transforms.Compose(old)),
        "v2": ImageFolder(folder, v2.Compose([v2.PILToTensor(), *new])),
        "v2, decode_image": ImageFolder(
            folder, v2.Compose(new), loader=partial(decode_image, mode="RGB")
        ),
    }
