"""Each row's loss in training, and `datamod suspects`. With lr=0 a row's loss can be known."""

import csv
import os
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.nn import functional

from datamod import DataPipeline
from datamod.cli.commands import suspects
from datamod.errors import ConfigError, StateError
from datamod.training.row_losses import keeping
from datamod.training.run import fit
from tests import runs, samples, tiny_encoders, tiny_lm
from tests.ranks import on_ranks

HERE = "tests.training.test_suspects"
INPUTS = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)) * 3
LABELS = torch.arange(50) % 3
LOSSES = functional.cross_entropy(INPUTS, LABELS, reduction="none").numpy()
FIXED = f"dataset=custom +dataset.source._target_={HERE}.Rows model._target_={HERE}.Same lr=0"
BAD = [*range(8, 18), 30]


class Rows(torch.utils.data.Dataset):
    targets = LABELS

    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, row):
        if row in self.bad:
            raise OSError("unreadable")
        return INPUTS[row], LABELS[row]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS)


class Same(torch.nn.Module):
    """Its logits are its input."""

    def __init__(self):
        super().__init__()
        self.one = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return inputs * self.one


class Line(torch.nn.Linear):
    """For a table, without dropout."""

    def forward(self, features):
        return super().forward(features["numeric"])


class Own(lightning.LightningModule):
    def __init__(self, tells):
        super().__init__()
        self.same, self.tells = Same(), tells

    def training_step(self, batch, _):
        losses = functional.cross_entropy(self.same(batch[0]), batch[1], reduction="none")
        return {"loss": losses.mean()} | ({"row_losses": losses} if self.tells else {})


def backwards(rows):
    return torch.utils.data.default_collate(rows[::-1])


def mixing(rows):
    """Only the labels, so that a row's loss stays known."""
    inputs, labels = torch.utils.data.default_collate(rows)
    shares, own = functional.one_hot(labels, 3).float(), torch.rand(())
    return inputs, own * shares + (1 - own) * shares.roll(1, 0)


def train(keys, base=FIXED):
    fit(runs.varied(base, keys), Path("run"))


def kept():
    with np.load("run/row_losses.npz") as saved:
        return saved["records"]


def listed(*arguments):
    suspects.main(["run", *arguments])
    with open("run/suspects.csv", newline="") as file:
        return list(csv.DictReader(file))


def assert_right(visits=None):
    records = kept()
    assert keeping.mean_losses(records) == pytest.approx(LOSSES[records["row"]], abs=1e-5)
    assert (records["label"] == LABELS.numpy()[records["row"]]).all()
    if visits is not None:
        rows, counts = np.unique(visits, return_counts=True)
        assert records[["row", "visits"]].tolist() == list(zip(rows, counts))


def drawn(overrides, epochs, ranks=1):
    pipeline = DataPipeline.from_config(runs.varied(overrides, ""))
    plan = pipeline.loader("train", rank=0, world_size=ranks).plan()
    positions = np.concatenate([plan.whole_epoch(epoch).rows for epoch in range(epochs)])
    return pipeline.indices("train")[positions]


def test_repeated_rows_are_counted_once_each_over_a_resume_with_accumulation(monkeypatch):
    monkeypatch.setattr(keeping, "_STEPS_AT_ONCE", 2)
    job = f"{FIXED} sampler=weighted trainer.accumulate_grad_batches=2"
    train("trainer.max_steps=4", job)
    Path("run/checkpoints/last.ckpt").rename("early.ckpt")
    for _ in range(2):  # what the first has added to the folder must not count again
        train("trainer.max_steps=9 ckpt_path=early.ckpt", job)
    assert_right(visits := drawn(job, epochs=3))
    lines, rows = listed("--top", "100%"), np.unique(visits)
    assert [int(line["row"]) for line in lines] == rows[np.argsort(-LOSSES[rows])].tolist()
    for line in lines:
        row = int(line["row"])
        assert (line["label"], line["suggested"]) == (f"{row % 3}", f"{INPUTS[row].argmax()}")


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_skipped_samples_and_stand_ins_shift_no_loss(workers):
    skips = f"+dataset.source.bad={str(BAD).replace(' ', '')} loader.on_error=skip"
    order = f"loader.shuffle=false loader.num_workers={workers} split.val=0"
    train(f"{skips} {order} trainer.max_epochs=1")
    assert_right()
    assert kept()["row"].tolist() == sorted({*range(50)} - {*BAD})
    assert kept()["visits"].sum() > 50 - len(BAD)


