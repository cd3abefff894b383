"""JPEGs for a machine that has none."""

from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES = 8
_CAMERA_SIZES = ((2448, 3264), (2736, 3648), (3000, 4000), (3024, 4032))  # 8 to 12 megapixels


def write_photos(folder: str | Path, count: int) -> None:
    """Writes images with a photograph's spectrum, and a tint for each class."""
    rng = np.random.default_rng(0)
    for label in range(_CLASSES):
        pixels = _scene(rng)
        (place := Path(folder, f"class{label}")).mkdir(parents=True)
        for number in range(count // _CLASSES):
            top, left, height, width = rng.integers([0, 0, 335, 450], [600, 470, 415, 550])
            image = Image.fromarray(pixels[top : top + height, left : left + width])
            image.save(place / f"{number}.jpg", quality=95)


def write_camera_photos(folder: str | Path) -> None:
    """Writes one large image for each class, of a scene that repeats.

    The scene is grainy, so a low quality gives files of about 3 MB, as a phone's are.
    """
    rng = np.random.default_rng(0)
    for label in range(_CLASSES):
        height, width = _CAMERA_SIZES[label % len(_CAMERA_SIZES)]
        pixels = np.tile(_scene(rng), (3, 4, 1))[:height, :width]
        (place := Path(folder, f"class{label}")).mkdir(parents=True)
        Image.fromarray(pixels).save(place / "0.jpg", quality=75)


def _scene(rng: np.random.Generator) -> np.ndarray:
    """uint8 [1024, 1024, 3], whose opposite edges match."""
    frequency = np.hypot(np.fft.fftfreq(1024)[:, None], np.fft.rfftfreq(1024)) + 1 / 256
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(4, 1024, 1024))) / frequency**1.3)
    noise /= noise.std()
    scene = (45 * noise[0] + 12 * noise[1:]).transpose(1, 2, 0) + rng.uniform(70, 180, 3)
    return scene.clip(0, 255).astype(np.uint8)
