import shlex

import pytest
import torch

import datamod
from datamod.config.schema.base import ComposedOptions
from datamod.inspection.checks.fields import describe_fields
from datamod.inspection.inspected import Inspected
from tests import samples

PRESETS = ["table", "text", "chat", "image_folder", "audio_folder", "segmentation", "shards"]


def first_batch(overrides):
    data = datamod.DataPipeline.from_config(datamod.compose([*overrides, "loader.num_workers=0"]))
    return data, next(iter(data.loader("train")))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PRESETS, "huggingface", "arrays"])
def test_the_fields_that_a_preset_arrived_at_can_be_pasted(name):
    path, *keys = (samples.WRITERS | samples.OTHER_WRITERS)[name]().split()
    data, expected = first_batch([f"dataset={name}", path, *keys])
    assert isinstance(data.settings.dataset, ComposedOptions)
    (pasted,) = shlex.split(describe_fields(Inspected(data.factory()))["override"])
    _, batch = first_batch([f"dataset={name}", path, pasted])
    assert list(batch) == list(expected)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_names_of_any_spelling_are_shown_on_one_line_that_can_be_pasted():
    header = ["mass (kg), net", 'a "b"', "it's ${x}", "null", "label"]
    samples.write_csv(
        "t.csv", header, [(n / 7, n % 3, n % 5, n % 4, "ab"[n % 2]) for n in range(20)]
    )
    table = ["dataset=table", "dataset.path=t.csv"]
    config = datamod.compose([*table, 'dataset.keep="mass (kg), net"'])
    report = datamod.DataModule.from_config(config).inspect()
    (line,) = (line for line in report.to_text().splitlines() if "dataset.fields=" in line)
    declared = datamod.compose([*table, *shlex.split(line)]).dataset.fields
    assert list(declared.features.columns) == header[:4] and declared[header[0]] == "number"
    assert "dataset.fields=" in report.to_html()
