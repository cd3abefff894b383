"""Which parts num_workers="auto" takes to be safe, as `route()` tells before anything is read."""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader, DataModule, DataPipeline, collate, compose, transforms
from datamod.engine.autotune.holdings import Holdings
from datamod.engine.autotune.worker_safety import find_undeclared
from datamod.engine.loader import fetch_spec
from datamod.sources import ArrayDataset, PackedList, Ragged
from datamod.sources.views import Transformed, split_view
from datamod.transforms.apply import Chain, OnField, OnImage, as_tensors
from tests import samples
from tests.support import Apply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


def undeclared(dataset, **settings):
    route = DataLoader(dataset, 2, num_workers="auto", seed=0, **settings).route()
    assert route.is_tuned
    return route.undeclared


def undeclared_step(step):
    return undeclared(Transformed([0, 1], step))


class Declared(Apply):
    worker_safe = True


def own(value):
    return value


def promised(value):
    return value


promised.worker_safe = True


@pytest.fixture
def folder():
    image = pytest.importorskip("PIL.Image")
    for row in range(20):
        Path(f"images/{row % 2}").mkdir(parents=True, exist_ok=True)
        image.new("RGB", (8 + row, 8), (row, 0, 0)).save(f"images/{row % 2}/{row}.png")
    return "images"


@pytest.fixture
def albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    return pytest.importorskip("albumentations")


def test_a_declaration_is_inherited_and_can_be_taken_back():
    class Child(Declared):
        def __getitem__(self, index):
            return 0

    class Doubter(Declared):
        worker_safe = False

    instance = Apply(2)
    instance.worker_safe = True
    assert undeclared(Child(2, own)) is None and undeclared(instance) is None
    assert undeclared(Doubter(2)) == "dataset (Doubter)"


def test_a_wrapper_does_not_borrow_the_declaration_or_the_name_of_what_it_wraps():
    class Forwarding(Apply):
        def __getattr__(self, name):
            return getattr(Declared(2), name)

    assert undeclared(Forwarding(2)) == "dataset (Forwarding)"
    assert undeclared_step(functools.wraps(as_tensors)(lambda value: value)) is not None


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (transforms.RandomHorizontalFlip, ()),
        (collate.Pad, ()),
        (ArrayDataset, ([1],)),
        (data.Subset, ([1], [0])),
    ],
)
def test_a_subclass_of_a_known_class_must_declare_for_itself(base, arguments):
    assert undeclared_step(base(*arguments)) is None
    assert undeclared_step(type("Own", (base,), {})(*arguments)) == "dataset.transform (Own)"
    assert undeclared_step(type("Own", (base,), {"worker_safe": True})(*arguments)) is None


@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: Chain([as_tensors, step]),
        lambda step: OnImage(None, step),
        lambda step: OnField("x", step),
        lambda step: functools.partial(as_tensors, step),
        lambda step: split_view([0, 1], np.arange(2), step),
        lambda step: data.ConcatDataset([[0]] * 200 + [Transformed([0], step)]),
        lambda step: data.StackDataset(x=Transformed([0], step)),
        lambda step: ArrayDataset(np.array([step], object)),
        lambda step: functools.reduce(lambda inner, _: Chain([inner]), range(20), step),
    ],
)
def test_a_known_wrapper_is_as_safe_as_what_it_holds(wrap):
    assert undeclared_step(wrap(promised)) is None
    assert undeclared_step(wrap(own)).endswith("(own)")


def test_columns_and_collates_of_ours_need_no_declaration():
    columns = ArrayDataset(torch.ones(2), np.ones(2), PackedList("ab"), Ragged([[1], [2, 3]]))
    for function in (None, collate.auto, collate.Pad(value={0: 1}), collate.Pack()):
        assert undeclared(columns, collate_fn=function) is None


