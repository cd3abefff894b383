"""One declaration gives the same batches, fitted state and split wherever its rows lie."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.agreement.outcome import LABEL_KINDS, assert_agree, draw_labels, outcome, write_csv
from tests.datasets.shards.support import write_tokenizer
from tests.samples import png, write_tar

SHARES = {"val": 0.25, "test": 0.2}
SPLITS = [SHARES, *({"name": name, "by": "user", **SHARES} for name in ("hash", "group"))]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
FIELDS = {
    "scan": {"kind": "image", "column": "file", "size": 5},
    "grey": {"kind": "image", "column": "file", "channels": 1},
    "words": {"kind": "text", "column": "report"},
    "note": {"kind": "text", "column": "report", "tokenizer": "tokenizer.json", "max_length": 6},
    "patient": {"kind": "features", "columns": ["age", "sex", "day"]},
    "weight": "number",
    "vector": "array",
    "user": "raw",
}


def draw(seed):
    """Some rows, with an image's bytes as their `file`, and some of the fields in any order."""
    rng = np.random.default_rng(seed)
    count, label_kind = int(rng.integers(40, 70)), LABEL_KINDS[seed % len(LABEL_KINDS)]
    rows = [
        {
            "file": png(rng.integers(0, 256, (6, 7, 3), np.uint8)),
            "report": " ".join(f"w{n}" for n in rng.integers(0, 40, rng.integers(1, 10))),
            "age": None if rng.random() < 0.1 else int(rng.integers(1, 99)),
            "sex": str(rng.choice(["f", "m", "x"])),
            "day": str(np.datetime64("2024-01-01") + rng.integers(0, 500)),
            "weight": None if rng.random() < 0.1 else round(rng.random(), 3),
            "vector": rng.normal(size=3).round(3).tolist(),
            "user": f"u{rng.integers(0, 20)}",
            "outcome": label,
        }
        for label in draw_labels(rng, label_kind, count)
    ]
    names = rng.permutation(list(FIELDS))[: rng.integers(1, 5) if seed else None].tolist()
    return rows, {name: FIELDS[name] for name in names} | {"outcome": "label"}


def write_forms(rows, server):
    """Each form's dataset, by its name."""
    Path("data/images").mkdir(parents=True)
    named = [row | {"file": f"images/{n}.png"} for n, row in enumerate(rows)]
    for row, own in zip(rows, named):
        Path("data", own["file"]).write_bytes(row["file"])
    write_csv("data/rows.csv", named)
    Path("data/rows.jsonl").write_text("\n".join(map(json.dumps, named)))
    for shard, start in enumerate(range(0, len(rows), 25)):
        own, members = rows[start : start + 25], []
        pq.write_table(pa.Table.from_pylist(own), f"data/{shard}.parquet", row_group_size=9)
        for number, row in enumerate(own):
            described = json.dumps({name: row[name] for name in row if name != "file"})
            members += [(f"{number}.file", row["file"]), (f"{number}.json", described.encode())]
        write_tar(f"data/{shard}.tar", members)
    shards = f"data/{{0..{shard}}}"
    return {
        "csv": {"name": "table", "path": "data/rows.csv"},
        "json lines": {"name": "shards", "path": "data/rows.jsonl"},
        "tar": {"name": "shards", "path": f"{shards}.tar"},
        "parquet at a URL": {"name": "shards", "path": server.url("http", f"{shards}.parquet")},
        "tar at a URL": {"name": "shards", "path": server.url("http", f"{shards}.tar")},
    }


def outcomes(forms, fields, seed):
    write_tokenizer()
    # Remote rows are shuffled in blocks by default, and here the order must be the same.
    split, settings = SPLITS[seed % len(SPLITS)], {"sampler": "random"}
    return {n: outcome(form | {"fields": fields}, split, **settings) for n, form in forms.items()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_files(seed, server):
    rows, fields = draw(seed)
    assert_agree(outcomes(write_forms(rows, server), fields, seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_data_frame(seed, server):
    pandas = pytest.importorskip("pandas")
    rows, fields = draw(seed)
    forms = {"csv": write_forms(rows, server)["csv"]}
    forms["frame"] = {"name": "table", "path": pandas.DataFrame(rows)}
    forms["records"] = {"name": "table", "path": rows}
    assert_agree(outcomes(forms, fields, seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_hugging_face(seed, server):
    datasets = pytest.importorskip("datasets")
    rows, fields = draw(seed)
    forms = {"csv": write_forms(rows, server)["csv"]}
    stored = datasets.Dataset.from_list(rows).cast_column("file", datasets.Image())
    stored.save_to_disk("saved", num_shards=2)
    forms["saved"] = {"name": "huggingface", "path": "saved"}
    assert_agree(outcomes(forms, fields, seed))
