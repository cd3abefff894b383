"""Run under torchrun: scores sets of uneven sizes, and writes the metrics to rank<N>.json."""

import json
import os
import warnings
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from datamod import DataModule
from datamod.errors import DataWarning
from datamod.training.supervised import Supervised
from tests.fitting import trainer

SIZES = {"web": 13, "one": 1, "code": 6}


def labelled(rows):
    generator = torch.Generator().manual_seed(rows)
    inputs = torch.randn(rows, 4, generator=generator)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def network():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)


def expected(split):
    """What torch alone makes of each set, and of all their rows."""
    sets = {f"{split}/{name}": labelled(rows).tensors for name, rows in SIZES.items()}
    sets[split] = [torch.cat(column) for column in zip(*sets.values())]
    scores = {}
    for name, (inputs, labels) in sets.items():
        outputs = network()(inputs).detach()
        scores[f"{name}/loss"] = float(torch.nn.functional.cross_entropy(outputs, labels))
        scores[f"{name}/acc"] = float((outputs.argmax(1) == labels).float().mean())
    return scores


def scored(devices, **keys):
    sets = {name: labelled(rows) for name, rows in SIZES.items()}
    data = DataModule({"train": labelled(24), "val": sets, "test": sets}, batch_size=2, **keys)
    model = Supervised(network(), data.info, lr=0)
    run = trainer(
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=2,
        num_sanity_val_steps=1,
    )
    run.fit(model, data)
    metrics = {name: float(value) for name, value in run.callback_metrics.items()}
    return metrics | run.test(model, data, verbose=False)[0]


if __name__ == "__main__":
    warnings.simplefilter("error", DataWarning)
    results = [scored(int(os.environ["WORLD_SIZE"]), equal_steps=each) for each in (None, True)]
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
