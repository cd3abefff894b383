"""A sample of several inputs, from the command line to its predictions."""

from pathlib import Path

import pytest

from datamod.errors import ConfigError
from tests import runs, samples, tiny_lm

FIELDS = (
    "dataset.fields={file:image,report:{kind:text,tokenizer:tiny},"
    "patient:{kind:features,columns:[age,sex]},outcome:label}"
)
MODEL = """
import lightning, torch
from torch import nn

class Net(lightning.LightningModule):
    def __init__(self, info):
        super().__init__()
        self.words = nn.EmbeddingBag(info.fields["report"].vocab_size, 2)
        self.head = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, info.num_classes))

    def forward(self, batch):
        top = batch["file"][:, 0, :9].float().mean((1, 2))[:, None] / 60 - 1
        inputs = top, self.words(batch["report"][:, :3]), batch["patient"]["numeric"]
        return self.head(torch.cat(inputs, 1))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch), batch["outcome"])

    def validation_step(self, batch, index):
        self.log("val/loss", self.training_step(batch, index), batch_size=len(batch["outcome"]))

    def predict_step(self, batch, index):
        return self(batch)
"""


def visits():
    """The outcome needs the image, the report and the age."""
    samples.image_folder(), tiny_lm.save_tokenizer()
    rows = []
    for n in range(samples.ROWS):
        is_top, is_good, is_old = n % 3 == 0, n % 2 == 0, n % 5 < 2
        cells = ["bad", "good"][is_good], 30 + 40 * is_old, "fm"[n % 7 < 3]
        rows.append((f"images/{'abc'[n % 3]}/{n:02}.png", *cells, f"{is_top + is_good + is_old}x"))
    samples.write_csv("visits.csv", ["file", "report", "age", "sex", "outcome"], rows)
    samples.write_csv("new.csv", ["sex", "age", "report", "file"], (row[3::-1] for row in rows))
    return [row[-1] for row in rows]


@pytest.mark.slow
def test_a_module_of_your_own_learns_from_an_image_a_text_and_a_table(monkeypatch, caplog):
    outcomes = visits()
    Path("visit_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(".")
    caplog.set_level("INFO")
    data = f"dataset=table dataset.path=visits.csv {FIELDS} model._target_=visit_model.Net"
    assert runs.train(f"{data} lr=0.03 trainer.max_epochs=12")["val/loss"] < 0.2
    assert "inputs file, report, age, sex; target outcome; left out none" in caplog.text
    assert [row["prediction"] for row in runs.predictions("dataset.path=new.csv")] == outcomes


def test_a_plain_network_is_not_left_to_ignore_declared_inputs():
    visits()
    with pytest.raises(ConfigError, match="has the inputs file, report, patient, but a plain"):
        runs.train(f"dataset=table dataset.path=visits.csv {FIELDS}")


@pytest.mark.slow
def test_shards_of_raw_text_get_a_way_out_that_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (f'{{"body": "word {n % 2}", "score": {n / 2}, "label": {n % 2}}}\n' for n in range(20))
    Path("texts.jsonl").write_text("".join(lines))
    shards = "dataset=shards dataset.path=texts.jsonl trainer.max_epochs=1"
    with pytest.raises(ConfigError, match=r"(?s)input is text.*dataset.fields=\{TEXT:text,LABEL"):
        runs.train(f"{shards} dataset.text=body")
    assert "val/acc" in runs.train(f"{shards} dataset.fields={{body:text,label:label}}")
