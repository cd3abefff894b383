from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from datamod import DataModule
from datamod.errors import ConfigError

LABELS = {"train": [0, 1, 2] * 4, "val": [1, 2, 3] * 4}
NOTES = [
    "The val part has classes that the train part lacks: 3.",
    "The train part has classes that the val part lacks: 0.",
]


def custom(train, val):
    return {"name": "custom", "source": train, "val_source": val}


def tensors(labels):
    return TensorDataset(torch.zeros(len(labels), 2), torch.tensor(labels))


def as_tensors():
    return custom(*map(tensors, LABELS.values()))


def as_samples():
    return custom(*([(torch.zeros(2), label) for label in part] for part in LABELS.values()))


def as_arrays():
    for part, labels in LABELS.items():
        np.savez(f"data/{part}.npz", x=np.zeros((len(labels), 2)), y=labels)
    return {"name": "arrays", "path": "data"}


def as_tables():
    for part, labels in LABELS.items():
        rows = "".join(f"{row}.5,{label}\n" for row, label in enumerate(labels))
        Path(f"data/{part}.csv").write_text(f"x,label\n{rows}")
    return {"name": "table", "path": "data"}


def as_images():
    for part, labels in LABELS.items():
        for label in set(labels):
            Path(f"data/{part}/{label}").mkdir(parents=True)
            Image.new("RGB", (4, 4)).save(f"data/{part}/{label}/a.png")
    return {"name": "image_folder", "path": "data"}


def as_hugging_face(**names):
    datasets, parts = pytest.importorskip("datasets"), {}
    for part, labels in LABELS.items():
        parts[part] = datasets.Dataset.from_dict({"x": [[0.5]] * len(labels), "label": labels})
        if names:
            parts[part] = parts[part].cast_column("label", datasets.ClassLabel(names=names[part]))
    datasets.DatasetDict(parts).save_to_disk("data")
    return {"name": "huggingface", "path": "data"}


@pytest.mark.parametrize(
    "stored", [as_tensors, as_samples, as_arrays, as_tables, as_images, as_hugging_face]
)
def test_classes_that_only_one_part_has_are_noted_once(stored, caplog):
    Path("data").mkdir()
    assert DataModule(stored()).info.classes
    assert [note for note in caplog.messages if "lacks" in note] == NOTES


def test_parts_that_number_their_classes_differently_are_refused():
    train, val = tensors([0, 1, 2] * 4), tensors([0, 1] * 4)
    train.classes, val.classes = ["ant", "bee", "cat"], ["ant", "cat"]
    with pytest.raises(ConfigError, match="Class 1 is 'bee' in the train part, but 'cat' in the v"):
        DataModule(custom(train, Subset(val, range(4)))).setup("fit")
    val.classes = ["ant", "bee"]
    assert DataModule(custom(train, val)).info.classes == train.classes


def test_hugging_faces_splits_must_list_the_same_classes():
    with pytest.raises(ConfigError, match="align_labels_with_mapping"):
        DataModule(as_hugging_face(train=list("abcd"), val=list("bacd"))).setup("fit")
