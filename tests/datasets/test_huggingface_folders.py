from pathlib import Path

import pytest

from datamod import DataPipeline
from datamod.errors import ConfigError

datasets = pytest.importorskip("datasets")


def sizes(files):
    for name, classes in files.items():
        (path := Path("folder", name)).parent.mkdir(parents=True, exist_ok=True)
        rows = datasets.Dataset.from_dict({"x": [[0.5]] * 4, "label": [0, 1] * 2})
        rows.cast_column("label", datasets.ClassLabel(names=list(classes))).to_parquet(path)
    return DataPipeline({"name": "huggingface", "path": "./folder"}, split={"val": 0}).info.sizes


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("library").resolve())


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"split=train/0.parquet": "ab", "split=test/0.parquet": "ab"}, "in the split train"),
        ({"0.parquet": "ab", "1.parquet": "ba"}, "files differ in the classes of label"),
    ],
)
def test_files_that_the_library_would_misread_are_refused(files, words):
    with pytest.raises(ConfigError, match=words):
        sizes(files)


def test_files_that_agree_keep_their_parts():
    found = sizes({"train/0.parquet": "ab", "train/1.parquet": "ab", "test/0.parquet": "ab"})
    assert (found["train"], found["test"]) == (8, 4)
