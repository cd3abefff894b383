"""A resumed run sees the data, and ends with the weights, of one that never stopped."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader

from datamod import DataLoader, DataModule
from datamod.errors import DataWarning, StateError
from tests.fitting import Recorder, trainer
from tests.integrations.lightning.callbacks import Peek, SaveEverywhere
from tests.support import (
    Apply,
    GlobalShuffle,
    OffsetOnce,
    OffsetOnceStream,
    SizedStream,
    StatefulSampler,
    StatefulStream,
    Stream,
    noisy,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::datamod.errors.DataWarning")


def module(**arguments):
    return lambda **more: DataModule(
        Apply(14, noisy), **{"split": {"val": 3}, "batch_size": 3} | arguments | more
    )


def stream(kind):
    return lambda **more: DataModule(
        {"train": kind(11, noisy), "val": kind(3, noisy)}, batch_size=3
    )


def standalone(**arguments):
    return lambda **more: DataLoader(Apply(11, noisy), 3, seed=0, **arguments, **more)


class CountsPasses(GlobalShuffle):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((row + self.passes) % len(self) for row in range(len(self)))


def with_sampler(kind):
    return lambda **_: DataLoader(Apply(12), 3, sampler=kind(range(12)), collate_fn=rows, seed=0)


def rows(samples):
    return torch.tensor(samples, dtype=torch.float64)[:, None].expand(-1, 4) / 12


EPOCHS, STEPS = {"max_epochs": 3}, {"max_steps": 10}
LIMIT = {"limit_train_batches": 2}
RUNS = {
    "max_epochs": (module(), EPOCHS),
    "max_steps": (module(sampler={"replacement": True, "name": "random"}), STEPS),
    "accumulation": (module(), EPOCHS | {"accumulate_grad_batches": 3}),
    "limit": (module(), EPOCHS | LIMIT),
    "limit, max_steps": (module(), {"max_steps": 5, "limit_train_batches": 0.5}),
    "mid-epoch validation": (
        module(),
        EPOCHS | {"val_check_interval": 2, "num_sanity_val_steps": 1},
    ),
    "no validation": (module(split={"val": 0}, drop_last=True), STEPS),
    "reloading": (module(), EPOCHS | {"reload_dataloaders_every_n_epochs": 1}),
    "reloading, max_steps": (module(), STEPS | {"reload_dataloaders_every_n_epochs": 1}),
    "peeking": (module(), EPOCHS | {"callbacks": [Peek()]}),
    "peeking, max_steps": (module(), STEPS | {"callbacks": [Peek()]}),
    "batch sampler": (
        module(batch_size=None, batch_sampler={"name": "token_budget", "max_tokens": 12}),
        EPOCHS,
    ),
    "own sampler": (module(sampler=GlobalShuffle), EPOCHS),
    "own sampler, limit": (module(sampler=CountsPasses), EPOCHS | LIMIT),
    "stateful sampler": (module(sampler=StatefulSampler), EPOCHS),
    "stateful sampler, max_steps": (module(sampler=StatefulSampler), STEPS),
    "stateful sampler, limit": (
        module(sampler=StatefulSampler, batch_size=2),
        {"max_epochs": 2, "limit_train_batches": 3},
    ),
    "stream": (stream(Stream), EPOCHS),
    "stream, max_steps": (stream(Stream), STEPS),
    "stream, limit": (stream(Stream), EPOCHS | LIMIT),
    "sized stream": (stream(SizedStream), EPOCHS),
    "stateful stream": (stream(StatefulStream), EPOCHS),
    "loader alone": (standalone(shuffle=True), EPOCHS),
    "loader alone, max_steps": (standalone(shuffle=True), STEPS),
    "loader alone, limit": (standalone(shuffle=True), {"max_steps": 5, "limit_train_batches": 2}),
    "loader alone, peeking": (standalone(shuffle=True), STEPS | {"callbacks": [Peek()]}),
    "loader alone, own sampler": (with_sampler(CountsPasses), EPOCHS),
    "loader alone, own sampler, limit": (with_sampler(CountsPasses), EPOCHS | LIMIT),
    "loader alone, stateful sampler": (with_sampler(StatefulSampler), EPOCHS),
    "loader alone, stateful sampler, limit": (with_sampler(StatefulSampler), EPOCHS | LIMIT),
    "loader alone, stateful stream, limit": (
        lambda **_: DataLoader(StatefulStream(30, noisy), 3, seed=0),
        EPOCHS | LIMIT,
    ),
    "stream, peeking": (stream(Stream), STEPS | {"callbacks": [Peek()]}),
    "stream, reloading": (stream(Stream), EPOCHS | {"reload_dataloaders_every_n_epochs": 1}),
    "stream loader alone": (lambda **_: DataLoader(Stream(11, noisy), 3, seed=0), EPOCHS),
}


class NoValidation(Recorder):
    validation_step = lightning.LightningModule.validation_step


@pytest.mark.slow
@pytest.mark.parametrize("model", [Recorder, NoValidation])
@pytest.mark.parametrize("name", RUNS)
def test_resume_from_every_checkpoint(name, model):
    make, arguments = RUNS[name]
    unbroken, saver = model(), SaveEverywhere()
    trainer(**arguments | {"callbacks": [*arguments.get("callbacks", []), saver]}).fit(
        unbroken, make()
    )
    assert len({str(batch) for batch in unbroken.trained}) == len(unbroken.trained)
    for number, (path, done) in enumerate(saver.saved):
        if done < len(unbroken.trained):
            resumed = model()
            trainer(**arguments).fit(
                resumed, make(num_workers=2 * (number == 1)), ckpt_path=path, weights_only=True
            )
            assert resumed.trained == unbroken.trained[done:], (
                f"checkpoint {number}, after {done} batches"
            )
            assert torch.equal(resumed.weight, unbroken.weight)


class SizedStatefulStream(StatefulStream):
    def __len__(self):
        return 12


class SetsEpoch(Recorder):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.set_epoch(self.current_epoch)


class Plans(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # opens the loader before the restore
        return super().configure_optimizers()


@pytest.mark.parametrize("model", [Recorder, Plans, SetsEpoch])
@pytest.mark.parametrize("limit", [2, 0.5, 1.0])
@pytest.mark.parametrize(
    "make",
    [
        with_sampler(StatefulSampler),
        with_sampler(lambda rows: OffsetOnce(len(rows))),
        lambda: DataLoader(OffsetOnceStream(12), 3, collate_fn=rows, seed=0),
        lambda: DataModule({"train": OffsetOnceStream(12, noisy)}, batch_size=3),
        lambda: DataLoader(SizedStatefulStream(60), 3, collate_fn=rows, seed=0),
    ],
)
def test_state_that_lightning_withholds_after_an_epoch_is_loaded(model, limit, make):
    check_resume_after_two_epochs(model, limit, make)


def test_an_empty_epoch_after_a_resume_is_not_repeated_for_ever():
    check_resume_after_two_epochs(
        Recorder, 2, lambda: DataLoader(StatefulStream(12), 3, collate_fn=rows, seed=0)
    )


def check_resume_after_two_epochs(model, limit, make):
    def fit(epochs, **arguments):
        fitter, loader = trainer(max_epochs=epochs, limit_train_batches=limit), make()
        fitter.fit(fitted := model(), loader, **arguments)
        return fitter, fitted.trained

    first, before = fit(2)
    first.save_checkpoint("two.ckpt")
    assert before + fit(4, ckpt_path="two.ckpt", weights_only=True)[1] == fit(4)[1]


@pytest.mark.parametrize("recorder", [Recorder, Plans])
@pytest.mark.parametrize("limit", [2, 1.0])
def test_a_loader_without_a_seed_resumes_as_torchs_does(limit, recorder):
    def resumed(kind):
        for epochs, path in ((1, None), (3, "one.ckpt")):
            torch.manual_seed(epochs)
            loader = kind(range(12), 3, shuffle=True, collate_fn=rows, generator=torch.Generator())
            fitter = trainer(max_epochs=epochs, limit_train_batches=limit)
            fitter.fit(model := recorder(), loader, ckpt_path=path, weights_only=True)
            fitter.save_checkpoint("one.ckpt")
        return model.trained

    assert resumed(DataLoader) == resumed(torch.utils.data.DataLoader)


def test_an_epoch_that_the_user_asks_for_is_whole_though_it_is_the_saved_one():
    (first := trainer(max_epochs=2)).fit(before := Recorder(), standalone(shuffle=True)())
    first.save_checkpoint("two.ckpt")
    (loader := standalone(shuffle=True)()).set_epoch(1)
    trainer(max_epochs=3).fit(model := Recorder(), loader, ckpt_path="two.ckpt", weights_only=True)
    assert model.trained == before.trained[4:]


def test_a_loader_alone_may_go_on_with_other_data_after_an_epoch():
    (first := trainer(max_epochs=1)).fit(Recorder(), standalone()())
    first.save_checkpoint("one.ckpt")
    other = DataLoader(Apply(6, noisy), 3, seed=0)
    trainer(max_epochs=2).fit(model := Recorder(), other, ckpt_path="one.ckpt", weights_only=True)
    assert len(model.trained) == 2


def test_peeking_does_not_change_a_run():
    plain, peeked = Recorder(), Recorder()
    trainer(**EPOCHS).fit(plain, module()())
    trainer(**EPOCHS, callbacks=[Peek()]).fit(peeked, module()())
    assert peeked.trained == plain.trained


class Decaying(Recorder):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def stop_after(batches):
    def stop(trainer, model, *_):
        trainer.should_stop = len(model.trained) == batches

    return LambdaCallback(on_train_batch_end=stop)


@pytest.mark.slow
@pytest.mark.parametrize("make", [module(), standalone(shuffle=True), stream(StatefulStream)])
@pytest.mark.parametrize("goal", [{"max_steps": 12}, {"max_epochs": 2}])
@pytest.mark.parametrize("stop", [2, 4, 5])
@pytest.mark.parametrize("saved", ["by the callback", "after fit"])
def test_a_stopped_run_resumes_exactly(make, goal, stop, saved, tmp_path):
    unbroken, resumed = Decaying(), Decaying()
    trainer(**goal).fit(unbroken, make())
    checkpoints = ModelCheckpoint(tmp_path, "stop", save_on_train_epoch_end=True)
    (first := trainer(max_steps=stop, callbacks=[checkpoints], enable_checkpointing=True)).fit(
        Decaying(), make()
    )
    if saved == "after fit":
        first.save_checkpoint("stop.ckpt")
    trainer(**goal).fit(resumed, make(), ckpt_path="stop.ckpt", weights_only=True)
    assert resumed.trained == unbroken.trained[stop:]
    assert torch.equal(resumed.weight, unbroken.weight)


@pytest.mark.parametrize("make", [module(), stream(Stream)])
def test_a_run_that_is_stopped_again_and_again_finishes_its_only_epoch(make):
    trainer(max_epochs=1).fit(unbroken := Recorder(), make())
    model, checkpoint = Recorder(), None
    for stop in (1, 3, None):
        fitter = trainer(max_epochs=1, callbacks=[stop_after(stop)])
        fitter.fit(model, make(), ckpt_path=checkpoint)
        fitter.save_checkpoint(checkpoint := "stop.ckpt")
    assert model.trained == unbroken.trained and torch.equal(model.weight, unbroken.weight)


class SaveAtEveryBatch(SaveEverywhere):
    def on_train_batch_end(self, trainer, module, *_):
        self.save(trainer, module)


@pytest.mark.slow
@pytest.mark.parametrize("goal", [{"max_epochs": 2}, {"max_steps": 4}])
@pytest.mark.parametrize("make", [module(), stream(StatefulStream), standalone(shuffle=True)])
def test_batches_whose_gradients_were_not_saved_are_redone(make, goal):
    goal = goal | {"accumulate_grad_batches": 3, "val_check_interval": 2}
    trainer(**goal, callbacks=[saver := SaveAtEveryBatch()]).fit(unbroken := Recorder(), make())
    (stopped := trainer(**goal, callbacks=[stop_after(5)])).fit(Recorder(), make())
    stopped.save_checkpoint("stop.ckpt")
    for path, done in [*saver.saved, ("stop.ckpt", 5)]:
        if done < 8:
            trainer(**goal).fit(resumed := Recorder(), make(), ckpt_path=path)
            assert resumed.trained == unbroken.trained[done - done % 4 % 3 :], (path, done)
            assert torch.equal(resumed.weight, unbroken.weight)


@pytest.mark.parametrize(
    "change", [{"split": {"val": 3, "seed": 1}}, {"sampler": "sequential"}, {"drop_last": True}]
)
def test_a_checkpoint_of_other_data_is_refused(change):
    (first := trainer(max_epochs=1)).fit(Recorder(), module()())
    first.save_checkpoint("end.ckpt")
    with pytest.raises(StateError, match=next(iter(change))[:5]):
        trainer(max_epochs=2).fit(Recorder(), module(**change)(), ckpt_path="end.ckpt")


def test_validating_a_checkpoint_on_another_split_warns():
    (first := trainer(max_epochs=1)).fit(Recorder(), module()())
    first.save_checkpoint("end.ckpt")
    trainer().validate(Recorder(), module(batch_size=9)(), ckpt_path="end.ckpt", verbose=False)
    with pytest.warns(DataWarning, match="another split"):
        trainer().validate(
            Recorder(), module(split={"val": 5})(), ckpt_path="end.ckpt", verbose=False
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["max_epochs", "max_steps", "stream", "loader alone"])
def test_resuming_again_and_again(name):
    make, arguments = RUNS[name]
    trainer(**arguments).fit(unbroken := Recorder(), make())
    checkpoint = None
    for done in range(len(unbroken.trained)):
        resumed, saver = (
            Recorder(),
            ModelCheckpoint(f"run{done}", "{step}", every_n_train_steps=1, save_top_k=-1),
        )
        trainer(**arguments, callbacks=[saver], enable_checkpointing=True).fit(
            resumed, make(), ckpt_path=checkpoint
        )
        assert resumed.trained == unbroken.trained[done:], f"after {done} batches"
        checkpoint = f"run{done}/step={done + 1}.ckpt"


@pytest.mark.parametrize("name", ["max_epochs", "stream"])
@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_train_batch_start", 5), ("on_train_batch_start", 3), ("on_train_epoch_start", 4)],
)
def test_resume_from_a_checkpoint_saved_on_an_exception(name, hook, step):
    def crash(trainer, *_):
        if trainer.global_step == step:
            raise ZeroDivisionError

    make, arguments = RUNS[name]
    trainer(**arguments).fit(unbroken := Recorder(), make())
    callbacks = [LambdaCallback(**{hook: crash}), OnExceptionCheckpoint(".", "crash")]
    with pytest.raises(ZeroDivisionError):
        trainer(**arguments, callbacks=callbacks, enable_checkpointing=True).fit(Recorder(), make())
    trainer(**arguments).fit(resumed := Recorder(), make(), ckpt_path="crash.ckpt")
    assert resumed.trained == unbroken.trained[step:]


class TwoLoaders(NoValidation):
    def training_step(self, batch, index):
        return super().training_step(torch.cat([part for part in batch if part is not None]), index)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_training_loaders_of_unequal_length(mode):
    def make():
        return CombinedLoader([DataLoader(Apply(n, noisy), 3, True, seed=n) for n in (15, 6)], mode)

    unbroken, saver = TwoLoaders(), SaveEverywhere()
    trainer(**EPOCHS, callbacks=[saver]).fit(unbroken, make())
    for path, done in saver.saved[:-2]:
        trainer(**EPOCHS).fit(resumed := TwoLoaders(), make(), ckpt_path=path)
        assert resumed.trained == unbroken.trained[done:], f"{path}, after {done} batches"


def test_two_loaders_redo_their_batches_together():
    def make():
        return [DataLoader(Apply(12, noisy), 3, True, seed=seed) for seed in (0, 1)]

    goal = {"max_epochs": 1, "accumulate_grad_batches": 2}
    trainer(**goal, callbacks=[saver := SaveAtEveryBatch()]).fit(unbroken := TwoLoaders(), make())
    trainer(**goal).fit(resumed := TwoLoaders(), make(), ckpt_path=saver.saved[2][0])
    assert resumed.trained == unbroken.trained[2:]


def test_a_look_before_an_epoch_costs_a_stateful_sampler_nothing():
    def look(trainer, _):
        next(iter(trainer.train_dataloader))

    plain, looked = Recorder(), Recorder()
    trainer(**EPOCHS).fit(plain, module(sampler=StatefulSampler)())
    callback = LambdaCallback(on_train_start=look, on_train_epoch_start=look)
    trainer(**EPOCHS, callbacks=[callback]).fit(looked, module(sampler=StatefulSampler)())
    assert looked.trained == plain.trained


@pytest.mark.parametrize("rows", [9, 20])
def test_an_outdated_state_starts_its_epoch_anew(rows):
    def corrected(path=None):
        data = DataModule(Apply(rows, noisy), split={"val": 3}, batch_size=3)
        if path:
            data.pipeline._cursor.outdated = torch.load(path)["DataModule"]["train"]
        return data

    trainer(**EPOCHS).fit(unbroken := Recorder(), corrected())
    steps = len(unbroken.trained) // 3
    trainer(max_epochs=2, callbacks=[saver := SaveEverywhere()]).fit(Recorder(), module()())
    for path, done in saver.saved[2:9]:
        rest = unbroken.trained[done // 4 * steps :]
        trainer(**EPOCHS).fit(resumed := Recorder(), corrected(path), ckpt_path=path)
        assert resumed.trained == rest, f"{path}, after {done} batches"
        (plain := corrected(path)).load_state_dict(torch.load(path)["DataModule"])
        assert [batch.tolist() for batch in plain.train_dataloader()] == rest[:steps]
