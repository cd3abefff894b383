"""A training loop with Lightning's habits, which meets its loader through `Host` alone.

tests/engine/hosts/test_lightning.py checks it against a real Trainer.
"""

import math
from collections import deque
from typing import NamedTuple

from torch.utils.data import RandomSampler

from datamod import DataLoader
from datamod.batch_samplers import TokenBudgetBatchSampler
from datamod.engine.hosts.base import Host, PassStart
from datamod.engine.resume.cursor import Cursor
from datamod.indices import length_of
from tests.support import (
    Apply,
    GlobalShuffle,
    SizedStream,
    StatefulSampler,
    StatefulStream,
    Stream,
    noisy,
)

ROWS = Apply(11, noisy)
SOURCES = {
    "seekable": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "batch sampler": lambda: {
        "batch_size": 1,
        "batch_sampler": TokenBudgetBatchSampler(RandomSampler(ROWS), [4] * 11, 12),
    },
    "own sampler": lambda: {"sampler": GlobalShuffle(ROWS)},
    "stateful sampler": lambda: {"sampler": StatefulSampler(ROWS)},
    "stream": lambda: {"dataset": Stream(11, noisy)},
    "sized stream": lambda: {"dataset": SizedStream(11, noisy)},
    "stateful stream": lambda: {"dataset": StatefulStream(11, noisy)},
}


def loaders_of(source, **more):
    """Makes loaders that share a dataset, a sampler and a place, as those of a DataModule do."""
    arguments = {"dataset": ROWS, "batch_size": 3, "seed": 0} | SOURCES[source]() | more
    cursors = {}

    def make(host=None):
        cursor = cursors.setdefault(host, Cursor(host)) if host else None
        return DataLoader(**arguments, resume_cursor=cursor)

    return make


class Checkpoint(NamedTuple):
    loader_state: dict
    epoch: int
    step: int
    step_in_epoch: int
    is_after_last_batch: bool


class FakeHost(Host):
    """Notes the batches that it trains on, and a checkpoint after each batch and each epoch.

    Args:
        limit: the most batches that it takes from one pass.
        peeks: it looks at a batch before each epoch and after each step, as callbacks do.
        reloads: it asks for a new loader for each epoch, and throws its first pass away.
    """

    needs_full_epoch = True

    def __init__(
        self, max_epochs=math.inf, max_steps=math.inf, limit=math.inf, peeks=False, reloads=False
    ):
        self.max_epochs, self.max_steps, self.limit = max_epochs, max_steps, limit
        self.peeks, self.reloads = peeks, reloads
        self.trained, self.checkpoints = [], []
        self._epoch = self._step = self._step_in_epoch = 0
        self._used = None  # batches of the training pass, once there is one
        self._is_fetching = self._epoch_is_spent = False

    def begin_pass(self, saved):
        if not self._is_fetching:
            return PassStart("look")
        if self._epoch_is_spent:
            return PassStart("empty")
        used, self._used = self._used, 0
        if saved is None:
            return PassStart("train", self._epoch if used is None else None, used == 0)
        return PassStart("train", saved.epoch if self._step_in_epoch else saved.epoch + 1)

    def batches_used(self):
        return self._used

    def state_loaded(self, saved, step_change):
        if self._step_in_epoch:
            self._step_in_epoch += step_change
        return True

    def epoch_announced(self):
        return False

    def announces_after_iter(self):
        return self._is_fetching

    def fit(self, make_loader, checkpoint=None):
        self._loader = make_loader(self)
        if checkpoint:
            self._restore(checkpoint)
        self._start_pass()
        self._announce_epoch()
        self._train_epoch()
        while self._epoch < self.max_epochs and self._step < self.max_steps:
            if self.reloads:
                self._loader = make_loader(self)
                self._start_pass()
            self._announce_epoch()
            self._start_pass()
            self._train_epoch()
        self._loader.close()
        return self

    def _restore(self, checkpoint):
        state, self._epoch, self._step, self._step_in_epoch, is_after_last_batch = checkpoint
        if self.max_steps < math.inf:
            # It goes through an epoch with no batches, so its numbers may skip one.
            self._epoch_is_spent = is_after_last_batch or not self._step_in_epoch
        elif is_after_last_batch:
            self._epoch, self._step_in_epoch = self._epoch + 1, 0
        self._loader.load_state_dict(state)

    def _announce_epoch(self):
        if hasattr(self._loader.sampler, "set_epoch"):
            self._loader.sampler.set_epoch(self._epoch)
        self._peek()

    def _start_pass(self):
        self._is_fetching = True
        self._batches, self._ahead = iter(self._loader), deque()
        self._is_fetching = False
        if length_of(self._loader) is None:
            self._fetch()  # only by reading ahead can it tell which batch is the last

    def _fetch(self):
        self._is_fetching = True
        if (batch := next(self._batches, None)) is not None:
            self._ahead.append(batch)
        self._is_fetching = False

    def _train_epoch(self):
        length, is_last = length_of(self._loader), False
        while not is_last and self._step < self.max_steps:
            self._fetch()
            if not self._ahead:
                break
            self.trained.append(self._ahead.popleft().tolist())
            self._used += 1
            self._step += 1
            self._step_in_epoch += 1
            has_run_out = not self._ahead if length is None else self._step_in_epoch >= length
            is_last = has_run_out or self._step_in_epoch >= self.limit
            self._peek()
            self._save(is_last)
        self._epoch, self._step_in_epoch, self._epoch_is_spent = self._epoch + 1, 0, False
        self._save(is_after_last_batch=False)

    def _peek(self):
        if self.peeks:
            next(iter(self._loader))

    def _save(self, is_after_last_batch):
        place = self._epoch, self._step, self._step_in_epoch, is_after_last_batch
        self.checkpoints.append(Checkpoint(self._loader.state_dict(), *place))
