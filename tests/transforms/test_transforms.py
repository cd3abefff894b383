import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional

from datamod import transforms as T
from datamod.batch_memory import destination
from datamod.errors import ConfigError
from datamod.transforms.batched import render_at_once
from datamod.transforms.edit import Edit
from datamod.transforms.resampling import resize_image

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
sides = st.integers(1, 110)
sizes = st.tuples(sides, sides)
steps = st.one_of(
    st.builds(T.Resize, sizes),
    st.builds(T.CenterCrop, sizes),
    st.builds(T.RandomCrop, st.integers(1, 9), st.integers(4, 6)),
    st.builds(T.RandomResizedCrop, sizes),
    st.builds(T.RandomHorizontalFlip),
    st.builds(T.Normalize, st.just(0.4), st.just(0.5)),
)


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def seeded(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


def gap(a, b):
    assert a.shape == b.shape
    return (a.double() - b.double()).abs().max()


@given(sizes, sizes, st.sampled_from([1, 3]))
def test_resize_agrees_with_pillow(before, after, channels):
    image = noise(channels, *before)
    planes = [Image.fromarray(p).resize(after[::-1], Image.BILINEAR) for p in image.numpy()]
    assert gap(T.Resize(after)(image), torch.from_numpy(np.stack(planes))) <= 1


def test_a_number_is_the_shorter_side():
    assert T.Resize(10)(noise(3, 20, 45)).shape == (3, 10, 22)
    assert T.Resize([10])(noise(2, 3, 45, 20)).shape == (2, 3, 22, 10)


def test_center_crop_takes_the_middle_and_pads_with_zeros():
    image = noise(3, 9, 4)
    assert torch.equal(T.CenterCrop([5, 7])(image), functional.pad(image[:, 2:7], (1, 2)))


@pytest.mark.parametrize("side", [5, 70])
def test_random_crop_reaches_every_place(side):
    image = noise(3, side, side)
    padded = functional.pad(image, (1, 1, 1, 1))
    windows = [padded[:, y : y + side, x : x + side] for y in range(3) for x in range(3)]
    crops = seeded(T.RandomCrop(side, padding=1), image.expand(150, -1, -1, -1))
    assert {c.numpy().tobytes() for c in crops} == {w.numpy().tobytes() for w in windows}


@given(sizes, sizes, st.sampled_from([1, 3, 4]), st.booleans())
def test_random_resized_crop_is_a_crop_and_a_resize(before, after, channels, as_float):
    images, step = noise(3, channels, *before), T.RandomResizedCrop(after)
    images = images / 255 if as_float else images
    boxes = seeded(step.extend, Edit.of(images)).boxes
    for image, result, (y, x, h, w) in zip(images, seeded(step, images), boxes):
        assert 0 <= y < y + h <= before[0] and 0 <= x < x + w <= before[1]
        planes = map(Image.fromarray, image[:, y : y + h, x : x + w].float().numpy())
        exact = torch.tensor(np.stack([p.resize(after[::-1], Image.BILINEAR) for p in planes]))
        assert gap(result, exact) <= (1e-4 if as_float else 1.1)


def test_random_resized_crop_keeps_to_scale_and_ratio():
    step = T.RandomResizedCrop(8, scale=(0.2, 0.4), ratio=(1, 2))
    boxes = seeded(step.extend, Edit.of(torch.empty(2000, 1, 1000, 1000, device="meta"))).boxes
    shares, ratios = boxes[:, 2] * boxes[:, 3] / 1e6, boxes[:, 3] / boxes[:, 2]
    assert np.quantile(shares, [0, 0.5, 1]) == pytest.approx([0.2, 0.3, 0.4], abs=0.01)
    assert np.quantile(ratios, [0, 0.5, 1]) == pytest.approx([1, 2**0.5, 2], abs=0.03)
    whole = T.RandomResizedCrop(8, scale=(1, 1), ratio=(1, 2))
    assert whole.extend(Edit.of(noise(1, 1, 10, 100))).boxes.tolist() == [[0, 40, 10, 20]]


@pytest.mark.parametrize("side", [6, 70])
def test_each_image_has_its_own_flip(side):
    images = noise(300, 1, side, side)
    results = seeded(T.RandomHorizontalFlip(0.25), images)
    flipped = (results == images.flip(3)).flatten(1).all(1)
    assert torch.equal(results[~flipped], images[~flipped])
    assert 50 < flipped.sum() < 100


@pytest.mark.parametrize("side", [6, 70])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64, torch.bfloat16])
def test_normalize(side, dtype):
    images = noise(2, 3, side, side)
    images = images if dtype == torch.uint8 else (images / 255).to(dtype)
    unit = images / 255 if dtype == torch.uint8 else images.float()
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    torch.testing.assert_close(T.Normalize(MEAN, STD)(images), (unit - mean) / std)


@given(st.lists(steps, max_size=4), sizes, st.sampled_from([1, 3]), st.booleans())
def test_compose_is_its_steps_in_order_and_leaves_its_input(chosen, size, channels, last):
    images = noise(3, channels, *size)
    images = images.contiguous(memory_format=torch.channels_last) if last else images
    expected = images
    torch.manual_seed(0)
    for step in chosen:
        expected = step(expected)
    result = seeded(pickle.loads(pickle.dumps(T.Compose(chosen))), images)
    torch.testing.assert_close(result, expected)
    assert result.is_contiguous()
    result.zero_()
    assert torch.equal(images, noise(3, channels, *size))


