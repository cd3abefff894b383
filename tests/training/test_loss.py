"""The group loss and the epoch's mean, against torch's own losses on one large batch."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import datamod
from datamod.errors import ConfigError
from datamod.training.tasks.building import build_model, choose_loss
from tests import samples, tiny_encoders
from tests.fitting import trainer
from tests.ranks import on_ranks
from tests.runs import build, train

pytestmark = pytest.mark.filterwarnings(
    "ignore:You have overridden `transfer_batch_to_device`", "ignore:Total length of"
)

HERE = "tests.training.test_loss"
TABLE = "dataset=table dataset.path=rows.csv dataset.columns=[a,b] dataset.keep=w split.val=0"
CLASSES, TAGS = f"{TABLE} dataset.label=kind", f"{TABLE} dataset.label=tags"
TAGS += " dataset.label_separator=pipe"
WEIGHTS = torch.tensor([1.0, 0.5, 3.0])
BOTH = "loss.label_smoothing=0.2 loss.class_weights=[1,0.5,3]"
KINDS = "xyzxxxxzxxyxzxxx"  # 11, 2 and 3


@pytest.fixture(autouse=True)
def rows():
    tags = ["p|q", "q", "r", "q"] * 4
    cells = [(n % 5 + 0.5, n % 3 + 0.5, n % 4, KINDS[n], tags[n], n * n + 0.5) for n in range(16)]
    samples.write_csv("rows.csv", ["a", "b", "w", "kind", "tags", "price"], cells)


def mix(batch):
    shares = F.one_hot(batch["label"], 3).float()
    return batch | {"label": 0.7 * shares + 0.3 * shares.flip(1)}


def focal(outputs, targets, gamma):
    plain = F.cross_entropy(outputs, targets, reduction="none")
    return (1 - (-plain).exp()) ** gamma * plain


def always_mean(outputs, targets):
    return F.cross_entropy(outputs, targets)


def built(settings, rows=16):
    config = datamod.compose(f"{settings} loader.batch_size={rows} loader.shuffle=false".split())
    config = datamod.config.parse.to_plain(config)
    data = datamod.DataModule.from_config(config)
    torch.manual_seed(0)
    model = build_model(config["model"], data, 0.1)
    choose_loss(model, config, data)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout | torch.nn.Dropout2d):
            layer.p = 0
    return model, data


def gradient(settings, rows=16, **keywords):
    """Of the first step, from how far plain descent moves the weights."""
    model, data = built(settings, rows)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 1)
    trainer(max_steps=1, **keywords).fit(model, data)
    return before - torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def expected_gradient(settings, oracle):
    model, data = built(settings)
    batch = next(iter(data.train_dataloader()))
    outputs = model(batch[model.info.input])
    oracle(outputs, batch[model.info.label], batch.get("w")).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def repeated(loss, **keywords):
    """A whole weight counts as that many copies of the row."""
    return lambda o, t, w: loss(*(x.repeat_interleave(w.long(), 0) for x in (o, t)), **keywords)


def smooth(outputs, targets, _=None, **keywords):
    return F.cross_entropy(outputs, targets, WEIGHTS, label_smoothing=0.2, **keywords)


CASES = {
    "all three": (f"{CLASSES} {BOTH} loss.row_weights=w", repeated(smooth)),
    "mixup": (f"{CLASSES} {BOTH} transform.per=batch transform.train={HERE}.mix", smooth),
    "balanced": (
        f"{CLASSES} loss.class_weights=balanced",
        lambda o, t, _: F.cross_entropy(o, t, 1 / torch.tensor([11, 2, 3])),
    ),
    "by name": (
        f"{CLASSES} loss._target_=torch.nn.CrossEntropyLoss loss.label_smoothing=0.2 "
        "loss.class_weights={z:3,y:0.5}",
        smooth,
    ),
    "function": (
        f"{CLASSES} loss._target_={HERE}.focal loss.gamma=2 loss.row_weights=w",
        repeated(lambda o, t: focal(o, t, 2).mean()),
    ),
    "tags": (
        f"{TAGS} loss.label_smoothing=0.2 loss.class_weights=balanced loss.row_weights=w",
        repeated(
            lambda o, t: F.binary_cross_entropy_with_logits(
                o, t * 0.8 + 0.1, pos_weight=torch.tensor([3, 1 / 3, 3])
            )
        ),
    ),
    "quantity": (
        f"{TABLE} dataset.label=price loss._target_=torch.nn.L1Loss loss.row_weights=w",
        repeated(lambda o, t: F.l1_loss(o[:, 0], t)),
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=[] if n == "all three" else pytest.mark.slow) for n in CASES]
)
@pytest.mark.slow
def test_accumulated_batches_give_the_gradient_of_torchs_loss(case):
    settings, oracle = CASES[case]
    found = gradient(settings, 1, accumulate_grad_batches=16)  # some have no weight at all
    torch.testing.assert_close(found, expected_gradient(settings, oracle), atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["null", "torch.nn.functional.cross_entropy"])
def test_class_weights_follow_the_outputs_dtype(target):
    found = gradient(f"{CLASSES} {BOTH} loss._target_={target}", precision="64-true")
    torch.testing.assert_close(found.float(), expected_gradient(CLASSES, smooth))


@pytest.mark.slow
def test_masks_leave_out_their_ignored_pixels():
    settings = f"dataset=segmentation {samples.segmentation()} model.hidden=16 {BOTH}"
    expected = expected_gradient(settings, lambda o, t, _: smooth(o, t, ignore_index=255))
    torch.testing.assert_close(gradient(settings, 4, accumulate_grad_batches=4), expected)


@pytest.mark.slow
def test_each_word_has_the_weight_of_its_row():
    tiny_encoders.tokenizer()
    words = [tiny_encoders.WORDS[n % 5 : n % 5 + n % 3 + 1] for n in range(16)]
    rows = [{"a": a, "ner": list("xyz"[: len(a)]), "w": n % 4} for n, a in enumerate(words)]
    settings = (
        f"dataset=table dataset.path={samples.write_jsonl('words.jsonl', rows)} split.val=0 "
        "dataset.fields={input_ids:{kind:text,column:a,tags:ner,tokenizer:tiny},w:number} "
        "model._target_=torch.nn.Embedding model.num_embeddings=30 model.embedding_dim=3 "
        f"{BOTH} loss.row_weights=w"
    )
    expected = expected_gradient(settings, repeated(lambda o, t: smooth(o.mT, t)))
    torch.testing.assert_close(gradient(settings, 4, accumulate_grad_batches=4), expected)


def test_a_kept_column_is_not_listed_as_an_input():
    data = build(CLASSES).pipeline.factory().data
    assert data.columns_in_words() == ["columns: inputs a, b; target kind; left out w, tags, price"]


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        (f"{CLASSES} loss.label_smothing=0.1", "Did you mean loss.label_smoothing"),
        (f"{CLASSES} dataset.columns=null loss.row_weights=w", "also a feature"),
        (f"{CLASSES} loss.class_weights=[1,2]", "2 weights for 3 classes"),
        (f"{CLASSES} loss.class_weights={{xx:2}}", "names xx, which is no class"),
        (f"{CLASSES} loss.row_weights=a", r"add 'dataset.keep=\[a\]'"),
        (f"{TABLE} dataset.label=price loss.label_smoothing=0.1", "needs labels that are classes"),
    ],
)
@pytest.mark.slow
def test_keys_that_cannot_work_are_refused(settings, fault):
    with pytest.raises(ConfigError, match=fault):
        built(settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        (f"loss.row_weights=w transform.per=batch transform.train={HERE}.mix", "blends them"),
        (f"loss.row_weights=w loss._target_={HERE}.always_mean", "a loss for each row"),
        (f"loss.label_smoothing=0.1 loss._target_={HERE}.always_mean", "label_smoothing"),
        ("loss._target_=torch.nn.PReLU", "has parameters"),
        ("loss.label_smoothing=0.1 model._target_=lightning.LightningModule", "has no effect"),
    ],
)
def test_a_loss_that_would_be_passed_over_is_refused(settings, fault):
    with pytest.raises(ConfigError, match=fault):
        gradient(f"{CLASSES} {settings}")


def epoch_losses(folder="run"):
    """By epoch, as last logged."""
    files = sorted(Path(folder).glob("logs*/metrics.csv"))
    lines = [line for file in files for line in csv.DictReader(file.read_text().splitlines())]
    return {int(n["epoch"]): float(n["train/epoch_loss"]) for n in lines if n["train/epoch_loss"]}


STILL = f"{CASES['all three'][0]} lr=0 model.dropout=0 loader.batch_size=3"


def mean_loss():
    """Of all rows, under weights that never move."""
    model, data = built(STILL)
    model.load_state_dict(torch.load("run/checkpoints/last.ckpt")["state_dict"])
    batch = next(iter(data.train_dataloader()))
    return repeated(smooth)(model(batch["features"]), batch["label"], batch["w"]).item()


@pytest.mark.slow
def test_an_epochs_loss_is_the_mean_over_its_rows_across_a_resume():
    train(f"{STILL} trainer.max_steps=4 trainer.accumulate_grad_batches=2")
    assert not np.isclose(*epoch_losses().values())  # the second has two of its six batches
    train(f"{STILL} trainer.max_epochs=2 ckpt_path=run/checkpoints/last.ckpt")
    assert epoch_losses() == pytest.approx(dict.fromkeys(range(2), mean_loss()))


def on_two_ranks(folder):
    os.chdir(folder)
    train(f"{STILL} loader.batch_size=2 trainer.devices=2 trainer.max_steps=6 freeze=layers.0")
    return gradient(CASES["all three"][0], 2, accumulate_grad_batches=4, devices=2)


@pytest.mark.slow
def test_two_ranks_give_the_same_gradient_and_the_same_epochs_loss():
    expected = expected_gradient(*CASES["all three"])
    for found, _ in on_ranks(2, on_two_ranks, Path.cwd()):
        torch.testing.assert_close(found, expected)
    train(f"{STILL} trainer.max_epochs=2 ckpt_path=run/checkpoints/last.ckpt")
    assert epoch_losses() == pytest.approx(dict.fromkeys(range(2), mean_loss()))
