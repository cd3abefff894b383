"""Faults that look healthy, and healthy data that looks faulty."""

import json

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import transforms
from datamod.cli.commands.inspect import main
from datamod.errors import ConfigError
from tests.inspection.support import (
    ROWS,
    Opaque,
    arrays,
    codes,
    features,
    gaps,
    inspect,
    remarks,
    twins,
)


def test_many_copies_of_short_rows_are_no_chance():
    assert codes(inspect(arrays(np.repeat(features(100), 8, 0)))) == {"identical_samples"}


def test_copies_are_found_beside_a_column_of_ids():
    x, ids = np.tile(features(ROWS // 2), (2, 1)), np.arange(ROWS)[:, None]
    (finding,) = inspect(arrays(x, idx=ids)).findings
    assert finding.code == "identical_samples" and "Compared: x." in finding.message


def test_a_float_tells_samples_apart():
    rows = [{"tok": torch.arange(12) + n % 100, "price": n * 1.1} for n in range(ROWS)]
    report = inspect(rows)
    assert not report.findings and "only in 'price'" in report.remarks[0].message


COPIED = np.tile(features(ROWS // 2), (2, 1))
HALVES = {"name": "given", "val": list(range(ROWS // 2, ROWS))}
WITH_AN_ID = {
    "whole floats": lambda: arrays(COPIED, number=np.arange(ROWS, dtype=np.float32)),
    "a column of floats": lambda: arrays(COPIED, number=np.arange(float(ROWS))[:, None]),
    "named": lambda: Opaque(arrays(COPIED, row_id=features(seed=1)[:, 0])),
    "tuples": lambda: [(x, n / 7, float(n)) for n, x in enumerate(COPIED)],
    "single values": lambda: [dict(zip("abcdef", x), n=float(n)) for n, x in enumerate(COPIED)],
    "text": lambda: [{"text": f"it is text {n % 100}", "id": f"t{n}"} for n in range(ROWS)],
}


@pytest.mark.parametrize("case", WITH_AN_ID)
def test_an_id_hides_no_copies(case):
    report = inspect(WITH_AN_ID[case](), split=HALVES)
    assert twins(report) == [100] and codes(report) == {"identical_samples"}


def test_copies_with_a_time_stamp_are_a_remark():
    report = inspect(arrays(COPIED, time=np.arange(ROWS) + 0.5), split=HALVES)
    assert not report.findings and remarks(report) == {"equal_samples"}
    assert not inspect(arrays(time=np.arange(ROWS) + 0.5)).remarks


MASK, NUMBERS = np.ones((ROWS, 12), int), np.arange(ROWS)


@pytest.mark.parametrize(
    ("columns", "counts", "expected"),
    [
        ({}, [], set()),
        ({"user": NUMBERS}, [0], set()),
        ({"town": NUMBERS % 3}, [100], set()),
        ({"label": features()}, [0], set()),
        ({"label": COPIED}, [100], {"identical_samples"}),
    ],
)
def test_a_constant_field_makes_no_copies(columns, counts, expected):
    report = inspect(arrays(MASK, **columns), split=HALVES)
    assert (twins(report), codes(report)) == (counts, expected)
    assert "constant_input" in remarks(report)
    assert ("identical samples" in gaps(report)) == (not counts)


def test_one_sample_in_every_row_is_a_finding():
    assert codes(inspect(arrays(MASK, label=NUMBERS * 0))) == {"identical_samples"}


def test_the_second_of_three_fields_is_compared():
    ratings = [(n % 100, n, n % 100 / 7) for n in range(ROWS)]
    pairs = [(x, other, n % 2) for n, (x, other) in enumerate(zip(COPIED, features(seed=1)))]
    for rows in (ratings, pairs):
        report = inspect(rows, split=HALVES)
        assert twins(report) == [0] and not report.findings
    assert codes(inspect(ratings[:100] * 2, split=HALVES)) == {"identical_samples"}


def test_a_guessed_label_is_named_in_the_way_out():
    ratings = [(n, n // 10, n / 7) for n in range(ROWS)]
    (finding,) = inspect(ratings, split=HALVES).findings
    assert finding.code == "class_not_in_train" and "set dataset.label" in finding.way_out
    assert not inspect(ratings, split=HALVES, label=2).findings


def zipped(samples):
    return tuple(zip(*samples))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Opaque])
@pytest.mark.parametrize("collate", [zipped, "auto"])
def test_one_fault_is_one_finding(wrap, collate):
    x = torch.as_tensor(features())
    x[:, 2] = torch.nan
    dataset = wrap(data.TensorDataset(x, torch.arange(ROWS) % 2))
    doubled = {"train": lambda sample: (sample[0].double(), sample[1])}
    report = inspect(dataset, collate=collate, batch_size=8, transform=doubled)
    assert sorted(each.code for each in report.findings) == ["dtype_differs", "not_finite"]


def test_nan_from_a_transform_is_found_beside_a_column_of_nan():
    def spoilt(sample):
        return sample | {"other": sample["other"] * np.nan}

    dataset = arrays(weight=np.full(ROWS, np.nan), other=features(seed=1))
    column, batches = inspect(dataset, transform={"train": spoilt}).findings
    assert "'weight'" in column.message and batches.message.endswith("infinity in 'other'.")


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


@pytest.mark.slow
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
