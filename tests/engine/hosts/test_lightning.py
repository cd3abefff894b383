"""Lightning as a host, and the check that the fake host does to a loader what a Trainer does."""

import copy
import os
from unittest import mock

import pytest
import torch

from datamod import DataModule
from tests.fake_host import FakeHost, loaders_of
from tests.fitting import Recorder, trainer
from tests.integrations.lightning.callbacks import Peek, SaveEverywhere
from tests.support import Apply, noisy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::datamod.errors.DataWarning")


def real_fit(source, checkpoint=None, limit=None, peeks=False, **goal):
    """The batches, the checkpoints' paths, and the loader's state in each."""
    model, saver = Recorder(), SaveEverywhere()
    callbacks = [Peek(), saver] if peeks else [saver]
    fitting = trainer(**goal, limit_train_batches=limit, callbacks=callbacks)
    fitting.fit(model, loaders_of(source)(), ckpt_path=checkpoint)
    paths = [path for path, _ in saver.saved]
    loops = [torch.load(path)["loops"]["fit_loop"]["state_dict"] for path in paths]
    return model.trained, paths, [loop["combined_loader"][0] for loop in loops]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("seekable", {"max_epochs": 2, "peeks": True}),
        ("batch sampler", {"max_steps": 7}),
        ("own sampler", {"max_epochs": 3, "limit": 2}),
        ("stateful sampler", {"max_steps": 7}),
        ("stream", {"max_epochs": 2}),
        ("stream", {"max_steps": 7, "peeks": True}),
    ],
)
def test_the_fake_host_gets_the_batches_and_states_of_a_trainer(source, arguments):
    fake = FakeHost(**arguments).fit(loaders_of(source))
    trained, paths, states = real_fit(source, **arguments)
    assert fake.trained == trained
    assert [saved.loader_state for saved in fake.checkpoints] == states

    first_epoch = [saved for saved in fake.checkpoints if saved.epoch == 0]
    for number in (0, len(first_epoch) - 1, len(first_epoch)):  # mid-epoch, last batch, end
        resumed = FakeHost(**arguments).fit(loaders_of(source), fake.checkpoints[number])
        trained, _, states = real_fit(source, paths[number], **arguments)
        assert resumed.trained == trained
        assert resumed.checkpoints[-1].loader_state == states[-1]


@pytest.fixture
def ddp_on_one_device():
    with mock.patch.dict(os.environ):  # Lightning writes its address and port there
        yield {"strategy": "ddp", "devices": 1}
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("goal", [{"max_epochs": 3}, {"max_steps": 6}])
def test_resume_of_a_loader_that_lightning_rebuilds_around_our_sampler(goal, ddp_on_one_device):
    def fit(checkpoint=None, **more):
        model, module = Recorder(), DataModule(Apply(9, noisy), split={"val": 3}, batch_size=3)
        trainer(**goal, **more, **ddp_on_one_device).fit(model, module, ckpt_path=checkpoint)
        return model.trained

    unbroken = fit(callbacks=[saver := SaveEverywhere()])
    for path, done in saver.saved[:4]:
        assert fit(path) == unbroken[done:], f"{path}, after {done} batches"


def test_a_copy_of_a_trained_loader_belongs_to_no_fit():
    loader = loaders_of("seekable")()
    trainer(max_epochs=2).fit(Recorder(), loader)
    copied = copy.deepcopy(loader)
    for each in (loader, copied):
        trainer().validate(Recorder(), each, verbose=False)
    assert (loader.state_dict()["epoch"], copied.state_dict()["epoch"]) == (1, 0)
