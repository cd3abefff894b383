"""The figures are true, healthy configs have no findings, and inspecting leaves no trace."""

import gc
import json
import multiprocessing
import random
import warnings
from collections import Counter
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import datamod
from datamod.inspection.checks import epochs
from datamod.inspection.findings import Log
from datamod.inspection.hashing import hash_rows
from datamod.inspection.inspected import Inspected
from datamod.inspection.report import inspect_data
from datamod.sources import ArrayDataset, Ragged
from datamod.sources.ragged import Flat
from tests import samples
from tests.inspection.support import (
    ROWS,
    Opaque,
    Stream,
    arrays,
    features,
    gaps,
    inspect,
    inspect_config,
)


def sequences(rows=ROWS):
    return arrays(
        Ragged(np.random.default_rng(n).integers(1, 999, 3 + n % 23) for n in range(rows))
    )


def assert_healthy(report):
    assert not report.findings
    facts = report.to_dict()
    assert json.loads(json.dumps(facts, allow_nan=False)) == facts and facts["version"] == 1
    assert facts["checks"]["resume_is_exact"]["status"] == "passed"
    assert facts["engine"]["samples_per_second"] > 0
    assert "No findings" in str(report) and "<h2>Samples" in report.to_html()


@pytest.mark.slow
@pytest.mark.parametrize("name", samples.WRITERS)
def test_each_built_in_dataset_is_healthy(name):
    if name == "huggingface":
        pytest.importorskip("datasets")
    report = inspect_config(f"dataset={name}", samples.WRITERS[name](), world_size=2)
    if "mnist" in name:  # its test part is a copy of its training part
        assert {finding.code for finding in report.findings} == {"identical_samples"}
    else:
        assert_healthy(report)


def windows():
    np.save("tokens.npy", np.random.default_rng(0).integers(0, 500, 4000).astype(np.uint16))
    return {"name": "text", "path": "tokens.npy", "window": 16}


def prices():
    return {"name": "table", "path": samples.table().partition("=")[2], "label": "price"}


def pillow():
    return [(Image.fromarray(image), int(label)) for image, label in zip(*samples.pictures())]


