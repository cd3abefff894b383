"""Labels, features, numbers and raw cells, from a table that is held or comes in blocks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from datamod import DataModule, DataPipeline
from datamod.config.fields import declared_fields, field_class
from datamod.datasets.fields.base import FieldContext
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows.base import Block
from datamod.datasets.rows.held import HeldRows
from datamod.datasets.tables.io.sheet import Sheet, class_field
from datamod.errors import ConfigError, StateError
from datamod.sources import ArrayDataset

SIZE = 24
N = np.arange(SIZE)
PARTS = {"train": N[:16], "val": N[16:20], "test": N[20:]}


class Whole(HeldRows):
    def __init__(self, table):
        self.table = table
        super().__init__("table", "rows", (), {}, caches=False)

    def read_sheet(self):
        return Sheet.of(self.table, parts=PARTS)


class InBlocks(Whole):
    """Each block of four rows is parsed alone."""

    is_held = False

    def parsed(self, parser):
        for start in range(0, self.size, 4):
            yield Block(start, start + 4, parser.parse(Sheet.of(self.table[start : start + 4])))

    def encoded(self, parser, state):
        ((name,),) = {tuple(parser.specs(state))}
        pieces = [parser.encode(block.parsed, state)[name].columns for block in self.parsed(parser)]
        joined = {key: np.concatenate([each[key] for each in pieces]) for key in pieces[0]}
        return {name: ArrayDataset(**joined)}


def opened(rows, keys, saved=None, **context):
    options = declared_fields({"a": keys})["a"]
    return field_class(options)(options, FieldContext("a", rows, ReadContext(), saved, **context))


def fitted(field):
    return field.fit([field.observe(PARTS["train"])])


def one_hot(codes):
    return pa.FixedSizeListArray.from_arrays(np.eye(3)[codes].ravel(), 3)


LABELS = {
    "words": ({"a": ["x"] * 8 + ["NA"] * 4 + ["z", "y"] * 6}, {}, ["x", "y", "z"]),
    "numbers as text": ({"a": ["10", "2"] * 12}, {}, [2, 10]),
    "as written": ({"a": ["10", "NA"] * 12}, {"as_written": True}, ["10", "NA"]),
    "answers": ({"a": ["no"] * 12 + ["yes"] * 12}, {}, ["no", "yes"]),
    "booleans": ({"a": [True] * 12 + [False, None] * 6}, {}, [False, True]),
    "hidden": ({"a": [0, 1] * 10 + [-1] * 4}, {}, [0, 1]),
    "signs": ({"a": [1] * 12 + [-1] * 12}, {}, [-1, 1]),
    "counted": ({"a": N % 2}, {"num_classes": 3}, [0, 1, 2]),
    "quantities": ({"a": [1.0] * 4 + [np.nan] * 4 + list(N[8:] / 7)}, {}, None),
    "decimal commas": ({"a": ["1.234"] * 4 + ["2,5"] * 20}, {}, None),
    "tags": ({"a": ["x|y"] * 8 + [""] * 4 + ["z", "NA"] * 6}, {"separator": "pipe"}, None),
    "lists": ({"a": [["x"]] * 8 + [[]] * 8 + [["y", "z"], None] * 4}, {}, None),
    "flags": ({"a": N % 2, "b": N // 12}, {"columns": ["a", "b"]}, None),
    "targets": ({"a": N % 2, "b": N // 8}, {"columns": ["a", "b"]}, None),
    "one-hot": ({"a": one_hot(N // 8)}, {}, [0, 1, 2]),
}


@pytest.mark.parametrize(("columns", "keys", "classes"), LABELS.values(), ids=LABELS)
def test_labels_are_the_same_in_blocks(columns, keys, classes):
    whole = opened(Whole(pa.table(columns)), {"kind": "label", **keys})
    assert whole.labels.classes == classes
    for saved in (None, fitted(whole)):
        blocks = opened(InBlocks(pa.table(columns)), {"kind": "label", **keys}, saved)
        assert fitted(blocks) == fitted(whole)
        np.testing.assert_array_equal(blocks.labels.values, whole.labels.values, strict=True)
        np.testing.assert_array_equal(blocks.labels.missing, whole.labels.missing)


@pytest.mark.parametrize("rows", [Whole, InBlocks])
def test_class_names_keep_their_order_and_match_a_checkpoints(rows):
    table = pa.table([[1, 0, -1, None] * 6], schema=pa.schema([class_field("a", ["7", "3", "5"])]))
    labels = opened(rows(table), "label").labels
    assert (labels.classes, labels.values[:2].tolist()) == (["7", "3", "5"], [1, 0])
    assert labels.missing.tolist() == N[N % 4 > 1].tolist()
    labels = opened(rows(table), "label", {"classes": [3, 7], "several": None}).labels
    assert (labels.classes, labels.values[:2].tolist()) == ([3, 7], [0, 1])


def test_features_are_the_same_in_blocks():
    columns = {
        "late": [None] * 8 + list(N[8:] / 3),
        "word": ["7"] * 4 + ["red", "blue", "green", ""] * 5,
        "day": [f"{n + 1:02}/02/2024" for n in N],  # the first blocks leave the order open
        "price": ["1.234"] * 4 + ["2,5"] * 20,
        "answer": ["yes", "no"] * 12,
        "id": [5] * 8 + [2**60] * 16,
    }
    keys = {"kind": "features", "columns": list(columns)}
    whole, blocks = (opened(rows(pa.table(columns)), keys) for rows in (Whole, InBlocks))
    state = fitted(blocks)
    assert state["columns"] == fitted(whole)["columns"]
    expected = whole.values(state)["a"].columns
    for field in (blocks, opened(InBlocks(pa.table(columns)), keys, state)):
        np.testing.assert_equal(field.values(state)["a"].columns, expected)


@pytest.mark.parametrize("rows", [Whole, InBlocks])
def test_parts_of_a_mixture_share_their_categories(rows):
    fields = [opened(rows(pa.table({"a": cells})), "features") for cells in (N % 2, ["x"] * SIZE)]
    state = fields[0].fit([field.observe(PARTS["train"]) for field in fields])
    assert state["columns"][0]["categories"] == ["0", "1", "x"]
    codes = [field.values(state)["a"].columns["categorical"][:2, 0].tolist() for field in fields]
    assert codes == [[1, 2], [3, 3]]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, [[0, 2], [1, 2]]), ({"separator": "pipe"}, np.eye(3)[[[0, 2], [1, 2]]].tolist())],
)
def test_a_second_label_is_numbered_alike_in_all_parts(keys, expected):
    parts = [Whole(pa.table({"a": [word, "z"] * 12})) for word in "xy"]
    earlier = {"first": opened(parts[0], "label")}
    fields = [opened(rows, {"kind": "label", **keys}, earlier=earlier) for rows in parts]
    state = fields[0].fit([field.observe(PARTS["train"]) for field in fields])
    assert [field.values(state)["a"][:2].tolist() for field in fields] == expected


def test_a_fields_error_names_its_own_key():
    with pytest.raises(ConfigError, match=r"dataset\.fields\.a\.num_classes=0 asks for regression"):
        opened(Whole(pa.table({"a": ["x"] * SIZE})), {"kind": "label", "num_classes": 0})


FRAME = pd.DataFrame({"age": N / 2, "town": ["x", "y", "z"] * 8, "w": N + 1, "sick": N % 2})
FRAME["link"] = [f"http://127.0.0.1:9/{n}" for n in N]  # a cell, and nothing to download
FIELDS = {
    "patient": {"kind": "features", "columns": ["age", "town"]},
    "w": "number",
    "link": "raw",
    "sick": "label",
}


def first_batch(path, **keys):
    data = DataPipeline({"name": "table", "path": path, **keys}, batch_size=8)
    return next(iter(data.loader("train")))


@pytest.mark.parametrize("convert", [lambda f: f, pa.table, lambda f: f.to_dict("records")])
def test_a_table_in_memory_gives_the_batches_of_its_file(convert):
    FRAME.to_csv("t.csv", index=False)
    batch, expected = (first_batch(path, fields=FIELDS) for path in (convert(FRAME), "t.csv"))
    assert batch.pop("link") == expected.pop("link") == list(FRAME.link[batch["w"].numpy() - 1])
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_a_checkpoint_knows_a_frame_without_holding_it():
    def module(frame):
        return DataModule({"name": "table", "path": frame, "fields": FIELDS})

    first = module(FRAME)
    next(iter(first.train_dataloader()))
    torch.save([first.state_dict(), dict(first.hparams)], "state.pt")
    assert b"127.0.0.1" not in Path("state.pt").read_bytes()
    state, _ = torch.load("state.pt", weights_only=True)
    (copy := module(FRAME.copy())).load_state_dict(state)
    next(iter(copy.train_dataloader()))
    with pytest.raises(StateError, match="other data"):
        (changed := module(FRAME.assign(age=N))).load_state_dict(state)
        next(iter(changed.train_dataloader()))


@pytest.mark.parametrize("cache", [False, True])
def test_kept_columns_lose_nothing(cache):
    FRAME.assign(key=N + 2**30).to_csv("t.csv", index=False)
    batch = first_batch("t.csv", label="sick", columns="age", keep=["w", "key"], cache=cache)
    assert batch["w"].dtype == torch.float32
    assert [int(key) - 2**30 for key in batch["key"]] == (batch["w"] - 1).tolist()
