"""Loader arguments for each kind of order, and samplers in the styles that people write."""

import random

import numpy as np
import torch
from torch.utils import data

from datamod import batch_samplers, samplers
from tests.support import GlobalShuffle, StatefulSampler

ROWS = 11
LENGTHS = np.arange(ROWS) % 4 + 1


class ByEpoch(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(ROWS), self.epoch).tolist())


def shuffle():
    return samplers.RandomSampler(range(ROWS))


SEEKING = {
    "sequential": lambda: {"batch_size": 3},
    "shuffled": lambda: {"batch_size": 3, "shuffle": True},
    "drop_last": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "weighted": lambda: {"batch_size": 4, "sampler": samplers.WeightedRandomSampler(LENGTHS, 12)},
    "torch's subset": lambda: {
        "batch_size": 2,
        "sampler": data.SubsetRandomSampler([1, 3, 5, 7, 9]),
    },
    "mixture": lambda: {"batch_size": 4, "sampler": samplers.MixtureSampler([3, 8], [1, 1])},
    "bucket": lambda: {"batch_sampler": batch_samplers.BucketBatchSampler(shuffle(), LENGTHS, 3)},
    "token_budget": lambda: {
        "batch_sampler": batch_samplers.TokenBudgetBatchSampler(shuffle(), LENGTHS, 8)
    },
    "per_class": lambda: {
        "batch_sampler": batch_samplers.PerClassBatchSampler(shuffle(), LENGTHS, 2, 2)
    },
    "grouped": lambda: {"batch_sampler": batch_samplers.GroupedBatchSampler(shuffle(), LENGTHS, 2)},
    "grouped, weighted": lambda: {
        "batch_sampler": batch_samplers.GroupedBatchSampler(
            samplers.WeightedRandomSampler(LENGTHS, 12), LENGTHS % 2, 3
        )
    },
}
REPLAYING = {
    "global generator": lambda: {"batch_size": 3, "sampler": GlobalShuffle(range(ROWS))},
    "set_epoch, no len": lambda: {"batch_size": 3, "sampler": ByEpoch()},
    "stateful": lambda: {"batch_size": 3, "sampler": StatefulSampler(range(ROWS))},
    "stateful, full last batch": lambda: {"batch_size": 3, "sampler": StatefulSampler(range(9))},
    "list of batches": lambda: {"batch_sampler": [[0, 1, 2], [3], [4, 5]]},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(ROWS), 2, 1)},
}
ORDERS = SEEKING | REPLAYING


class Styled(data.Sampler):
    """Ways in which people write samplers, each of which defeats a simple resume."""

    def __init__(self, style):
        self.style, self.rows, self.passes = style, list(range(ROWS)), 0
        self.position, self.resuming, self.rng = 0, False, np.random.default_rng()

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.passes += 1
        if self.style == "in place":
            random.shuffle(self.rows)
        order = {
            "pass count": np.roll(self.rows, self.passes).tolist(),
            "generator": self.rng.permutation(ROWS).tolist(),
            "global generator": torch.randperm(ROWS).tolist(),
        }.get(self.style, self.rows)
        if self.style in ("generator", "no position") or (
            self.style == "flag" and not self.resuming
        ):
            self.position = 0
        self.resuming = False
        for row in order[self.position :]:
            self.position += self.style != "counts late"
            yield row
            self.position += self.style == "counts late"
        self.position *= self.style == "flag"


class StyledWithState(Styled):
    def state_dict(self):
        return {"position": self.position, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.position, self.rng.bit_generator.state = state["position"], state["rng"]
        self.resuming = True