HEALTHY = {
    "digits": lambda: inspect_config("loader.num_workers=auto", "split.test=0.1", world_size=3),
    "regression": lambda: inspect(prices()),
    "windows": lambda: inspect(windows()),
    "no labels": lambda: inspect(features()),
    "no validation": lambda: inspect(arrays(), split=0),
    "kfold": lambda: inspect(arrays(), split="kfold", sampler="weighted"),
    "opaque": lambda: inspect(Opaque(arrays()), 2),
    "tensors": lambda: inspect(ArrayDataset(torch.randn(99, 4).bfloat16(), torch.rand(99))),
    "strings": lambda: inspect([(f"text {n}", n % 2) for n in range(ROWS)]),
    "pillow": lambda: inspect(pillow(), collate="list"),
    "batching off": lambda: inspect(arrays(), batch_size="none"),
    "ragged, batching off": lambda: inspect(sequences(), batch_size="none"),
    "stream": lambda: inspect(Stream(arrays()), 2, shard=True),
    "ragged stream": lambda: inspect(Stream(sequences()), collate="pad"),
    "bucket": lambda: inspect(Opaque(sequences()), 2, batch_sampler="bucket"),
    "budget": lambda: inspect(
        sequences(), batch_sampler={"name": "token_budget", "max_tokens": 99}
    ),
    "pack": lambda: inspect(sequences(), collate="pack"),
    "per class": lambda: inspect(
        arrays(), batch_sampler={"name": "per_class", "classes": 1, "rows": 8}
    ),
    "own collate": lambda: inspect(sequences(), collate=list),
    "mixed sizes": lambda: inspect_config(
        "dataset=image_folder", samples.image_folder((20, 28)), "transform=cifar"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_config_has_no_findings(case):
    assert_healthy(HEALTHY[case]())


class Shuffler:
    def __init__(self, source):
        self.order, self.passes = list(range(len(source))), 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


@given(
    rows=st.integers(1, 70),
    size=st.integers(1, 9),
    ranks=st.integers(1, 6),
    drop_last=st.booleans(),
    kind=st.sampled_from(["random", "weighted", "bucket", "custom", "off"]),
)
def test_the_planned_epoch_is_what_the_ranks_read(rows, size, ranks, drop_last, kind):
    batching = {"batch_size": size, "drop_last": drop_last}
    keys = {
        "bucket": {"batch_sampler": {"name": "bucket", "by": np.arange(rows) % 7, **batching}},
        "custom": {"sampler": Shuffler, **batching},
        "weighted": {"sampler": {"name": "weighted", "weights": np.arange(rows) + 1}, **batching},
        "off": {"batch_size": "none"},
    }.get(kind, batching)
    module = datamod.DataModule(np.arange(rows), split=0, num_workers=0, **keys)
    subject = Inspected(datamod.pipeline.factory.Factory(module.pipeline.settings))
    epoch, read = epochs.plan_epoch(subject, ranks), []
    for rank in range(ranks):
        read.append([np.ravel(b).tolist() for b in subject.factory.loader("train", rank, ranks)])
        subject.rewind()
    batches = [batch for step in zip(*read, strict=True) for batch in step]
    assert epoch.sizes.tolist() == list(map(len, batches))
    assert epoch.rows.tolist() == [row for batch in batches for row in batch]
    if kind != "bucket" or not drop_last:
        assert len(epoch.rows) == rows - epoch.dropped + epoch.repeated


@given(st.lists(st.lists(st.integers(-1, 1), max_size=3), min_size=1, max_size=30))
def test_hashes_are_equal_for_equal_rows_only(rows):
    flat = Flat(np.array([v for row in rows for v in row], np.int8), np.array([*map(len, rows)]))
    padded = np.array([(row + [0] * 3)[:3] for row in rows], np.float64)
    for hashes, values in ((hash_rows(flat), rows), (hash_rows(padded), padded.tolist())):
        keys = list(map(tuple, values))
        assert len(set(zip(hashes.tolist(), keys))) == len(set(keys)) == len(set(hashes.tolist()))


def test_sampling_and_ranks_match_a_real_epoch():
    dataset = arrays(label=(np.arange(ROWS) < 40) * 1, id=np.arange(ROWS))
    module = datamod.DataModule(dataset, sampler="weighted", batch_size=10, num_workers=0)
    facts = inspect_data(module.pipeline.factory(), 3).to_dict()
    read = {
        s: [list(module.pipeline.factory().loader(s, r, 3)) for r in range(3)]
        for s in ("train", "val")
    }
    drawn = Counter(id for rank in read["train"] for batch in rank for id in batch["id"].tolist())
    rare = sum(times for id, times in drawn.items() if id < 40)
    assert facts["sampling"] == {
        "rows": 160,
        "draws": 162,
        "distinct_rows": len(drawn),
        "most_repeats": max(drawn.values()),
        "classes_before": [128, 32],
        "classes_after": [162 - rare, rare],
        "groups": None,
    }
    assert facts["ranks"]["splits"] == {
        "train": {"steps": [*map(len, read["train"])], "dropped": 0, "repeated": 2},
        "val": {"steps": [*map(len, read["val"])], "dropped": 0, "repeated": 0},
    }


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Opaque])
@pytest.mark.parametrize("batching", ["none", "bucket"])
def test_padding_and_the_largest_batch_match_a_real_epoch(wrap, batching):
    collate = {"name": "pad", "multiple_of": 4, "max_length": 22}
    module = datamod.DataModule(
        wrap(sequences()), collate=collate, batch_sampler=batching, num_workers=0
    )
    facts = inspect_data(module.pipeline.factory()).to_dict()["batches"]
    read = [batch["x"] for batch in module.train_dataloader()]
    padding = sum(int((x == 0).sum()) for x in read) / sum(x.numel() for x in read)
    assert facts["padding"]["waste"] == pytest.approx(padding)
    assert np.prod(facts["largest"]["shapes"]["x"]) == max(x.numel() for x in read)


