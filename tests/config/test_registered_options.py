"""An option that was registered reaches Hydra with no YAML file."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
import pytest
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from omegaconf import OmegaConf

import datamod
from datamod.cli.commands.train import main
from datamod.config import registry
from datamod.config.hydra.compose import Composer, conf_dir
from datamod.config.parse import data_groups, to_plain
from datamod.config.rules import check_data_config
from datamod.config.schema.base import DatasetOptions, Options
from datamod.errors import ConfigError, Faults
from datamod.sweeps.plan import plan_sweep
from tests.support import run

pytestmark = pytest.mark.slow

SCRIPT = """
import dataclasses
from datamod import cli
from datamod.config import registry
from datamod.config.schema.transform import TransformOptions

@dataclasses.dataclass
class Mine(TransformOptions):
    level: int = 1

registry.register("transform", "mine", Mine, "datamod.pipeline.transforms:build_none")
"""
JOB = ["transform=mine", "trainer.max_steps=2", "trainer.accelerator=cpu"]


@dataclass
class StripOptions(Options):
    size: int = 4
    shape: tuple[int, int] = (2, 3)
    skipped: list[int] = field(default_factory=lambda: [1])
    notes: Path = Path("notes.txt")
    spare: tuple[Path, ...] | None = None
    key: Any = len


@dataclass
class ClipOptions(DatasetOptions):
    train: bool = True


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    registry.options_of("sampler")  # installed packages must register before the table is swapped
    monkeypatch.setattr(registry, "_added", {group: {} for group in registry.GROUPS})
    registry.register("sampler", "strips", StripOptions, "never:imported")
    registry.register("dataset", "clips", ClipOptions, "never:imported")


def settings(config):
    return check_data_config(data_groups(config))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def compose_in_app(defaults, *overrides):
    write("conf/config.yaml", f"defaults: [{defaults}]")
    with hydra.initialize_config_dir(str(Path("conf").resolve()), version_base="1.3"):
        return hydra.compose("config", list(overrides))


def test_defaults_come_back_as_declared_and_are_saved_as_plain_yaml():
    config = datamod.compose(["sampler=strips"])
    assert settings(config).sampler == StripOptions()
    saved = yaml.safe_load(OmegaConf.to_yaml(to_plain(config)))
    assert settings(saved).sampler == StripOptions()


def test_keys_are_set_on_the_command_line():
    keys = ["size=8", "shape=[4,5]", "skipped=[]", "notes=a/b", "spare=[c,d]", "key=1"]
    config = datamod.compose(["sampler=strips", *(f"sampler.{each}" for each in keys)])
    expected = StripOptions(8, (4, 5), [], Path("a/b"), (Path("c"), Path("d")), 1)
    assert settings(config).sampler == expected


def test_a_key_named_train_is_not_taken_for_a_part_of_the_dataset():
    config = datamod.compose(["dataset=clips", "dataset.path=here", "dataset.train=false"])
    assert settings(config).dataset == ClipOptions(path="here", train=False)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("sampler=stirps", "Did you mean sampler=strips?"),
        ("sampler=strips sampler.sise=1", "Did you mean sampler.size?"),
        ("sampler=strips sampler.shape=[1,2,3]", "Wrong value: sampler.shape"),
        ("sampler=strips sampler.shape=[1,a]", "Wrong value: sampler.shape"),
        ("sampler=strips sampler.notes=1", "Wrong value: sampler.notes"),
    ],
)
def test_faults_are_reported_as_for_built_in_options(overrides, words):
    with pytest.raises(ConfigError, match=words):
        main(overrides.split())


def test_help_lists_it_and_its_keys(capsys):
    with pytest.raises(SystemExit):
        main(["sampler=strips", "sampler.size=9", "--help"])
    output = capsys.readouterr().out
    assert "sampler: auto, blocks, custom" in output and "sampler.size=9" in output


def test_a_sweep_goes_through_it():
    composer, faults = Composer(), Faults()
    plan = plan_sweep(composer, composer.accept(["sampler=glob([st*,w*])"], faults), faults)
    assert plan.grid == [["sampler=strips"], ["sampler=weighted"]]


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
def test_a_users_file_of_its_name_comes_first_and_may_include_the_defaults(flag, capsys):
    shutil.copytree(conf_dir(), "mine")
    write("mine/sampler/strips.yaml", "defaults: [/datamod_sampler_strips@_here_]\nsize: 7")
    main([f"{flag}=mine", "sampler=strips", "--cfg=job"])
    assert settings(yaml.safe_load(capsys.readouterr().out)).sampler == StripOptions(size=7)


def test_an_app_that_asks_for_the_groups_gets_it():
    config = compose_in_app("data/datamod", "data/sampler=strips", "data.sampler.shape=[1,1]")
    assert settings(config.data).sampler == StripOptions(shape=(1, 1))


def test_other_apps_in_the_process_do_not_get_it():
    datamod.compose(["sampler=strips"])
    main(["sampler=strips", "--cfg=job"])
    write("conf/sampler/mine.yaml", "a: 1")
    with pytest.raises(MissingConfigException) as caught:
        compose_in_app("sampler: mine", "sampler=strips")
    assert caught.value.options == ["mine"] and "datamod-options" not in str(caught.value)


def test_a_script_that_registers_can_inspect_and_sweep_in_other_processes():
    write("script.py", f'{SCRIPT}if __name__ == "__main__": cli.main()')
    run("script.py", "inspect", "transform=mine", "transform.level=2")
    sweep = ["sweep=joblib", "transform.level=2,3", "trainer.devices=2", "hydra.sweep.dir=s"]
    assert "2 of 2 jobs done" in run("script.py", "train", *JOB, *sweep)
    assert yaml.safe_load(Path("s/1/config.yaml").read_text())["transform"]["level"] == 3


def test_a_script_without_a_main_guard_does_not_start_sweeps_for_ever():
    write("script.py", f"{SCRIPT}cli.train({[*JOB, 'sweep=joblib', 'lr=0']})")
    output = run("script.py", status=1)
    assert 'under: if __name__ == "__main__"' in output and output.count("jobs done") == 1
