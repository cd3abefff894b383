"""What version 1 stored about each kind of dataset still opens, and its seeds give the same rows.

Never regenerate golden.json; see test_stored_formats.py.
"""

import json
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image

import datamod
from datamod.datasets.ready.scan import named_values
from datamod.errors import DataWarning, StateError
from tests import samples, tiny_lm

GOLDEN = json.loads((Path(__file__).parent / "golden.json").read_text())


def chats():
    samples.write_jsonl("chats.jsonl", ({"messages": each} for each in samples.conversations()))
    return f"dataset=chat dataset.path=chats.jsonl dataset.tokenizer={tiny_lm.save_tokenizer()}"


def corpus(dataset="text"):
    texts = [f"the cat is {'good ' * (n * n % 23)}{n}" for n in range(80)]
    samples.write_jsonl("web.jsonl", ({"text": text} for text in texts))
    return f"dataset={dataset} dataset.path=web.jsonl dataset.tokenizer={tiny_lm.save_tokenizer()}"


def token_file():
    (np.arange(500) * 7 % 101).astype("<u2").tofile("ids.bin")
    return "dataset=text dataset.path=ids.bin dataset.dtype=uint16 dataset.window=8"


def clips():
    import soundfile

    for row in range(20):
        (folder := Path("clips", "ab"[row % 2])).mkdir(parents=True, exist_ok=True)
        wave = (np.arange(400 + 10 * row) * (row + 1) % 200 - 100).astype(np.int16)
        soundfile.write(folder / f"{row:02}.wav", wave, 8000)
    return "dataset=audio_folder dataset.path=clips"


