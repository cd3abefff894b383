"""The loader and the DataModule under the rest of what Lightning does to them."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch.utils import data

from datamod import DataLoader, DataModule
from tests.fitting import Recorder, trainer
from tests.support import Apply, flat, noisy, workers_alive

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::datamod.errors.DataWarning")


def rows(batches):
    return [int(sample[0]) for batch in batches for sample in batch]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_fit_is_the_same_as_with_torchs_loader(workers, monkeypatch):
    def fit(kind):
        monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything writes to it
        lightning.seed_everything(1, workers=True, verbose=False)
        model = Recorder()
        loaders = (
            kind(Apply(9, noisy), 2, shuffle, num_workers=workers) for shuffle in (True, False)
        )
        trainer(max_epochs=2, num_sanity_val_steps=1).fit(model, *loaders)
        return model.trained, model.validated

    trained, validated = fit(DataLoader)
    assert (trained, validated) == fit(data.DataLoader)
    assert len({sample[2] for batch in trained for sample in batch}) == 18


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.seen = [list(map(int, batch)) for batch in batch_indices[0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Apply(5, noisy), 2, drop_last=True),
        lambda: DataLoader(Apply(5, noisy), 2, seed=0, num_workers=1),
        lambda: DataModule(Apply(5, noisy), batch_size=2, drop_last=True),
        lambda: DataModule(
            Apply(5, noisy), batch_sampler={"name": "token_budget", "max_tokens": 8}
        ),
    ],
)
def test_predict_gives_every_row_and_its_index(make):
    writer = Indices("epoch")
    assert flat(trainer(callbacks=[writer]).predict(Recorder(), make())) == [0, 1, 2, 3, 4]
    assert writer.seen == [[0, 1], [2, 3], [4]]


def test_overfit_batches_repeats_training_rows_only():
    module, model = DataModule(Apply(20, noisy), split={"val": 0.5}, batch_size=4), Recorder()
    trainer(max_epochs=2, overfit_batches=2).fit(model, module)
    assert rows(model.trained) == module.indices("train")[:8].tolist() * 2
    trainer(max_epochs=2, overfit_batches=1).fit(
        model := Recorder(), DataLoader(Apply(20, noisy), 2, True)
    )
    assert rows(model.trained) == [0, 1, 0, 1]


def test_the_batch_size_tuner_does_not_change_the_fit_after_it():
    module, model, tuned = DataModule(Apply(50, noisy), seed=4), Recorder(), trainer(max_epochs=2)
    size = Tuner(tuned).scale_batch_size(model, datamodule=module, max_trials=2)
    assert module.batch_size == size != 32
    model.trained.clear()
    tuned.fit(model, module)
    trainer(max_epochs=2).fit(
        untuned := Recorder(), DataModule(Apply(50, noisy), seed=4, batch_size=size)
    )
    assert model.trained == untuned.trained


@pytest.mark.parametrize("seed", [None, 0])
def test_fabric_gets_every_row_in_a_new_order_each_epoch(seed):
    loader = DataLoader(torch.arange(20), 5, True, seed=seed)
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    first, second = flat(wrapped), flat(wrapped)
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


@pytest.mark.parametrize("own_loaders", [False, True])
def test_skipping_fills_empty_training_batches_so_that_validation_runs(own_loaders):
    dataset, model = Apply(20, lambda n: noisy(n) if n % 4 else None), Recorder()
    module = DataModule(
        dataset, split={"name": "given", "val": range(12, 20)}, batch_size=1, on_error="skip"
    )
    parts = (
        DataLoader(data.Subset(dataset, part), on_error="skip")
        for part in (range(12), range(12, 20))
    )
    trainer(max_epochs=2).fit(model, *(parts if own_loaders else [module]))
    assert len(model.trained) == 24 and set(rows(model.trained)) == {n for n in range(12) if n % 4}
    assert model.validations == 2 and model.validated == [13, 14, 15, 17, 18, 19] * 2


def test_workers_end_with_the_fit():
    before, module = workers_alive(), DataModule(Apply(20, noisy), num_workers=2)
    (fitted := trainer(max_epochs=2)).fit(Recorder(), module)
    assert fitted.train_dataloader.persistent_workers and workers_alive() <= before


def test_a_second_trainer_starts_from_the_beginning():
    module, models = DataModule(Apply(9, noisy), batch_size=2), [Recorder(), Recorder()]
    for model in models:
        trainer(max_epochs=2).fit(model, module)
    assert models[0].trained == models[1].trained


class Subclass(DataModule):
    def __init__(self, val):
        super().__init__(Apply(9, noisy), split={"name": "given", "val": val})
        self.save_hyperparameters()


def test_config_lists_do_not_reach_the_checkpoint():
    val = OmegaConf.create([1, 2])
    (first := trainer(max_epochs=1)).fit(Recorder(), Subclass(val))
    first.save_checkpoint("a.ckpt")
    (second := trainer(max_epochs=2)).fit(
        Recorder(), Subclass(val), ckpt_path="a.ckpt", weights_only=True
    )
    assert second.global_step == 2
