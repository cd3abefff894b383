"""What a seed gives and what users have stored must stay as they are in every later release.

Never regenerate golden.json. A new format version adds a sample to it, beside the old ones.
"""

import base64
import copy
import io
import json
import math
import zipfile
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from datamod import DataLoader, DataModule, samplers
from datamod import transforms as T
from datamod.config.schema.run import CosineOptions
from datamod.datasets.cache.entries import open_entry
from datamod.datasets.cache.places import ID_LENGTH
from datamod.datasets.ready.scan import named_values
from datamod.errors import StateError
from datamod.sources import ArrayDataset
from datamod.training.checkpoints.best import BestCheckpoint, FollowMetric
from datamod.training.checkpoints.resuming import run_record
from datamod.training.goal import Goal
from tests import runs, samples
from tests.orders import LENGTHS, ORDERS, ROWS
from tests.ranks import on_ranks
from tests.support import Apply, GlobalShuffle, Record, StatefulStream, Stream, lists, noisy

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
    "stratified group kfold": {"name": "kfold", "by": "group", "folds": 3},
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


def uneven_folds():
    """A checksum of each kind of split, on classes and groups of uneven sizes."""
    rng = np.random.RandomState(0)
    rows = ArrayDataset(x=np.arange(500), label=rng.geometric(0.4, 500), by=rng.randint(0, 90, 500))
    folds = [
        {"name": "kfold", "folds": 10, "fold": 7, "by": by, "stratify": stratify}
        for by in (None, "by")
        for stratify in (None, False)
    ]
    parts = [DataModule(rows, split=split).indices("val") for split in [{"val": 0.3}, *folds]]
    return [zlib.crc32(part.astype("<i8").tobytes()) for part in parts]


def test_no_split_changes_with_scikit_learns_version():
    assert uneven_folds() == GOLDEN["uneven splits"]


@pytest.mark.parametrize("name", RESUMED)
def test_version_1_state_still_resumes(name):
    owner, saved = RESUMED[name](), GOLDEN["state, version 1"][name]
    owner.load_state_dict(saved["state"])
    assert lists(batches_of(owner)) == saved["rest"] != []


def of_every_kind(row):
    """A field for each way in which a checksum is taken."""
    values = [row, str(row), bytes([row]), [row] * 40, np.full(5000, row, "<i8"), {row, None}]
    return Record(row, dict(enumerate([*values, torch.full((2, 3), row), Path(str(row))])))


def rows_of_records(records):
    return np.array([record.x for record in records])


class Advancing(StatefulStream):
    """Each pass gives the next rows."""

    def __iter__(self):
        while (self.position + 1) % (self.rows + 1):
            self.position += 1
            yield 100 * torch.utils.data.get_worker_info().id + self.position
        self.position += 1


class Shifted(Apply):
    shift = 0

    def __getitem__(self, row):
        self.shift += 1
        return 100 * self.shift + row

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state):
        self.shift = state["shift"]


def records(function=of_every_kind):
    return loader(Stream(40, function), batch_size=2, collate_fn=rows_of_records)()


def keyed(rows=range(6)):
    keys = [(row, str(row)) for row in rows]
    return loader({key: key[0] for key in keys}, sampler=keys, batch_size=2)()


# By the key of the state that they need.
LATER_KEYS = {
    "trails": records,
    "any_key": keyed,
    "datasets": lambda: loader(Shifted(6), batch_size=2)(),
    "left": lambda: loader(Advancing(2), num_workers=2, persistent_workers=True)(),
}


@pytest.mark.parametrize("key", LATER_KEYS)
def test_version_1_state_with_later_keys_still_resumes(key):
    resumed, saved = LATER_KEYS[key](), GOLDEN["later keys, version 1"][key]
    resumed.load_state_dict(saved["state"])
    assert lists(resumed) == saved["rest"] != []


def test_version_1_checksums_still_show_other_rows():
    others = {
        "trails": records(lambda row: of_every_kind(row + 1)),
        "any_key": keyed(range(5, -1, -1)),
    }
    for key, other in others.items():
        other.load_state_dict(GOLDEN["later keys, version 1"][key]["state"])
        with pytest.raises(StateError, match="did not"):
            list(other)


def rest_of_own_share(state):
    torch.distributed.init_process_group("gloo")
    (resumed := loader(StatefulStream(7), batch_size=2)()).load_state_dict(state)
    return lists(resumed)


@pytest.mark.slow
def test_version_1_state_of_all_ranks_still_gives_each_its_own():
    saved = GOLDEN["later keys, version 1"]["ranks"]
    assert on_ranks(2, rest_of_own_share, saved["state"]) == [(rest, []) for rest in saved["rest"]]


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


