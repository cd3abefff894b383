"""The same rows give the same batches, classes, fitted state and split in every form."""

import io
import json
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.agreement.outcome import LABEL_KINDS, assert_agree, draw_labels, outcome, write_csv
from tests.samples import write_tar

SHARES = {"val": 0.25, "test": 0.2}
SPLITS = [
    SHARES,
    {"name": "hash", "by": "user", **SHARES},
    {"name": "time", "by": "moment", **SHARES},
    {"name": "group", "by": "user", **SHARES},
]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))]


def draw_table(seed):
    """Rows in the order of their `year`. Any cell but those that a split goes by may be a gap."""
    rng = np.random.default_rng(seed)
    count, start = int(rng.integers(60, 120)), datetime(2023, 1, 1)

    def with_gaps(values):
        share = rng.choice([0, 0.1])
        return [None if rng.random() < share else value for value in values]

    late = int(rng.integers(count // 2, count - 20))
    columns = {
        "id": list(range(count)),
        "order_id": [f"o{n}" for n in range(count)],
        "mass": with_gaps(rng.normal(5, 2, count).round(4).tolist()),
        "visits": with_gaps(rng.integers(-3, 500, count).tolist()),
        "price": [*range(late), *(rng.random(count - late).round(2) + 0.001).tolist()],
        "town": with_gaps(rng.choice(["Oslo", "São Paulo", "Bath, UK"], count).tolist()),
        "member": with_gaps((rng.random(count) < 0.3).tolist()),
        "day": with_gaps([(start + timedelta(int(n))).date() for n in rng.integers(0, 800, count)]),
        "late": [None] * late + rng.normal(size=count - late).round(3).tolist(),
        "moment": [start + timedelta(hours=7 * n) for n in range(count)],
        "user": [f"u{n}" for n in rng.integers(0, 30, count)],
        "label": with_gaps(draw_labels(rng, LABEL_KINDS[seed % len(LABEL_KINDS)], count)),
        "year": np.sort(rng.integers(2020, 2023, count)).tolist(),
    }
    return [dict(zip(columns, cells)) for cells in zip(*columns.values())]


def write_jsonl(path, rows):
    """A gap is left out, but for the first row, which settles the columns' order."""
    sparse = [rows[0], *({k: v for k, v in row.items() if v is not None} for row in rows[1:])]
    path.write_text("\n".join(json.dumps(row, default=str) for row in sparse))


def write_parquet(path, rows):
    """Each file has the types that its own rows suggest."""
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=17)


WRITERS = {"csv": write_csv, "jsonl": write_jsonl, "parquet": write_parquet}


def spread_over_files(rows, layout):
    """Each file's name and its rows."""
    if layout == "one":
        return {"all": rows}
    if layout == "several":
        return {f"part-{n}": rows[n : n + 25] for n in range(0, len(rows), 25)}
    return {
        f"year={year}/0": [{k: v for k, v in row.items() if k != "year"} for row in own]
        for year, own in groupby(rows, lambda row: row["year"])
    }


def table_outcomes(rows, layout, split):
    """Of one CSV file, and of the other formats in this layout under both readers."""
    write_csv("rows.csv", rows)
    datasets = {"csv": {"name": "table", "path": "rows.csv"}}
    for format, write in WRITERS.items():
        for name, own in spread_over_files(rows, layout).items():
            (path := Path(format, f"{name}.{format}")).parent.mkdir(parents=True, exist_ok=True)
            write(path, own)
        for reader in ["table"] if format == "csv" else ["table", "shards"]:
            datasets[reader, format] = {"name": reader, "path": format}
    return {form: outcome(each, split) for form, each in datasets.items()}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_a_table(seed):
    layout = ["partitioned", "several", "one"][seed % 3]
    assert_agree(table_outcomes(draw_table(seed), layout, SPLITS[seed % len(SPLITS)]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_table_whose_cells_are_all_text(seed):
    rows = [
        {name: "" if cell is None else str(cell) for name, cell in row.items() if name != "member"}
        | {"label": ["cat", "owl"][n % 2] if seed % 2 else str(n / 8)}
        for n, row in enumerate(draw_table(seed))
    ]
    assert_agree(table_outcomes(rows, "several", SHARES))


@pytest.mark.slow
@pytest.mark.parametrize("kind", LABEL_KINDS)
def test_vectors(kind):
    datasets = pytest.importorskip("datasets")
    rng = np.random.default_rng(LABEL_KINDS.index(kind))
    vectors, labels = rng.normal(size=(60, 5)).astype("f4"), draw_labels(rng, kind, 60)
    rows = [{"x": x, "label": label} for x, label in zip(vectors.tolist(), labels)]
    np.savez("rows.npz", x=vectors, label=labels)
    write_jsonl(Path("rows.jsonl"), rows)
    write_parquet("rows.parquet", rows)
    datasets.Dataset.from_list(rows).save_to_disk("saved", num_shards=2)
    members = []
    for number, (vector, label) in enumerate(zip(vectors, labels)):
        np.save(content := io.BytesIO(), vector)
        members.append((f"{number}.npy", content.getvalue()))
        members.append((f"{number}.json", json.dumps({"label": label}).encode()))
    write_tar("rows.tar", members)
    forms = {"rows.npz": "arrays", "saved": "huggingface"}
    forms |= dict.fromkeys(["rows.jsonl", "rows.parquet", "rows.tar"], "shards")
    assert_agree(
        {path: outcome({"name": n, "path": path}, SHARES, False) for path, n in forms.items()}
    )
