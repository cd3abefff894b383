import pickle
import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests import samples
from tests.runs import build, predictions, train
from tests.samples import write_csv

START = datetime(2024, 1, 1)
KEYS = {"name": "series", "path": "s.csv", "time": "t", "by": "id", "label": "y", "window": 4}


def hours(n):
    return (START + timedelta(hours=n)).isoformat()


def write(times_by_series, spell=hours):
    """A label is 1000 × its series + its step, and the rows are shuffled."""
    rows = [(s, spell(t), 1000 * s + t) for s, ts in enumerate(times_by_series) for t in ts]
    order = np.random.default_rng(0).permutation(len(rows))
    write_csv("s.csv", ["id", "t", "y"], [rows[n] for n in order])


def pipeline(split="time", **keys):
    return DataPipeline(KEYS | keys, split=split, batch_size=16)


def windows(data, split):
    """The past, scaled back, and the labels."""
    batches, fit = list(data.loader(split)), data.factory().data.fitted["columns"][0]
    past, label = (torch.cat([batch[key] for batch in batches]) for key in ("past", "label"))
    return (
        past[..., 0] * fit["scale"] + fit["centre"]
    ).round().long().numpy(), label.long().numpy()


def firsts(data, split):
    return sorted(windows(data, split)[1][:, 0].tolist())


@settings(max_examples=20)
@given(
    holes=st.lists(st.sets(st.integers(0, 79), max_size=4), min_size=1, max_size=3),
    window=st.integers(1, 5),
    horizon=st.integers(1, 4),
    gap=st.integers(0, 3),
    spell=st.sampled_from([hours, int, lambda n: n / 10]),
)
def test_the_splits_have_exactly_the_whole_windows_of_their_periods(
    holes, window, horizon, gap, spell
):
    times = [set(range(80)) - each for each in holes]
    write(times, spell)
    whole = [
        1000 * s + t
        for s, own in enumerate(times)
        for t in sorted(own)
        if own.issuperset(range(t - window, t + horizon))
    ]
    val, test = 35, 60
    expected = {
        "train": [n for n in whole if n % 1000 + horizon + gap <= val],
        "val": [n for n in whole if val <= n % 1000 <= test - horizon - gap],
        "test": [n for n in whole if n % 1000 >= test],
    }
    assume(all(expected.values()))
    split = {"name": "time", "cutoff": spell(val), "test_cutoff": spell(test), "gap": gap}
    data = pipeline(split, window=window, horizon=horizon)
    for part, starts in expected.items():
        past, label = windows(data, part)
        assert sorted(label[:, 0]) == starts
        assert (np.diff(np.c_[past, label]) == 1).all() and label.shape[1] == horizon
    reader, rows = data.factory().data.reader, data.indices("val")
    assert (reader.labels.values[rows] == windows(data, "val")[1]).all()


def test_scaling_comes_from_the_training_period_and_labels_keep_their_units():
    rows = [(t, t if t < 50 else 1e4, "" if t == 7 else -2 * t, "x") for t in range(100)]
    write_csv("s.csv", ["t", "y", "heat", "remark"], rows)
    data = pipeline({"name": "time", "cutoff": 50}, by=None, horizon=2)
    first, early = data.loader("train").dataset[0], np.arange(50)
    assert first["past"][:, 0] == pytest.approx((early[:4] - early.mean()) / early.std())
    heat = -2.0 * np.delete(early, 7)
    assert first["past"][:, 1] == pytest.approx((heat[:4] - heat.mean()) / heat.std())
    assert first["label"].tolist() == [4, 5]
    assert data.info.shapes == {"past": (4, 2), "label": (2,)}
    assert data.factory().data.notes == ["Left out columns that are not numbers: remark."]
    both = pipeline(by=None, horizon=3, label=["heat", "y"])
    assert both.loader("train").dataset[1]["label"].tolist() == [[-24, 12], [-26, 13], [-28, 14]]


def test_an_empty_label_is_a_hole():
    write_csv("s.csv", ["t", "y"], [(t, "" if t == 6 else t) for t in range(13)])
    for time in ("t", "none"):
        data = pipeline({"val": 0}, by=None, time=time, columns=[])
        assert firsts(data, "train") == [4, 5, 11, 12]
    assert firsts(pipeline({"val": 0}, by=None, max_step=2), "train") == [4, 5, *range(7, 13)]
    write_csv("s.csv", ["t", "y"], [(t, "") for t in range(13)])
    with pytest.raises(ConfigError, match="longest stretch has 0"):
        pipeline(by=None).loader("train")


