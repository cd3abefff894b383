"""Trainers and modules that read the training loader in less usual ways."""

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from datamod import DataLoader, DataModule
from datamod.batch_samplers import BucketBatchSampler
from datamod.errors import ConfigError, DataWarning
from datamod.samplers import RandomSampler
from datamod.sources import ArrayDataset
from datamod.training.supervised import Supervised
from tests.fitting import Recorder, trainer
from tests.integrations.lightning.callbacks import SaveEverywhere
from tests.support import Apply, StatefulStream, Stream, noisy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::datamod.errors.DataWarning")


def module(**arguments):
    return DataModule(Apply(15, noisy), **{"split": {"val": 3}, "batch_size": 3} | arguments)


def rows_of(batches):
    return [int(sample[0]) for batch in batches for sample in batch]


def assert_resumes_from_everywhere(kind, make, strategy=lambda: "auto"):
    unbroken, saver = kind(), SaveEverywhere()
    trainer(max_epochs=3, strategy=strategy(), callbacks=[saver]).fit(unbroken, make())
    for path, done in saver.saved[:-3]:
        trainer(max_epochs=3, strategy=strategy()).fit(resumed := kind(), make(), ckpt_path=path)
        assert resumed.trained == unbroken.trained[done:], f"{path}, after {done} batches"
    return unbroken


class Scheduled(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # which opens the loader
        return super().configure_optimizers()


class RestoresLate(SingleDeviceStrategy):
    """As FSDP, DeepSpeed and ModelParallel do."""

    restore_checkpoint_after_setup = True


SOURCES = {
    "rows": module,
    "stream": lambda: DataModule({"train": Stream(8, noisy)}, batch_size=3),
    "stateful stream": lambda: DataModule({"train": StatefulStream(8, noisy)}, batch_size=3),
    "loader": lambda: DataLoader(Apply(8, noisy), 3, shuffle=True, seed=0),
    "stream loader": lambda: DataLoader(Stream(8, noisy), 3, seed=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [SingleDeviceStrategy, RestoresLate])
@pytest.mark.parametrize("name", SOURCES)
def test_a_loader_that_is_opened_before_the_checkpoint_is_restored(name, strategy):
    assert_resumes_from_everywhere(Scheduled, SOURCES[name], strategy)


@pytest.mark.parametrize("seed", [0, None])
def test_a_stopped_loader_that_is_opened_early_finishes_its_epoch(seed):
    def make():
        return DataLoader(Apply(12, noisy), 3, shuffle=True, seed=seed)

    (stopped := trainer(max_steps=1)).fit(model := Scheduled(), make())
    stopped.save_checkpoint("stop.ckpt")
    trainer(max_epochs=1).fit(model, make(), ckpt_path="stop.ckpt")
    assert sorted(rows_of(model.trained)) == list(range(12))


class TakesTwo(Recorder):
    def training_step(self, dataloader_iter):
        return sum(Recorder.training_step(self, next(dataloader_iter)[0], 0) for _ in range(2))


@pytest.mark.slow
def test_a_step_that_takes_its_own_batches():
    unbroken = assert_resumes_from_everywhere(TakesTwo, lambda: module(batch_size=2))
    assert len(unbroken.trained) == 18


@pytest.mark.parametrize("size", [2, 5, 16])
def test_another_batch_size_keeps_each_epoch_whole_and_validated(size):
    unbroken, saver = Recorder(), SaveEverywhere()
    trainer(max_epochs=2, callbacks=[saver]).fit(unbroken, module())
    for path, done in saver.saved[:6]:
        trainer(max_epochs=2).fit(resumed := Recorder(), module(batch_size=size), ckpt_path=path)
        assert rows_of(resumed.trained) == rows_of(unbroken.trained[done:]), path
        assert len(resumed.trained) == sum(-(-rows // size) for rows in (12 - 3 * done, 12))
        assert resumed.validations == 2 or done == 4


def test_a_stream_takes_another_batch_size_between_epochs():
    def data(size):
        return DataModule({"train": Stream(12, noisy)}, batch_size=size)

    trainer(max_epochs=1, callbacks=[saver := SaveEverywhere()]).fit(Recorder(), data(4))
    trainer(max_epochs=2).fit(resumed := Recorder(), data(2), ckpt_path=saver.saved[-1][0])
    assert rows_of(resumed.trained) == list(range(12))


LENGTHS = np.arange(15) % 4 + 1
BATCHED = {
    "bucket": {"name": "bucket", "batch_size": 2, "by": LENGTHS},
    "token_budget": {"name": "token_budget", "max_tokens": 6, "by": LENGTHS},
    "per_class": {"name": "per_class", "classes": 2, "rows": 1, "by": LENGTHS},
}


@pytest.mark.parametrize("name", [*BATCHED, "a bare loader"])
def test_overfit_batches_repeats_a_batch_samplers_batches(name):
    batching = BucketBatchSampler(RandomSampler(LENGTHS), LENGTHS, 2)
    data = DataLoader(Apply(15, noisy), batch_sampler=batching, seed=0)
    if name in BATCHED:
        data = module(batch_size=None, batch_sampler=BATCHED[name])
    trainer(max_epochs=3, overfit_batches=2).fit(model := Recorder(), data)
    assert len(model.trained) == 6 and rows_of(model.trained) == rows_of(model.trained[:2]) * 3


def test_a_model_is_held_to_the_number_of_classes():
    data = DataModule(ArrayDataset(torch.rand(40, 3), torch.arange(40) % 4))
    task = Supervised(torch.nn.Linear(3, 1000), data.info, 0.001)
    with pytest.warns(DataWarning, match="1,000 outputs for 4 classes"):
        trainer(max_epochs=1).fit(task, data)
    assert torch.cat(trainer().predict(task, data)).shape == (40, 4)
    with pytest.raises(ConfigError, match="3 outputs for 4 classes"):
        trainer(max_epochs=1).fit(Supervised(torch.nn.Linear(3, 3), data.info, 0.001), data)
