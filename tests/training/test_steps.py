"""A run that has not trained does not pass for one that has."""

from pathlib import Path

import pytest
import torch

from datamod.errors import ConfigError
from tests import samples
from tests.runs import train
from tests.support import Stream

HERE = "tests.training.test_steps"


def three_rows():
    return Stream(3, lambda n: (torch.ones(2), n % 2))


@pytest.mark.parametrize("limit", ["max_epochs=1", "max_steps=5"])
@pytest.mark.slow
def test_data_that_gives_no_batch_is_refused(limit):
    stream = f"dataset=custom dataset.source._target_={HERE}.three_rows dataset.num_classes=2"
    with pytest.raises(ConfigError, match="gave no batch"):
        train(f"{stream} loader.drop_last=true trainer.{limit}")
    assert not Path("run/metrics.json").exists()


@pytest.mark.slow
def test_a_run_that_is_at_its_limit_says_so_and_evaluates(caplog):
    settings = f"dataset=table {samples.table()} trainer.max_epochs=1"
    trained = train(settings)
    assert "No step" not in caplog.text
    again = train(f"{settings} ckpt_path=run/checkpoints/last.ckpt")
    assert "No step was taken: trainer.max_epochs=1" in caplog.text
    assert again["val/loss"] == trained["val/loss"]
    assert "val/loss" in train(f"{settings} trainer.max_epochs=0")
