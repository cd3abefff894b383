"""What a run sees of a dataset, for comparing the forms that hold the same rows."""

import csv
from typing import Any, NamedTuple

import numpy as np
import torch

from datamod import DataPipeline

LABEL_KINDS = ("names", "numbers", "signs", "flags", "quantities")


class Outcome(NamedTuple):
    classes: Any
    split: dict[str, list[int]]
    fitted: list[dict[str, Any]]  # the state of each field
    batches: dict[str, list]  # all of each if the fields are declared, else its input and label


def draw_labels(rng, kind, count):
    values = {
        "names": ["owl", "cat", "élan"],
        "numbers": [2, 0, 10, 1],
        "signs": [-1, 1],
        "flags": [False, True],
        "quantities": rng.normal(size=count).round(3).tolist(),
    }[kind]
    return [values[place % len(values)] for place in rng.permutation(count)]


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        (writer := csv.DictWriter(file, list(rows[0]))).writeheader()
        writer.writerows(rows)


def outcome(dataset, split, with_state=True, **settings):
    pipeline = DataPipeline(dataset, split=split, batch_size=16, num_workers=0, **settings)
    data, info, parts = pipeline.factory().data, pipeline.info, ("train", "val", "test")

    def compared(batch):
        return batch if "fields" in dataset else [batch[info.input], batch[info.label]]

    return Outcome(
        info.classes,
        {part: np.asarray(pipeline.indices(part)).tolist() for part in parts},
        states_of(data.fitted) if with_state else [],
        {part: [compared(batch) for batch in pipeline.loader(part)] for part in parts},
    )


def states_of(fitted):
    """Without how the cells were spelled, which belongs to the form."""
    states = (field["state"] for field in fitted["fields"].values())
    return [{key: value for key, value in state.items() if key != "styles"} for state in states]


def plain(value):
    """With tensors as their dtypes and values, which compare exactly."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.nan_to_num(-12345).tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def assert_agree(outcomes):
    """`outcomes` are by the name of their form, and each must equal the first."""
    expected, *_ = outcomes.values()
    assert all(expected.batches.values())
    for form, found in outcomes.items():
        assert found[:3] == expected[:3], form
        assert plain(found.batches) == plain(expected.batches), form