def test_a_series_that_is_too_short_is_named():
    write_csv("s.csv", ["id", "t", "y"], [("ab"[t == 0], t, t) for t in range(30)])
    (note,) = pipeline().factory().data.notes
    assert note.startswith("1 series have no 4 steps") and note.endswith("s.csv, row 2.")


def test_months_and_changes_of_the_clock_are_no_holes():
    months = [f"{2000 + n // 12}-{n % 12 + 1:02}-01" for n in range(60)]
    write([set(range(60)) - {10}], months.__getitem__)
    data = pipeline({"name": "time", "cutoff": months[48], "gap": 12})
    assert firsts(data, "train") == [*range(4, 10), *range(15, 36)]
    write([range(20)], lambda n: f"2024-03-{n + 1:02}T00:00{'-05:00' if n < 10 else '-04:00'}")
    assert firsts(pipeline({"val": 0}), "train") == list(range(4, 20))


def test_max_step_lets_windows_cross_weekends():
    write([range(30)], lambda n: hours(24 * (n + n // 5 * 2)))
    with pytest.raises(ConfigError, match=r"(?s)longest stretch has 5.*dataset\.max_step"):
        pipeline(window=10).loader("train")
    assert firsts(pipeline({"val": 0}, window=10, max_step="3d"), "train") == list(range(10, 30))


def test_other_splits_keep_held_out_targets_from_training():
    write([range(40), range(40)])
    data = pipeline({"name": "group", "by": "id", "val": 0.5}, horizon=3)
    assert {firsts(data, part)[0] // 1000 for part in ("train", "val")} == {0, 1}
    assert len(data.indices("train")) == len(data.indices("val")) == 34
    write([range(40)])
    data = pipeline({"name": "given", "val": [15, 16]}, horizon=3)
    assert firsts(data, "val") == [19, 20]
    assert firsts(data, "train") == [*range(4, 17), *range(27, 38)]


def test_a_test_file_goes_on_from_the_training_file():
    for name, times in {"train": range(30), "test": range(30, 40)}.items():
        write_csv(f"{name}.csv", ["t", "y"], [(t, t) for t in times])
    data = pipeline({"name": "time", "val": 5}, path="t*.csv", by=None, horizon=2)
    assert firsts(data, "test") == list(range(30, 39))
    assert firsts(data, "val") == list(range(25, 29))
    assert firsts(data, "train") == list(range(4, 24))


def test_batches_are_gathered_and_no_window_is_stored():
    steps = np.arange(20_000)
    pq.write_table(pa.table({"t": steps, "y": np.sin(steps)}), "s.parquet")
    tracemalloc.start()
    data = pipeline(path="s.parquet", by=None, window=2000, horizon=200)
    loader = data.loader("val")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6 and len(pickle.dumps(loader.dataset)) < 1e6  # copies would take 160 MB
    assert "gather" in loader.explain()
    next(iter(loader))["past"].zero_()
    expected = torch.utils.data.default_collate([loader.dataset[n] for n in range(16)])
    torch.testing.assert_close(next(iter(loader)), expected, rtol=0, atol=0)
    assert expected["past"].any()


@pytest.mark.parametrize(
    ("keys", "split", "message"),
    [
        ({}, "holdout", "the windows overlap"),
        ({}, "kfold", "the windows overlap"),
        ({"by": None}, "time", r"(?s)both have the time 2024-01-01T00.*dataset\.by"),
        ({"window": None}, "time", r"needs dataset\.window"),
        ({"time": None}, "time", r"^dataset=series needs dataset\.time"),
        ({"window": 10**12}, "time", "longest stretch has 30"),
        ({"label": "t"}, "time", r"s\.csv, row 2.*number"),
        ({"max_step": 2}, "time", "Give it a unit"),
        ({}, {"name": "time", "gap": "2d"}, r"lower split\.gap=2d"),
        ({}, {"name": "time", "gap": "soon"}, "30min, 12h or 7d"),
    ],
)
def test_what_is_refused(keys, split, message):
    write([range(30), range(30)])
    with pytest.raises(ConfigError, match=message):
        pipeline(split, **keys).loader("train")


@pytest.mark.slow
@pytest.mark.parametrize(("gap", "last"), [(0, 15), (2, 13), ("3d", 12), ("12h", 15)])
def test_a_tables_gap_counts_distinct_times_or_is_a_length_of_time(gap, last):
    split = f"split=time split.by=day split.cutoff=2024-03-16 split.gap={gap}"
    data = build(f"dataset=table {samples.table()} {split}")
    assert data.indices("train").tolist() == list(range(3 * last))
    assert data.indices("val").tolist() == list(range(45, 60))


@pytest.mark.slow
def test_it_trains_and_forecasts_what_follows_a_new_file():
    metrics = train(f"dataset=series {samples.series()} trainer.max_epochs=6")
    assert metrics["val/rmse"] < metrics["val/baseline_rmse"] / 3
    rows = [(hours(t), "b", samples.load(1, t)) for t in range(500, 512)]
    write_csv("new.csv", ["hour", "meter", "kwh"], rows)
    (line,) = predictions("dataset.path=new.csv")
    assert (line["series"], line["after"]) == ("b", hours(511))
    forecast = [float(line[f"prediction_{n}"]) for n in range(3)]
    assert forecast == pytest.approx([samples.load(1, t) for t in (512, 513, 514)], abs=40)
    write_csv("new.csv", ["hour", "meter", "kwh"], [(hours(24 * t), "b", 1) for t in range(20)])
    with pytest.raises(ConfigError, match="longest stretch has 1"):  # the model knows hours
        predictions("dataset.path=new.csv")


@pytest.mark.parametrize(
    ("freq", "form", "is_given"),
    [
        ("MS", "%b %Y", False),
        ("MS", "%m/%Y", False),
        ("MS", "%YM%m", False),
        ("W-SUN", "%G-W%V", False),
        ("Q", "%YQ%q", False),
        ("Q", "Q%q %Y", False),
        ("MS", "%b-%y", True),
        ("MS", "%Y%m", True),
        ("D", "%Y%m%d", True),
        ("W-SUN", "%G%V", True),
    ],
)
def test_periods_follow_each_other_across_years(freq, form, is_given):
    periods = pd.period_range("2020-12-15", periods=24, freq=freq.replace("MS", "M"))
    write(
        [range(24)], lambda n: (periods[n] if freq == "Q" else periods[n].start_time).strftime(form)
    )
    data = pipeline({"val": 0}, date_format=form if is_given else None)
    assert sorted(windows(data, "train")[1][:, 0]) == list(range(4, 24))
    starts = data.factory().data.reader.timeline.starts[:-1]  # the last window has no label
    assert np.array_equal(starts, periods.start_time[4:])


def test_digits_that_may_be_dates_are_refused_where_that_makes_holes():
    write([range(24)], lambda n: f"{2020 + n // 12}{n % 12 + 1:02}")
    with pytest.raises(ConfigError, match=r"dates or numbers.\n.*date_format=%Y%m\."):
        pipeline().indices("train")
    assert len(pipeline({"val": 0}, max_step=1).indices("train")) == 16


@pytest.mark.parametrize("clock", ["%H:%M", "%I:%M:%S %p", "%H.%M.%S", "%H"])
def test_a_day_and_a_clock_give_the_windows_of_one_column(clock):
    write([range(60)])
    expected = windows(pipeline(), "val")
    moments = (START + timedelta(hours=n) for n in range(60))
    rows = [(0, at.date(), at.strftime(clock), n) for n, at in enumerate(moments)]
    write_csv("s.csv", ["id", "day", "clock", "y"], rows[::-1])
    data = pipeline(time=["day", "clock"])
    assert all(map(np.array_equal, windows(data, "val"), expected))
    assert data.factory().data.reader.column_use({}) == (["y"], ["y"], ["id", "day", "clock"])


def test_a_clock_that_is_none_is_named():
    write_csv("s.csv", ["id", "day", "clock", "y"], [(0, "2024-01-13", "1330", 1)])
    with pytest.raises(ConfigError, match="row 2: '1330' in the column clock is no time of day"):
        pipeline(time=["day", "clock"]).indices("train")


def test_a_month_with_a_short_year_names_its_format():
    write([range(9)], lambda n: f"May-{10 + n}")
    with pytest.raises(ConfigError, match="date_format=%b-%y"):
        pipeline().indices("train")