def test_a_known_class_is_unsafe_with_an_open_file_or_a_tensor_on_a_device():
    with open(__file__) as file:
        assert "TextIOWrapper" in undeclared_step(Chain([file]))
    assert "Tensor" in undeclared_step(Chain([torch.ones(1, device="meta")]))


def test_a_generator_is_safe_only_where_the_loader_seeds_it():
    near = Chain([np.random.default_rng(0)])
    deep = functools.reduce(lambda inner, _: Chain([inner]), range(20), near)
    assert undeclared_step(near) is None and undeclared_step(deep) is None
    assert undeclared_step(Chain([None] * 200 + [near])).endswith("(Generator)")


@pytest.mark.parametrize("recipe", ["imagenet", "cifar"])
@pytest.mark.parametrize(("cache", "size"), [(False, None), (True, None), (True, 8)])
def test_an_image_folder_with_a_recipe_needs_no_declaration(folder, recipe, cache, size):
    dataset = {"name": "image_folder", "path": folder, "cache": cache, "size": size}
    module = DataModule(dataset, transform=recipe)
    for loader in (module.train_dataloader(), module.val_dataloader()):
        assert loader.route().is_tuned and loader.route().undeclared is None


def test_torchvisions_datasets_are_as_safe_as_their_transforms(folder):
    vision = pytest.importorskip("torchvision")
    for library in (vision.transforms, pytest.importorskip("torchvision.transforms.v2")):
        steps = [library.RandomResizedCrop(4), library.RandAugment(), library.PILToTensor()]
        steps += [library.RandomApply([library.ColorJitter(0.1)]), library.Lambda(promised)]
        dataset = vision.datasets.ImageFolder(folder, library.Compose(steps))
        assert undeclared(dataset) is None
        dataset.transform = library.Compose([*steps, library.Lambda(own)])
        assert undeclared(dataset) == "dataset.transform.transforms[5].lambd (own)"
    assert undeclared(vision.datasets.ImageFolder(folder, loader=own)) == "dataset.loader (own)"
    assert undeclared_step(library.MixUp(num_classes=2)) is None


@pytest.mark.parametrize("policy", [None, "rand-m9-mstd0.5", "original", "augmix-m5"])
def test_timms_transforms_need_no_declaration(policy):
    create = pytest.importorskip("timm.data").create_transform
    assert undeclared_step(create(32, is_training=True, auto_augment=policy, re_prob=0.2)) is None


def test_albumentations_needs_no_declaration_and_its_notes_are_no_change(albumentations):
    a = albumentations
    steps = [a.RandomCrop(4, 4), a.OneOf([a.Affine(), a.GaussNoise()]), a.Normalize()]
    step = OnImage(None, a.Compose(steps))
    assert undeclared(split_view([0, 1], np.arange(2), step)) is None
    before = Holdings(step)
    step(torch.zeros(3, 8, 8, dtype=torch.uint8))
    assert Holdings(step).matches(before)
    assert undeclared_step(a.Compose([a.Lambda(image=own)])).endswith("(own)")


def test_a_hugging_face_dataset_is_as_safe_as_its_format():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": [1, 2]})
    for safe in (rows, rows.with_format("torch"), rows.with_transform(promised)):
        assert undeclared(safe) is None
    assert undeclared(rows.with_transform(own)) == "dataset.transform (own)"
    before = Holdings(rows)
    assert rows[0] == {"x": 1} and before.is_complete and Holdings(rows).matches(before)
    rows.set_format("numpy")
    assert not Holdings(rows).matches(before)


@pytest.mark.slow
@pytest.mark.parametrize("name", samples.WRITERS | samples.OTHER_WRITERS)
def test_no_built_in_dataset_needs_a_declaration(name):
    keys = [f"dataset={name}", *(samples.WRITERS | samples.OTHER_WRITERS)[name]().split()]
    for cache in [False] if name == "series" else [False, True]:
        pipeline = DataPipeline.from_config(compose([*keys, f"dataset.cache={cache}"]))
        assert find_undeclared(fetch_spec(pipeline.loader("train")), None) is None
