import warnings

import numpy as np
import pytest

from datamod import DataLoader, DataModule
from datamod.collate import Pad
from datamod.sources import ArrayDataset, Ragged

ROWS = [
    {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [-100, 6, 7]},
    {"input_ids": [8, 9], "attention_mask": [1, 1], "labels": [-100, 9]},
] * 10


def short_row(dataset, **settings):
    batch = next(iter(DataModule(dataset, num_workers=0, **settings).predict_dataloader()))
    return {name: values[1].tolist() for name, values in batch.items()}


def saved(rows):
    pytest.importorskip("datasets").Dataset.from_list(rows).save_to_disk("rows")
    return {"name": "huggingface", "path": "rows"}


@pytest.mark.parametrize("stored", [list, saved])
@pytest.mark.parametrize(
    ("value", "pads"), [(None, (0, -100)), (3, (3, -100)), ({"labels": -1}, (0, -1))]
)
def test_each_field_is_padded_with_its_own_value(stored, value, pads):
    assert short_row(stored(ROWS), collate={"name": "pad", "value": value}) == {
        "input_ids": [8, 9, pads[0]],
        "attention_mask": [1, 1, 0],
        "labels": [-100, 9, pads[1]],
    }


def test_hugging_faces_labels_need_not_hold_the_ignored_value():
    rows = [
        {"input_ids": ids, "labels": ids, "special_tokens_mask": [0] * len(ids)}
        for ids in ([5, 6, 7], [8, 9]) * 10
    ]
    row = short_row(saved(rows))
    assert (row["labels"], row["special_tokens_mask"]) == ([8, 9, -100], [0, 0, 1])


def test_a_bare_pad_puts_no_loss_or_attention_on_padding():
    assert Pad()(ROWS)["labels"][1].tolist() == [-100, 9, -100]
    assert Pad()([(row["input_ids"], row["labels"]) for row in ROWS])[1][1, 2] == -100
    assert [field[1, 2] for field in Pad(value=3)(ROWS).values()] == [3, 0, -100]
    gathered = ArrayDataset(labels=Ragged([np.array(row["input_ids"]) for row in ROWS]))
    assert all(b["labels"][1, 2] == -100 for b in DataLoader(gathered, 2, collate_fn=Pad()))


def test_a_bare_pad_is_quiet_where_nothing_is_misread():
    with warnings.catch_warnings(action="error"):
        assert Pad(value={"labels": 0})(ROWS)["labels"][1].tolist() == [-100, 9, 0]
        assert Pad(mask=True)(ROWS)["labels"].mask[1].tolist() == [True, True, False]
        assert Pad()(ROWS[::2])["labels"].shape == (10, 3)
        assert Pad()([[-100, -3, 4], [2]])[1].tolist() == [2, 0, 0]
