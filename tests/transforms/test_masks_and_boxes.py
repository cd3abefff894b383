"""Each image here shows its own mask and boxes, so it tells where they must have gone."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from datamod import DataModule
from datamod import transforms as T
from datamod.errors import ConfigError
from datamod.transforms.together import OnScene, SceneFields
from tests import samples

FIELDS = SceneFields("image", {"mask": 255}, "boxes", ("labels",))
MASKS = {"name": "segmentation", "path": "scenes"}
BOXES = {"name": "coco", "path": "scenes/instances.json"}
SIZES = ((48, 64), (60, 50))
sizes = st.tuples(st.integers(9, 70), st.integers(9, 70))
steps = st.one_of(
    st.builds(T.Resize, sizes),
    st.builds(T.CenterCrop, sizes),
    st.builds(T.RandomCrop, st.integers(9, 15), st.integers(3, 6)),
    st.builds(T.RandomResizedCrop, sizes),
    st.builds(T.RandomHorizontalFlip),
)


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def first_batch(dataset, step, **transform):
    data = DataModule(dataset, transform={"train": step, "eval": step, **transform}, num_workers=0)
    return next(iter(data.train_dataloader()))


def colours_of(image):
    """The class that each pixel's colour shows."""
    bright = (image if image.is_floating_point() else image / 255)[..., :2, :, :] > 0.47
    return bright[..., 0, :, :] + 2 * bright[..., 1, :, :]


def assert_masks_fit(batch):
    image, mask = batch["image"], batch["mask"]
    assert type(mask) is type(image) is torch.Tensor and mask.dtype == torch.int64
    assert set(mask.unique().tolist()) == {0, 1, 2, 255}
    assert (colours_of(image) == mask)[mask != 255].float().mean() > 0.96


def assert_boxes_fit(batch, slack=1.5):
    assert sum(map(len, batch["boxes"])) > 10
    for image, boxes, labels in zip(batch["image"], batch["boxes"], batch["labels"]):
        assert type(boxes) is torch.Tensor and (boxes[:, 2:] > boxes[:, :2]).all()
        found = dict(zip(labels.tolist(), boxes.tolist(), strict=True))
        for label in (0, 1):
            ys, xs = torch.where(colours_of(image) == label + 1)
            if len(xs) > 60:
                seen = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                assert found[label] == pytest.approx(seen, abs=slack)


@settings(max_examples=25)
@given(st.lists(steps, min_size=1, max_size=3))
def test_our_steps_draw_as_for_the_image_alone_and_fusing_changes_nothing(chosen):
    mask = torch.full((40, 50), 3)
    mask[10:30, 5:25] = 200
    scene = {"image": mask[None].byte(), "mask": mask, "labels": torch.tensor([4])}
    scene["boxes"] = torch.tensor([[5.0, 10, 25, 30]])
    fused = seeded(OnScene(FIELDS, None, T.Compose(chosen)), scene)
    assert torch.equal(fused["image"], seeded(T.Compose(chosen), scene["image"]))
    torch.manual_seed(1)
    for step in chosen:
        scene = OnScene(FIELDS, None, step)(scene)
    torch.testing.assert_close(fused, scene)
    assert set(fused["mask"].unique().tolist()) <= {3, 200, 255}
    assert len(fused["boxes"]) == len(fused["labels"])