@pytest.mark.slow
def test_a_mixed_sample_counts_only_for_a_row_whose_class_leads():
    runs.train(
        f"{FIXED} collate=custom collate.source={HERE}.mixing split.val=0 trainer.max_epochs=2"
    )
    assert_right()
    assert 0.4 < kept()["visits"].sum() / (2 * len(INPUTS)) < 0.9


def test_of_too_many_rows_the_worst_are_kept(monkeypatch):
    monkeypatch.setattr(keeping, "MOST_ROWS", 10)
    monkeypatch.setattr(keeping, "_STEPS_AT_ONCE", 1)
    train("split.val=0 trainer.max_epochs=2")
    assert_right(np.tile(np.argsort(-LOSSES)[:10], 2))


@pytest.mark.slow
def test_a_users_module_gives_its_losses_and_earlier_exclusions_stay_listed():
    worst, second = np.argsort(-LOSSES)[:2]
    Path("first.csv").write_text(f"row\n{worst}\n")
    job = f"model._target_={HERE}.Own model.tells=true split.val=0"
    train(f"{job} dataset.exclude=first.csv trainer.max_epochs=1")
    line, earlier = listed("--html", "page.html")
    assert float(line["score"]) == pytest.approx(LOSSES[second], rel=1e-3)
    assert (line["row"], line["label"], line["suggested"]) == (f"{second}", f"{second % 3}", "")
    assert (earlier["row"], earlier["score"]) == (f"{worst}", "excluded")
    with pytest.raises(ConfigError, match="its resumes and traces read"):
        listed("--out", "first.csv")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (f"model._target_={HERE}.Own model.tells=false", "under row_losses a tensor"),
        (f"collate=custom collate.source={HERE}.backwards", "must keep the order"),
        (f"dataset.source._target_={HERE}.Stream dataset.num_classes=3", "a stream has no row"),
        ("row_losses=false", "row_losses=false"),
    ],
)
@pytest.mark.slow
def test_it_says_why_rows_have_no_loss(overrides, reason):
    runs.train(f"{FIXED} {overrides} trainer.max_steps=2")
    with pytest.raises(ConfigError, match=reason):
        listed()


def train_in(folder, overrides):
    os.chdir(folder)
    runs.train(overrides)


@pytest.mark.slow
def test_two_ranks_and_then_one_count_every_visit():
    job = f"{FIXED} split.val=5 checkpoint_every=2"
    ranks = "trainer.devices=2 trainer.strategy=ddp"
    on_ranks(2, train_in, Path.cwd(), f"{job} {ranks} trainer.max_epochs=2")
    assert_right(both := drawn(job, epochs=2, ranks=2))
    runs.train(f"{job} trainer.max_epochs=3 ckpt_path=run/checkpoints/last.ckpt")
    assert_right(np.r_[both, drawn(job, epochs=1)])


