import numpy as np
from torch.utils import data

import datamod
from datamod.inspection.report import inspect_data
from datamod.sources import ArrayDataset

ROWS = 200


def inspect(dataset, world_size=1, group=None, time=None, **keys):
    module = datamod.DataModule(dataset, **{"num_workers": 0} | keys)
    return inspect_data(module.pipeline.factory(), world_size, group=group, time=time)


def inspect_config(*overrides, **keywords):
    module = datamod.DataModule.from_config(datamod.compose(["loader.num_workers=0", *overrides]))
    return inspect_data(module.pipeline.factory(), **keywords)


def codes(report):
    return {finding.code for finding in report.findings}


def remarks(report):
    return {remark.code for remark in report.remarks}


def gaps(report):
    return {gap["what"]: gap["why"] for gap in report.to_dict()["incomplete"]}


def twins(report):
    return [each["rows"] for each in report.to_dict()["overlap"] if each["of"] == "samples"]


def features(rows=ROWS, seed=0):
    return np.random.default_rng(seed).random((rows, 6), np.float32)


def arrays(x=None, label=None, **others):
    x = features() if x is None else x
    return ArrayDataset(x=x, label=np.arange(len(x)) % 4 if label is None else label, **others)


class Opaque(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        return self.inner[row]


class Stream(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (self.inner[row] for row in range(len(self.inner)))


class Noisy(Opaque):
    """Draws from a generator that no seed reaches."""

    def __getitem__(self, row):
        return self.inner[row] | {"x": np.random.default_rng().random(6)}


class Loud(Opaque):
    def __init__(self, copies=1):
        import os

        print("building")
        os.write(1, b"from a library\n")
        super().__init__(arrays(np.tile(features(ROWS // copies), (copies, 1))))
