"""Photos that are decoded for their crop, beside the same photos decoded whole."""

import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import datamod
from datamod import transforms as T
from datamod.datasets.images import decoding, quick_jpeg
from datamod.datasets.images.decoding import BadImage
from datamod.sources.views import untransformed
from datamod.transforms.resampling import resize_image
from tests import runs

HEIGHT, WIDTH = 203, 277  # no multiple of what the decoder shrinks by
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
WAVES = [np.sin(ROWS / 21), np.sin(COLUMNS / 19), np.sin((ROWS - COLUMNS) / 33)]
PIXELS = (127 + 120 * np.dstack(WAVES)).astype(np.uint8)
CROPS = {"train": [T.RandomResizedCrop(16), T.RandomHorizontalFlip()]}
CROPS["eval"] = [T.Resize(18), T.CenterCrop(16)]
FOLDER = {"name": "image_folder", "path": "photos"}


@pytest.fixture(autouse=True)
def widths(monkeypatch):
    """Every photo counts as large. These are the widths at which Pillow has decoded them."""
    found, loaded = [], decoding._loaded

    def spy(path, stored, *more):
        found.append(stored.width)
        return loaded(path, stored, *more)

    monkeypatch.setattr(decoding, "_LARGE_PIXELS", 0)
    monkeypatch.setattr(decoding, "_loaded", spy)
    return found


def save(path, orientation=1, mode="RGB", **how):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS).convert(mode).save(path, exif=exif, quality=95, **how)
    return str(path)


def photos(orientations=(1, 6, 3, 1, 8, 1)):
    return [save(f"photos/{'ab'[n % 2]}/{n}.jpg", each) for n, each in enumerate(orientations)]


def batches(dataset, transform=CROPS, **more):
    settings = {"split": {"val": 0}, "num_workers": 0, "batch_size": 3} | more
    pipeline = datamod.DataPipeline(dataset, transform=transform, **settings)
    return [*pipeline.loader("train"), *pipeline.loader("predict")]


def assert_as_if_whole(monkeypatch, widths, make):
    """Images are close, and all else is equal."""
    found = make()
    assert min(widths) < WIDTH / 4
    monkeypatch.setattr(decoding, "_LARGE_PIXELS", 10**9)
    for batch, whole in zip(found, make(), strict=True):
        for name, values in batch.items():
            is_image = torch.is_tensor(values) and values.ndim == 4
            torch.testing.assert_close(values, whole[name], rtol=0, atol=14 * is_image)


@pytest.mark.parametrize(
    ("orientation", "mode", "channels", "progressive"),
    [
        *[(n, "RGB", 3, n % 3 == 0) for n in range(1, 9)],
        *[(6, "L", 3, False), (5, "L", 1, True), (1, "RGB", 1, False), (8, "CMYK", 3, False)],
    ],
)
def test_a_box_is_that_of_the_whole_image(orientation, mode, channels, progressive, widths):
    path = save("a.jpg", orientation, mode, progressive=progressive)
    whole = decoding.decode(path, channels, None)
    unread = decoding.decode_unless_large(path, channels, None)
    assert unread.shape == whole.shape
    rng, size = np.random.default_rng(orientation), (20, 24)
    boxes = [(0, 0, *whole.shape[1:]), (5, 7, 39, 90), (5, 7, 40, 48), (9, 3, 90, 47)]
    for box in [*boxes, *rng.integers([0, 0, 90, 90], [40, 40, 160, 160], (3, 4)).tolist()]:
        top, left, height, width = box
        expected = resize_image(whole[:, top : top + height, left : left + width], size)
        widths[:] = [WIDTH]  # which simplejpeg leaves as it is
        gaps = np.abs(unread.read(box, size).astype(int) - expected)
        factor, most = round(WIDTH / widths[-1]), min(height / size[0], width / size[1])
        assert factor <= most and (factor == 8 or most < 2 * factor)
        assert gaps.mean() < 1.5 and (factor > 1 or not gaps.any())


