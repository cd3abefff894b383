from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from datamod import DataModule, transforms
from datamod.errors import ConfigError
from tests import samples
from tests.support import Stream, text_of

PIXELS = np.random.default_rng(0).integers(256, size=(10, 3, 8, 8), dtype=np.uint8)
IMAGES = {"name": "image_folder", "path": "images"}


def evaluated(dataset, step, **transform):
    data = DataModule(dataset, transform={"eval": step, **transform})
    return next(iter(data.predict_dataloader()))


def arrays(**fields):
    np.savez("data.npz", **fields)
    return {"name": "arrays", "path": "data.npz"}


@pytest.mark.parametrize("per", ["sample", "batch"])
def test_an_image_with_a_mask_is_not_moved_on_a_guess(per):
    dataset = arrays(mask=PIXELS[:, 0], x=PIXELS) | {"label": "mask"}
    flip = transforms.RandomHorizontalFlip(1)
    with pytest.raises(ConfigError, match=r"transform\.field"):
        evaluated(dataset, flip, per=per)
    for step in (flip, transforms.CenterCrop(4)):
        with pytest.raises(ConfigError, match="leave 'mask' where it is"):
            evaluated(dataset, step, per=per, field="x")
    batch = evaluated(dataset, transforms.Normalize(0, 1), per=per, field="x")
    assert np.allclose(batch["x"], PIXELS / 255) and np.array_equal(batch["mask"], PIXELS[:, 0])


def test_a_second_view_need_not_move():
    dataset = arrays(x=PIXELS, view=PIXELS, y=np.arange(10) % 2)
    batch = evaluated(dataset, transforms.RandomHorizontalFlip(1), field="x")
    assert np.array_equal(batch["x"], PIXELS[..., ::-1]) and np.array_equal(batch["view"], PIXELS)


@pytest.mark.parametrize("other", [{"depth": PIXELS[:, :1]}, {"boxes": np.ones((10, 2, 4))}])
def test_albumentations_leaves_no_target_behind(other):
    import albumentations

    step = albumentations.Compose([albumentations.HorizontalFlip()])
    with pytest.raises(ConfigError, match="no longer match"):
        evaluated(arrays(x=PIXELS, y=np.arange(10) % 2, **other), step, field="x")


def test_torchvision_moves_a_typed_mask_and_a_plain_one_is_refused():
    vision = pytest.importorskip("torchvision")
    flip = pytest.importorskip("torchvision.transforms.v2").RandomHorizontalFlip(1)
    images = torch.from_numpy(PIXELS)
    with pytest.raises(ConfigError, match="no longer match"):
        evaluated({"source": [(image, image[0]) for image in images], "name": "custom"}, flip)
    typed = [(image, vision.tv_tensors.Mask(image[0])) for image in images]
    moved, masks = evaluated({"source": typed, "name": "custom"}, flip)
    assert torch.equal(moved, images.flip(3)) and torch.equal(masks, moved[:, 0])


@pytest.mark.parametrize("stored", [PIXELS, PIXELS.transpose(0, 2, 3, 1)])
def test_albumentations_mirrors_in_either_layout(stored):
    import albumentations

    batch = evaluated(arrays(x=stored, y=np.arange(10) % 2), albumentations.HorizontalFlip(p=1))
    assert np.array_equal(batch["x"], PIXELS[..., ::-1])


def test_a_nested_field():
    samples.table()
    batch = evaluated(
        {"name": "table", "path": "table.csv"}, torch.zeros_like, field="features.numeric"
    )
    assert not batch["features"]["numeric"].any() and batch["features"]["categorical"].any()


@pytest.mark.filterwarnings("ignore:.*ToTensor")
@pytest.mark.parametrize("version", ["", ".v2"])
def test_torchvisions_pipelines_for_pillow_give_floats(version):
    vision = pytest.importorskip(f"torchvision.transforms{version}")
    samples.image_folder((30, 40))
    images = evaluated(IMAGES, vision.Compose([vision.Resize((9, 9)), vision.ToTensor()]))["image"]
    assert images.shape == (32, 3, 9, 9) and 0.5 < images.max() <= 1


def test_mixing_inside_torchvisions_containers_runs_on_batches():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    samples.image_folder((30, 40))
    mix = v2.RandomChoice([v2.CutMix(num_classes=3), v2.MixUp(num_classes=3)])
    batch = evaluated(IMAGES, v2.Compose([v2.Resize((9, 9)), v2.ToDtype(torch.float32, True), mix]))
    assert (batch["image"].shape, batch["label"].shape) == ((32, 3, 9, 9), (32, 3))


def test_decoding_for_a_resize_gives_the_pixels_of_the_plain_way():
    samples.image_folder((70, 90))
    for path in Path("images").glob("*/*.png"):
        colours = np.random.default_rng(0).integers(256, size=(*Image.open(path).size, 3))
        Image.fromarray(colours.astype(np.uint8)).save(path)
    resize = transforms.Resize([60, 60])
    batches = [
        next(iter(DataModule(IMAGES, transform={"train": steps, "eval": steps}).val_dataloader()))
        for steps in ([resize], [dict, resize])
    ]
    assert torch.equal(batches[0]["image"], batches[1]["image"])


def broken(sample):
    raise RuntimeError("broken")


def test_messages_name_users_things_and_not_our_wrappers():
    samples.image_folder()
    for step, why in ((None, "each sample is decoded"), (dict, "a transform runs on each sample")):
        loader = DataModule(IMAGES, transform={"train": step}, num_workers=0).train_dataloader()
        assert f"because {why}" in loader.explain()
    streamed = {"name": "custom", "source": Stream(4, broken), "num_classes": 0}
    for dataset, step, name in (
        (IMAGES, broken, "of the dataset"),
        (streamed, str, "stream Stream"),
    ):
        with pytest.raises(RuntimeError) as caught:
            next(iter(DataModule(dataset, transform={"train": step}).train_dataloader()))
        assert name in text_of(caught.value)


@pytest.mark.parametrize("name", ["imagenet", "cifar"])
def test_the_recipes_take_a_mean_and_a_deviation(name):
    dataset = arrays(x=np.full_like(PIXELS, 51))
    transform = {"name": name, "size": 8, "mean": 0.1, "std": [0.1, 0.2, 0.4]}
    data = DataModule(dataset, transform=transform)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        assert np.allclose(next(iter(loader))["x"][..., 4, 4], [1, 0.5, 0.25])
    for keys, message in [({"std": 0}, "above 0"), ({"train": [], "eval": []}, "no effect")]:
        with pytest.raises(ConfigError, match=rf"(?s)transform\.std.*{message}"):
            DataModule(dataset, transform=transform | keys)


def test_a_volume_is_not_moved_without_its_declared_target():
    fields = {"scan": "array", "organs": {"kind": "array", "target": True}}
    dataset = arrays(scan=PIXELS, organs=PIXELS) | {"fields": fields}
    flip = transforms.RandomHorizontalFlip(1)
    for step, keys in [(flip, {"field": "scan"}), (None, {"fields": {"scan": {"eval": flip}}})]:
        with pytest.raises(ConfigError, match="leave 'organs' where it is"):
            evaluated(dataset, step, **keys)
