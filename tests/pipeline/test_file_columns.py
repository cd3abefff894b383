"""Samplers and loaders over the columns of datasets that are read from files."""

from pathlib import Path

import pytest

from datamod import DataModule
from datamod.errors import ConfigError
from tests import samples


def test_batches_are_bucketed_by_a_column_of_the_file():
    samples.text()
    buckets = {"name": "bucket", "by": "length", "batch_size": 4}
    data = DataModule({"name": "text", "path": "texts.csv"}, batch_sampler=buckets)
    assert sum((batch["tokens"] == 0).sum() for batch in data.train_dataloader()) < 16


def test_a_datasets_own_parts_are_no_mixture():
    samples.mnist()
    with pytest.raises(ConfigError, match="dataset=custom"):
        DataModule({"name": "mnist", "path": "idx"}, sampler="mixture")


def test_prediction_never_skips_as_later_rows_would_move_up():
    samples.image_folder()
    Path("images/a/03.png").write_text("junk")
    data = DataModule({"name": "image_folder", "path": "images"}, on_error="skip")
    with pytest.raises(Exception, match=r"03\.png"):
        list(data.predict_dataloader())
