"""Small files for each built-in dataset, which a model can learn from."""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests import tiny_lm

ROWS = 60


def pictures(size=28):
    """Class n is bright in its n-th third."""
    labels = np.arange(ROWS) % 3
    images = np.random.default_rng(0).integers(0, 60, (ROWS, size, size), dtype=np.uint8)
    for image, label in zip(images, labels):
        image[label * size // 3 : (label + 1) * size // 3] += 150
    return images, labels


def mnist():
    Path("idx").mkdir()
    for part in ("train", "t10k"):
        for kind, array in zip(("images-idx3", "labels-idx1"), pictures()):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"idx/{part}-{kind}-ubyte").write_bytes(head + array.astype(np.uint8).tobytes())
    return "dataset.path=idx"


def image_folder(sizes=(28,)):
    for row, (image, label) in enumerate(zip(*pictures())):
        (folder := Path("images", "abc"[label])).mkdir(parents=True, exist_ok=True)
        side = sizes[row % len(sizes)]
        Image.fromarray(image).resize((side + row % 2 * (len(sizes) > 1), side)).save(
            folder / f"{row:02}.png"
        )
    return "dataset.path=images"


def scenes(sizes=((24, 32),)):
    """Images with their masks and boxes. Class 1 is a red box, and 2 a green one on its right.

    Every fifth has neither. The masks' top line is ignored.
    """
    random = np.random.default_rng(0)
    for row in range(ROWS):
        height, width = sizes[row % len(sizes)]
        mask, boxes = np.zeros((height, width), np.uint8), {}
        for label in (1, 2) if row % 5 else ():
            x, y = (label - 1) * width // 2 + random.integers(4), random.integers(2, height // 2)
            boxes[label] = [int(x), int(y), width // 3, height // 2]
            mask[y : y + height // 2, x : x + width // 3] = label
        image = random.integers(0, 40, (height, width, 3), np.uint8)
        image[..., :2] += np.uint8(200) * (mask[..., None] == [1, 2])
        mask[0] = 255
        yield image, mask, boxes


def segmentation(sizes=((24, 32),)):
    for folder in ("images", "masks"):
        Path("scenes", folder).mkdir(parents=True)
    for row, (image, mask, _) in enumerate(scenes(sizes)):
        Image.fromarray(image).save(f"scenes/images/{row:02}.png")
        paletted = Image.fromarray(mask)
        paletted.putpalette(list(range(255, -1, -1)) * 3)
        paletted.save(f"scenes/masks/{row:02}.png")
    return "dataset.path=scenes"


def coco(sizes=((24, 32),)):
    """Of the same images, with ids that have gaps."""
    segmentation(sizes)
    images, annotations = [], []
    for row, (image, _, boxes) in enumerate(scenes(sizes)):
        sides = dict(zip(("height", "width"), image.shape))
        images.append({"id": 900 - 3 * row, "file_name": f"{row:02}.png", **sides})
        for label, box in boxes.items():
            ids = {"image_id": images[-1]["id"], "category_id": {1: 7, 2: 90}[label]}
            annotations.append({"id": len(annotations), "bbox": box, "iscrowd": 0, **ids})
    categories = [{"id": 90, "name": "green"}, {"id": 7, "name": "red"}]
    content = {"images": images, "annotations": annotations[::-1], "categories": categories}
    Path("scenes/instances.json").write_text(json.dumps(content))
    return "dataset.path=scenes/instances.json"


def write_csv(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def table():
    """Rows 5 and 6 have no price."""
    rows = [
        (
            n % 7 + 0.5,
            "xyz"[n % 3],
            f"2024-03-{n // 3 + 1:02}",
            "ab"[n % 7 > 3],
            1e5 + n % 7 * 1000.5,
        )
        for n in range(ROWS)
    ]
    rows = [(*row[:4], "") if n in (5, 6) else row for n, row in enumerate(rows)]
    write_csv("table.csv", ["size", "town", "day", "label", "price"], rows)
    return "dataset.path=table.csv"


def tone(hertz, seconds, rate):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def audio_folder():
    """Three pitches in four formats, at mixed rates, channel counts and lengths."""
    import soundfile

    for row in range(ROWS):
        (folder := Path("clips", "abc"[row % 3])).mkdir(parents=True, exist_ok=True)
        rate = (16_000, 8000, 16_000, 22_050, 44_100)[row % 5]
        wave = tone(300 * 2 ** (row % 3) + row, 0.1 + row * 7 % ROWS / 300, rate)
        name = f"{row:02}.{('wav', 'flac', 'ogg', 'mp3')[row % 4]}"
        soundfile.write(folder / name, np.stack([wave] * (1 + (row % 7 > 3)), 1), rate)
    return "dataset.path=clips"


def load(meter, hour):
    return round(1000 + 200 * meter + 100 * np.sin(hour * np.pi / 6), 2)


def series(hours=120):
    times = np.datetime64("2024-01-01T00:00") + np.arange(hours).astype("m8[h]")
    rows = [(time, "ab"[n], load(n, hour)) for hour, time in enumerate(times) for n in (0, 1)]
    write_csv("load.csv", ["hour", "meter", "kwh"], rows)
    return (
        "dataset.path=load.csv dataset.time=hour dataset.by=meter dataset.label=kwh "
        "dataset.window=12 dataset.horizon=3 split=time"
    )


def text():
    rows = [("the " * (n % 5) + ["good fine", "bad"][n % 2], "pn"[n % 2]) for n in range(ROWS)]
    write_csv("texts.csv", ["text", "label"], rows)
    return "dataset.path=texts.csv"


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def conversations():
    """Every third has two answers."""
    for n in range(ROWS):
        turns = [(f"what is {n}" + " the" * (n % 5), ["a good cat", "a bad dog"][n % 2])]
        turns += [("and red", "blue")] * (n % 3 == 0)
        texts = [pair for turn in turns for pair in zip(("user", "assistant"), turn)]
        yield [{"role": role, "content": text} for role, text in texts]


def chat():
    """It has no default model, so it is not among the WRITERS. tiny/ also holds a model."""
    write_jsonl("chats.jsonl", ({"messages": each} for each in conversations()))
    return f"dataset.path=chats.jsonl dataset.tokenizer={tiny_lm.save()}"


MIXTURE = (
    "dataset=mixture dataset.tokenizer=tiny dataset.pack=64 "
    "dataset.parts={web:{name:text,path:web.txt},chats:{name:chat,path:chats.jsonl}}"
)


def chats_and_text():
    chat()
    Path("web.txt").write_text("".join(f"the cat is {'good ' * (n % 7)}{n}\n" for n in range(80)))
    return MIXTURE


def arrays():
    np.savez("arrays.npz", **dict(zip("xy", pictures())))
    return "dataset.path=arrays.npz"


def png(image):
    Image.fromarray(image).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_tar(path, members, **arguments):
    """`members` are pairs of a name and its bytes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w", **arguments) as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


def shards():
    rows = [
        [(f"{row:02}.png", png(image)), (f"{row:02}.cls", b"%d" % label)]
        for row, (image, label) in enumerate(zip(*pictures()))
    ]
    for shard in range(3):
        own = rows[shard * ROWS // 3 :][: ROWS // 3]
        write_tar(f"shards/part-{shard}.tar", [member for row in own for member in row])
    return "dataset.path=shards"


def huggingface():
    import datasets

    images, labels = pictures(6)
    columns = {"x": (images.reshape(ROWS, -1) / 255).tolist(), "label": labels.tolist()}
    datasets.Dataset.from_dict(columns).save_to_disk("saved")
    return "dataset.path=saved"


# Each writes its files to the current folder, and returns the override that names them.
WRITERS = {
    "mnist": mnist,
    "fashion_mnist": mnist,
    "audio_folder": audio_folder,
    **{write.__name__: write for write in (image_folder, table, text, arrays, huggingface, shards)},
}
# Those whose rows have no single label.
OTHER_WRITERS = {write.__name__: write for write in (chat, segmentation, coco, series)}