@pytest.mark.slow
def test_a_wrong_label_is_found_shown_and_left_out():
    rows = [(n % 2 + n / 1000, "<i>", ["=no", "yes"][n % 2 ^ (n == 7)]) for n in range(60)]
    samples.write_csv("table.csv", ["size", "note", "label"], rows)
    job = "dataset=table dataset.path=table.csv split.val=0"
    runs.train(f"{job} trainer.max_epochs=5")
    (line,) = listed("--html", "page.html")
    assert list(line.values())[:-2] == ["7", "table.csv", "9", "'=no", "yes"]
    assert "&lt;i&gt;" in (page := Path("page.html").read_text()) and "<i>" not in page
    left = runs.build(f"{job} dataset.exclude=run/suspects.csv").indices("train")
    assert left.tolist() == [row for row in range(60) if row != 7]
    with pytest.raises(ConfigError, match="Choose another name"):
        listed("--out", "table.csv")
    samples.write_csv("table.csv", ["size", "note", "label"], rows[::-1])
    with pytest.raises(ConfigError, match="written for other data"):
        runs.build(f"{job} dataset.exclude=run/suspects.csv").indices("train")
    with pytest.raises(ConfigError, match="The data has changed"):
        listed()
    np.savez("run/row_losses.npz", about=b'{"version": 2}')
    with pytest.raises(StateError, match="Upgrade"):
        listed()
    Path("run/row_losses.npz").write_bytes(b"PK\3\4")
    with pytest.raises(ConfigError, match="Cannot read"):
        listed()


@pytest.mark.slow
@pytest.mark.parametrize(
    "label", ["dataset.label=kind", "dataset.label=price", "dataset.label=[a,b]"]
)
def test_predict_gives_each_labelled_row_the_loss_that_training_kept(label):
    rows = [(n % 7, "xyz"[n % 3], n % 5 + 0.5, n % 2, n % 3 % 2) for n in range(40)]
    rows[3] = (3, "", "", "", "")
    samples.write_csv("table.csv", ["size", "kind", "price", "a", "b"], rows)
    job = f"dataset=table dataset.path=table.csv dataset.columns=[size] {label} split.val=0"
    runs.train(f"{job} model._target_={HERE}.Line lr=0 trainer.max_epochs=1")
    predicted, lines = runs.predictions(), listed("--top", "100%")
    assert predicted[3]["loss"] == "" and len(lines) == 39
    for line in lines:
        own = predicted[int(line["row"])]
        assert float(line["score"]) == pytest.approx(float(own["loss"]), rel=1e-3)
        assert line["label"] == own["label"]
        if "[" in label:
            assert len({"", *line["label"].split("|")} ^ {"", *line["suggested"].split("|")}) == 1
        else:
            assert line["suggested"][:5] == own["prediction"][:5]


def chat_job():
    tiny_lm.save()
    samples.write_jsonl("chat.jsonl", [{"messages": m} for m in samples.conversations()])
    data = "dataset=chat dataset.path=chat.jsonl dataset.tokenizer=tiny"
    return f"{data} model=causal_lm model.pretrained=tiny model.tokens_at_once=64"


JOBS = {
    "chat": chat_job,
    "masks": lambda: f"dataset=segmentation {samples.segmentation()}",
    "shards": lambda: f"dataset=shards {samples.shards()} transform=cifar",
    "series": lambda: f"dataset=series {samples.series()}",
    "audio": lambda: f"dataset=audio_folder {samples.audio_folder()}",
    "tags": lambda: tiny_encoders.job("TokenClassification"),
    "translation": lambda: tiny_encoders.job("Seq2SeqLM"),
    "pairs": lambda: tiny_encoders.job("SequenceClassification"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_every_kind_of_row_has_its_share_of_a_steps_loss_and_a_place_on_the_page(name):
    job = f"{JOBS[name]()} trainer.max_steps=1 trainer.limit_val_batches=1"
    loss = runs.train(job)["train/loss"]
    lines = listed("--top", "8", "--html", "page.html")
    rows = DataPipeline.from_config(OmegaConf.load("run/config.yaml")).rows_at(0)
    assert sorted(int(line["row"]) for line in lines) == sorted(rows)
    scores = [float(line["score"]) for line in lines]
    assert scores[0] > loss > scores[-1] and np.mean(scores) == pytest.approx(loss, rel=0.05)
    assert Path("page.html").read_text().count(lines[0]["score"]) > 1


@pytest.mark.slow
def test_packs_are_refused():
    runs.train(f"{chat_job()} dataset.pack=64 trainer.max_steps=1")
    with pytest.raises(ConfigError, match="trained on packs"):
        listed()