@settings(max_examples=25)
@given(sizes, sizes)
def test_a_resized_mask_takes_the_pixel_under_each_centre(before, after):
    mask = torch.arange(before[0] * before[1]).reshape(before)
    moved = OnScene(FIELDS, None, T.Resize(after))({"image": mask[None].float(), "mask": mask})
    for axis, places in enumerate((moved["mask"] // before[1], moved["mask"] % before[1])):
        centres = (torch.arange(after[axis]) + 0.5) * before[axis] / after[axis]
        assert (places.movedim(axis, -1) + 0.5 - centres).abs().max() <= 0.5 + 1e-4


def test_padding_is_ignored_and_a_box_that_is_cropped_away_goes_with_its_label():
    scene = {"image": torch.ones(1, 4, 10), "mask": torch.ones(4, 10).long()}
    scene |= {"boxes": torch.tensor([[0.0, 0, 3, 4], [2, 1, 5, 2]]), "labels": torch.tensor([7, 8])}
    moved = OnScene(FIELDS, None, T.CenterCrop([6, 4]))(scene)
    assert torch.equal(moved["mask"], functional.pad(torch.ones(4, 4), (0, 0, 1, 1), value=255))
    assert (moved["boxes"].tolist(), moved["labels"].tolist()) == ([[0, 2, 2, 3]], [8])


@pytest.mark.parametrize(("recipe", "spread"), [("imagenet", 0.226), ("cifar", 0.25)])
@pytest.mark.parametrize("sizes", [SIZES, SIZES[:1]])
def test_our_recipes_move_masks_and_boxes(recipe, spread, sizes):
    samples.coco(sizes)
    for dataset, check in ((MASKS, assert_masks_fit), (BOXES, assert_boxes_fit)):
        data = DataModule(dataset, transform={"name": recipe, "size": 40}, num_workers=0)
        batch = next(iter(data.train_dataloader()))
        assert batch["image"].shape == (32, 3, 40, 40)
        check(batch | {"image": batch["image"] * spread + 0.475})


@pytest.mark.slow
def test_albumentations_moves_masks_and_is_refused_for_boxes():
    import albumentations as A

    samples.coco(SIZES)
    step = A.Compose([A.Resize(40, 40), A.VerticalFlip(), A.RandomRotate90()])
    assert_masks_fit(first_batch(MASKS, step))
    with pytest.raises(ConfigError, match="leave 'boxes' as it is"):
        first_batch(BOXES, step)


def test_what_would_part_an_image_from_its_mask_is_refused():
    samples.coco()
    with pytest.raises(ConfigError, match="<lambda> would move or resize the image"):
        first_batch(MASKS, lambda image: image[:, :9], field="image")
    with pytest.raises(ConfigError, match="field=mask would be moved without the image"):
        first_batch(MASKS, T.RandomHorizontalFlip(), field="mask")
    with pytest.raises(ConfigError, match="per=batch, but 'boxes' moves with each sample"):
        first_batch(BOXES, T.RandomHorizontalFlip(), per="batch")
    assert_masks_fit(first_batch(MASKS, T.RandomHorizontalFlip(), field="image"))


def torchvisions_steps():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    both = v2.Compose([v2.RandomVerticalFlip(), v2.RandomResizedCrop(40, (0.4, 1))])
    return v2, {
        "composed": [v2.Compose([v2.ToImage(), both, v2.ToDtype(torch.float32, scale=True)])],
        "with ours": [v2.RandomZoomOut(side_range=(1, 1.3)), T.RandomHorizontalFlip(), both],
        "in a function": [lambda sample: both(sample)],
        "through Pillow": [v2.Compose([v2.ToPILImage(), both, v2.PILToTensor()])],
    }


@pytest.mark.parametrize("name", ["composed", "with ours", "in a function", "through Pillow"])
def test_torchvisions_steps_move_masks_and_boxes(name):
    step = torchvisions_steps()[1][name]
    samples.coco(SIZES)
    assert_masks_fit(first_batch(MASKS, step))
    assert_boxes_fit(first_batch(BOXES, step))


@pytest.mark.parametrize("fill", [0, 1])
def test_pixels_that_torchvision_adds_are_ignored(fill):
    v2, _ = torchvisions_steps()
    samples.segmentation()
    turn = v2.RandomApply([v2.RandomRotation((45, 45), fill=fill)], p=1)
    batch = first_batch(MASKS, [v2.Pad(2, fill), turn])
    assert (batch["mask"][:, [0, 0, -1, -1], [0, -1, 0, -1]] == 255).all()
    assert_masks_fit(batch)


def test_torchvisions_steps_for_detection():
    v2, _ = torchvisions_steps()
    samples.coco(SIZES)
    crop, sanitize = v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()
    for dataset in (BOXES, BOXES | {"crowd": True}):
        batch = first_batch(dataset, v2.Compose([crop, sanitize]))
        lengths = [list(map(len, batch[name])) for name in batch if name != "image"]
        assert np.ptp(lengths, axis=0).max() == 0 and set(lengths[0]) == {0, 1, 2}
    corners = torch.cat(first_batch(BOXES, [])["boxes"])
    centred = torch.cat(first_batch(BOXES, v2.ConvertBoundingBoxFormat("CXCYWH"))["boxes"])
    assert torch.equal(centred[:, 2:], corners[:, 2:] - corners[:, :2])


def test_torchvisions_steps_that_cannot_move_a_mask_are_refused():
    v2, _ = torchvisions_steps()
    from torchvision import transforms as v1

    samples.segmentation()
    for step in (v1.RandomHorizontalFlip(), v1.Resize(9)):
        with pytest.raises(ConfigError, match=r"Use the steps of .*torchvision\.transforms\.v2"):
            first_batch(MASKS, step)
    with pytest.raises(ConfigError, match="blend"):
        first_batch(MASKS, v2.MixUp(num_classes=3))
    assert_masks_fit(first_batch(MASKS, v1.Compose([v1.ColorJitter(0.01), v1.ToTensor()])))
