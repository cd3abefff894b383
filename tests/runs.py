"""What train.py and `datamod predict` do, in this process."""

import csv
from pathlib import Path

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


def predictions(*overrides):
    predict.main(["run", *overrides])
    with open("run/predictions.csv", newline="") as file:
        return list(csv.DictReader(file))
