import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from datamod.cli.commands.train import main
from datamod.cli.run_folders import claim_folder
from datamod.config.hydra.compose import Composer
from datamod.config.hydra.jobs import shared_config
from datamod.errors import ConfigError, Faults
from datamod.sweeps.job import SweepJob
from datamod.sweeps.plan import plan_sweep
from datamod.sweeps.records import Records, Run
from datamod.sweeps.space import parse
from tests.support import ROOT


@pytest.fixture(autouse=True)
def outside_hydra(monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")


OWN = "tests.own_models.Own"


def plan(overrides):
    composer, faults = Composer(), Faults()
    return plan_sweep(composer, composer.accept(overrides.split(), faults), faults)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-m sampler=auto,weighted loader.shuffle=true", "decides the order"),
        ("--config-dir=. +experiment=grid loader.shuffle=true", "decides the order"),
        ("-m +hydra.sweeper.params.sampler='auto,wieghted'", "sampler=weighted?"),
        ("--config-dir=. +experiment=named -m sampler=random,weighted", "sampler.name=weighted"),
        ("-m trainer.precison=16,32", "Did you mean trainer.precision?"),
        ("-m model=mlp,cnn model.hiden=3", "Did you mean model.hidden?"),
        ("sweep=joblib trainer.enable_progress_bar=often", "Set it to true or false"),
        (f"-m model._target_={OWN} lr=0.1,0.2 seed=0,1", "lr reaches nothing, as Own builds"),
        (f"-m model._target_={OWN} optimizer=adamw,sgd", "optimizer reaches nothing"),
        (f"sweep=optuna model._target_={OWN} lr=interval(0,1)", "'model.lr=${lr}'"),
        ("-m lr=0.1,0.2 optimizer.lr=1", "optimizer.lr replaces it"),
        ("-m lr=interval(0,1)", "add sweep=optuna"),
        ("-m metric=val/acc,val/loss", "cannot be ranked"),
        ("-m metric=val/acc direction=minimize", "Remove direction"),
        ("-m sweep=joblib,optuna", "sweep=[optuna,joblib]"),
        ("-m trainer.num_nodes=2", "add sweep=slurm"),
        ("-m hydra.sweep.dir=${nowhere}", "cannot be resolved"),
        ("sweep=optuna", "nothing to search"),
        ("sweep=optuna lr=0,1 metric=val/accuracy", "val/acc, val/balanced_acc"),
        ("sweep=optuna lr=interval(-1,1)", "Wrong value: lr=-1"),
        ("sweep=optuna loader.batch_size=interval(1,9)", "Wrong value: loader.batch_size=1.0"),
        ("sweep=optuna split=kfold split.fold=range(0,5)", "split.fold=5 does not exist"),
        ("sweep=optuna lr=0,1 hydra.sweeper.direction=maximize", "one to minimize"),
        ("sweep=submitit_local hydra.launcher.tasks_per_node=2", "set trainer.devices"),
        ("sweep=slurm trainer.devices=1,2", "tasks_per_node=1"),
    ],
)
def test_faults_are_reported_before_anything_starts(arguments, words):
    Path("experiment").mkdir()
    Path("experiment/named.yaml").write_text("# @package _global_\nsampler: {name: weighted}")
    Path("experiment/grid.yaml").write_text(
        "# @package _global_\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {sampler: 'auto,weighted'}}}"
    )
    with pytest.raises(ConfigError) as caught:
        main(arguments.split())
    assert words in str(caught.value)
    assert [path.name for path in Path().iterdir()] == ["experiment"]


@pytest.mark.slow
def test_a_key_that_is_passed_on_reaches_a_module_with_its_own_optimizer():
    assert len(plan(f"model._target_={OWN} model.lr=${{lr}} lr=0.1,0.2").grid) == 2


@pytest.mark.slow
def test_a_sweep_is_refused_as_one_of_several_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="without torchrun"):
        plan("lr=0,1")


