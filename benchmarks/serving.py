"""The time of `run.predict` on one record of a table, beyond that of the model.

    python benchmarks/serving.py [--requests 300] [--rounds 5]

The table has 13 columns of numbers, 4 of categories and one of times. Beside it is scikit-learn's
ColumnTransformer, which fills, scales and encodes a one-row DataFrame and leaves the time out.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler

import datamod
from datamod.training.run import fit

ROWS = 10_000


def table() -> pd.DataFrame:
    random = np.random.default_rng(0)
    numbers = {f"x{n}": random.normal(500, 100, ROWS).round(n % 3) for n in range(13)}
    words = {f"c{n}": [f"N{k}" for k in random.integers(n, size=ROWS)] for n in (3, 16, 100, 3000)}
    times = np.datetime64("2024-01-01T00:00:00") + 3600 * random.integers(9000, size=ROWS)
    return pd.DataFrame({**numbers, **words, "time": times.astype(str)})


def milliseconds(call: Callable[[Any], Any], requests: list[Any]) -> float:
    """Of CPU time, for each request."""
    start = time.process_time()
    for request in requests:
        call(request)
    return (time.process_time() - start) / len(requests) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=300, help="in a round")
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    given, frame = parser.parse_args(), table()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        frame.assign(label=frame["x1"] / 7).to_csv(path := Path(folder, "table.csv"), index=False)
        briefly = ["trainer.max_steps=1", "trainer.enable_progress_bar=false"]
        fit(
            datamod.compose(["dataset=table", f"dataset.path='{path}'", *briefly]),
            Path(folder, "run"),
        )
        run = datamod.load(Path(folder, "run"))
    scaling = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    coding = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    names = list(frame)
    peer = ColumnTransformer([("x", scaling, names[:13]), ("c", coding, names[13:17])]).fit(frame)
    records = frame[: given.requests].to_dict("records")
    frames = [frame[row : row + 1] for row in range(given.requests)]
    cases = {
        "the model": (torch.no_grad()(run.model), [run.batch(r)["features"] for r in records]),
        "a dict": (run.predict, records),
        "a dict of texts": (run.predict, [{n: str(c) for n, c in r.items()} for r in records]),
        "an unseen category": (run.predict, [r | {"c3000": "new"} for r in records]),
        "with its label": (run.predict, [r | {"label": 1.5} for r in records]),
        "a DataFrame": (run.predict, frames),
        "a date in words": (run.predict, [r | {"time": "9 March 2024"} for r in records]),
        "scikit-learn": (peer.transform, frames),
    }
    rounds = [
        {name: milliseconds(*case) for name, case in cases.items()} for _ in range(given.rounds)
    ]
    medians = {name: statistics.median(each[name] for each in rounds) for name in cases}
    model, theirs = medians.pop("the model"), medians.pop("scikit-learn")
    print(f"The model takes {model:.2f} ms, and scikit-learn's preprocessing {theirs:.2f} ms.")
    for name, ours in medians.items():
        print(f"{name:20}{ours - model:6.2f} ms beyond the model, {(ours - model) / theirs:.2f}x")


if __name__ == "__main__":
    main()
