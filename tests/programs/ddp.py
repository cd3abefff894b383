"""Run under torchrun: fits in several set-ups, and writes what each rank saw to rank<N>.json."""

import json
import os
import sys
import warnings
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils import data

from datamod import DataLoader, DataModule
from datamod.errors import DataWarning
from tests.fitting import Recorder, trainer
from tests.support import Apply, GlobalShuffle, Stream, flat, noisy

ROWS = 41
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def module(dataset=None, **arguments):
    batching = {} if "batch_sampler" in arguments else {"batch_size": 2}
    split = {"name": "given", "val": range(34, ROWS)}
    return DataModule(
        dataset or Apply(ROWS, noisy),
        split=split,
        label=np.arange(ROWS) % 3,
        **batching,
        **arguments,
    )


def bad_below_20(row):
    return noisy(row) if row > 19 else None


SETUPS = {
    "auto": module,
    "sequential": lambda: module(sampler="sequential"),
    "weighted": lambda: module(sampler={"name": "weighted", "replacement": False}),
    "subset": lambda: module(sampler={"name": "subset", "indices": range(12)}),
    "own sampler": lambda: module(sampler=GlobalShuffle),
    "own batches": lambda: module(batch_sampler=[[0, 1, 2], [3], [4, 5]]),
    "token_budget": lambda: module(
        batch_sampler={"name": "token_budget", "max_tokens": 16, "by": np.arange(ROWS) % 7 + 1}
    ),
    "per_class": lambda: module(batch_sampler={"name": "per_class", "classes": 2, "rows": 2}),
    "skipping": lambda: module(Apply(ROWS, bad_below_20), on_error="skip", num_workers=1),
    "stream": lambda: DataModule(Stream(34, noisy), shard=True, batch_size=2),
    "injected": lambda: DataLoader(Apply(34, noisy), 2, True),
    "injected, torch": lambda: data.DataLoader(Apply(34, noisy), 2, True),
    "injected, seeded": lambda: DataLoader(Apply(34, noisy), 2, True, seed=0),
}


class SaveAt(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(f"step{self.step}.ckpt")


def ddp(**arguments):
    return trainer(devices=WORLD_SIZE, strategy="ddp" if WORLD_SIZE > 1 else "auto", **arguments)


def fit(source, checkpoint=None, **arguments):
    torch.manual_seed(RANK)
    np.random.seed(RANK)
    (fitted := ddp(max_epochs=2, **arguments)).fit(
        model := Recorder(), source, ckpt_path=checkpoint
    )
    return {
        "trained": model.trained,
        "validated": model.validated,
        "validations": model.validations,
        "val": float(fitted.callback_metrics.get("val", -1)),
        "weight": model.weight.tolist(),
    }


def main(task):
    if task == "resume":
        return {"resumed": fit(module(), "step3.ckpt")}
    seen = {name: fit(make()) for name, make in SETUPS.items()}
    for name in ("own sampler", "injected, seeded", "auto"):
        fit(SETUPS[name](), callbacks=[SaveAt(3)])
        seen[f"{name}, resumed"] = fit(SETUPS[name](), "step3.ckpt")
    seen["predicted"] = flat(ddp().predict(Recorder(), module()))
    plain = DataLoader(np.arange(ROWS), 4, True, rank=RANK, world_size=WORLD_SIZE)
    seen["plain"] = []
    for batch in plain:
        torch.distributed.barrier()  # unequal steps would hang here
        seen["plain"] += batch.tolist()
    return seen


if __name__ == "__main__":
    warnings.simplefilter("error", DataWarning)
    Path(f"rank{RANK}.json").write_text(json.dumps(main(sys.argv[1])))
