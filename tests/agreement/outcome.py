"""What a run sees of a dataset, for comparing the forms that hold the same rows."""

from typing import Any, NamedTuple

import numpy as np
import torch

from datamod import DataPipeline

LABEL_KINDS = ("names", "numbers", "signs", "flags", "quantities")


class Outcome(NamedTuple):
    classes: Any
    split: dict[str, list[int]]
    fitted: dict[str, Any]
    batches: dict[str, list]  # the input and the label of each


def draw_labels(rng, kind, count):
    values = {
        "names": ["owl", "cat", "élan"],
        "numbers": [2, 0, 10, 1],
        "signs": [-1, 1],
        "flags": [False, True],
        "quantities": rng.normal(size=count).round(3).tolist(),
    }[kind]
    return [values[place % len(values)] for place in rng.permutation(count)]


def outcome(dataset, split, fitted_keys=()):
    pipeline = DataPipeline(dataset, split=split, batch_size=16, num_workers=0)
    data, info, parts = pipeline.factory().data, pipeline.info, ("train", "val", "test")
    return Outcome(
        info.classes,
        {part: np.asarray(pipeline.indices(part)).tolist() for part in parts},
        {key: data.fitted[key] for key in fitted_keys},
        {
            part: [(batch[info.input], batch[info.label]) for batch in pipeline.loader(part)]
            for part in parts
        },
    )


def assert_agree(outcomes):
    """`outcomes` are by the name of their form, and each must equal the first."""
    expected, *_ = outcomes.values()
    assert all(expected.batches.values())
    for form, found in outcomes.items():
        assert found[:3] == expected[:3], form
        torch.testing.assert_close(
            found.batches, expected.batches, rtol=0, atol=0, msg=lambda text, f=form: f"{f}: {text}"
        )