def test_columns_give_gaps_and_unseen_shares():
    rows = [("" if n < 3 else n, "new" if n == 19 else "ab"[n % 2], n % 2) for n in range(20)]
    samples.write_csv("t.csv", ["size", "town", "label"], rows)
    split = {"name": "given", "val": [16, 17, 18, 19]}
    size, town = inspect({"name": "table", "path": "t.csv"}, split=split).to_dict()["columns"]
    assert (size["missing"], town["unseen"], town["fitted"]) == (3, {"val": 0.25}, "2 categories")


@pytest.mark.slow
def test_an_endless_sampler_is_cut_off(monkeypatch):
    class Endless:
        def __iter__(self):
            return (random.randrange(ROWS) for _ in count())

    monkeypatch.setattr(epochs, "MAX_DRAWS", 5000)
    report = inspect(arrays(), split=0, sampler=Endless())
    assert not report.findings and "Partial" in gaps(report)["sampling"]


class Drifting(Opaque):
    def __init__(self, inner):
        self.inner, self.epoch, self.generator = inner, 0, np.random.default_rng(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        return self.inner[row]["x"] + self.epoch + self.generator.random() + random.random()


class Resumable(Stream):
    at = 0

    def __iter__(self):
        while self.at < len(self.inner):
            self.at += 1
            yield self.inner[self.at - 1]["x"]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: datamod.DataModule(Drifting(arrays()), sampler=Shuffler, num_workers=0),
        lambda: datamod.DataModule(Drifting(arrays()), num_workers=1),
        lambda: datamod.DataModule(
            {"train": Resumable(arrays()), "val": Resumable(arrays(features(seed=1)))}
        ),
    ],
)
def test_inspecting_in_mid_epoch_changes_nothing(make):
    def run(inspects):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        module = make()
        loader = module.train_dataloader()
        batches = iter(loader)
        seen = [next(batches)]
        if inspects:
            gc.collect()  # or an earlier test's workers may end in between
            workers = set(multiprocessing.active_children())
            assert not inspect_data(module.pipeline.factory(), 1).findings
            assert set(multiprocessing.active_children()) == workers
        state = module.state_dict()
        seen += [*batches, *loader, *module.val_dataloader()]
        module.teardown()
        draws = random.random(), np.random.random(), torch.rand(1).item()
        return state, draws, [batch.tolist() for batch in seen]

    assert run(inspects=True) == run(inspects=False)


def test_a_stream_that_cannot_start_again_is_left_unread():
    class OneShot(Stream):
        def __iter__(self):
            return self.inner

    module = datamod.DataModule(OneShot(n for n in range(50)), batch_size=50)
    report = inspect_data(module.pipeline.factory())
    assert "dataset.inner is an iterator" in gaps(report)["batches"] and not report.findings
    assert next(iter(module.train_dataloader())).tolist() == list(range(50))


def test_arrays_are_not_read_row_by_row(monkeypatch):
    reads, read = [], ArrayDataset.__getitem__
    counted = lambda self, row: reads.append(row) or read(self, row)  # noqa: E731
    counted.__module__ = ArrayDataset.__module__
    monkeypatch.setattr(ArrayDataset, "__getitem__", counted)
    report = inspect(arrays(features(100_000)), 4, batch_size=1000)
    assert not report.findings and "identical samples" not in gaps(report) and len(reads) < 100


def test_the_warnings_of_a_dataset_reach_the_user():
    class Noisy(Opaque):
        def __getitem__(self, row):
            warnings.warn("corrupt EXIF", UserWarning, stacklevel=1)
            return self.inner[row]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        factory = datamod.DataModule(Noisy(arrays(features(20))), num_workers=0).pipeline.factory()
        factory.data.samples.sample  # noqa: B018
        caught.clear()
        inspect_data(factory, examples=False)
    assert "corrupt EXIF" in [str(each.message) for each in caught]


def test_each_read_error_keeps_its_message():
    log = Log()
    for what, cause in {"batches": "bad row", "speed": "bad row", "samples": "bad collate"}.items():
        with log.reading(what):
            raise ValueError(cause)
    assert [each.message for each in log.findings] == ["Reading raised ValueError: bad row"]
    assert [each.why for each in log.gaps] == [
        *["Skipped: reading raised ValueError."] * 2,
        "Skipped: reading raised ValueError: bad collate",
    ]
