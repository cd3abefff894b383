"""The order's quality on data that is stored by class, with an eighth of it cached."""

import io
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from datamod import DataPipeline
from suite.shards.common import show, size_of, write_tar

SHARDS, BATCH = 64, 64


def _pipeline(folder: Path, sampler: str, seed: int = 0) -> DataPipeline:
    keys = {"name": "shards", "path": folder, "cache_limit": size_of(folder) // 8}
    settings = {"split": {"val": 0}, "batch_size": BATCH, "num_workers": 0}
    return DataPipeline(keys, sampler=sampler, seed=seed, **settings)


def distinct_shards(options: Namespace) -> None:
    folder, rows = options.folder / "sorted", max(round(500 * options.scale), 20)
    for shard in range(SHARDS):
        own = range(shard * rows, (shard + 1) * rows)
        members = {"txt": b"x" * 1000, "cls": b"%d" % shard}
        write_tar(folder / f"{shard:02}.tar", ((row, members) for row in own))
    ours, full = (
        np.mean([len(batch["label"].unique()) for batch in _pipeline(folder, name).loader("train")])
        for name in ("blocks", "random")
    )
    show("distinct", f"{ours:.1f} shards in a batch; full shuffle {full:.1f}", "36", ours >= 36)


def accuracy(options: Namespace) -> None:
    """The orders come from the shards' plans. The pixels come from memory, which is quicker."""
    source = DataPipeline(
        {"name": "fashion_mnist", "path": options.fashion_mnist}, split={"val": 0}
    )
    whole = next(iter(_whole(source).loader("predict")))
    images, labels = whole["image"], whole["label"]
    train, test = source.indices("train"), source.indices("test")
    train = train[: round(len(train) * min(options.scale, 1))]
    train = train[labels[train].numpy().argsort(kind="stable")]
    folder = options.folder / "fashion"
    for shard, rows in enumerate(np.array_split(train, SHARDS)):
        samples = ((n, {"png": _png(images[n]), "cls": b"%d" % labels[n]}) for n in rows.tolist())
        write_tar(folder / f"{shard:02}.tar", samples)
    inputs, scores = images.flatten(1).float() / images.max(), {}
    for name in ("blocks", "random"):
        plans = (
            _pipeline(folder, name, seed).loader("train").plan() for seed in range(options.seeds)
        )
        orders = (train[plan.whole_epoch(0).rows] for plan in plans)
        scores[name] = [_fit(inputs, labels, rows, test, seed) for seed, rows in enumerate(orders)]
    said = "; ".join(f"{name} {np.mean(s):.2f}% ± {np.std(s):.2f}" for name, s in scores.items())
    gap = np.mean(scores["random"]) - np.mean(scores["blocks"])
    show("accuracy", f"{said}; {options.seeds} seeds", "within 1 point", gap <= 1)


def _whole(pipeline: DataPipeline) -> DataPipeline:
    pipeline.batch_size = len(pipeline.indices("predict"))
    return pipeline


def _png(image: torch.Tensor) -> bytes:
    pixels = (image if image.dtype == torch.uint8 else image * 255).byte().reshape(28, 28)
    Image.fromarray(pixels.numpy()).save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()


def _fit(
    inputs: torch.Tensor, labels: torch.Tensor, order: np.ndarray, test: np.ndarray, seed: int
) -> float:
    """One epoch at a constant rate, since a decaying one would hide a poor order's last batches."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for rows in torch.from_numpy(order).split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        return 100 * (model(inputs[test]).argmax(1) == labels[test]).float().mean().item()
