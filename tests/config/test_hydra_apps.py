import inspect
import os
import re
import shutil
import sys
from pathlib import Path

import hydra
import lightning
import pytest
import torch
import yaml
from hydra.errors import ConfigCompositionException, InstantiationException, MissingConfigException
from hydra.utils import instantiate
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonargparse import ArgumentParser
from omegaconf import OmegaConf

import datamod
from datamod.config import registry
from datamod.config.hydra.compose import Composer
from datamod.config.parse import keys_of
from datamod.config.schema.loader import LoaderOptions
from datamod.errors import ConfigError
from tests import samples
from tests.support import ROOT, environment, run

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
CHOICES = st.fixed_dictionaries(
    {g: st.sampled_from(list(registry.options_of(g))) for g in registry.DATA_GROUPS}
)
APP = """
import sys, hydra

@hydra.main("conf", "config", version_base="1.3")
def main(cfg):
    print(cfg, [name for name in ("datamod", "numpy", "torch") if name in sys.modules])

main()
"""
installed = pytest.mark.xdist_group("wheel")
needs_hydra_main = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="Hydra 1.3's @hydra.main fails in this Python's argparse"
)


class Head(torch.utils.data.Sampler):
    def __init__(self, rows, count):
        self.count = min(count, len(rows))

    def __iter__(self):
        return iter(range(self.count))

    def __len__(self):
        return self.count


class Numbers(torch.utils.data.Dataset):
    def __init__(self, sizes: list[int], name: str = ""):
        assert type(sizes) is list
        self.size = sum(sizes) + len(name)

    def __getitem__(self, row):
        return torch.tensor([row]), row % 2

    def __len__(self):
        return self.size


def write(files):
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{name}.yaml").write_text(text)


def app():
    Path("conf").mkdir(exist_ok=True)
    return hydra.initialize_config_dir(str(Path("conf").resolve()), version_base="1.3")


def compose(entry, *overrides, body=""):
    write({"config": f"defaults: [{entry}, _self_]\n{body}"})
    with app():
        return hydra.compose("config", list(overrides))


def order(data):
    return list(data.train_dataloader().sampler)


@pytest.mark.parametrize(
    "entry, folder, node",
    [
        ("datamod", "", "datamod"),
        ("data/datamod", "data/", "data"),
        ("data: datamod", "data/", "data"),
        ("task/data/datamod", "task/data/", "task.data"),
    ],
)
def test_one_line_gives_the_groups_beside_the_apps_own_keys(entry, folder, node):
    key = folder.replace("/", ".")
    config = compose(
        entry,
        f"{folder}sampler=weighted",
        f"{key}sampler.power=0.5",
        f"{key}loader.batch_size=64",
        body="seed: 7\nmodel: {depth: '???'}\ntrainer: mine",
    )
    data = instantiate(OmegaConf.select(config, node))
    same = datamod.DataModule(sampler={"name": "weighted", "power": 0.5}, seed=7)
    assert data.batch_size == 64 and order(data) == order(same)
    assert list(config.model) == ["depth"] and config.trainer == "mine" and "_target_" not in config


@pytest.mark.parametrize(
    "body, overrides, seed",
    [
        ("", [], 0),
        ("seed: null", [], 0),
        ("seed: 1", ["seed=2"], 2),
        ("seed: 1", ["data.seed=3"], 3),
    ],
)
def test_the_seed_is_the_apps_unless_the_data_has_its_own(body, overrides, seed):
    data = instantiate(compose("data/datamod", *overrides, body=body).data)
    assert order(data) == order(datamod.DataModule(seed=seed))


@settings(max_examples=4)
@given(CHOICES, st.sampled_from("/."))
def test_options_are_the_same_as_in_train_py_with_a_slash_or_a_dot(choices, mark):
    overrides = [f"{group}={name}" for group, name in choices.items()]
    ours = Composer().compose(overrides)
    theirs = compose("data/datamod", *(f"data{mark}{each}" for each in overrides)).data
    assert all(theirs[group] == ours[group] for group in choices)


def test_a_dot_for_a_slash_loses_nothing():
    write({"data/sampler/mine": "name: sequential"})
    config = compose(
        "data/datamod",
        "data.loader.num_workers=1",
        "data.loader=debug",
        "++data.split=kfold",
        "+data.sampler=mine",
        "data/batch_sampler=fixed",
        "data.batch_sampler.sampler=weighted",
        "+data.batch_sampler.sampler.num_samples=5",
    ).data
    assert (config.loader.backend, config.loader.num_workers) == ("inline", 1)
    assert config.split.folds == 5 and config.sampler.name == "sequential"
    assert config.batch_sampler.sampler == {"name": "weighted", "num_samples": 5}


