"""Loggers get the settings, and no secret."""

from pathlib import Path

import yaml
from lightning.pytorch.loggers import CSVLogger

from datamod.config.urls import publishable
from tests.runs import train


def test_the_settings_are_hyperparameters():
    train("lr=0.0123 sampler=weighted trainer.max_steps=1 split.val=0 optimizer.betas=[0.8,0.9]")
    logged = yaml.safe_load(Path("run/logs/hparams.yaml").read_text())
    expected = {"lr": 0.0123, "sampler.name": "weighted", "optimizer.betas": "[0.8, 0.9]"}
    assert expected.items() <= logged.items() and None not in logged.values()


class WritesOnce(CSVLogger):
    """As TensorBoard's logger does with hparams.yaml."""

    def save(self):
        if not Path("first.yaml").exists():
            Path("first.yaml").write_text(yaml.safe_dump(self.experiment.hparams))


def test_a_logger_has_the_settings_when_it_is_first_saved():
    logger = f"trainer.logger={{_target_:{__name__}.WritesOnce,save_dir:own}}"
    train(f"lr=0.0123 trainer.max_steps=1 split.val=0 {logger}")
    assert yaml.safe_load(Path("first.yaml").read_text())["lr"] == 0.0123


def test_what_may_be_a_secret_is_left_out(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "dummy-dummy")
    model = {"password": "abc", "header": "Bearer dummy-dummy", "end_token": "</s>"}
    assert publishable({"model": model, "paths": ["https://me:pw@host/a.tar?x=1"]}) == {
        "model": {"password": "...", "header": "Bearer $SERVICE_KEY", "end_token": "</s>"},
        "paths": ["https://host/a.tar"],
    }
