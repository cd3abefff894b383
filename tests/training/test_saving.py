"""Checkpoints under a kill, and those that are folders."""

import os
import shutil
from pathlib import Path

import fsspec.implementations.local
import lightning
import pytest
import torch

import datamod
from datamod.cli.commands import predict
from datamod.errors import ConfigError
from datamod.training.run import fit
from tests import samples
from tests.ranks import on_ranks
from tests.runs import build, train

HERE = "tests.training.test_saving"
LAST = "run/checkpoints/last.ckpt"
TABLE = "dataset=table dataset.path=table.csv"


@pytest.mark.slow
def test_a_save_that_is_cut_short_leaves_the_checkpoint_before(monkeypatch):
    def half_a_copy(file):  # as from a temporary folder on another file system
        Path(file.path).write_bytes(Path(file.temp).read_bytes()[:100])
        os.unlink(file.temp)
        raise OSError("cut short")

    samples.table()
    job = f"{TABLE} split.val=0"  # so that no best checkpoint is saved first
    train(f"{job} trainer.max_epochs=1")
    before, resume = Path(LAST).read_bytes(), f"{job} trainer.max_epochs=2 ckpt_path={LAST}"
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cut short"):
        patch.setattr(fsspec.implementations.local.LocalFileOpener, "commit", half_a_copy)
        train(resume)
    assert Path(LAST).read_bytes() == before
    train(resume)
    assert os.listdir("run/checkpoints") == ["last.ckpt"] and torch.load(LAST)["epoch"] == 1


def test_a_plugin_that_saves_later_is_left_to_do_so():
    plugin = "trainer.plugins._target_=lightning.pytorch.plugins.AsyncCheckpointIO"
    train(f"dataset=table {samples.table()} trainer.max_epochs=1 {plugin}")
    assert torch.load(LAST)["epoch"] == 0


class Sharded(lightning.LightningModule):
    draws = ()

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        if self.device_mesh:
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        Sharded.draws += (torch.rand(()).item(),)
        loss = (self.layer(batch["label"].float().mean().expand(4)) - self.draws[-1]).square().sum()
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def sharded(folder, *overrides, mesh=(2, 1)):
    strategy = (
        "trainer.strategy={_target_:lightning.pytorch.strategies.ModelParallelStrategy,"
        f"data_parallel_size:{mesh[0]},tensor_parallel_size:{mesh[1]}}}"
    )
    settings = f"{TABLE} model._target_={HERE}.Sharded split.val=0 loader.batch_size=10 {strategy}"
    settings += " trainer.devices=2 trainer.accelerator=cpu trainer.enable_progress_bar=false"
    Sharded.draws = ()
    return fit(datamod.compose([*settings.split(), *overrides]), Path(folder)), Sharded.draws


def sharded_runs(folder):
    os.chdir(folder)
    whole = sharded("run", "trainer.max_epochs=2")
    sharded("run", "trainer.max_epochs=1")
    resumed = sharded("run", "trainer.max_epochs=2", f"ckpt_path={LAST}")
    return whole, resumed, sharded("peers", "trainer.max_epochs=1", mesh=(1, 2))[1]


@pytest.mark.slow
def test_folders_are_resumed_and_kept_and_only_tensor_parallel_peers_draw_alike():
    samples.table()
    ranks = [result for result, _ in on_ranks(2, sharded_runs, Path.cwd())]
    for (whole, draws), resumed, _ in ranks:
        assert resumed == (whole, draws[3:]) and len(draws) == 6
    (_, first), (_, second) = (whole for whole, *_ in ranks)
    assert not {*first} & {*second}
    assert ranks[0][2] == ranks[1][2] and ranks[0][2][:3] == first[:3]
    assert sorted(os.listdir("run/checkpoints")) == ["earlier_1.ckpt", "last.ckpt"]
    assert build(f"{TABLE} dataset.fitted={LAST}").info.classes

    resume = f"{TABLE} model._target_={HERE}.Sharded ckpt_path={LAST}"
    with pytest.raises(ConfigError, match="this strategy cannot read"):
        train(resume)
    with pytest.raises(ConfigError, match="folder of shards"):
        predict.main(["run"])
    shutil.move(LAST, "run/checkpoints/.last.ckpt.old")
    with pytest.raises(ConfigError, match=r"Use ckpt_path=.*last\.ckpt\.old"):
        train(resume)
