import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from datamod import DataPipeline
from datamod.datasets.images.decoding import BadImage

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def save(name, values):
    (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)


def pipeline(path="data", **keys):
    dataset = {"name": "image_folder", "path": path, **keys}
    return DataPipeline(dataset, split={"val": 0}, shuffle=False, num_workers=0)


def images(data, split="train"):
    return next(iter(data.loader(split)))["image"].numpy().astype(int)


def assert_shows(image, shares):
    assert np.abs(image - 255 * shares).max() < 0.7


@pytest.mark.parametrize(
    ("black", "white", "dtype", "suffix", "cache"),
    [
        (0, 1023, "u2", "png", False),
        (0, 4095, "u2", "png", True),
        (0, 16383, "u2", "tif", False),
        (0, 65535, "u2", "png", False),
        (29_000, 31_000, "u2", "png", False),
        (-1024, 3071, "i4", "tif", False),
        (0, 1, "f4", "tif", False),
        (0, 4095, "f4", "tif", False),
        (-3, 2.5, "f4", "tif", True),
    ],
)
def test_one_scale_keeps_the_levels_and_a_dim_image_dim(black, white, dtype, suffix, cache):
    for name, gain in {"a": 1, "b": 0.25}.items():
        values = black + RAMP * gain * (white - black)
        save(f"{name}/1.{suffix}", (values if dtype == "f4" else values.round()).astype(dtype))
    bright, dim = images(pipeline(cache=cache))
    assert_shows(bright, RAMP)
    assert_shows(dim, RAMP / 4)


def test_deep_colour_keeps_its_low_byte():
    shares = np.dstack([RAMP, RAMP.T, 1 - RAMP])
    lines = b"".join(b"\0" + line.tobytes() for line in (shares * 4095).round().astype(">u2"))
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(lines),
    ]
    framed = [
        struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in [*chunks, b"IEND"]
    ]
    Path("data/a").mkdir(parents=True)
    Path("data/a/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert_shows(images(pipeline())[0], shares.transpose(2, 0, 1))


def test_the_range_comes_from_training_rows_and_prediction_keeps_it():
    save("train/a/1.png", (RAMP * 1000).astype("u2"))
    save("val/a/1.png", (RAMP * 60_000).astype("u2"))
    save("../new/1.png", (RAMP * 511.5).round().astype("u2"))
    trained = pipeline()
    with pytest.raises(BadImage, match=r"(?s)to 60000, not from 0 to 1023.*dataset\.range"):
        images(trained, "val")
    new = pipeline("new")
    new.load_fitted(trained.state_dict())
    assert_shows(images(new, "predict")[0], RAMP / 2)


def test_a_declared_range_clips_and_a_record_without_one_keeps_its_scale():
    save("a/1.png", (RAMP * 4080).round().astype("u2"))
    declared = pipeline(range=[1000, 2000])
    assert_shows(images(declared)[0], (RAMP * 4.08 - 1).clip(0, 1))
    state, later, older = declared.state_dict(), pipeline(), pipeline()
    later.load_fitted(state)
    assert np.array_equal(images(later), images(declared))
    image = state["dataset"]["fitted"]["fields"]["image"]
    del image["keys"]["range"], image["state"]["range"]
    older.load_fitted(state)
    assert images(older).max() == 16
