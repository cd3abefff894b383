"""Other streaming loaders on the same JPEGs, with torchvision's quickest decoding and crop."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

BATCH, SHUFFLED = 64, 1000
Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


@cache
def _steps() -> Any:
    from torchvision.transforms import v2

    crop = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    normalise = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), inplace=True)
    return v2.Compose([*crop, v2.ToDtype(torch.float32, scale=True), normalise])


def _sample(content: bytes, label: Any) -> tuple[torch.Tensor, int]:
    from torchvision.io import decode_image

    image = decode_image(torch.frombuffer(bytearray(content), dtype=torch.uint8), mode="RGB")
    return _steps()(image), int(label)


def web_dataset(urls: list[str], workers: int) -> Batches:
    import webdataset

    _steps()
    rows = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(SHUFFLED // workers)
    return DataLoader(rows.map(lambda r: _sample(r["jpg"], r["cls"])), BATCH, num_workers=workers)


def hugging_face(urls: list[str], workers: int) -> Batches:
    """From Parquet, which it streams faster than tar."""
    import datasets

    _steps()
    rows = datasets.load_dataset("parquet", data_files=urls, split="train", streaming=True)
    rows = rows.shuffle(0, buffer_size=SHUFFLED // workers)

    def collate(batch: list[dict[str, Any]]) -> Any:
        return torch.utils.data.default_collate([_sample(r["jpg"], r["label"]) for r in batch])

    return DataLoader(rows, BATCH, num_workers=workers, collate_fn=collate)


def lit_data(
    url: str, endpoint: str, cache_folder: Path, limit: int, workers: int, ahead: int
) -> Batches:
    import litdata

    _steps()
    rows = litdata.StreamingDataset(
        url,
        cache_dir=str(cache_folder),
        shuffle=True,
        drop_last=False,
        max_cache_size=limit,
        max_pre_download=ahead,
        storage_options={"endpoint_url": endpoint},
        transform=lambda row: _sample(row["jpg"], row["label"]),
    )
    return litdata.StreamingDataLoader(rows, batch_size=BATCH, num_workers=workers)


def convert_for_lit_data(folder: Path, rows: Iterable[tuple[bytes, int]], chunk_bytes: int) -> None:
    from litdata.streaming import Cache

    warnings.filterwarnings("ignore", "An item was larger")
    folder.mkdir()
    writer = Cache(str(folder), chunk_bytes=chunk_bytes)
    for number, (content, label) in enumerate(rows):
        writer[number] = {"jpg": content, "label": label}
    writer.done()
    writer.merge()


MakeBatches = Callable[[], Batches]