class Draws:
    """A step that adds draws from a generator of its own, which is seeded by its path."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, value):
        return value + int(self.rng.integers(1000))


class DrawingRows(Draws):
    def __len__(self):
        return 5

    def __getitem__(self, row):
        return {"x": self(torch.zeros(1, 1, 1)), "label": row % 2}


class DrawsOnSamples(Draws):
    def __call__(self, sample):
        return sample | {"x": super().__call__(sample["x"])}


class DrawsLikeTorchvision(Draws):
    __module__ = "torchvision.transforms.transforms"  # so it is handed the image alone


WRAPPED = {
    "Subset": lambda: None,
    "Transformed": lambda: {"train": DrawsOnSamples()},
    "Chain": lambda: {"train": [DrawsOnSamples(), DrawsOnSamples()]},
    "OnField": lambda: {"train": Draws(), "field": "x"},
    "OnImage": lambda: {"train": DrawsLikeTorchvision()},
    "a batch's Chain": lambda: {
        "train": [Draws(), DrawsLikeTorchvision()],
        "field": "x",
        "per": "batch",
    },
}


def draws_through(wrapper):
    module = DataModule(DrawingRows(), transform=WRAPPED[wrapper](), batch_size=2)
    return [batch["x"].flatten().tolist() for batch in module.train_dataloader()]


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_held_generator_keeps_its_draws_inside_our_wrappers(wrapper):
    assert draws_through(wrapper) == GOLDEN["held generators"][wrapper]


class Pairs:
    def __len__(self):
        return 15

    def __iter__(self):
        return ([row, 29 - row] for row in range(15))


FINGERPRINTED = {
    **SEEDED,
    "TrainingRowsOnly": lambda: DataModule(TABLE, sampler=GlobalShuffle(TABLE)).train_dataloader(),
    "TrainingBatchesOnly": lambda: DataModule(TABLE, batch_sampler=Pairs()).train_dataloader(),
}


@pytest.mark.parametrize("name", FINGERPRINTED)
def test_a_loader_keeps_its_fingerprint(name):
    assert FINGERPRINTED[name]().state_dict()["fingerprint"] == GOLDEN["fingerprints"][name]


def test_a_version_1_info_among_the_hyperparameters_still_loads():
    samples.table()
    stored = io.BytesIO(base64.b64decode(GOLDEN["pickled info, version 1"]))
    assert torch.load(stored, weights_only=True) == {"info": DataModule(runs.PRICES).info}


MODELS = {
    "auto": "dataset=table dataset.path=table.csv dataset.label=price",
    "mlp": "dataset=arrays dataset.path=arrays.npz",
    "cnn": "dataset=image_folder dataset.path=images",
    "text": "dataset=text dataset.path=texts.csv",
}


def write_run(saved):
    """A run's folder. Made-up weights of the stored shapes keep the sample small."""
    for name in FILES:
        samples.WRITERS[name]()
    weights = {
        name: torch.arange(1.0, math.prod(shape) + 1).sin().reshape(shape) / 4
        for name, shape in saved["shapes"].items()
    }
    Path("run/checkpoints").mkdir(parents=True, exist_ok=True)
    Path("run/config.yaml").write_text(saved["config"])
    torch.save(saved["checkpoint"] | {"state_dict": weights}, "run/checkpoints/last.ckpt")


def test_what_version_1_kept_of_the_training_still_applies():
    saved, goal = GOLDEN["training, version 1"], Goal.of({}, is_search=False)
    Path("best.ckpt").touch()
    Path("best.json").write_text(json.dumps(saved["note"]))
    best = BestCheckpoint(Path(), goal)
    assert best.is_beaten_by(0.2) and not best.is_beaten_by(0.3)
    follower = FollowMetric(goal, 3, best)
    follower.load_state_dict(saved["following"])
    assert (follower.state_key, follower.state_dict()) == ("FollowMetric", saved["following"])
    record = run_record({"datamod_run": saved["run"]})
    assert record["sizes"] == {"num_classes": 3}
    assert record["targets"]["scheduler"] == CosineOptions._target_


def test_version_1_tags_keep_their_order():
    Path("films.csv").write_text("x,label\n" + "1,war|drama\n2,drama\n" * 5)
    option = {"name": "table", "path": "films.csv"}
    state = copy.deepcopy(GOLDEN["tags, version 1"])
    state["dataset"]["fitted"]["several_labels"] = GOLDEN["training, version 1"]["several_labels"]
    module = DataModule(option, batch_size=2)
    module.load_state_dict(state)
    assert next(iter(module.predict_dataloader()))["label"].tolist() == [[1, 1], [0, 1]]


def first_predictions():
    return [float(row.get("probability", row["prediction"])) for row in runs.predictions()[:6]]


@pytest.mark.parametrize("model", MODELS)
def test_a_version_1_run_still_predicts(model):
    write_run(saved := GOLDEN["runs, version 1"][model])
    assert first_predictions() == pytest.approx(saved["predictions"], abs=2e-4)


RESUMED_RUN = f"{MODELS['auto']} model.hidden=2 model.dropout=0"


def test_a_version_1_checkpoint_still_resumes_in_mid_epoch():
    samples.table()
    saved = GOLDEN["checkpoint, version 1"]
    Path("old.ckpt").write_bytes(zlib.decompress(base64.b64decode(saved["file"])))
    metrics = runs.train(f"{RESUMED_RUN} trainer.max_steps=9 ckpt_path=old.ckpt")
    assert metrics["val/rmse"] == pytest.approx(saved["val/rmse"], rel=1e-5)


def module_of_files(name, cache):
    return DataModule({"name": name, **FILES[name], "cache": cache}, batch_size=2)


@pytest.mark.parametrize("name", ["table", "text", "image_folder"])
def test_a_version_1_cache_entry_opens_whole_and_misleads_no_reader(name):
    samples.WRITERS[name]()
    expected = values_in(next(iter(module_of_files(name, cache=False).predict_dataloader())))
    stored = zipfile.ZipFile(io.BytesIO(base64.b64decode(GOLDEN["cache, version 1"][name])))
    stored.extractall(folder := Path(".cache/entries", f"{'0' * ID_LENGTH}.entry"))
    entry, listed = open_entry(folder), json.loads(stored.read("entry.json"))["content"]
    assert entry.meta == listed["meta"]
    for key, array in listed["arrays"].items():
        assert entry.arrays[key].tobytes() == stored.read(array["file"])
    assert values_in(next(iter(module_of_files(name, cache=True).predict_dataloader()))) == expected
