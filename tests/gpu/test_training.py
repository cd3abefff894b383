"""What the other tests do with the GPU hidden: train, resume, predict and inspect."""

import csv
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
QUIET = "loader=gpu trainer.enable_progress_bar=false"


def weights_after(overrides, folder):
    from datamod import compose
    from datamod.training.run import fit

    fit(compose(f"{QUIET} {overrides}".split()), Path(folder))
    return torch.load(f"{folder}/checkpoints/last.ckpt", "cpu")["state_dict"]


@pytest.mark.parametrize("more", ["", "loader.resident=true"])
def test_a_resumed_run_ends_as_an_unbroken_one(more):
    whole = weights_after(f"{more} trainer.max_steps=70", "whole")
    weights_after(f"{more} trainer.max_steps=20 checkpoint_every=10", "head")
    resume = "trainer.max_steps=70 ckpt_path=head/checkpoints/last.ckpt"
    torch.testing.assert_close(weights_after(f"{more} {resume}", "tail"), whole)


def test_a_run_from_the_gpu_predicts_on_the_cpu():
    from sklearn.datasets import load_digits

    from datamod.cli.commands import predict

    weights_after("trainer.max_epochs=3", "run")
    predict.main(["run"])
    with open("run/predictions.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    labels = load_digits().target
    assert ([int(row["prediction"]) for row in rows] == labels).mean() > 0.8


def test_inspecting_batches_on_the_gpu_finds_what_it_finds_on_the_cpu():
    from datamod import DataModule

    there, here = (DataModule(loader=name).inspect() for name in ("gpu", "default"))
    assert [each.code for each in there.findings] == [each.code for each in here.findings]
