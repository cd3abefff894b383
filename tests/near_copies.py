"""Pictures and texts that are unrelated, and edits that make near copies of them."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def picture(seed, size=(64, 48)):
    coarse = np.random.default_rng(seed).integers(20, 200, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def recoded(image):
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file).convert("RGB")


EDITS = [
    recoded,
    lambda image: image.resize((40, 40)),
    ImageOps.mirror,
    lambda image: ImageEnhance.Brightness(image).enhance(1.2),
]


def pictures(count=20):
    """Rows 2n and 2n + 1 are near copies."""
    return [
        each for seed in range(count) for each in (picture(seed), EDITS[seed % 4](picture(seed)))
    ]


def text(seed, words=30):
    return " ".join(f"w{word}" for word in np.random.default_rng(seed).integers(200, size=words))


def reworded(words):
    return "So, " + " ".join("w7" if at == 9 else w for at, w in enumerate(words.upper().split()))


def texts(count=20):
    """Rows 2n and 2n + 1 are near copies."""
    return [each for seed in range(count) for each in (text(seed), reworded(text(seed)))]
