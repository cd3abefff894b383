"""Images that stay encoded until the batch transform. tests/gpu decodes them on CUDA."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import datamod
from datamod.datasets.images import gpu_jpeg
from datamod.datasets.images.decoding import BadImage, decode

pytestmark = pytest.mark.slow

SETTINGS = "dataset=image_folder dataset.path=photos transform=imagenet transform.size=16"
COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]


@pytest.fixture(autouse=True)
def decoded(experiments, monkeypatch):
    """The size of each call to the batched decoder, which Pillow plays."""
    sizes = []

    def decode_jpeg(files, mode, device):
        sizes.append(len(files))
        images = [np.array(Image.open(io.BytesIO(file.numpy().tobytes()))) for file in files]
        return [torch.from_numpy(image).permute(2, 0, 1) for image in images]

    codecs = SimpleNamespace(decode_jpeg=decode_jpeg, ImageReadMode=SimpleNamespace(RGB=3))
    monkeypatch.setattr(gpu_jpeg, "import_extra", lambda *_: codecs)
    experiments("gpu_jpeg")
    for number in range(12):
        (folder := Path("photos", str(number % 3))).mkdir(parents=True, exist_ok=True)
        name = f"{number:02}.{'jpg' if number % 4 else 'png'}"
        Image.new("RGB", (30 + number, 20), COLOURS[number % 3]).save(folder / name)
    return sizes


def loader(more=""):
    overrides = f"{SETTINGS} loader=gpu loader.device=cpu split.val=0 {more}".split()
    return datamod.DataPipeline.from_config(datamod.compose(overrides)).loader("train")


def test_a_batch_is_decoded_in_one_call_and_keeps_its_order(decoded, experiments):
    (batch,) = loader()
    experiments("")
    (usual,) = loader()
    assert decoded == [9]
    torch.testing.assert_close(batch, usual)  # each image is of one colour, so any crop is alike


def test_unusual_files_are_left_to_the_usual_decoder():
    picture = Image.fromarray(np.arange(600, dtype=np.uint8).reshape(10, 20, 3))
    (turned := Image.Exif())[0x0112] = 6
    picture.save("photos/0/00a.jpg", exif=turned)
    picture.convert("CMYK").save("photos/0/00b.jpg")
    whole = Path("photos/0/03.jpg").read_bytes()
    Path("photos/0/00c.jpg").write_bytes(whole[:-20])
    rows = loader().dataset
    for row, name in enumerate(["00.png", "00a.jpg", "00b.jpg"]):
        pixels = np.load(io.BytesIO(rows[row]["image"]))
        np.testing.assert_array_equal(pixels, decode(f"photos/0/{name}", 3, None))
    with pytest.raises(BadImage, match=r"00c\.jpg"):
        rows[3]
    assert rows[4]["image"] == whole


@pytest.mark.parametrize(
    "more", ["loader.on_error=skip", "dataset.size=18", "dataset.channels=1", "loader.device=null"]
)
def test_other_settings_decode_as_usual(decoded, more):
    (batch,) = loader(more)
    assert batch["image"].shape == (12, 3, 16, 16) and not decoded