def bitmaps():
    """Unlike a PNG's, their bytes do not depend on the version of a compressor."""
    for row, (image, label) in enumerate(zip(*samples.pictures(6))):
        (folder := Path("images", "abc"[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row:02}.bmp")
    return "dataset=image_folder dataset.path=images"


def table_in_shards():
    rows = ({"x": n % 7 + 0.5, "town": "xyz"[n % 3], "label": "ab"[n % 2]} for n in range(60))
    return f"dataset=shards dataset.path={samples.write_jsonl('rows.jsonl', rows)}"


def mixed():
    chats(), corpus()
    return samples.MIXTURE.replace("web.txt", "web.jsonl")


# Their files have the same bytes everywhere, so their checkpoints resume.
RESUMED = {
    "chat": chats,
    "packed chat": lambda: f"{chats()} dataset.pack=96",
    "packed corpus": lambda: f"{corpus()} dataset.pack=24",
    "corpus in windows": lambda: f"{corpus()} dataset.window=12",
    "packed shards": lambda: f"{corpus('shards')} dataset.pack=24",
    "tokenised shards": lambda: f"{corpus('shards')} dataset.max_length=9",
    "table in shards": table_in_shards,
    "token file": token_file,
    "series": lambda: f"dataset=series {samples.series()}",
    "audio": clips,
    "bitmaps": bitmaps,
    "packed mixture": mixed,
}
KINDS = RESUMED | {
    "segmentation": lambda: f"dataset=segmentation {samples.segmentation()}",
    "coco": lambda: f"dataset=coco {samples.coco()}",
    "huggingface": lambda: f"dataset=huggingface {samples.huggingface()}",
    "tar": lambda: f"dataset=shards {samples.shards()}",
}


def pipeline_of(overrides):
    """Composing a whole config would take longer than the rest of a test."""
    groups = defaultdict(dict)
    for each in OverridesParser.create().parse_overrides(overrides.split()):
        group, _, key = each.key_or_group.partition(".")
        groups[group][key or "name"] = each.value()
    return datamod.DataPipeline(**groups, batch_size=2, num_workers=0)


def sums_of(loader, count=3):
    """For each field of the first batches, a sum in which the order of the values counts."""
    found = {}
    for batch in islice(loader, count):
        for name, field in named_values(batch).items():
            each = field if isinstance(field, list) else [field]
            values = np.concatenate([np.ravel(np.asarray(part, float)) for part in each])
            found[name] = found.get(name, 0) * 3 + float(
                values @ np.sin(np.arange(len(values)) + 1)
            )
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_keeps_its_batches_and_what_was_fitted_still_encodes_alike(kind):
    overrides, saved = KINDS[kind](), GOLDEN["datasets, version 1"][kind]
    assert sums_of(pipeline_of(overrides).loader("train")) == pytest.approx(saved["first"], 1e-4)

    other_split = pipeline_of(f"{overrides} split.val=0.6")  # which would fit something else
    other_split.load_state_dict(saved["state"])
    assert sums_of(other_split.loader("val")) == pytest.approx(saved["held out"], 1e-4)

    if kind in RESUMED:
        (data := pipeline_of(overrides)).load_state_dict(saved["state"])
        assert sums_of(data.loader("train")) == pytest.approx(saved["next"], 1e-4)


def of_every_field():
    bitmaps(), clips(), tiny_lm.save_tokenizer()
    rows = (
        {
            "scan": f"images/{'abc'[n % 3]}/{n:02}.bmp",
            "sound": f"clips/{'ab'[n % 2]}/{n:02}.wav",
            "words": "the cat is " + "good " * (n % 4),
            "age": n * 1.5,
            "town": "xyz"[n % 3],
            "weight": n / 4,
            "vector": [n, n % 3],
            "label": "ab"[n % 2],
        }
        for n in range(20)
    )
    fields = (
        "scan:image,sound:audio,words:text,ids:{kind:text,column:words,tokenizer:tiny},"
        "patient:{kind:features,columns:[age,town]},weight:number,vector:array,label:label"
    )
    path = samples.write_jsonl("rows.jsonl", rows)
    return f"dataset=table dataset.path={path} dataset.fields={{{fields}}}"


VERSION_2 = {"every field": of_every_field} | {
    kind: RESUMED[kind] for kind in ("packed chat", "packed shards", "packed mixture")
}


@pytest.mark.parametrize("kind", VERSION_2)
def test_version_2_state_still_resumes(kind):
    data, saved = pipeline_of(VERSION_2[kind]()), GOLDEN["datasets, version 2"][kind]
    data.load_state_dict(saved["state"])
    assert sums_of(data.loader("train")) == pytest.approx(saved["next"], 1e-4)


def visits(name, patients, more=lambda row: ()):
    rows = [(row / 7, patient, "xy"[row % 2], *more(row)) for row, patient in enumerate(patients)]
    samples.write_csv(f"{name}.csv", ["size", "patient", "label", "split"][: len(rows[0])], rows)
    return f"dataset=table dataset.path={name}.csv"


def shared_patients():
    visits("a", [f"p{n // 2}" for n in range(20)]), visits("b", [f"p{n}" for n in range(4, 16)])
    parts = "dataset.parts={a:{name:table,path:a.csv},b:{name:table,path:b.csv}}"
    return f"dataset=mixture {parts} split=group split.by=patient split.val=0.4"


# Release 0.1 trained on held-out rows of each.
CORRECTED = {
    "a column of parts": lambda: visits(
        "a", "pq" * 9, lambda row: ["test" if row < 6 else "train"]
    ),
    "groups in two spellings": lambda: f"{visits('a', 'abcdeABCDE')} split=group split.by=patient",
    "groups in two parts": shared_patients,
}


@pytest.mark.parametrize("case", CORRECTED)
def test_a_checkpoint_whose_rows_were_corrected_starts_its_epoch_anew_with_its_fit(case):
    overrides, saved = CORRECTED[case](), GOLDEN["corrected, version 1"][case]
    assert (saved["state"]["train"]["epoch"], saved["state"]["train"]["step"]) == (1, 2)
    (fresh := pipeline_of(overrides).loader("train")).set_epoch(1)
    data = pipeline_of(overrides)
    with pytest.warns(DataWarning, match="from the start of its epoch") as warned:
        for _ in range(2):  # as a Trainer does after train.py
            data.load_state_dict(saved["state"])
            labels = [batch["label"].tolist() for batch in data.loader("train")]
    assert len(warned) == 1 and labels == [batch["label"].tolist() for batch in fresh]
    assert sums_of(data.loader("predict")) == pytest.approx(saved["predicted"], 1e-4)
    pipeline_of(overrides).resume(data.state_dict())


@pytest.mark.parametrize(
    ("kind", "file"), [("bitmaps", "images/a/00.bmp"), ("table in shards", "rows.jsonl")]
)
def test_version_1_state_still_refuses_other_data(kind, file):
    overrides, content = KINDS[kind](), Path(file).read_bytes()
    Path(file).write_bytes(
        content.replace(b"0.5", b"0.7", 1)[:-1] + (b"\n" if "rows" in file else b"x")
    )
    with pytest.raises(StateError, match="other data"):
        pipeline_of(overrides).resume(GOLDEN["datasets, version 1"][kind]["state"])


@pytest.mark.parametrize("kind", ["table in shards", "series", "chat", "bitmaps"])
def test_a_loader_that_was_made_first_follows_version_1_state(kind):
    data, saved = pipeline_of(KINDS[kind]()), GOLDEN["datasets, version 1"][kind]
    loader, state = data.loader("train"), json.dumps(saved["state"])
    data.load_state_dict(
        json.loads(state.replace('"tiny"', json.dumps(str(Path("tiny").resolve()))))
    )
    assert sums_of(loader) == pytest.approx(saved["next"], 1e-4)
