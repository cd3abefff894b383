"""The same images give the same batches, classes and split in every form."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.agreement.outcome import LABEL_KINDS, assert_agree, draw_labels, outcome
from tests.samples import png, write_tar

SPLIT = {"val": 0.25, "test": 0.2}
PIXELS = ("colour", "grey and colour", "12 bits", "several sizes")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


def draw_images(seed):
    """The files' bytes and their labels, by class as a folder has them."""
    rng, pixels = np.random.default_rng(seed), PIXELS[seed % len(PIXELS)]
    count, size = int(rng.integers(30, 50)), rng.integers(4, 9, 2)

    def image():
        shape = rng.integers(4, 9, 2) if pixels == "several sizes" else size
        if pixels == "12 bits":
            return rng.integers(0, 4096, shape, np.uint16)
        is_grey = pixels == "grey and colour" and rng.random() < 0.5
        return rng.integers(0, 256, shape if is_grey else (*shape, 3), np.uint8)

    labels = sorted(draw_labels(rng, LABEL_KINDS[seed % len(LABEL_KINDS)], count))
    return [png(image()) for _ in labels], labels


def write_forms(images, labels):
    """Each form's dataset, by its name."""
    names = [f"{label}/{number:02}" for number, label in enumerate(labels)]
    for name, image in zip(names, images):
        (path := Path("folders", f"{name}.png")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)
    lines = [f"folders/{name}.png,{label}" for name, label in zip(names, labels)]
    Path("list.csv").write_text("\n".join(["path,label", *lines]), encoding="utf-8")
    forms = {"manifest": {"name": "image_folder", "path": "list.csv"}}
    for start in range(0, len(images), 20):
        members = []
        for row in range(len(images))[start : start + 20]:
            members.append((f"{row}.png", images[row]))
            members.append((f"{row}.json", json.dumps({"label": labels[row]}).encode()))
        write_tar(f"tars/{start}.tar", members)
    cells = [{"bytes": image, "path": None} for image in images]
    pq.write_table(pa.table({"image": cells, "label": labels}), "a.parquet", row_group_size=7)
    forms |= {path: {"name": "shards", "path": path} for path in ("tars", "a.parquet")}
    if isinstance(labels[0], str):
        write_tar("folders.tar", [(f"{name}.png", image) for name, image in zip(names, images)])
        forms["folders"] = {"name": "image_folder", "path": "folders"}
        forms["tar of folders"] = {"name": "shards", "path": "folders.tar", "label": "folder"}
    return forms


@pytest.mark.parametrize("seed", SEEDS)
def test_images_with_labels(seed):
    forms = write_forms(*draw_images(seed))
    assert_agree({name: outcome(dataset, SPLIT) for name, dataset in forms.items()})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_images_as_hugging_face_stores_them(seed):
    datasets = pytest.importorskip("datasets")
    images, labels = draw_images(seed)
    forms = {"manifest": write_forms(images, labels)["manifest"]}
    cells = [{"bytes": image, "path": None} for image in images]
    rows = datasets.Dataset.from_dict({"image": cells, "label": labels})
    rows = rows.cast_column("image", datasets.Image())
    rows = rows.class_encode_column("label") if isinstance(labels[0], str) else rows
    rows.save_to_disk("saved")
    rows.to_parquet("hub.parquet")
    forms["saved"] = {"name": "huggingface", "path": "saved"}
    forms["hub"] = {"name": "shards", "path": "hub.parquet"}
    keys = {"channels": 3} | ({"size": 6} if PIXELS[seed % len(PIXELS)] == "several sizes" else {})
    assert_agree({name: outcome(dataset | keys, SPLIT, False) for name, dataset in forms.items()})
