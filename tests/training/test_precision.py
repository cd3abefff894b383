"""Neither 16-bit weights nor the way that a step is divided changes a metric or a gradient."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from datamod.training.tasks.building import build_model
from tests import samples
from tests.fitting import trainer
from tests.ranks import on_ranks
from tests.runs import build
from tests.support import Stream

pytestmark = pytest.mark.filterwarnings("ignore:You have overridden `transfer_batch_to_device`")


def model_for(data):
    torch.manual_seed(0)
    return build_model({"_target_": "datamod.models.auto", "hidden": 8, "dropout": 0}, data, 0)


def table(**columns):
    """Of 1,200 rows: a 16-bit sum of ones ends at 256."""
    columns["x"] = np.random.default_rng(0).normal(size=1200)
    samples.write_csv("rows.csv", list(columns), zip(*columns.values()))
    return "dataset=table dataset.path=rows.csv split.val=0.8 loader.batch_size=61"


ROWS = np.arange(1200)
TASKS = {
    "classes": lambda: table(label=ROWS % 3),
    "prices": lambda: table(label=1e6 + ROWS * 0.5),  # past float16, and all alike in bfloat16
    "targets": lambda: table(a=1e6 + ROWS * 0.5, b=ROWS * 0.1) + " dataset.label=[a,b]",
    "multilabel": lambda: table(a=ROWS % 2, b=ROWS % 3 // 2) + " dataset.label=[a,b]",
    "masks": lambda: f"dataset=segmentation {samples.segmentation()}",
    "audio": lambda: f"dataset=audio_folder {samples.audio_folder()}",
}


@pytest.mark.parametrize(
    "task",
    ["prices", *(pytest.param(name, marks=pytest.mark.slow) for name in TASKS if name != "prices")],
)
@pytest.mark.filterwarnings("ignore:.*fitted anew")
def test_16_bit_weights_give_the_same_metrics(task):
    data = build(TASKS[task]())
    exact, *rounded = (
        trainer(precision=precision).validate(model_for(data), data, verbose=False)[0]
        for precision in ("32-true", "bf16-true", "16-true", "bf16-mixed")
    )
    for metrics in rounded:
        assert metrics == pytest.approx(exact, rel=1e-3, abs=0.01)
        assert metrics["val/loss"] == pytest.approx(exact["val/loss"], rel=1e-3)


def gradient(settings, batch_size, **arguments):
    """Of one step over eight rows, by the weights that it starts with."""
    rows = "split=given split.train=[0,1,2,3,4,5,6,7] sampler=sequential"
    data = build(f"{settings} {rows} loader.batch_size={batch_size}")
    model, kept = model_for(data), []
    model.on_train_batch_end = lambda *_: kept.append([p.grad.clone() for p in model.parameters()])
    trainer(max_epochs=1, limit_val_batches=0, **arguments).fit(model, data)
    return [each.numpy() for each in kept[-1]]


def masks():
    """The first three have no pixel that counts, and the others more and more."""
    settings = f"dataset=segmentation {samples.segmentation()}"
    for number, file in enumerate(sorted(Path("scenes/masks").iterdir())[:7]):
        mask = np.array(Image.open(file))
        mask[max(number - 2, 0) * 4 :] = 255
        Image.fromarray(mask).save(file)
    return settings


@pytest.mark.parametrize("write", [TASKS["classes"], pytest.param(masks, marks=pytest.mark.slow)])
def test_accumulated_batches_give_the_gradient_of_one(write):
    settings = write().replace("split.val=0.8", "")
    accumulated = gradient(settings, 3, accumulate_grad_batches=4)
    torch.testing.assert_close(accumulated, gradient(settings, 8))


def tagged(n):
    """A label for each token, in rows of several lengths."""
    ids = torch.arange(1 + n * n % 7)
    return {"ids": ids, "labels": (ids + n) % 3}


def tagged_rows():
    return Stream(8, tagged)


def test_padding_among_token_labels_counts_neither_in_a_step_nor_in_a_metric():
    data = build(
        f"dataset=custom dataset.source._target_={__name__}.tagged_rows dataset.input=ids "
        f"dataset.val_source._target_={__name__}.tagged_rows dataset.label=labels "
        "dataset.num_classes=3 collate=pad loader.batch_size=3 loader.num_workers=0"
    )
    sizes = {"num_embeddings": 7, "embedding_dim": 3}
    model = build_model({"_target_": "torch.nn.Embedding", **sizes}, data, 0)
    weight, kept = model.network.weight, []
    model.on_train_batch_end = lambda *_: kept.append(weight.grad.clone())
    (fitting := trainer(max_epochs=1, accumulate_grad_batches=3)).fit(model, data)
    ids, labels = (torch.cat([tagged(n)[name] for n in range(8)]) for name in ("ids", "labels"))
    loss = torch.nn.functional.cross_entropy(weight[ids], labels)
    torch.testing.assert_close(kept[-1], torch.autograd.grad(loss, weight)[0])
    torch.testing.assert_close(fitting.callback_metrics["val/loss"], loss)


def on_two_ranks(folder, settings):
    os.chdir(folder)
    return gradient(settings, 2, accumulate_grad_batches=2, devices=2), gradient(
        settings, 4, devices=2
    )


@pytest.mark.slow
def test_ranks_give_the_gradient_of_one_batch():
    whole = gradient(settings := masks(), 8)
    for gradients, _ in on_ranks(2, on_two_ranks, Path.cwd(), settings):
        torch.testing.assert_close(gradients, (whole, whole))