@pytest.mark.parametrize("place", ["folder", "pillow alone", "table", "shards", "mixture"])
def test_a_seed_keeps_its_crops(place, monkeypatch, widths):
    files, dataset = photos(), FOLDER
    if place == "pillow alone":
        monkeypatch.setattr(quick_jpeg, "simplejpeg", None)
    elif place == "table":
        Path("rows.csv").write_text("\n".join(["file", *files]))
        dataset = {"name": "table", "path": "rows.csv", "fields": {"file": "image"}}
    elif place == "shards":
        with tarfile.open("photos.tar", "w") as tar:
            for file in files:
                tar.add(file, Path(file).name)
        fields = {"image": {"kind": "image", "column": "jpg"}}
        dataset = {"name": "shards", "path": "photos.tar", "fields": fields}
    elif place == "mixture":
        dataset = {"name": "mixture", "parts": {"one": FOLDER, "other": FOLDER}}
    assert_as_if_whole(monkeypatch, widths, lambda: batches(dataset))


def test_aspect_groups_keep_their_shapes(monkeypatch, widths):
    photos()
    grouped = {"name": "grouped", "by": "aspect", "batch_size": 2}
    more = {"batch_sampler": grouped, "batch_size": None}
    assert_as_if_whole(monkeypatch, widths, lambda: batches(FOLDER, **more))


def test_masks_move_along_and_a_function_gets_the_other_image_whole(monkeypatch, widths):
    file = save("a.jpg")
    Image.fromarray(PIXELS[..., 2] // 100).save("mask.png")
    Path("rows.csv").write_text("\n".join(["a,mask,b", *[f"{file},mask.png,{file}"] * 3]))
    fields = {"a": "image", "mask": {"kind": "mask", "of": "a"}, "b": "image"}
    own = {"train": lambda image: image.sum(), "eval": lambda image: image.sum()}
    dataset = {"name": "table", "path": "rows.csv", "fields": fields}
    transform = {"fields": {"a": CROPS, "b": own}}
    assert_as_if_whole(monkeypatch, widths, lambda: batches(dataset, transform))


def test_boxes_move_along(monkeypatch, widths):
    images = [{"id": n, "file_name": file} for n, file in enumerate(photos())]
    boxes = [
        {"id": n, "image_id": n, "category_id": 1, "bbox": [30, 50, 120, 90]} for n in range(6)
    ]
    kinds = [{"id": 1, "name": "wave"}]
    Path("a.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": kinds})
    )
    dataset = {"name": "coco", "path": "a.json", "root": "."}
    assert_as_if_whole(monkeypatch, widths, lambda: batches(dataset))


def test_a_cut_file_is_named_or_skipped_without_moving_other_crops(monkeypatch, widths):
    cut = Path(photos()[2])
    cut.write_bytes(cut.read_bytes()[:-300])
    with pytest.raises(BadImage, match=r"2\.jpg: image file is truncated"):
        batches(FOLDER)

    def skipping():
        loader = {"on_error": "skip", "num_workers": 0, "shuffle": False}
        pipeline = datamod.DataPipeline(FOLDER, transform=CROPS, split={"val": 0}, **loader)
        (batch,) = pipeline.loader("train")
        assert len(batch["image"]) == 5
        return [batch]

    assert_as_if_whole(monkeypatch, widths, skipping)


def test_only_a_resize_of_ours_gets_less_than_the_whole_image(widths):
    class Own(T.RandomResizedCrop):
        def __call__(self, image):
            assert torch.is_tensor(image)
            return super().__call__(image)

    photos([1, 1])
    batches(FOLDER, {"train": Own(16), "eval": [lambda sample: sample, T.Resize([16, 16])]})
    assert set(widths) == {WIDTH}
    pipeline = datamod.DataPipeline(FOLDER, transform=CROPS, split={"val": 0}, num_workers=0)
    view = pickle.loads(pickle.dumps(pipeline.loader("train").dataset)).dataset
    assert view[0]["image"].shape == (3, 16, 16)
    assert view.dataset[0]["image"].dtype == np.uint8