@pytest.mark.parametrize(
    ("choice", "group", "option", "package"),
    [
        ("sweep=joblib", "launcher", "joblib", "hydra-joblib-launcher"),
        ("sweep=optuna", "sweeper", "optuna", "hydra-optuna-sweeper"),
        ("hydra/launcher=submitit_slurm", "launcher", "submitit_slurm", "hydra-submitit-launcher"),
    ],
)
def test_a_missing_plugin_names_its_install_command(choice, group, option, package, monkeypatch):
    Composer()  # finds the plugins
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"][group], f"{option}.yaml")
    with pytest.raises(ConfigError, match=f"Run: pip install {package}$"):
        main(["-m", choice])


@pytest.mark.slow
def test_optunas_storage_is_refused_without_an_sqlalchemy_that_fits(monkeypatch):
    search = "sweep=optuna lr=0,1"
    stored = f"{search} hydra.sweeper.storage=sqlite:///study.db"
    versions = {"optuna": "2.10.1", "sqlalchemy": "1.4.54"}
    monkeypatch.setattr("importlib.metadata.version", versions.get)
    assert plan(stored).is_search
    versions.update(optuna="4.9.0", sqlalchemy="2.0.36")
    assert plan(stored).is_search
    versions.update(optuna="2.10.1")
    assert plan(search).is_search
    with pytest.raises(ConfigError, match='pip install "sqlalchemy<2"'):
        plan(stored)


@pytest.mark.parametrize(("folder", "warns"), [(".", True), ("elsewhere", False)])
@pytest.mark.slow
def test_a_job_warns_if_another_has_its_folder(folder, warns, monkeypatch, caplog):
    records = Records(Path("records"))
    records.save(Run(1, {}, "done", folder=folder))
    job = SweepJob(plan("lr=0,1"), records, [], {})
    monkeypatch.setattr(SweepJob, "_train", lambda *_: None)
    job(Composer().compose(["lr=0"], as_a_job=True))  # job 0, in the folder "."
    assert ("Job 0 overwrites another job's files" in caplog.text) == warns


@pytest.mark.slow
def test_the_direction_follows_from_the_metric():
    for metric, direction in {"null": "minimize", "test/balanced_acc": "maximize"}.items():
        overrides = plan(f"sweep=optuna lr=0,1 metric={metric}").overrides
        assert f"hydra.sweeper.direction={direction}" in overrides


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "jobs"),
    [
        ("", 1),
        ("sweep=joblib hydra.launcher.n_jobs=8", 3),
        ("sweep=[optuna,joblib]", 2),
        ("sweep=submitit_local hydra.sweeper.max_batch_size=2", 2),
        ("sweep=[optuna,slurm] trainer.devices=4 trainer.num_nodes=2", 1),
    ],
)
def test_the_plan_counts_the_jobs_that_share_the_machine(overrides, jobs):
    assert plan(f"lr=0,1,2 {overrides}").jobs_at_once == jobs


@pytest.mark.slow
def test_the_docs_slurm_sweep_asks_for_a_task_for_each_rank():
    page = (ROOT / "docs/sweeps.md").read_text("utf-8").replace("\\\n", "")
    planned = plan(re.search(r"datamod train (sweep=slurm .*)", page)[1])
    launcher = shared_config(Composer(), planned.overrides).hydra.launcher
    assert (len(planned.grid), launcher.nodes, launcher.tasks_per_node) == (2, 2, 4)


@pytest.mark.parametrize(("key", "top"), [("run", "outputs"), ("sweep", "multirun")])
@pytest.mark.slow
def test_runs_of_one_second_get_their_own_folders(key, top):
    config, key = shared_config(Composer(), []), f"hydra.{key}.dir"
    OmegaConf.select(config, key)  # which fixes the time
    with ThreadPoolExecutor(4) as pool:
        claims = list(pool.map(lambda _: claim_folder(config, key), range(4)))
    assert sorted(folder for folder, _ in claims) == sorted(Path(top).glob("*/*"))
    assert all(Path(parse(line).value()) == folder for folder, (line,) in claims)
    assert claim_folder(shared_config(Composer(), [f"{key}=mine"]), key) == (Path("mine"), [])
