"""Each kind of task, trained on the GPU. The same weights on the CPU are the oracle."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import datamod
from datamod.cli.commands import test as scoring
from datamod.integrations.transformers import TrainerMixin
from datamod.training.row_losses.keeping import mean_losses
from tests import runs, samples, tiny_encoders, tiny_lm

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
ON_GPU = "trainer.accelerator=gpu"
LLAMA = "model=causal_lm model.pretrained=tiny model.tokens_at_once=64"
JOBS = {
    "prices": lambda: f"dataset=table {samples.table()} dataset.label=price",
    "images": lambda: f"dataset=image_folder {samples.image_folder((28, 40))} transform=cifar",
    "masks": lambda: f"dataset=segmentation {samples.segmentation()} transform=cifar",
    "shards": lambda: f"dataset=shards {samples.shards()} transform=cifar",
    "series": lambda: f"dataset=series {samples.series()}",
    "texts": lambda: f"dataset=text {samples.text()} loss.label_smoothing=0.1",
    "tags": lambda: tiny_encoders.job("TokenClassification"),
    "translation": lambda: tiny_encoders.job("Seq2SeqLM"),
    "chats": lambda: f"dataset=chat {samples.chat()} {LLAMA}",
    "packs": lambda: f"dataset=chat {samples.chat()} dataset.pack=64 {LLAMA}",
}


def scores(accelerator):
    where = [f"trainer.accelerator={accelerator}", "trainer.precision=32-true"]
    scoring.main(["run", "--split", "val", "--out", "scores.json", *where])
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize(
    "how", ["loader=gpu trainer.precision=bf16-mixed", "trainer.precision=16-mixed"]
)
@pytest.mark.parametrize("name", JOBS)
def test_a_model_scores_as_on_the_cpu_and_each_row_has_its_loss(name, how):
    trained = runs.train(f"{JOBS[name]()} {how} {ON_GPU} trainer.max_steps=3")
    there, here = scores("gpu"), scores("cpu")
    (loss,) = (key for key in here if key.endswith("loss"))
    assert there[loss] == pytest.approx(here[loss], rel=2e-3)
    assert trained["val/loss"] == pytest.approx(here[loss], rel=0.05)
    with np.load("run/row_losses.npz") as saved:
        losses = mean_losses(saved["records"])
    assert len(losses) >= 8 or name == "packs"  # a pack is no row
    assert all(map(math.isfinite, losses))


def test_a_loaded_run_predicts_as_on_the_cpu():
    runs.train(f"{JOBS['prices']()} {ON_GPU} trainer.max_steps=3")
    there, here = datamod.load("run", ON_GPU), datamod.load("run")
    assert there.model.device.type == "cuda" and here.model.device.type == "cpu"
    prices = [[row["prediction"] for row in run.predict("table.csv")] for run in (there, here)]
    assert prices[0] == pytest.approx(prices[1], rel=1e-5)


@pytest.mark.parametrize("pack", [[], ["dataset.pack=96"]])
def test_transformers_trainer_resumes_as_if_unbroken(pack):
    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    def weights(checkpoint=None):
        pipeline = datamod.DataPipeline.from_config(datamod.compose(overrides))
        arguments = transformers.TrainingArguments(
            "run", per_device_train_batch_size=2, max_steps=6, save_steps=3, disable_tqdm=True
        )
        trainer = Trainer(tiny_lm.model(attention_dropout=0.1), arguments, pipeline=pipeline)
        trainer.train(checkpoint)
        assert trainer.model.device.type == "cuda"
        return trainer.model.state_dict()

    pytest.importorskip("accelerate")
    overrides = ["dataset=chat", *samples.chat().split(), *pack]
    torch.testing.assert_close(weights(), weights("run/checkpoint-3"))
