"""The cap on Lightning's version, and the patch that keeps its means exact."""

import tomllib
import warnings

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from packaging.requirements import Requirement

from datamod import DataLoader, DataModule
from datamod.compat import lightning as compat
from datamod.errors import DataWarning
from tests.fitting import Recorder, trainer
from tests.support import ROOT, Apply, noisy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::datamod.errors.DataWarning")


def test_pyproject_allows_the_tested_versions_and_no_others():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (allowed,) = (
        each.specifier
        for each in map(Requirement, project["dependencies"])
        if each.name == "lightning"
    )
    versions = [f"{major}.{minor}" for major in range(5) for minor in range(30)]
    for patch in (0, 99):
        admitted = [version for version in versions if f"{version}.{patch}" in allowed]
        assert admitted == list(compat.TESTED_VERSIONS)


@pytest.fixture
def set_version(monkeypatch):
    compat._warn_if_untested.cache_clear()
    yield lambda version: monkeypatch.setattr(lightning, "__version__", version)
    compat._warn_if_untested.cache_clear()


def warnings_of_a_fit():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(max_epochs=2).fit(Recorder(), DataLoader(Apply(4, noisy), 2, seed=0))
    return [str(each.message) for each in caught if each.category is DataWarning]


@pytest.mark.parametrize("version", ["2.5.9", "2.60.0", "3.0.0rc1"])
def test_a_fit_on_an_untested_version_warns_once(version, set_version):
    set_version(version)
    (message,) = warnings_of_a_fit()
    assert f"not been tested with lightning {version}," in message
    assert f'pip install "lightning=={compat.TESTED_VERSIONS[-1]}.*"' in message


def test_any_patch_of_a_tested_version_is_silent(set_version):
    set_version(f"{compat.TESTED_VERSIONS[0]}.99")
    assert warnings_of_a_fit() == []


class TwoRanks(SingleDeviceStrategy):
    """Rank 0 of two that hold the same values. It notes the types that it averages."""

    is_distributed = True

    def __init__(self):
        super().__init__()
        self.world_size, self.averaged = 2, set()

    def reduce(self, tensor, group=None, reduce_op="mean"):
        if reduce_op == "mean":
            self.averaged.add(tensor.dtype)
        return tensor


class LogsTraining(Recorder):
    def training_step(self, batch, index):
        self.log("rows", float(len(batch)), on_epoch=True, sync_dist=True)
        return super().training_step(batch, index)


def module():
    return DataModule(Apply(12, noisy), split={"val": 4}, batch_size=2)


def test_a_strategys_own_replacement_of_reduce_is_put_back():
    strategy = TwoRanks()
    strategy.reduce = own = lambda tensor, **_: tensor
    compat.use_exact_means(strategy)
    compat.use_exact_means(strategy)
    assert strategy.reduce(torch.tensor(5)).dtype == torch.float32
    compat.restore_means(strategy)
    assert strategy.reduce is own


def test_a_trainer_logs_the_same_names_with_and_without_the_patch():
    running, model = (
        trainer(strategy=(strategy := TwoRanks()), use_distributed_sampler=False),
        Recorder(),
    )
    for is_patched in (False, True, False, True):
        change = compat.use_exact_means if is_patched else compat.restore_means
        change(strategy)
        strategy.averaged.clear()
        running.validate(model, DataLoader(Apply(4, noisy), 2), verbose=False)
        assert (torch.int64 not in strategy.averaged) == is_patched


def test_training_may_log_before_the_first_validation():
    model = LogsTraining()
    trainer(strategy=TwoRanks(), max_epochs=3, check_val_every_n_epoch=2).fit(model, module())
    assert model.validations == 1


def test_the_patch_lasts_for_each_run_and_no_longer():
    running, model = trainer(strategy=(strategy := TwoRanks()), max_epochs=1), LogsTraining()
    for run in (running.fit, running.validate, running.validate):
        strategy.averaged.clear()
        run(model, datamodule=module())
        assert strategy.averaged and torch.int64 not in strategy.averaged
        assert "reduce" not in vars(strategy)


def test_the_patch_is_gone_after_an_exception():
    def crash(trainer, _):
        assert "reduce" in vars(trainer.strategy)
        raise ZeroDivisionError

    strategy, callback = TwoRanks(), LambdaCallback(on_validation_start=crash)
    with pytest.raises(ZeroDivisionError):
        trainer(strategy=strategy, max_epochs=1, callbacks=[callback]).fit(Recorder(), module())
    assert "reduce" not in vars(strategy)
