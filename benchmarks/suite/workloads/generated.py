"""JPEGs for a machine that has none."""

from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES = 8


def write_photos(folder: str | Path, count: int) -> None:
    """Writes images with a photograph's spectrum, and a tint for each class."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(1024)[:, None], np.fft.rfftfreq(1024)) + 1 / 256
    for label in range(_CLASSES):
        noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(4, 1024, 1024))) / frequency**1.3)
        noise /= noise.std()
        scene = (45 * noise[0] + 12 * noise[1:]).transpose(1, 2, 0) + rng.uniform(70, 180, 3)
        pixels = scene.clip(0, 255).astype(np.uint8)
        (place := Path(folder, f"class{label}")).mkdir(parents=True)
        for number in range(count // _CLASSES):
            top, left, height, width = rng.integers([0, 0, 335, 450], [600, 470, 415, 550])
            image = Image.fromarray(pixels[top : top + height, left : left + width])
            image.save(place / f"{number}.jpg", quality=95)
