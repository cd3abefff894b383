"""What train.py and `datamod predict` do, in this process."""

import csv
from functools import cache
from pathlib import Path

from omegaconf import OmegaConf

import datamod
from datamod import DataModule
from datamod.cli.commands import predict
from datamod.training.run import fit

QUIET = "trainer.enable_progress_bar=false loader.batch_size=8"
PRICES = {"name": "table", "path": "table.csv", "label": "price"}


def build(overrides):
    return DataModule.from_config(datamod.compose(overrides.split()))


def train(overrides):
    return fit(datamod.compose(f"{QUIET} {overrides}".split()), Path("run"))


def varied(base, keys):
    """The config of `base`, with some plain keys set. Composing costs more than a small run."""
    config = OmegaConf.to_container(_composed(f"{QUIET} {base}"))
    return OmegaConf.merge(config, OmegaConf.from_dotlist(keys.replace("+", "").split()))


@cache
def _composed(overrides):
    return datamod.compose(overrides.split())


def predictions(*overrides):
    predict.main(["run", *overrides])
    with open("run/predictions.csv", newline="") as file:
        return list(csv.DictReader(file))