@pytest.mark.parametrize(
    "entry, overrides, body, message",
    [
        ("data/datamod", ["data.sampler=weigthed"], "", "Available options in 'data/sampler'"),
        ("data/datamod", ["sampler=weighted"], "", "Could not override 'sampler'"),
        ("data/datamod", ["data.loader.batchsize=1"], "", "Could not override"),
        ("data/datamod", [], "data: {sampler: weighted}", "override /data/sampler: weighted"),
        ("datamod@data", [], "", "Write KEY/datamod"),
        ("data/datamod", ["data/split=kfold"], "", "would be read as split=holdout"),
    ],
)
def test_a_misspelt_or_misplaced_choice_is_refused(entry, overrides, body, message):
    write({"data/split/kfold": "test: 0.1"})
    with pytest.raises((ConfigCompositionException, MissingConfigException), match=message):
        compose(entry, *overrides, body=body)


@pytest.mark.parametrize("folder, node", [("", "datamod"), ("data/", "data")])
def test_an_app_adds_options_of_its_own(folder, node):
    write(
        {
            f"{folder}dataset/mine": f"_target_: {__name__}.Numbers\nsizes: [40, 7]\nname: abc",
            f"{folder}sampler/mine": f"_target_: {__name__}.Head\ncount: ${{count}}",
            f"{folder}split/mine": "val: 10",
            f"{folder}loader/mine": "defaults: [default]\nbatch_size: 4",
            f"{folder}collate/mine": "_target_: builtins.len",
            f"{folder}batch_sampler/mine": "_target_: torch.utils.data.BatchSampler\n"
            "batch_size: 30\ndrop_last: true",
            f"{folder}transform/mine": "train: torch.zeros_like\nfield: 0",
            f"{folder}transform/bare": "_target_: torch.nn.Identity",
        }
    )
    mine = [
        f"{folder}{group}=mine" for group in ("dataset", "sampler", "split", "loader", "collate")
    ]
    data = instantiate(compose(f"{folder}datamod", *mine, body="count: 6")[node])
    assert list(data.train_dataloader()) == [4, 2] and len(data.indices("train")) == 40
    mine = [f"{folder}{group}=mine" for group in ("dataset", "batch_sampler", "transform")]
    ((inputs, _),) = instantiate(compose(f"{folder}datamod", *mine)[node]).train_dataloader()
    assert inputs.tolist() == [[0]] * 30
    wrapped_or_not = InstantiationException, ConfigError  # by Hydra 1.3 or 1.4
    with pytest.raises(wrapped_or_not, match=r"under transform\.train"):
        instantiate(compose(f"{folder}datamod", f"{folder}transform=bare")[node])


def test_two_keys_and_nested_files_leave_the_apps_groups_alone():
    write(
        {
            "dataset/table": "mine: true",
            "data/small": "defaults: [datamod, _self_, override sampler: subset]\n"
            "sampler: {share: 0.1}",
        }
    )
    config = compose("dataset: table, data: small, other/datamod", "other/sampler=weighted")
    assert config.dataset == {"mine": True} and config.other.sampler.name == "weighted"
    assert len(order(instantiate(config.data))) == 144


def test_only_the_config_that_asks_gets_the_groups():
    write(
        {"asks": "defaults: [datamod]", "other": "defaults: [loader: mine]", "loader/mine": "a: 1"}
    )
    with app():
        assert hydra.compose("asks", ["loader=debug"]).loader.backend == "inline"
        with pytest.raises(MissingConfigException) as caught:
            hydra.compose("other", ["loader=debug"])
    assert caught.value.options == ["mine"] and "provider=datamod" not in str(caught.value)


def test_the_docs_examples_run():
    page = (ROOT / "docs/your-project.md").read_text("utf-8")
    for name, text in re.findall(r"```yaml\n# conf/(\S+)\.yaml\n(.*?)```", page, re.DOTALL):
        write({name: text})
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


