"""dataset.where, train_where and exclude."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from datamod import DataPipeline
from datamod.config.rules import check_data_config
from datamod.errors import ConfigError, StateError
from datamod.pipeline.data.exclusions import data_checksum
from datamod.pipeline.factory import Factory
from datamod.sources import ArrayDataset
from tests import samples

PARTS = ("train", "val", "test")
N = np.arange(90)
VISITS = pd.DataFrame(
    {
        "site": np.array(["north", "east", "west"])[N % 3],
        "quality": np.where(N % 10 == 9, np.nan, N % 10 / 10),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(N, "D"),
        "ward": N % 4,
        "urgent": N % 5 == 0,
        "label": np.array(["a", "b"])[N % 2],
    }
)
CONDITIONS = [
    ({"site": "north"}, "site == 'north'"),
    ({"site": ["north", "east"], "quality": {"min": 0.3}}, "site != 'west' and quality >= 0.3"),
    ({"ward": {"not": [0, 3]}, "quality": {"max": 0.7}}, "ward in (1, 2) and quality <= 0.7"),
    ({"day": {"min": "2024-01-20", "max": "2024-03-05"}}, "'2024-01-20' <= day <= '2024-03-05'"),
    ({"quality": {"not": None}, "urgent": False}, "quality == quality and not urgent"),
    ({"label": "a"}, "label == 'a'"),
]


def visits(name="table", **keys):
    if name == "table":
        VISITS.to_csv(path := "visits.csv", index=False)
    else:
        VISITS.to_parquet(path := "visits.parquet", row_group_size=25)
    split = {"name": "hash", "by": "day", "val": 0.3, "test": 0.3}
    return DataPipeline({"name": name, "path": path, **keys}, split=split, batch_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "shards"])
@pytest.mark.parametrize(("condition", "query"), CONDITIONS)
def test_where_keeps_the_rows_that_pandas_does_and_none_changes_sides(name, condition, query):
    whole, kept = visits(name), VISITS.query(query).index
    everywhere, in_training = visits(name, where=condition), visits(name, train_where=condition)
    for part in PARTS:
        rows = whole.indices(part)
        wanted = np.intersect1d(rows, kept).tolist()
        assert everywhere.indices(part).tolist() == wanted
        assert in_training.indices(part).tolist() == (wanted if part == "train" else rows.tolist())


@pytest.mark.parametrize("name", ["table", "shards"])
def test_a_filtered_epoch_has_its_length_and_resumes_only_under_that_filter(name):
    data = visits(name, where={"site": "north"})
    batches = iter(loader := data.loader("train"))
    first, state = next(batches), data.state_dict()
    rest = [batch["label"].tolist() for batch in batches]
    assert len(loader) == 1 + len(rest)
    assert len(first["label"]) + sum(map(len, rest)) == len(data.indices("train"))
    (resumed := visits(name, where={"site": "north"})).resume(state)
    assert [batch["label"].tolist() for batch in resumed.loader("train")] == rest
    with pytest.raises(StateError, match="split"):
        visits(name).resume(state)


def test_only_the_rows_that_are_kept_are_fitted():
    assert visits(train_where={"site": {"not": "west"}}).info.categories == (3,)


@pytest.mark.parametrize("text", ["row,score\n5,0.9\n2,0.8\n5,0.1\n", "Row\r\n2\r\n5\r\n", None])
def test_exclude_takes_the_column_row_of_a_table_or_a_list(text):
    Path("bad.csv").write_text(text or "")
    whole, data = visits(), visits(exclude="bad.csv" if text else [2, 5])
    for part in PARTS:
        assert data.indices(part).tolist() == np.setdiff1d(whole.indices(part), [2, 5]).tolist()


def test_a_mixture_numbers_the_excluded_rows_over_all_parts():
    VISITS.to_csv("a.csv", index=False), VISITS[:30].to_csv("b.csv", index=False)
    parts = {name: {"name": "table", "path": f"{name}.csv"} for name in "ab"}
    data = DataPipeline({"parts": parts, "where": {"site": "north"}, "exclude": [3, 93]}, split=0)
    assert data.indices("train").tolist() == [n for n in range(0, 120, 3) if n not in (3, 93)]


def test_a_ready_made_dataset_is_filtered_by_its_fields():
    source = ArrayDataset(x=N, ward=N % 4, label=N % 2)
    data = DataPipeline({"name": "custom", "source": source, "where": {"ward": 1}}, split=0)
    assert data.indices("train").tolist() == N[1::4].tolist()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"where": {"site": ["north", "easst"]}},
            r"(?s)easst.*which no row has.*east",
        ),
        ({"where": {"sight": "north"}}, "sight is not a column"),
        ({"where": {"site": {"min": 3}}}, "where.site is text"),
        ({"where": {"ward": "three"}}, "Give a number"),
        ({"where": {"ward": {"above": 1}}}, "min, max and not"),
        ({"train_where": {"ward": {"min": 9}}}, r"leaves none of the \d+ train rows"),
        ({"exclude": [90]}, "dataset.exclude has 90, which is out of range"),
        ({"exclude": "table.csv"}, "has no column row"),
        ({"exclude": "absent.csv"}, "absent.csv"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(keys, words):
    samples.table()
    with pytest.raises(ConfigError, match=words):
        visits(**keys).indices("train")


def table_of(numbers, name="rows.csv"):
    samples.write_csv(name, ["x", "label"], [(n / 2, "ab"[n % 2]) for n in numbers])
    return {"name": "table", "path": name}


def own_dataset(numbers):
    return {"source": [(np.float32(n), n % 2) for n in numbers]}


def mixture_of(numbers):
    parts = {"first": table_of(numbers), "second": table_of(range(6), "more.csv")}
    return {"name": "mixture", "parts": parts}


@pytest.mark.parametrize("dataset_of", [table_of, own_dataset, mixture_of])
def test_a_list_with_a_checksum_is_refused_once_rows_have_shifted(dataset_of):
    def kept(numbers):
        dataset = dataset_of(numbers) | {"exclude": "list.csv"}
        return DataPipeline(dataset, split={"val": 0}).indices("train").tolist()

    data = Factory(check_data_config({"dataset": dataset_of(range(8))})).data
    parts = data.members.values() if dataset_of is mixture_of else [data]
    checksum = data_checksum([part.source for part in parts])
    Path("list.csv").write_text(f"row,checksum\n3,{checksum}\n5,\n")
    assert kept(range(8))[:6] == [0, 1, 2, 4, 6, 7]
    for changed in (range(-1, 8), range(1, 9), range(4)):
        with pytest.raises(ConfigError, match="written for other data"):
            kept(changed)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_list_of_rows_is_refused_once_its_files_have_moved(is_mixture):
    for name in ("one/a/0", "one/b/1", "two/a/0", "two/a/1", "two/b/=2", "two/b/=3"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.png").write_bytes(samples.png(np.full((4, 4), len(name), np.uint8)))
    parts = {name: {"name": "image_folder", "path": name} for name in ("one", "two")}
    dataset = {"name": "mixture", "parts": parts} if is_mixture else parts["two"]
    Path("list.csv").write_text(f"row,path\n{(row := 2 + 2 * is_mixture)},b/=2.png\n")

    def kept():
        return DataPipeline(dataset | {"exclude": "list.csv"}, split={"val": 0}).indices("train")

    assert kept().tolist() == [*range(row), row + 1]
    Path("two/b/=3.png").rename("two/a/3.png")
    with pytest.raises(ConfigError, match="but that is now a/3"):
        kept()


@pytest.mark.parametrize("name", ["group", "kfold", "hash"])
def test_a_gap_in_the_groups_names_the_filter_that_leaves_it_out(name):
    VISITS.to_csv(path := "visits.csv", index=False)
    table, split = {"name": "table", "path": path}, {"name": name, "by": "quality"}
    with pytest.raises(ConfigError, match=r"dataset\.where=\{COLUMN:\{not:null\}\}"):
        DataPipeline(table, split=split).indices("train")
    data = DataPipeline({**table, "where": {"quality": {"not": None}}}, split=split)
    assert sorted([*data.indices("train"), *data.indices("val")]) == N[N % 10 != 9].tolist()
