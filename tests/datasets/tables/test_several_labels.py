"""Multi-label and several-target columns, from the file to the predictions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, f1_score

from datamod import DataModule
from datamod.errors import ConfigError
from datamod.training.tasks.several_labels import MultiLabelScores
from tests.runs import predictions, train

X = np.random.default_rng(0).normal(size=(200, 2))
RUN = "dataset=table dataset.path=t.csv trainer.max_epochs=3"
NAMES = ["high", "rare", "right"]
HAS = np.stack([X[:, 1] > 0, X[:, 0] >= np.sort(X[:, 0])[-10], X[:, 0] > 0], 1)
TAGS = [[name for name, has in zip(NAMES, row) if has] for row in HAS]


def write(header, cells, name="t.csv"):
    lines = (f"{x},{y},{cell}" for (x, y), cell in zip(X, cells))
    Path(name).write_text("\n".join([f"x,y,{header}", *lines]))
    return {"name": "table", "path": name}


def columns():
    cells = [f"{int(a)},{'yes' if b else 'no'},{c}" for a, b, c in HAS]
    return write("high,rare,right", cells) | {"label": NAMES}


def tags():
    return write("label", map(" | ".join, TAGS)) | {"label_separator": "|"}


def lists():
    rows = ({"x": x, "y": y, "label": own} for (x, y), own in zip(X, TAGS))
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"name": "table", "path": "t.jsonl"}


def manifest():
    Image.new("RGB", (4, 4)).save("a.png")
    option = write("file,label", (f"a.png,{' '.join(own)}" for own in TAGS))
    return option | {"name": "image_folder", "label_separator": "space"}


@pytest.mark.parametrize("form", [columns, tags, lists, manifest])
def test_each_form_gives_the_same_labels_also_from_the_cache(form):
    option = form()
    for cache in (False, True, True):
        data = DataModule(option | {"cache": cache}, batch_size=200)
        (batch,) = data.predict_dataloader()
        assert torch.equal(batch["label"], torch.tensor(HAS).float())
        assert data.info.classes == NAMES and data.info.multilabel
        assert form is manifest or batch["features"]["numeric"].shape == (200, 2)


def test_every_split_has_its_share_of_a_rare_class():
    for seed in range(5):
        data = DataModule(tags(), split={"val": 0.2, "test": 0.1, "seed": seed})
        assert [HAS[data.indices(part), 1].sum() for part in ("val", "test")] == [2, 1]
        fold = DataModule(tags(), split={"name": "kfold", "folds": 5, "fold": seed})
        assert HAS[fold.indices("val"), 1].sum() == 2


def test_weighting_draws_a_rare_class_as_often_as_the_others():
    def shares(**keys):
        sampler = {"name": "weighted", "num_samples": 4000, **keys}
        (batch,) = DataModule(tags(), sampler=sampler, batch_size=4000).train_dataloader()
        return batch["label"].mean(0)

    assert shares()[1] == pytest.approx(1 / 4, abs=0.03)  # the fourth is rows with no class
    assert shares(weights={"high": 1e6})[0] > 0.99


def test_a_gap_drops_its_row_but_an_empty_cell_of_tags_has_no_class():
    data = DataModule(write("label", ["a", "", "NA", "a|b"]) | {"label_separator": "|"}, split=0)
    assert data.indices("train").tolist() == [0, 1, 3] and data.info.classes == ["a", "b"]
    data = DataModule(write("a,b", ["1,2", "3,", "4,5"]) | {"label": ["b", "a"]}, split=0)
    assert data.indices("train").tolist() == [0, 2] and data.info.targets == ["b", "a"]


def test_faults_and_doubts_name_the_way_out():
    with pytest.raises(ConfigError, match="row 2: the label b is 'cat'"):
        DataModule(write("a,b", ["1,cat", "0,dog"]) | {"label": ["a", "b"]}).setup()
    Path("hot.jsonl").write_text('{"x": 1, "label": [0, 1, 0]}\n' * 5)
    with pytest.raises(ConfigError, match="a column each"):
        DataModule({"name": "table", "path": "hot.jsonl"}).setup()
    with pytest.raises(ConfigError, match="label_separator=pipe"):
        DataModule(write("label", ["a", "b", "a|b"] * 9)).setup()


def test_multilabel_scores_are_scikit_learns():
    outputs, scores = torch.tensor(X @ [[0.2, 1, 1], [1, 0.5, 0]]), MultiLabelScores(len(NAMES))
    for rows in (slice(0, 7), slice(7, None)):
        scores.update(torch.tensor(1.0), outputs[rows], torch.tensor(HAS[rows]).float())
    assert {name: float(value) for name, value in scores.compute().items()} == pytest.approx(
        {
            "loss": 1,
            "acc": accuracy_score(HAS, outputs > 0),
            "f1": f1_score(HAS, outputs > 0, average="micro"),
            "macro_f1": f1_score(HAS, outputs > 0, average="macro"),
        }
    )


def test_multilabel_scores_count_every_row_of_a_large_split():
    scores, one = MultiLabelScores(1), torch.ones(1, 1)
    scores.matches += 2**24  # where float32 stops counting
    scores.counts += 2**24
    scores.update(torch.tensor(1.0), one, one)
    assert [scores.matches.item(), *scores.counts.flatten().tolist()] == [2**24 + 1] * 4


@pytest.mark.slow
def test_tags_are_learnt_and_predicted_by_the_checkpoints_classes():
    tags()
    metrics = train(
        "dataset=table dataset.path=t.csv dataset.label_separator=pipe trainer.max_epochs=3"
    )
    assert metrics["val/f1"] > 0.85
    Path("new.csv").write_text("x,y,label\n-2,2,high\n1,2,right|high\n-2,-2,\n")
    rows = predictions("dataset.path=new.csv", "--probabilities")
    for name in ("prediction", "label"):
        assert [row[name] for row in rows] == ["high", "high|right", ""]
    assert float(rows[1]["probability_high"]) > 0.9 > 0.1 > float(rows[0]["probability_rare"])


@pytest.mark.slow
def test_a_small_target_is_learnt_beside_a_large_one():
    write("grams,metres", (f"{x * 1e5},{y / 100}" for x, y in X))
    metrics = train(
        "dataset=table dataset.path=t.csv dataset.label=[grams,metres] trainer.max_epochs=3"
    )
    rows = predictions("--split=val")
    for name in ("grams", "metres"):
        errors = [float(row[f"prediction_{name}"]) - float(row[f"label_{name}"]) for row in rows]
        rmse = metrics[f"val/{name}/rmse"]
        assert rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-3)
        assert rmse < metrics[f"val/{name}/baseline_rmse"] / 4
