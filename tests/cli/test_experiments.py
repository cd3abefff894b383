"""`--from`: a YAML file or a run gives the settings, and the command line changes them."""

from pathlib import Path

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

import datamod
from datamod.cli.commands import train
from datamod.cli.experiments import with_experiment
from datamod.config.hydra.compose import Composer
from datamod.config.parse import to_plain
from datamod.errors import ConfigError, Faults
from datamod.sweeps.plan import plan_sweep
from tests import samples

TYPED = (
    "sampler=weighted sampler.power=0.5 split.test=0.1 split.stratify=false loader.batch_size=7 "
    "model=mlp model.hidden=9 optimizer=sgd scheduler=cosine lr=0.25"
).split()
FILE = """
sampler: {power: 0.5}
split: {test: 0.1, stratify: false}
loader: {batch_size: 7}
model: {_target_: datamod.models.MLP, hidden: 9}
optimizer: sgd
scheduler: cosine
lr: 0.25
"""


@pytest.fixture(autouse=True)
def _own_hydra(monkeypatch):
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)


def composed(path, *typed):
    return to_plain(datamod.compose(with_experiment(Path(path), list(typed), Composer())))


@pytest.mark.slow
def test_a_file_means_what_typing_its_keys_would():
    Path("mine.yaml").write_text(FILE.replace("{power", "{name: weighted, power"))
    assert composed("mine.yaml", "seed=3") == to_plain(datamod.compose([*TYPED, "seed=3"]))


@pytest.mark.slow
def test_a_runs_config_keeps_the_keys_that_another_option_has():
    config = to_plain(datamod.compose(TYPED))
    Path("config.yaml").write_text(yaml.safe_dump(config | {"ckpt_path": "last.ckpt"}))
    assert composed("config.yaml") == config
    others = ["split=kfold", "sampler=random", "loader=workers", "scheduler=none", "model=cnn"]
    kept = [each for each in TYPED if not each.startswith(("sampler", "scheduler", "model="))]
    assert composed("config.yaml", *others) == to_plain(datamod.compose([*kept, *others]))
    composer, faults = Composer(), Faults()
    swept = with_experiment(Path("config.yaml"), ["sampler=random,weighted"], composer)
    _, weighted = plan_sweep(composer, composer.accept(swept, faults), faults).grid
    assert to_plain(composer.compose(weighted)) == config
    with pytest.raises(ConfigError, match=r"Cannot read gone\.yaml"):
        composed("gone.yaml")


@pytest.mark.slow
def test_a_run_is_repeated_by_one_command(monkeypatch):
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)  # it would outlast the test
    first = ["dataset=table", samples.table(), "trainer.max_steps=3", *TYPED]
    train.main([*first, "hydra.run.dir=first"])
    train.main(["--from", "first", "hydra.run.dir=again"])
    for file in ("config.yaml", "metrics.json"):
        assert Path("again", file).read_text() == Path("first", file).read_text()