def test_padding_and_grey_to_colour_after_a_resize_that_changes_nothing():
    photos([1, 1])
    steps = [T.Resize(HEIGHT), T.CenterCrop(280)]
    found = batches(FOLDER, {"train": steps, "eval": steps})[-1]["image"][0]
    assert torch.equal(found, T.CenterCrop(280)(decoding.decode("photos/a/0.jpg", 3, None)))
    grey = batches(FOLDER | {"channels": 1}, {"name": "imagenet", "size": 16, "mean": 0, "std": 1})
    assert all((each["image"] == each["image"][:, :1]).all() for each in grey)


def test_the_cache_shrinks_photos_of_one_size_as_far_as_no_crop_is_enlarged():
    (folder := Path("photos/a")).mkdir(parents=True)
    Image.fromarray(PIXELS).resize((900, 600)).save(folder / "0.jpg")

    def cached_shape(side):
        transform = {"train": T.RandomResizedCrop(side), "eval": T.Resize([side, side])}
        settings = {"transform": transform, "split": {"val": 0}, "num_workers": 0}
        pipeline = datamod.DataPipeline(FOLDER | {"cache": True}, **settings)
        return untransformed(pipeline.loader("train").dataset.dataset)[0]["image"].shape

    assert cached_shape(80) == (3, 267, 400)  # 0.08 of that is 80 by 80 * 4 / 3
    assert cached_shape(96) == (3, 600, 900)  # too little to gain


@pytest.mark.parametrize("channels", [1, 3])
def test_large_cached_photos_of_one_size_get_the_crops_of_their_files_without_a_gather(channels):
    (folder := Path("photos/a")).mkdir(parents=True)
    for number in range(4):
        Image.fromarray(np.roll(PIXELS, 40 * number, 1)).resize((900, 600)).save(
            folder / f"{number}.jpg"
        )
    settings = {"transform": CROPS, "split": {"val": 0}, "num_workers": 0}
    cached, read = (
        datamod.DataPipeline(FOLDER | {"cache": cache, "channels": channels}, **settings).loader(
            "train"
        )
        for cache in (True, False)
    )
    assert cached.route().obstacle is not None
    (ours,), (theirs,) = cached, read
    assert (ours["image"].float() - theirs["image"]).abs().mean() < 2


def test_a_cache_of_mixed_sizes_gives_the_batches_of_the_files(monkeypatch):
    photos()
    monkeypatch.setattr(decoding, "_LARGE_PIXELS", 10**9)
    torch.testing.assert_close(batches(FOLDER | {"cache": True}), batches(FOLDER), rtol=0, atol=0)


@pytest.mark.slow
def test_a_loaded_run_agrees_with_the_command(widths):
    files = sorted(photos(range(1, 9)))
    data = "dataset=image_folder dataset.path=photos transform=imagenet transform.size=16"
    runs.train(f"{data} split.val=0.25 trainer.max_epochs=1 loader.num_workers=0")
    written = runs.predictions("loader.num_workers=0")
    widths.clear()
    served = datamod.load("run").predict(files)
    assert max(widths) < WIDTH / 4
    key = next(name for name in served[0] if name.startswith("probability"))
    assert [each[key] for each in served] == pytest.approx(
        [float(each[key]) for each in written], abs=6e-5
    )


def test_a_stretched_photo_is_decoded_for_its_size(monkeypatch, widths):
    Path("rows.csv").write_text("\n".join(["file", *photos()]))
    field = {"kind": "image", "size": [20, 24], "stretch": True}
    dataset = {"name": "table", "path": "rows.csv", "fields": {"file": field}, "cache": False}
    assert_as_if_whole(monkeypatch, widths, lambda: batches(dataset, None))
