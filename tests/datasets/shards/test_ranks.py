"""Real ranks against a real S3 server."""

import os
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch

from datamod import DataModule
from tests import fitting, samples
from tests.datasets.shards.support import cached_bytes, data_bytes
from tests.ranks import on_ranks
from tests.servers import moto  # noqa: F401

ROWS, SHARDS, BATCH, STEPS = 288, 8, 6, 9  # the rest is as many rows for each of three ranks


def picture(row):
    return np.random.default_rng(row).integers(0, 256, (24, 24, 3), dtype=np.uint8)


class Noting(lightning.LightningModule):
    """Writes down its rows, since it may not live to return them."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, index):
        for image, row in zip(batch["image"], batch["id"].tolist()):
            assert np.array_equal(image.permute(1, 2, 0), picture(row))
            with open(f"rows-{self.trainer.world_size}-{self.global_rank}", "a") as file:
                print(row, file=file)
        return (self.weight * batch["label"]).mean()

    def on_train_batch_end(self, *_):
        if self.trainer.world_size == 2 and self.global_step == STEPS:
            self.trainer.save_checkpoint("last.ckpt")
            os.kill(os.getpid(), signal.SIGKILL)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train(limit, checkpoint):
    path = f"s3://bucket/train-{{000..{SHARDS - 1:03}}}.tar"
    keys = {"name": "shards", "path": path, "cache_limit": limit, "columns": ["png", "id"]}
    data = DataModule(keys, split={"val": 0}, batch_size=BATCH, num_workers=1)
    ranks = int(os.environ["WORLD_SIZE"])
    trainer = fitting.trainer(strategy="ddp", devices=ranks, max_epochs=1)
    trainer.fit(Noting(), data, ckpt_path=checkpoint)


def rows_of(ranks):
    return [int(row) for file in Path().glob(f"rows-{ranks}-*") for row in file.read_text().split()]


@pytest.mark.slow
def test_two_ranks_are_killed_and_three_go_on_with_each_row_once(moto):  # noqa: F811
    moto.create_bucket(Bucket="bucket")
    for shard, rows in enumerate(np.array_split(range(ROWS), SHARDS)):
        contents = [
            {"png": samples.png(picture(n)), "cls": b"%d" % shard, "id": b"%d" % n} for n in rows
        ]
        members = [(f"{n}.{ext}", each[ext]) for n, each in zip(rows, contents) for ext in each]
        samples.write_tar(path := f"data/train-{shard:03}.tar", members)
        moto.upload_file(path, "bucket", Path(path).name)
    limit = data_bytes() // 4
    with pytest.raises((EOFError, AssertionError)):  # a rank dies, or sees the other one go
        on_ranks(2, train, limit, None)
    assert len(rows_of(2)) == 2 * BATCH * STEPS
    on_ranks(3, train, limit, "last.ckpt")
    assert sorted(rows_of(2) + rows_of(3)) == list(range(ROWS))
    assert 0 < cached_bytes() <= limit
