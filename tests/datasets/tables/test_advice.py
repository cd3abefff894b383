"""What may be misread gets a note, and the settings that a message offers work as they stand."""

import re
import shlex
from pathlib import Path

import pyarrow as pa
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from pyarrow import parquet

import datamod
from datamod.datasets.tables.io.overrides import list_override
from datamod.errors import ConfigError
from tests.samples import write_csv


def parsed(overrides):
    """The dataset's keys as Hydra reads them, without the time that composing takes."""
    found = OverridesParser.create().parse_overrides(list(overrides))
    keys = {each.key_or_group.removeprefix("dataset."): each.value() for each in found}
    return OmegaConf.to_container(OmegaConf.create(keys), resolve=True, throw_on_missing=True)


def module(*overrides, path="t.csv", **groups):
    data = datamod.DataModule({"name": "table", "path": path, **parsed(overrides)}, **groups)
    data.setup("fit")
    return data


def refusal(*overrides, **keys):
    with pytest.raises(ConfigError) as caught:
        module(*overrides, **keys)
    assert len(caught.value.faults) == 1
    return str(caught.value)


def offered(message, key):
    (override,) = shlex.split(re.search(rf"add: ('{key}=.*)", message)[1])
    return override


def write_strays(columns):
    """Each column has a word of its own in its last row."""
    header = [*(f"it's {n} (kg)" for n in range(columns)), "town", "zip", "label"]
    rows = [[n + 0.5] * columns + [["Oslo", "NA"][n % 2], n % 3, n / 7] for n in range(20)]
    rows.append([*(f"<{n} $x" for n in range(columns)), "Oslo", 1, "???"])
    write_csv("t.csv", header, rows)


def test_all_stray_words_are_named_at_once():
    write_strays(12)
    message = refusal()
    assert all(f"row 22: '<{n} $x' in the column it's {n} (kg)" in message for n in range(12))
    assert "'???' in the column label" in message


def test_the_offered_missing_words_keep_the_numbers_and_the_usual_gaps():
    write_strays(12)
    overrides = ["dataset=table", "dataset.path=t.csv", offered(refusal(), "dataset.missing")]
    info = datamod.DataModule.from_config(datamod.compose(overrides)).info
    assert info.shapes["features.numeric"] == (13,) and sum(info.sizes.values()) == 20
    assert list(info.categories) == [2]  # Oslo, and the code of a gap


def test_the_offered_categories_include_those_that_were_declared():
    write_strays(3)
    keys = ["dataset.label=town", "dataset.missing=[]"]
    override = offered(refusal(*keys, "dataset.categorical=zip"), "dataset.categorical")
    assert module(*keys, override).info.shapes["features.categorical"] == (5,)


def test_categories_are_not_offered_for_a_column_that_is_declared_numeric():
    write_strays(0)
    assert "dataset.categorical" not in refusal("dataset.numeric=label")


def test_all_columns_of_lists_and_bytes_are_dropped_by_one_setting():
    columns = {"x": [1.5, 2.5], "a list": [[1], []], "2": [b"ok", b"\xff"], "id": [7, 9]}
    table = pa.concat_tables([pa.table(columns | {"label": ["a", "b"]})] * 5)
    parquet.write_table(table, "t.parquet")
    message = refusal("dataset.drop=id", "dataset.categorical=2", path="t.parquet")
    assert "row 2: the column 2 holds bytes that are not UTF-8" in message
    info = module(offered(message, "dataset.drop"), path="t.parquet").info
    assert info.shapes["features.numeric"] == (1,)


@given(st.lists(st.text("\\\"'${}[],?a1é", min_size=1, max_size=6), min_size=1, unique=True))
@example(["null", "True", "007", "1e3", "1_0", "${oc.env:HOME}", "\\${a}", "\\N", "a\\", '\\"'])
def test_any_words_pass_through_a_shell_and_hydra(words):
    override = shlex.split(list_override("dataset.missing", words))
    assert [word.strip() for word in parsed(override)["missing"]] == words


@pytest.mark.parametrize(
    ("form", "keys"),
    [
        ("3/25/{}", ["dataset.date_format='%m/%d/%y'"]),
        ("{}0325", ["dataset.dates=born", "dataset.date_format='%y%m%d'"]),
        ("3/25/{}", ["dataset.drop=born", "dataset.date_format='%m/%d/%y'"]),
    ],
)
def test_a_two_digit_year_in_the_future_gets_a_note(form, keys, caplog):
    rows = [[form.format(year), year / 2, "ab"[year % 2]] for year in range(68, 90)]
    write_csv("t.csv", ["born", "x", "label"], rows)
    module(*keys, split={"name": "time", "by": "born"})
    assert caplog.text.count("in the column born is read as the year 2068") == 1


@pytest.mark.parametrize("form", ["3/25/{}", "25-Mar-{}"])
def test_a_year_whose_century_is_open_is_refused(form):
    write_csv("t.csv", ["born", "label"], [[form.format(n), "ab"[n % 2]] for n in range(68, 90)])
    assert "in the column born may be in 1968 or in 2068" in refusal()


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["cat", "dog", "Cat"], "both 'cat' and 'Cat'"), (["a", "b", "a|b"], "one class or several")],
)
def test_labels_that_may_be_one_class_or_two_are_refused(labels, message):
    write_csv("t.csv", ["x", "label"], [[n / 7, labels[n % 3]] for n in range(30)])
    assert message in (refused := refusal())
    assert module(offered(refused, "dataset.categorical")).info.classes == sorted(labels)


def test_other_years_get_no_note(caplog):
    rows = [[f"3/25/{n:02}", f"{2060 + n}-03-25", "ab"[n % 2]] for n in range(20)]
    write_csv("t.csv", ["past", "planned", "label"], rows)
    module()
    assert "future" not in caplog.text


@pytest.mark.parametrize(
    ("first", "is_refused"),
    [
        (["", "Response", "Response"], True),
        (["", "Your pet", ""], True),
        (["", "cat", "Bergen"], False),
        ([7000, "fish", "Bergen"], False),
    ],
)
def test_a_second_header_row_is_refused(first, is_refused):
    rows = [[7001 + 13 * n, ["cat", "dog"][n % 2], "uvw"[n % 3]] for n in range(20)]
    write_csv("t.csv", ["who", "label", "town"], [first, *rows])
    if is_refused:
        assert "row 2 may be a second header" in refusal()
        assert module("dataset.header_rows=2").info.classes == ["cat", "dog"]
    else:
        assert sum(module().info.sizes.values()) == 21


@pytest.mark.parametrize("first", ["\u00e9meu ", "e\u0301meu"])
def test_a_category_with_a_space_or_a_loose_accent_is_no_second_header(first):
    rows = [["xy"[n % 2], ["\u00e9meu", "dog", "dog"][n % 3]] for n in range(20)]
    write_csv("t.csv", ["town", "label"], [["", first], *rows])
    assert module().info.classes == ["dog", "\u00e9meu"]


def test_a_second_header_over_numbers_is_suggested():
    Path("t.csv").write_text("a,b,label\nAge?,Size?,Pet?\n" + "1,2,x\n3,4,y\n" * 2)
    assert "If that row is a second header, set dataset.header_rows=2." in refusal()
