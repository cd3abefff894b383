"""What MPS, Windows and CUDA need of a run, as far as Linux on a CPU can show it."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning import LightningModule

import datamod
from datamod.config.parse import to_plain, with_defaults
from datamod.models import CNN
from datamod.training import data_wait
from datamod.training.checkpoints.resuming import check_checkpoint
from datamod.training.supervised import Supervised
from tests import samples
from tests.runs import train


@pytest.mark.parametrize("size", [(8, 8), (28, 28), (32, 100), (5, 129)])
def test_the_cnn_pools_as_torch_does_without_the_operator_that_mps_refuses(size):
    cnn, images = CNN(3, 10).eval(), torch.rand(2, 3, *size)
    outputs = cnn(images)
    assert not any(isinstance(each, torch.nn.AdaptiveAvgPool2d) for each in cnn.modules())
    cnn.convolutions[4] = torch.nn.AdaptiveAvgPool2d(7)
    torch.testing.assert_close(outputs, cnn(images))


@pytest.mark.parametrize(("device", "dtype"), [("mps", torch.float32), ("cpu", torch.float64)])
def test_float64_is_not_sent_to_mps(device, dtype, monkeypatch):
    monkeypatch.setattr(LightningModule, "transfer_batch_to_device", lambda _, batch, *__: batch)
    batch = {"x": torch.ones(2, dtype=torch.float64), "label": torch.arange(2)}
    info = datamod.DataModule([(torch.ones(2), n % 2) for n in range(20)]).info
    model = Supervised(torch.nn.Linear(2, 2), info, 0)
    moved = model.transfer_batch_to_device(batch, torch.device(device), 0)
    assert (moved["x"].dtype, moved["label"].dtype) == (dtype, torch.int64)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_resumed_checkpoint_is_not_left_mapped_which_would_lock_it_on_windows():
    settings = f"dataset=table {samples.table()} trainer.max_epochs=1"
    train(settings)
    last = Path("run/checkpoints/last.ckpt").absolute()
    config = datamod.compose([*settings.split(), f"ckpt_path={last}"])
    saved = check_checkpoint(with_defaults(to_plain(config)))
    assert "DataModule" in saved and str(last) not in Path("/proc/self/maps").read_text()


def test_the_data_wait_is_a_share_of_all_time_but_validation_and_saving(monkeypatch):
    """As on a GPU, a step takes no time, and its work is awaited between the steps."""
    now, waited = [0.0], [0.0]
    monkeypatch.setattr(data_wait, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(data_wait, "_seconds_waited", lambda loader: waited[0])
    logged = {}
    logger = SimpleNamespace(log_metrics=lambda metrics, step: logged.update(metrics))
    trainer = SimpleNamespace(
        train_dataloader=None, is_global_zero=True, loggers=[logger], global_step=1
    )
    (callback := data_wait.DataWait()).on_train_start(trainer, None)
    now[0], waited[0] = 10, 1
    callback.on_validation_start(trainer, None)
    now[0], trainer.seconds_saving = 50, 20
    callback.on_validation_end(trainer, None)
    now[0], trainer.seconds_saving = 55, 25
    callback.on_train_epoch_end(trainer, None)
    assert logged == {"train/data_wait": 0.1}
