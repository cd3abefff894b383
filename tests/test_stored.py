"""What a seed gives and what users have stored must stay as they are in every later release.

Never regenerate golden.json. A new format version adds a sample to it, beside the old ones.
"""

import base64
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from datamod import DataLoader, DataModule, samplers
from datamod import transforms as T
from datamod.datasets.fields import named_values
from datamod.sources import ArrayDataset
from tests import samples
from tests.engine.test_resume import LENGTHS, ORDERS, ROWS
from tests.support import Apply, StatefulStream, Stream, lists, noisy

GOLDEN = json.loads((Path(__file__).parent / "golden.json").read_text())
TABLE = ArrayDataset(x=np.arange(30), label=np.arange(30) % 3, group=np.arange(30) // 3)


def loader(dataset=None, **arguments):
    return lambda: DataLoader(dataset or Apply(ROWS, np.int64), **{"seed": 1} | arguments)


SEEDED = {
    **{
        name: lambda name=name: loader(**ORDERS[name]())()
        for name in ORDERS
        if "stateful" not in name
    },
    "replacement": loader(batch_size=6, sampler=samplers.RandomSampler(range(ROWS), True)),
    "laps": loader(batch_size=6, sampler=samplers.RandomSampler(range(4), False, 12)),
    "race": loader(batch_size=4, sampler=samplers.WeightedRandomSampler(LENGTHS, 8, False)),
    "a billion rows": loader(range(10**9), batch_size=3, shuffle=True),
    "draws on rank 1": loader(Apply(8, noisy), shuffle=True, rank=1, world_size=2),
    "draws in a stream": loader(Stream(3, noisy)),
}
SPLITS = {
    "stratified": {"test": 0.1},
    "plain": {"stratify": False, "seed": 3},
    "group": {"name": "group", "by": "group"},
    "kfold": {"name": "kfold", "fold": 1},
    "plain kfold": {"name": "kfold", "stratify": False},
    "group kfold": {"name": "kfold", "by": "group", "stratify": False},
}
RESUMED = {
    **{name: SEEDED[name] for name in ("shuffled", "weighted", "token_budget", "global generator")},
    "stateful sampler": lambda: loader(**ORDERS["stateful"]())(),
    "stateful stream": lambda: loader(StatefulStream(7), batch_size=2)(),
    "module": lambda: DataModule(
        TABLE,
        sampler="weighted",
        batch_size=5,
        collate=lambda rows: np.array([row["x"] for row in rows]),
    ),
}


def two_epochs(name):
    made = SEEDED[name]()
    return [lists(islice(made, 2)) for _ in range(2)]


def split_of(name):
    module = DataModule(TABLE, split=SPLITS[name])
    return [module.indices(part).tolist() for part in ("val", "test")]


def batches_of(owner):
    return owner.train_dataloader() if isinstance(owner, DataModule) else owner


@pytest.mark.parametrize("name", SEEDED)
def test_a_seed_keeps_its_order_and_its_draws(name):
    assert two_epochs(name) == GOLDEN["seeded"][name]


@pytest.mark.parametrize("name", SPLITS)
def test_a_seed_keeps_its_split(name):
    assert split_of(name) == GOLDEN["splits"][name]


@pytest.mark.parametrize("name", RESUMED)
def test_version_1_state_still_resumes(name):
    owner, saved = RESUMED[name](), GOLDEN["state, version 1"][name]
    owner.load_state_dict(saved["state"])
    assert lists(batches_of(owner)) == saved["rest"] != []


FILES = {
    "table": {"path": "table.csv", "label": "price"},
    "text": {"path": "texts.csv"},
    "arrays": {"path": "arrays.npz"},
    "image_folder": {"path": "images", "size": 2},
}


def module_of(name, **settings):
    samples.WRITERS[name]()
    return DataModule({"name": name, **FILES[name]}, batch_size=2, **settings)


def values_in(batch):
    """The first few of each field."""
    return [
        value for field in named_values(batch).values() for value in field.flatten()[:16].tolist()
    ]


@pytest.mark.parametrize("name", FILES)
def test_what_version_1_fitted_still_encodes_alike(name):
    saved = GOLDEN["fitted, version 1"][name]
    module = module_of(name, split={"val": 0.9, "seed": 5})  # which would fit something else
    module.load_state_dict(saved["state"])
    assert values_in(next(iter(module.predict_dataloader()))) == pytest.approx(
        saved["first"], abs=1e-5
    )


@pytest.mark.parametrize("name", ["table", "text"])  # whose files have the same bytes everywhere
def test_version_1_state_of_a_dataset_of_files_still_resumes(name):
    module, saved = module_of(name), GOLDEN["fitted, version 1"][name]
    module.load_state_dict(saved["state"])
    assert values_in(next(iter(module.train_dataloader()))) == pytest.approx(
        saved["next"], abs=1e-5
    )


def transformed():
    images = np.arange(4 * 36, dtype=np.uint8).reshape(4, 1, 6, 6)
    steps = [T.RandomCrop(4, 1), T.RandomHorizontalFlip(), T.RandomResizedCrop(2)]
    return lists(DataLoader(images, 2, seed=1, batch_transform=T.Compose(steps)))


def test_a_seed_keeps_the_draws_of_the_transforms():
    np.testing.assert_allclose(transformed(), GOLDEN["seeded transforms"], atol=1)


def test_a_version_1_split_file_still_opens():
    Path("split.npz").write_bytes(base64.b64decode(GOLDEN["split file, version 1"]))
    module = DataModule(TABLE, split={"path": "split.npz"})
    assert [module.indices(part).tolist() for part in ("val", "test")] == GOLDEN["splits"][
        "stratified"
    ]
