"""The loaders that are timed, and the steps that take their batches."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch.utils import data

import datamod
from suite.on_gpu.setting import Setting

TrainingStep = Callable[[torch.Tensor, torch.Tensor], Any]
_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class ReadyImages(data.Dataset):
    def __init__(self, setting: Setting) -> None:
        self.rows, self.images = setting.epoch_rows, torch.randn(64, 3, setting.side, setting.side)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return self.images[row % 64].clone(), row


class Augmented(data.Dataset):
    def __init__(self, rows: Any, transform: Any) -> None:
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        sample = self.rows[row]
        return self.transform(torch.tensor(sample["image"])), int(sample["label"])


def small_arrays(setting: Setting) -> data.TensorDataset:
    rows = setting.sized(60_032, 640)
    images = torch.randint(256, (rows, 28, 28), dtype=torch.uint8)
    return data.TensorDataset(images, torch.arange(rows))


def by_torch(setting: Setting, size: int, make: Callable[[Setting], Any], workers: int) -> Any:
    return _loader(data.DataLoader, make(setting), size, workers, pin_memory=not setting.is_smoke)


def by_datamod(
    setting: Setting, size: int, make: Callable[[Setting], Any], workers: int, way: str
) -> Any:
    ways = {
        "pin_memory": {"pin_memory": not setting.is_smoke},
        "device": {"device": setting.device},
        "resident": {"device": setting.device, "resident": True},
    }
    return _loader(datamod.DataLoader, make(setting), size, workers, seed=0, **ways[way])


def _loader(kind: type, dataset: Any, size: int, workers: int, **more: Any) -> Any:
    more |= {"num_workers": workers, "persistent_workers": workers > 0}
    return kind(dataset, size, shuffle="sampler" not in more, **more)


def one_batch(setting: Setting, size: int, place: str) -> Iterable[Any]:
    """The same batch for ever, from pinned memory or on the device."""
    batch = [torch.randn(size, 3, setting.side, setting.side), torch.zeros(size, dtype=torch.long)]
    if not setting.is_smoke:
        batch = [field.pin_memory() if place == "pinned" else field.cuda() for field in batch]
    return repeat(batch)


def photos_by_datamod(setting: Setting, size: int, *overrides: str) -> Any:
    return setting.photo_pipeline(f"loader.batch_size={size}", *overrides).loader("train")


def photos_by_torch(
    setting: Setting, size: int, workers: int, as_bytes: bool, cached: bool = False
) -> Any:
    """With `as_bytes` it hands over uint8, which is normalised on the device."""
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(setting.side), v2.RandomHorizontalFlip()]
    if not as_bytes:
        steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(_MEAN, _STD)]
    if cached:
        rows = setting.photo_pipeline("dataset.cache=true").factory().data.dataset
        dataset: Any = Augmented(rows, v2.Compose(steps))
    else:
        decode = partial(io.decode_image, mode="RGB")
        dataset = datasets.ImageFolder(setting.photos, v2.Compose(steps), loader=decode)
    sampler = data.RandomSampler(dataset, True, setting.epoch_rows)
    pins = not setting.is_smoke
    loader = _loader(data.DataLoader, dataset, size, workers, sampler=sampler, pin_memory=pins)
    return _normalised(loader, setting.device) if as_bytes else loader


def _normalised(loader: Any, device: str) -> Iterator[Any]:
    mean, std = torch.tensor([_MEAN, _STD], device=device)[..., None, None]
    factor, offset = 1 / (255 * std), -mean / std
    while True:
        for images, labels in loader:
            yield torch.addcmul(offset, images.to(device, non_blocking=True), factor), labels


def idle_step(setting: Setting) -> TrainingStep:
    """Long enough for any loader to have the next batch ready."""
    return lambda images, labels: time.sleep(setting.sized(0.025, 0.001))


def resnet_step(setting: Setting) -> TrainingStep:
    from torchvision.models import resnet18

    torch.backends.cudnn.benchmark = True
    network = resnet18().to(setting.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0.001, fused=True)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast(setting.device, torch.bfloat16, enabled=not setting.is_smoke):
            scores = network(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