class Unpacking(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(28 * 28, 10), []

    def training_step(self, batch):
        x, y = batch
        self.seen.append(x)
        return torch.nn.functional.cross_entropy(self.layer(x.flatten(1)), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_page_for_lightning_hydra_template_works_in_an_app_of_its_shape():
    page = (ROOT / "docs/lightning-hydra-template.md").read_text("utf-8")
    for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL):
        write({re.search(r"# configs/(\S+)\.yaml", text)[1]: text})
    train = "defaults: [_self_, data: mnist, experiment: null]\nseed: null\npaths: {data_dir: idx}"
    write({"train": train, "wrong": train.replace("data: mnist", "data/datamod")})
    samples.mnist()
    commands = [line.split() for line in re.findall(r"python src/train.py (.*)", page)]
    with app():
        configs = [hydra.compose("train", [*each, "data.split.val=12"]) for each in commands]
        with pytest.raises(ConfigCompositionException, match="'data'"):
            hydra.compose("wrong", ["experiment=balanced"])
    chosen = [(each.data.sampler.name, each.data.batch_size, each.data.seed) for each in configs]
    assert chosen == [("weighted", 64, 12345), ("weighted", 128, None), ("auto", 32, None)]
    first, _, data = (instantiate(each.data) for each in configs)
    assert list(first.indices("val")) == list(data.indices("val"))
    model = Unpacking()
    lightning.Trainer(max_epochs=1, barebones=True, limit_val_batches=0).fit(model, data)
    assert [x.shape for x in model.seen] == [(32, 1, 28, 28), (16, 1, 28, 28)]
    ((tested, _), _) = data.test_dataloader()
    black = pytest.approx(-0.1307 / 0.3081)
    assert model.seen[0].min().item() == black and tested.min().item() == black


def from_flags(*flags):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(datamod.DataModule, "data")
    saved = parser.dump(parser.parse_args(flags))
    return parser.instantiate_classes(parser.parse_string(saved)).data


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of a call that LightningCLI makes
def test_lightnings_parser_takes_every_loader_key_and_nests_the_groups():
    assert set(keys_of(LoaderOptions)) <= set(inspect.signature(datamod.DataModule).parameters)
    data = from_flags(
        f"--data.dataset={__name__}.Numbers",
        "--data.dataset.sizes=[100]",
        "--data.split=kfold",
        "--data.split.test=20",
        "--data.loader=debug",
        "--data.loader.batch_size=5",
        "--data.drop_last=true",
    )
    loader = data.train_dataloader()
    assert data.info.sizes == {"train": 64, "val": 16, "test": 20}
    assert len(loader) == 12 and order(data) == sorted(order(data))
    with pytest.raises(ValueError, match="Did you mean split=kfold"):
        from_flags("--data.split=kfld", "--data.split.test=20")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source, site = folder / "source", folder / "site"
    for name in ("datamod", "conf", "hydra_plugins"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run("-m", "build", "--no-isolation", "--wheel", "--outdir", folder, source)
    run("-m", "pip", "install", "--no-deps", "--target", site, *folder.glob("*.whl"))
    shutil.rmtree(source)
    return site


def python(*folders):
    """Runs with these folders and the dependencies. -S keeps an editable checkout out."""
    libraries = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    path = os.pathsep.join(map(str, [*folders, *libraries]))
    env = environment(PYTHONPATH=path, HYDRA_FULL_ERROR="1")
    return lambda *arguments, status=0: run("-S", *arguments, status=status, env=env)


@installed
@needs_hydra_main
def test_the_wheel_is_what_runs_and_composing_imports_no_torch(site):
    assert not (site / "hydra_plugins/__init__.py").exists()
    write({"config": "defaults: [data/datamod]"})
    where = "print(*(sys.modules[m].__file__ for m in ('datamod', 'hydra_plugins.datamod_groups')))"
    Path("app.py").write_text(APP + where)
    output = python(site)("app.py", "-m", "data/sampler=glob(s*)")
    assert output.count("['datamod', 'numpy']") == 2 and output.count(str(site)) == 2
    assert "data/sampler: auto, blocks, custom" in python(site)("app.py", "--help")
    assert "data/sampler/auto" in python(site)("app.py", "--info", "defaults")


@installed
@needs_hydra_main
def test_other_apps_see_no_change_even_from_a_broken_install(site, tmp_path):
    write({f"{group}/mine": "a: 1" for group in ("model", "dataset", "loader")})
    write({"config": "defaults: [model: mine, dataset: mine, loader: mine]"})
    write({"neighbour": "defaults: [datamod]"})
    Path("app.py").write_text(APP)
    broken = shutil.copytree(site, tmp_path / "broken")
    (broken / "datamod/__init__.py").write_text("raise SystemError('broken')")
    commands = (
        [["--help"], ["--cfg", "all"], []],
        [["dataset=digits"], ["+sampler/auto@x=1", "y=1"]],
    )

    def outputs(*folders):
        each = python(*folders)
        return [each("app.py", *c, status=s) for s, group in enumerate(commands) for c in group]

    without = outputs()
    assert without[2].endswith(" []\n") and "Could not find 'dataset/digits'" in without[3]
    assert outputs(site) == without
    assert python(broken)("app.py") == without[2]


@installed
@needs_hydra_main
def test_the_example_at_the_root_sweeps_samplers_and_seeds(site):
    output = python(site)(
        EXAMPLES / "hydra_root/app.py", "-m", "sampler=random,backwards", "seed=0,1"
    )
    first, second, third, fourth = re.findall(r"(\d+) batches.*(\[.*\])", output)
    assert first[0] == second[0] == "45" and first != second
    assert third == fourth and third[0] == "23"


@installed
@needs_hydra_main
def test_the_example_under_a_key_trains_with_an_option_of_its_own(site):
    sweep = ["-m", "data/sampler=random,softened", "data.loader.batch_size=64", "hydra.sweep.dir=s"]
    output = python(site)(EXAMPLES / "hydra_key/app.py", *sweep)
    assert [float(each) > 0.8 for each in re.findall(r"val/acc (\S+)", output)] == [True, True]
    assert (
        yaml.safe_load(Path("s/1/.hydra/config.yaml").read_text())["data"]["sampler"]["power"]
        == 0.5
    )
    assert list(Path("s/1").rglob("epoch=2-step=69.ckpt"))


@installed
@needs_hydra_main
def test_jobs_in_other_processes_get_the_groups(site):
    write({"config": "defaults: [data/datamod]"})
    Path("app.py").write_text(APP)
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    output = python(site)("app.py", "-m", "data.sampler=weighted,subset", *launcher)
    assert "'power': 1.0" in output and "'share': None" in output


def test_another_version_of_hydra_is_not_patched():
    code = """
import hydra, sys
from hydra._internal.config_loader_impl import ConfigLoaderImpl
hydra.__version__, before = sys.argv[1], dict(vars(ConfigLoaderImpl))
import hydra_plugins.datamod_groups
print(vars(ConfigLoaderImpl) == before)
"""
    outputs = [python(ROOT)("-c", code, each) for each in (hydra.__version__, "1.5.0")]
    assert outputs == ["False\n", "True\n"]


def in_turn(site, example, *commands):
    """Runs an example once for each command, and pays for importing torch only once."""
    lines = [list(map(str, command)) for command in commands]
    call = f"runpy.run_path({str(EXAMPLES / example)!r}, run_name='__main__')"
    return python(site)("-c", f"import runpy, sys\nfor sys.argv[1:] in {lines}: {call}")


@installed
def test_the_lightning_cli_example_resumes_from_what_it_saved(site):
    whole, resumed = Path("lightning_logs/version_0"), Path("lightning_logs/version_1")
    every_epoch = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.save_top_k=-1"]
    flags = ["--data.batch_size=128", "--data.sampler.power=0.5", "--seed_everything=3"]
    first = ["--ckpt_path", whole / "checkpoints/epoch=0-step=13.ckpt", "--weights_only=true"]
    in_turn(
        site,
        "lightning_cli/main.py",
        ["fit", "--config", EXAMPLES / "lightning_cli/config.yaml", *flags, *every_epoch],
        ["fit", "--config", whole / "config.yaml", *first, "--data.num_workers=1"],
    )
    saved = yaml.safe_load((whole / "config.yaml").read_text())["data"]
    assert saved["sampler"] == {"name": "weighted", "power": 0.5}
    one, other = (
        torch.load(folder / "checkpoints/epoch=2-step=39.ckpt", weights_only=True)
        for folder in (whole, resumed)
    )
    assert not list(resumed.rglob("epoch=0*"))
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)


@installed
def test_the_plain_loop_example_resumes(site):
    commands = ["--steps=40"], ["--steps=58"], [], ["--checkpoint=whole.pt"]  # epochs have 29
    output = in_turn(site, "plain_loop.py", *commands)
    assert re.findall(r"at step (\d+)", output) == ["0", "40", "58", "0"]
    resumed, whole = (torch.load(name, weights_only=True) for name in ("loop.pt", "whole.pt"))
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)


def test_a_bare_checkout_needs_no_installation():
    assert "name: weighted" in python()(ROOT / "train.py", "sampler=weighted", "--cfg", "job")
    code = "import datamod; print(datamod.compose(['sampler=weighted']).sampler.name)"
    assert python(ROOT)("-c", code) == "weighted\n"


@pytest.mark.parametrize(
    ("body", "overrides", "message"),
    [
        (
            "data: {sampler: {name: weighted}}",
            ["data/sampler=random"],
            "override /data/sampler: weighted",
        ),
        ("data: {dataset: {_target_: a.B}}", [], "override /data/dataset: custom"),
        ("data: {batch_size: 7}", ["data.loader.batch_size=64"], "has no effect"),
    ],
)
def test_a_value_in_yaml_does_not_overrule_a_choice_in_silence(body, overrides, message):
    with pytest.raises(Exception, match=message):
        compose("data/datamod", *overrides, body=body)


def test_the_inner_samplers_keys_need_no_plus():
    inner = "data.batch_sampler.sampler"
    config = compose(
        "data/datamod", "data/batch_sampler=fixed", f"{inner}=weighted", f"{inner}.power=0.5"
    )
    assert config.data.batch_sampler.sampler == {"name": "weighted", "power": 0.5}
