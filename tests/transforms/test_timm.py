import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests import samples

pytestmark = pytest.mark.slow  # importing timm takes seconds
TRAINING = {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.5}


@pytest.fixture
def timm_data():
    return pytest.importorskip("timm.data")


def photos(**keys):
    for row, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 50, 60, 3))):
        Path(folder := f"photos/{row // 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[: 40 + row].astype(np.uint8)).save(f"{folder}/{row}.jpg")
    return {"name": "image_folder", "path": "photos", **keys}


def opened(mode="RGB"):
    paths = sorted(Path("photos").glob("*/*"))
    return [Image.open(path).convert(mode).convert("RGB") for path in paths]


def predicted(dataset, steps):
    data = DataPipeline(dataset, transform={"train": steps, "eval": steps}, num_workers=0)
    return next(iter(data.loader("predict")))["image"]


@pytest.mark.parametrize(
    "keys", [{}, {"crop_mode": "border"}, {"interpolation": "bicubic"}, {"use_prefetcher": True}]
)
def test_evaluation_equals_timms_own(timm_data, keys):
    spec = {"_target_": "timm.data.create_transform", "input_size": [3, 32, 32], **keys}
    own = timm_data.create_transform(32, **keys)
    for steps in (spec, own):
        assert torch.equal(predicted(photos(), steps), torch.stack(list(map(own, opened()))))


def test_grey_images_are_given_as_rgb(timm_data):
    own = timm_data.create_transform(32)
    found = predicted(photos(channels=1), own)
    torch.testing.assert_close(found, torch.stack(list(map(own, opened("L")))), atol=0.1, rtol=0)


def test_training_equals_timms_own_for_the_same_draws(timm_data):
    def seeded(value):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return value

    own = timm_data.create_transform(32, **TRAINING)
    found = predicted(photos(), [seeded, own])
    assert torch.equal(found, torch.stack([own(seeded(image)) for image in opened()]))


def test_draws_follow_the_seed_with_any_workers(timm_data):
    def epochs(workers, seed=0):
        steps = {"train": timm_data.create_transform(32, **TRAINING)}
        steps["eval"] = timm_data.create_transform(32)
        settings = {"num_workers": workers, "seed": seed, "shuffle": False, "batch_size": 2}
        loader = DataPipeline(photos(), transform=steps, **settings).loader("train")
        assert "worker_safe" not in loader.explain()
        return torch.stack([torch.cat([batch["image"] for batch in loader]) for _ in range(2)])

    first = epochs(0)
    assert torch.equal(first, epochs(2)) and torch.equal(first, epochs("auto"))
    assert not torch.equal(first[0], first[1]) and not torch.equal(first, epochs(0, seed=1))


def test_a_single_step_gets_the_image(timm_data):
    steps = [timm_data.rand_augment_transform("rand-m9-n4", {})]
    dataset = photos(size=32)
    found, plain = predicted(dataset, steps), predicted(dataset, [])
    assert (found.dtype, found.shape) == (plain.dtype, plain.shape) and (found != plain).any()


def test_a_mask_is_not_left_behind(timm_data):
    samples.segmentation(((32, 32),))
    steps = timm_data.create_transform(32, is_training=True, hflip=0)
    with pytest.raises(ConfigError, match="no longer match"):
        predicted({"name": "segmentation", "path": "scenes"}, steps)
