"""How many planted near copies are found, how many unrelated rows are joined, and at what cost.

    python benchmarks/near_copies.py [--photos FOLDER] [--fashion FOLDER] [--glosses FILE]

The photos lie in a folder for each scene, and only those of different scenes count as unrelated.
The glosses are JSON Lines with a `text`. All are read as split.by=similar reads them. Then the
search alone is timed, in CPU time, on --sizes made-up rows: 1% planted copies, and 10% one cluster.
"""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from datamod import DataPipeline
from datamod.datasets.similar.images import SIDE, cluster_images
from datamod.datasets.similar.texts import cluster_texts, word_runs

PLANTED = 240  # for each edit
IMAGE_EDITS: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {  # and JPEG quality
    "re-encoded at quality 40": (lambda image: image, 40),
    "halved": (lambda image: image.reduce(2), 85),
    "squeezed to 224x224": (lambda image: image.resize((224, 224)), 85),
    "mirrored": (ImageOps.mirror, 85),
    "20% brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.2), 85),
    "(3% cropped)": (lambda image: ImageOps.crop(image, round(image.width * 0.015)), 85),
    "(10% cropped)": (lambda image: ImageOps.crop(image, round(image.width * 0.05)), 85),
    "(turned by 5 degrees)": (lambda image: image.rotate(5), 85),
}
TEXT_EDITS: dict[str, Callable[[list[str]], list[str]]] = {
    "other case and punctuation": lambda words: [f"{word.upper()}," for word in words],
    "1 word in 20 replaced": lambda words: replaced(words, 20),
    "last fifth cut": lambda words: words[: len(words) * 4 // 5],
    "a sentence added": lambda words: [*words, *(f"{word}s" for word in words[:8])],
    "(1 word in 5 replaced)": lambda words: replaced(words, 5),
}


def replaced(words: list[str], every: int) -> list[str]:
    return ["thing" if at % every == 3 else word for at, word in enumerate(words)]


def clusters_of(**dataset: Any) -> np.ndarray:
    split = {"name": "group", "by": "similar"}
    return DataPipeline(dataset=dataset, split=split).factory().data.source.clusters


def report_recall(codes: np.ndarray, edits: list[str], originals: np.ndarray) -> None:
    """`originals` has a line for each edit, and their copies are the last rows."""
    copies = codes[-originals.size :].reshape(originals.shape)
    for name, found in zip(edits, codes[originals] == copies):
        print(f"  {name:28} {found.mean():6.1%} found")


def report(codes: np.ndarray, edits: list[str], originals: np.ndarray, kinds: np.ndarray) -> None:
    """Rows of different `kinds` are unrelated."""
    report_recall(codes, edits, originals)
    kinds = np.r_[kinds, kinds[originals.ravel()]]

    def pairs(*columns: np.ndarray) -> int:
        sizes = np.unique(np.stack(columns), axis=1, return_counts=True)[1]
        return int((sizes * (sizes - 1) // 2).sum())

    unrelated = pairs(0 * kinds) - pairs(kinds)
    print(f"  {pairs(codes) - pairs(codes, kinds):,} of {unrelated:,} unrelated pairs are joined")


def photos(folder: Path, scratch: Path) -> None:
    paths = sorted(folder.resolve().glob("*/*.jpg"))
    rng, files = np.random.default_rng(0), list(paths)
    originals = np.stack([rng.permutation(len(paths))[:PLANTED] for _ in IMAGE_EDITS])
    for (edit, quality), rows in zip(IMAGE_EDITS.values(), originals):
        for row in rows:
            files.append(scratch / f"{len(files)}.jpg")
            with Image.open(paths[row]) as image:
                edit(image).save(files[-1], quality=quality)
    write(scratch / "photos.jsonl", [{"image": str(file)} for file in files])
    print(f"{len(paths):,} photos. Edits in brackets are not meant to be found.")
    codes = clusters_of(name="table", path=scratch / "photos.jsonl", fields={"image": "image"})
    scenes = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    report(codes, list(IMAGE_EDITS), originals, scenes)


def fashion(folder: Path, scratch: Path) -> None:
    """Its look-alikes are the hard case. Nothing says which of them are one garment."""
    dataset = {"name": "fashion_mnist", "path": folder}
    images = DataPipeline(dataset=dataset).factory().data.dataset.columns["image"][:, 0]
    edits = {
        "re-encoded at quality 75": lambda image: recoded(image, 75),
        "re-encoded at quality 40": lambda image: recoded(image, 40),
        "doubled and back": lambda image: image.resize((56, 56)).resize(image.size),
        "shrunk to 20x20 and back": lambda image: image.resize((20, 20)).resize(image.size),
        **{name: IMAGE_EDITS[name][0] for name in ("mirrored", "20% brighter")},
    }
    originals = np.arange(len(edits) * PLANTED).reshape(-1, PLANTED)
    copies = [
        edit(Image.fromarray(images[row]))
        for edit, rows in zip(edits.values(), originals)
        for row in rows
    ]
    np.save(scratch / "x.npy", np.concatenate([images, np.stack(copies)]))
    print("Fashion-MNIST")
    codes = clusters_of(name="arrays", path=scratch / "x.npy")
    report_recall(codes, list(edits), originals)
    flagged = np.isin(codes[60_000:70_000], codes[:60_000]).mean()
    print(f"  {flagged:.1%} of the test images are joined to a training image")


def recoded(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def glosses(file: Path, scratch: Path) -> None:
    """Each text is four glosses that no other has, behind one of five long prompts."""
    rng = np.random.default_rng(0)
    lines = sorted({json.loads(line)["text"] for line in file.read_text("utf-8").splitlines()})
    drawn = [lines[at] for at in rng.permutation(len(lines))]
    prompts = [" ".join(drawn.pop() for _ in range(10)) for _ in range(5)]
    texts = [" ".join(drawn[at : at + 4]) for at in range(0, len(drawn) - 3, 4)]
    kinds = np.arange(len(texts))
    originals = rng.permutation(kinds)[: PLANTED * len(TEXT_EDITS)].reshape(-1, PLANTED)
    for edit, rows in zip(TEXT_EDITS.values(), originals):
        texts += [" ".join(edit(texts[row].split())) for row in rows]
    write(scratch / "texts.jsonl", [{"text": f"{rng.choice(prompts)} {each}"} for each in texts])
    print(f"{len(kinds):,} texts")
    codes = clusters_of(name="text", path=scratch / "texts.jsonl")
    report(codes, list(TEXT_EDITS), originals, kinds)


def write(path: Path, records: list[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def made_up_images(size: int, originals: np.ndarray) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    rows = rng.integers(800, size=(size, SIDE, SIDE), dtype=np.uint16)
    # This much noise leaves a correlation of about 0.95.
    noise = rng.integers(170, size=(len(originals), SIDE, SIDE), dtype=np.uint16)
    noise[originals == 0] //= 3  # a common image's copies must be closer
    rows[-len(originals) :] = rows[originals] + noise
    return lambda: cluster_images(rows)


def made_up_texts(size: int, originals: np.ndarray) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    rows = rng.integers(30_000, size=(size, 20), dtype=np.int32)
    rows[-len(originals) :] = rows[originals]
    rows[-len(originals) :, 9] = rng.integers(30_000, size=len(originals))
    return lambda: cluster_texts(word_runs(" ".join(map(str, row.tolist())) for row in rows))


def scaling(sizes: list[int]) -> None:
    for make in (made_up_images, made_up_texts):
        make(100, np.arange(2))()  # for the imports
        print(make.__name__.replace("_", " "))
        for size in sizes:
            planted = np.arange(1, size // 100 + 1)
            search = make(size, np.r_[np.zeros(size // 10, int), planted])
            start = time.process_time()
            codes = search().codes
            seconds = time.process_time() - start
            found = np.mean(codes[planted] == codes[-len(planted) :])
            print(
                f"  {size:>9,} rows {seconds:6.1f} s {seconds / size * 1e6:5.0f} µs a row, "
                f"{found:.1%} found, largest cluster {np.bincount(codes).max():,}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--fashion", type=Path)
    parser.add_argument("--glosses", type=Path)
    parser.add_argument("--sizes", type=int, nargs="*", default=[10_000, 100_000])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.photos:
            photos(given.photos, Path(scratch))
        if given.fashion:
            fashion(given.fashion, Path(scratch))
        if given.glosses:
            glosses(given.glosses, Path(scratch))
    scaling(given.sizes)


if __name__ == "__main__":
    main()
