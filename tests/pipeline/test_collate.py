"""Each field is batched in its own way, and batches can be tuples."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

from datamod import DataPipeline, FieldSpec
from datamod.collate import Padded
from datamod.config import registry
from datamod.config.info import Info
from datamod.config.registry import register
from datamod.config.schema.base import DatasetOptions
from datamod.datasets.reader import DatasetReader, Kind
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset, PackedList, Ragged

COLUMNS = {
    "image": (np.zeros((2, 3, 4, 4), np.uint8), FieldSpec("input", Kind.IMAGE, (3, 4, 4))),
    "words": (Ragged([[5], [6, 7]]), FieldSpec("input", Kind.TOKENS, (None,), 9, (10,))),
    "bytes": (Ragged([[1, 2], [3]]), FieldSpec("input", Kind.TOKENS, (None,), None, (256,))),
    "boxes": (
        Ragged([np.ones((1, 4)), np.ones((2, 4))]),
        FieldSpec("target", Kind.BOXES, (None, 4)),
    ),
    "note": (PackedList([{"tags": [1, 2]}, None]), FieldSpec("other", Kind.RAW)),
    "tags": (PackedList([[1, 2], [3]]), FieldSpec("other", Kind.RAW)),
}


class Reader(DatasetReader):
    size = 2

    def __init__(self, options, context):
        self.names = options.path.split()

    def dataset(self, fitted):
        return ArrayDataset(**{name: COLUMNS[name][0] for name in self.names})

    def fields(self, fitted):
        return {name: COLUMNS[name][1] for name in self.names}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    registry.options_of("dataset")  # installed packages must register before the table is swapped
    monkeypatch.setitem(registry._added, "dataset", {})
    register("dataset", "of_all_kinds", DatasetOptions, Reader)


def pipeline_of(dataset, **keys):
    return DataPipeline(dataset, split={"val": 0}, sampler="sequential", num_workers=0, **keys)


def batch_of(names, **keys):
    return next(iter(pipeline_of({"name": "of_all_kinds", "path": names}, **keys).loader("train")))


def test_texts_are_padded_beside_images_boxes_and_raw_cells():
    batch = batch_of(" ".join(COLUMNS))
    assert batch["image"].shape == (2, 3, 4, 4)
    assert batch["words"].tolist() == [[5, 9], [6, 7]]
    assert batch["bytes"].mask.tolist() == [[True, True], [True, False]]
    assert [boxes.shape for boxes in batch["boxes"]] == [(1, 4), (2, 4)]
    assert batch["note"] == [{"tags": [1, 2]}, None] and batch["tags"] == [[1, 2], [3]]


def test_only_a_text_with_no_padding_id_gets_a_mask_on_the_gather_path_too():
    batch = batch_of("words bytes")
    assert torch.is_tensor(batch["words"]) and isinstance(batch["bytes"], Padded)


@pytest.mark.parametrize("collate", ["auto", "pad"])
def test_raw_lists_are_never_padded(collate):
    assert batch_of("image tags", collate=collate)["tags"] == [[1, 2], [3]]


def test_info_describes_every_field_also_from_a_checkpoint():
    info = pipeline_of({"name": "of_all_kinds", "path": "image words"}).info
    assert (info.kind, info.vocab_size, info.fields["image"].shape) == ("image", None, (3, 4, 4))
    words = Info(**asdict(info)).fields["words"]
    assert (words.kind, words.shape, words.vocab_size, words.pad_id) == ("tokens", (None,), 10, 9)


@pytest.fixture
def arrays():
    np.savez("rows.npz", x=np.arange(12.0).reshape(6, 2), y=np.arange(6) % 2)
    return {"name": "arrays", "path": "rows.npz"}


@pytest.mark.parametrize("transform", [None, {"train": lambda batch: batch, "per": "batch"}])
def test_tuples_hold_the_same_values_and_are_still_gathered(arrays, transform):
    keys = {"batch_size": 2} | ({"transform": transform} if transform else {})
    named, data = (
        pipeline_of(arrays, **keys),
        pipeline_of(arrays, collate={"as_tuple": True}, **keys),
    )
    loader = data.loader("train")
    for (x, y), batch in zip(loader, named.loader("train"), strict=True):
        assert x.equal(batch[named.info.input]) and y.equal(batch[named.info.label])
    assert loader.route().obstacle is None
    assert (data.info.input_shape, data.info.label, data.info.num_classes) == ((2,), "1", 2)


def test_a_list_of_names_chooses_and_orders_the_fields():
    words, image = batch_of("image words tags", collate={"as_tuple": ["words", "image"]})
    assert words.tolist() == [[5, 9], [6, 7]] and image.ndim == 4
    with pytest.raises(ConfigError, match=r"names word, which is not a field.\nDid you mean words"):
        batch_of("image words", collate={"as_tuple": ["word"]})
    with pytest.raises(ConfigError, match=r"as_tuple=\[image,words\]"):
        batch_of("image words", collate={"as_tuple": True})


def test_a_ready_dataset_of_dicts_gives_its_input_and_label():
    rows = ArrayDataset(id=np.arange(2), x=np.ones((2, 3)), y=np.array([1, 0]))
    x, y = next(iter(pipeline_of(rows, collate={"as_tuple": True}).loader("train")))
    assert x.shape == (2, 3) and y.tolist() == [1, 0]