@given(steps, sizes, st.booleans())
def test_the_path_for_devices_gives_what_the_cpu_gives(step, size, as_float):
    images = noise(3, 3, *size) / 255 if as_float else noise(3, 3, *size)
    recipe = T.Compose([step, T.RandomHorizontalFlip(), T.Normalize(0, 1 / 255)])
    expected = seeded(recipe, images)
    result = torch.empty_like(expected)
    render_at_once(seeded(recipe.extend, Edit.of(images)), result)
    assert gap(result, expected) <= (0.02 if as_float else 1.001)


@given(st.lists(steps, max_size=3))
def test_a_device_is_never_read_and_takes_the_same_draws(chosen):
    images, recipe = noise(2, 3, 70, 80), T.Compose(chosen)
    expected, state = seeded(recipe, images), torch.get_rng_state()
    result = seeded(recipe, images.to("meta"))  # it has no values, so reading one would raise
    assert (result.shape, result.dtype, result.is_meta) == (expected.shape, expected.dtype, True)
    assert torch.equal(torch.get_rng_state(), state)


def test_autocast_changes_nothing_and_gradients_flow():
    images, step = noise(4, 3, 20, 20) / 255, T.RandomResizedCrop(9)
    with torch.autocast("cpu"):
        result = seeded(step, images)
    assert torch.equal(result, seeded(step, images))
    T.Compose([step, T.Normalize(0, 0.5)])(images.requires_grad_()).sum().backward()
    assert images.grad.sum() == pytest.approx(2 * result.numel(), rel=1e-4)


def test_only_the_final_batch_goes_into_a_workers_slot(monkeypatch):
    rooms = []

    def allocate(nbytes):
        rooms.append(np.empty(nbytes, np.uint8))
        return rooms[-1]

    monkeypatch.setattr(destination, "allocate", allocate)
    recipe = T.Compose([T.Resize(90), T.CenterCrop(80), T.Normalize(MEAN, STD)])
    recipe(noise(3, 100, 100))
    result = recipe(noise(2, 3, 100, 100))
    assert [room.ctypes.data for room in rooms] == [result.data_ptr()]


def test_arrays_and_empty_batches():
    array = noise(3, 8, 8).numpy()
    array.flags.writeable = False
    assert np.array_equal(T.RandomHorizontalFlip(1)(array[..., ::-1]), array)
    assert T.RandomResizedCrop(4)(noise(0, 3, 8, 8)).shape == (0, 3, 4, 4)


def test_resizes():
    assert not T.Compose([T.Resize(8), T.RandomHorizontalFlip(), T.Normalize(0, 1)]).resizes
    assert T.Resize([8, 8]).resizes and T.RandomCrop(8).resizes and T.RandomResizedCrop(8).resizes
    nested = T.Compose([T.Compose([T.Resize(9), T.CenterCrop(8)])])
    assert nested.resizes and len(nested.steps) == 2


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: T.Resize(0), "Resize cannot take size=0"),
        (lambda: T.CenterCrop("224"), "size=224"),
        (lambda: T.CenterCrop([1, 2, 3]), "height, width"),
        (lambda: T.CenterCrop(10**6), "at most"),
        (lambda: T.Resize(2000)(noise(1, 1, 1000)), "past the limit"),
        (lambda: T.RandomCrop(4, padding=-1), "padding=-1"),
        (lambda: T.RandomCrop(9)(noise(3, 8, 20)), "8x20"),
        (lambda: T.RandomResizedCrop(4, scale=(1, 0.5)), "scale="),
        (lambda: T.RandomResizedCrop(4, scale=(8, 100)), "shares"),
        (lambda: T.RandomHorizontalFlip(50), "p=50"),
        (lambda: T.Normalize(0, 0), "std=0"),
        (lambda: T.Normalize(float("nan"), 1), "mean=nan"),
        (lambda: T.Normalize(MEAN, [1, 1]), "3 as in mean"),
        (lambda: T.Normalize(MEAN, STD)(noise(2, 1, 8, 8)), "the images have 1"),
        (lambda: T.Normalize(127.5, 127.5)(noise(3, 8, 8)), "by 255"),
        (lambda: T.Compose([T.Resize]), "instances"),
        (lambda: T.Compose(T.Resize(4)), "list of steps"),
        (lambda: T.Resize(4)(noise(8, 8)), "channel dimension"),
        (lambda: T.Resize(4)(noise(2, 8, 8, 3)), "come last"),
        (lambda: T.Resize(4)(noise(16, 8, 8)), "batch of grey"),
        (lambda: T.Resize(4)(noise(3, 8, 8).long()), "int64"),
        (lambda: T.Resize(4)({"image": 1}), "not a dict"),
    ],
)
def test_faults_are_named(attempt, message):
    with pytest.raises(ConfigError, match=message):
        attempt()


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
def test_sides_of_one_pixel_which_torch_gets_wrong(channels):
    for height, width, rows, columns in itertools.product([1, 2, 5], repeat=4):
        image = noise(height, width, channels).numpy().transpose(2, 0, 1)
        planes = [Image.fromarray(p).resize((columns, rows), Image.BILINEAR) for p in image]
        for layout in (image, image.copy()):
            assert np.abs(resize_image(layout, (rows, columns)) - np.array(planes, int)).max() <= 1
