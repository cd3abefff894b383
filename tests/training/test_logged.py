"""Loggers get the settings, and no secret."""

from pathlib import Path

import yaml

from datamod.config.urls import publishable
from tests.runs import train


def test_the_settings_are_hyperparameters():
    train("lr=0.0123 sampler=weighted trainer.max_steps=1 split.val=0 optimizer.betas=[0.8,0.9]")
    logged = yaml.safe_load(Path("run/logs/hparams.yaml").read_text())
    expected = {"lr": 0.0123, "sampler.name": "weighted", "optimizer.betas": "[0.8, 0.9]"}
    assert expected.items() <= logged.items() and None not in logged.values()


def test_what_may_be_a_secret_is_left_out(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "dummy-dummy")
    model = {"password": "abc", "header": "Bearer dummy-dummy", "end_token": "</s>"}
    assert publishable({"model": model, "paths": ["https://me:pw@host/a.tar?x=1"]}) == {
        "model": {"password": "...", "header": "Bearer $SERVICE_KEY", "end_token": "</s>"},
        "paths": ["https://host/a.tar"],
    }
