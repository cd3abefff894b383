"""The row of time to the first batch, with workers that are not forked from the trainer."""

import json
import subprocess
import sys
from pathlib import Path

from suite.figures.results import BARE, LIMIT, MODULE, PRELOADED, TORCH, Measurement, Row

_KINDS = {TORCH: "torch", PRELOADED: "torch", BARE: "DataLoader", MODULE: "DataModule"}
_CONTENDERS = [  # the family, the start method, and whether workers persist
    (TORCH, "spawn", True),
    (TORCH, "forkserver", False),
    (TORCH, "forkserver", True),
    (PRELOADED, "forkserver", False),
    (PRELOADED, "forkserver", True),
    (BARE, "forkserver", False),
    (BARE, "forkserver", True),
    (MODULE, "forkserver", True),
    (LIMIT, "forkserver", False),
]


def measure(quick: bool) -> Row:
    workers = 2 if quick else 10
    title = f"first batch with {workers} workers, without forking the trainer"
    row = Row("startup", title, "s", goal=8, judged=[])
    row.notes += [
        "One fresh process each. The clock starts after its imports, before the loader is made.",
        f'"{PRELOADED}" calls multiprocessing.set_forkserver_preload, which is its best setting.',
    ]
    for family, method, persistent in _CONTENDERS:
        is_slow = quick or (family == TORCH and not persistent)
        settings = {
            "kind": _KINDS.get(family, "limit"),
            "preload": family in (PRELOADED, LIMIT),
            "epochs": 2 if is_slow else 4,
            "num_workers": workers,
            "multiprocessing_context": method,
            "persistent_workers": persistent,
        }
        command = [sys.executable, Path(__file__).with_name("first_batch.py"), json.dumps(settings)]
        first, *later = json.loads(subprocess.check_output(command))
        setting = f"{method}, persistent" if persistent else method
        entry = Measurement(family, setting, [first], later=later)
        row.entries.append(entry)
        if entry.is_ours:
            row.judged.append((family, entry.setting))
    return row
