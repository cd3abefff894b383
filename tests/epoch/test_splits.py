import datetime

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from datamod import DataModule
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset
from tests.support import Apply

SKEWED = ArrayDataset(x=np.arange(100), label=np.arange(100) // 90)


def parts(dataset, seed=0, **split):
    module = DataModule(dataset, split=split, seed=seed)
    found = [module.indices(part).tolist() for part in ("train", "val", "test")]
    assert sorted(row for part in found for row in part) == list(range(len(dataset)))
    return found


def test_only_the_splits_own_seed_moves_it():
    def split(global_seed, **keys):
        torch.manual_seed(global_seed)
        np.random.seed(global_seed)
        return parts(SKEWED, global_seed, **keys)

    assert split(0) == split(1)
    assert DataModule(SKEWED, split={"seed": 1}).indices("val").tolist() != split(0)[1]


@given(st.integers(-5, 2**40))
def test_class_shares_are_kept_for_every_seed(seed):
    val = DataModule(SKEWED, split={"val": 0.2, "seed": seed}).indices("val")
    assert np.bincount(val // 90).tolist() == [18, 2]


@given(st.lists(st.integers(0, 6), min_size=3, max_size=60), st.integers(1, 20), st.integers(0, 20))
def test_holdout_gives_exact_counts_whatever_the_classes(labels, val, test):
    assume(val + test < len(labels))
    found = parts(ArrayDataset(labels, labels), val=val, test=test)
    assert [len(part) for part in found[1:]] == [val, test]


def test_small_classes():
    dataset = ArrayDataset(range(21), [0, 1] * 10 + [2])
    assert all(
        20 in DataModule(dataset, split={"seed": seed}).indices("train") for seed in range(20)
    )
    with pytest.raises(ConfigError, match="every class"):
        parts(dataset, val=1, stratify=True)
    with pytest.raises(ConfigError, match="class labels"):
        parts(range(9), stratify=True)


def test_the_test_part_stays_put():
    tests = [
        parts(SKEWED, test=0.1, **keys)[2]
        for keys in ({"val": 0.1}, {"val": 0.3}, {"name": "kfold", "fold": 2})
    ]
    assert tests[0] == tests[1] == tests[2]


def test_folds():
    folds = [parts(range(11), name="kfold", fold=fold)[1] for fold in range(5)]
    assert list(map(len, folds)) == [3, 2, 2, 2, 2]
    assert sorted(row for fold in folds for row in fold) == list(range(11))
    assert all(
        sum(row >= 90 for row in parts(SKEWED, name="kfold", fold=n)[1]) == 2 for n in range(5)
    )
    with pytest.raises(ConfigError, match="only 3 rows"):
        parts(range(3), name="kfold")


@given(
    st.lists(st.sampled_from("abcdefgh"), min_size=20, max_size=80),
    st.sampled_from(
        [
            {"name": "group"},
            {"name": "group", "test": 0.1},
            {"name": "kfold", "folds": 3, "fold": 1},
        ]
    ),
)
def test_no_group_is_on_two_sides(groups, keys):
    assume(max(map(groups.count, groups)) < len(groups) / 3)
    dataset = ArrayDataset(x=range(len(groups)), label=np.arange(len(groups)) % 2, patient=groups)
    sides = [{groups[row] for row in part} for part in parts(dataset, by="patient", **keys)]
    assert sides[0] and sides[1] and sum(map(len, sides)) == len(set(groups))


@given(st.lists(st.integers(0, 15), min_size=20, max_size=80))
def test_time_splits_by_value_and_never_parts_equal_times(times):
    assume(max(map(times.count, times)) < len(times) / 3)
    found = parts(ArrayDataset(t=times), name="time", by="t", val=0.2, test=0.1)
    train, val, test = ([times[row] for row in part] for part in found)
    assert max(train) < min(val) and max(val) < min(test)


@pytest.mark.parametrize(
    "spell",
    [
        lambda d: f"2024-01-{d:02}",
        lambda d: f"2024-01-{d:02}T03:00:00+02:00",
        lambda d: np.datetime64(f"2024-01-{d:02}"),
        lambda d: datetime.date(2024, 1, d),
    ],
)
def test_time_cut_offs(spell):
    dataset = Apply(5, lambda n: {"when": spell([9, 2, 30, 10, 20][n])})
    found = parts(dataset, name="time", by="when", cutoff="2024-01-10", test_cutoff="2024-01-25")
    assert found == [[0, 1], [3, 4], [2]]


@pytest.mark.parametrize(
    ("column", "keys", "message"),
    [
        (["01/02/2024"] * 5, {"name": "time"}, "ISO"),
        ([1.0, 2, np.nan, 4, 5], {"name": "time"}, "row 2"),
        (["2024-01-01", ""] * 3, {"name": "time"}, "row 1"),
        ([1] * 5, {"name": "time"}, "too few distinct times"),
        (range(5), {"name": "time", "cutoff": 9}, "from 0 to 4"),
        (range(5), {"name": "time", "cutoff": "2024-01-01"}, "no such value"),
        (["a", None, "b", "b", "c"], {"name": "group"}, "row 1"),
        (["a"] * 5, {"name": "group"}, "too few groups"),
        (["train", "holdout"], {"name": "given"}, "'holdout' in row 1"),
    ],
)
def test_unusable_columns_are_named(column, keys, message):
    with pytest.raises(ConfigError, match=message):
        parts(Apply(len(column), lambda n: {"c": column[n]}), by="c", **keys)


def test_a_missing_column_lists_the_near_ones():
    with pytest.raises(ConfigError, match="Did you mean label"):
        parts(SKEWED, name="group", by="lable")


def test_given_rows_columns_and_attributes():
    assert parts(range(5), name="given", val=[3, 0], test=[4]) == [[1, 2], [0, 3], [4]]
    dataset = Apply(4)
    dataset.part = ["Train", " validation", "test", "train"]
    assert parts(dataset, name="given", by="part") == [[0, 3], [1], [2]]
    with pytest.raises(ConfigError) as caught:
        parts(range(5), name="given", train=[0, 1, 1], val=[1, 7])
    assert len(caught.value.faults) == 3


def test_a_saved_split_reloads():
    original = parts(SKEWED, val=0.3, test=0.1)
    DataModule(SKEWED, split={"val": 0.3, "test": 0.1}).save_split("run/split.npz")
    assert parts(SKEWED, name="given", path="run/split.npz") == original
    with pytest.raises(ConfigError, match="made for 100 rows"):
        parts(range(5), name="given", path="run/split.npz")


@pytest.mark.parametrize("val", [0.1, 0.9])
def test_stratify_true_puts_every_class_on_both_sides(val):
    train, held, _ = parts(ArrayDataset(range(100), np.arange(100) // 97), val=val, stratify=True)
    assert max(train) >= 97 and max(held) >= 97 and len(held) == val * 100


@given(st.integers(0, 99))
def test_a_huge_group_does_not_upset_the_size(seed):
    for groups, expected in (
        ([0] * 200 + [1 + n // 10 for n in range(100)], 60),
        ([0] * 270 + [1] * 30, 30),
    ):
        split = {"name": "group", "by": groups, "seed": seed}
        assert len(DataModule(range(300), split=split).indices("val")) == expected
