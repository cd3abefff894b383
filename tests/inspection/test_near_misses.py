"""Faults that look healthy, and healthy data that looks faulty."""

import json

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import transforms
from datamod.errors import ConfigError
from datamod.inspection.command import main
from tests.inspection.support import ROWS, Opaque, arrays, codes, features, gaps, inspect, remarks


def test_many_copies_of_short_rows_are_no_chance():
    assert codes(inspect(arrays(np.repeat(features(100), 8, 0)))) == {"identical_samples"}


def test_copies_are_found_beside_a_column_of_ids():
    x, ids = np.tile(features(ROWS // 2), (2, 1)), np.arange(ROWS)[:, None]
    (finding,) = inspect(arrays(x, idx=ids)).findings
    assert finding.code == "identical_samples" and "Compared: x." in finding.message


def test_a_float_tells_samples_apart():
    rows = [{"tok": torch.arange(12) + n % 100, "price": n * 1.1} for n in range(ROWS)]
    assert not inspect(rows).findings


def filled(sample):
    return sample | {"x": torch.as_tensor(sample["x"]).nan_to_num()}


@pytest.mark.parametrize("field", ["x", "label"])
def test_nan_is_a_finding_if_it_survives_the_transform(field):
    columns = {"x": features(2000), "label": features(2000)[:, 0]}
    columns[field][1234] = np.nan
    report = inspect(arrays(**columns), transform={"train": filled, "eval": filled})
    assert codes(report) == ({"not_finite"} if field == "label" else set())
    assert ("missing_values" in remarks(report)) == (field == "x")


def test_nan_is_found_in_batches_that_are_lists():
    rows = [(torch.tensor([n, np.nan]), n % 2) for n in range(ROWS)]
    assert codes(inspect(rows, collate="list")) == {"not_finite"}


@pytest.mark.parametrize(("value", "expected"), [(-np.inf, set()), (np.nan, {"not_finite"})])
def test_a_mask_may_hold_infinity(value, expected):
    assert codes(inspect(arrays(attn_mask=np.full((ROWS, 4), value)))) == expected


def test_a_sampler_that_shards_itself_gives_one_ranks_figures():
    whole = arrays()
    report = inspect(whole, 3, split=0, sampler=data.DistributedSampler(whole, 3, 0))
    assert "rank 0 alone" in gaps(report)["sampling"] and not report.findings
    assert report.to_dict()["ranks"]["splits"]["train"]["repeated"] is None


@pytest.mark.parametrize("is_shared", [True, False])
def test_rows_behind_a_wrapper_are_unknown(is_shared):
    whole = arrays()
    val = data.Subset(whole if is_shared else arrays(features(seed=1)), range(150, ROWS))
    report = inspect({"train": Opaque(data.Subset(whole, range(150))), "val": val})
    assert report.to_dict()["overlap"][0]["rows"] == (None if is_shared else 0)
    assert ("shared rows" in gaps(report)) == is_shared and "rows" in str(report)


@pytest.mark.parametrize("scaled", [["train"], ["train", "val"]])
def test_the_parts_own_normalize_is_compared(scaled):
    parts = {"train": Opaque(arrays()), "val": Opaque(arrays(features(seed=1)))}
    for split in scaled:
        parts[split].transform = transforms.Normalize(0.5, 0.25)
    assert codes(inspect(parts)) == (set() if "val" in scaled else {"scaling_differs"})


def test_unread_test_labels_are_listed():
    test = arrays(features(seed=1), np.arange(ROWS) % 5)
    assert "classes of test" in gaps(inspect({"train": arrays(), "test": test}))


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [("trainer.devices=2 trainer.num_nodes=3", 6), ("trainer.devices=2 --world-size 1", 1)],
)
def test_the_ranks_are_the_trainers(arguments, ranks, capsys):
    main([*arguments.split(), "loader.num_workers=0", "--json"])
    assert json.loads(capsys.readouterr().out)["ranks"]["world_size"] == ranks


@pytest.mark.parametrize("arguments", ["-m seed=1", "sampler=random,weighted", "seed=range(3)"])
def test_a_sweep_is_refused(arguments):
    with pytest.raises(ConfigError, match="takes one point"):
        main(arguments.split())
