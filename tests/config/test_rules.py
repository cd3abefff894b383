import pytest
from omegaconf import OmegaConf

import datamod
from datamod import DataModule
from datamod.config import registry
from datamod.config.hydra.compose import conf_dir
from datamod.errors import ConfigError
from tests import samples
from tests.support import Apply, Stream, flat, run

STREAM = "dataset=custom dataset.source._target_=tests.support.Stream dataset.source.rows=4"


def build(overrides):
    return DataModule.from_config(datamod.compose(overrides.split()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            "sampler=weighted loader.shuffle=true",
            "sampler=weighted|loader.shuffle=true|Remove loader.shuffle, or use sampler=random",
        ),
        (
            "batch_sampler=fixed loader.batch_size=32",
            "batch_sampler=fixed|loader.batch_size=32|batch_sampler.batch_size=32",
        ),
        ("batch_sampler=fixed loader.shuffle=true", "loader.shuffle=true"),
        (
            "batch_sampler=fixed loader.drop_last=true",
            "loader.drop_last=true|batch_sampler.drop_last=true",
        ),
        ("batch_sampler=bucket sampler=weighted", "use batch_sampler.sampler=weighted"),
        (
            "loader.batch_size=none loader.drop_last=true",
            "loader.batch_size=none|loader.drop_last=true",
        ),
        ("loader.batch_size=none collate=pad", "collate=pad"),
        (f"{STREAM} sampler=random", "IterableDataset|sampler=random"),
        (f"{STREAM} batch_sampler=fixed", "IterableDataset|batch_sampler=fixed"),
        (f"{STREAM} loader.shuffle=true", "IterableDataset|loader.shuffle=true"),
        (f"{STREAM} split.val=0.1", "split.val=0.1|dataset.val_source"),
        ("loader.num_workers=-1", "loader.num_workers=-1|0 or more"),
        ("loader.timeout=-0.5", "loader.timeout=-0.5"),
        ("loader.batch_size=0", "loader.batch_size=0|1 or more"),
        ("loader.prefetch_factor=0", "loader.prefetch_factor=0"),
        ("loader.batch_size=big", "loader.batch_size=big|whole number"),
        ("loader.batch_size=true", "loader.batch_size=true"),
        ("loader.pin_memory=2", "true or false"),
        ("loader.backend=fast", "auto or inline or thread or process"),
        ("loader.multiprocessing_context=spwan", "Did you mean spawn"),
        ("loader.rank=1", "loader.world_size=null"),
        ("loader.batchsize=3", "loader.batchsize=3|Did you mean loader.batch_size"),
        ("+loader.num_worker=3", "Did you mean loader.num_workers"),
        ("++loader.collate_fn=x", "collate group"),
        ("batch_size=3", "Did you mean loader.batch_size"),
        ("samplr=weighted", "Did you mean sampler"),
        ("+samplr=weighted", "Did you mean sampler"),
        ("+sed=1", "Did you mean seed"),
        ("sampler=wieghted", "Did you mean sampler=weighted"),
        ("sampler.power=0.5", "Use sampler=weighted"),
        ("batch_sampler=fixed batch_sampler.sampler=wieghted", "batch_sampler.sampler=weighted"),
        ("trainer.max_epoch=1", "Did you mean trainer.max_epochs"),
        ("model.hiden=1", "Did you mean model.hidden"),
        ("seed=abc", "seed=abc"),
        ("sampler=weigted sampler.power=0.5", "Did you mean sampler=weighted"),
        (f"{STREAM} dataset.source.shard=true", "Did you mean dataset.source.shards"),
        ("seed=${nope}", "seed cannot be resolved"),
        ("sampler=subset", "sampler.indices"),
        ("sampler=subset sampler.share=0.5 sampler.indices=[1]", "both choose"),
        ("split.val=1.5", "split.val=1.5"),
        ("split.val=0.6 split.test=0.4", "training split empty"),
        ("split=kfold split.fold=5", "split.fold=5|0 to 4"),
        ("split=group", "split.by"),
        ("dataset=custom", "dataset.source._target_"),
        ("dataset=table", "dataset.path"),
        ("transform.train=[no.such.function]", "Cannot import transform.train"),
        (
            "dataset=custom dataset.source._target_=no.such.Thing",
            "Cannot import dataset.source._target_=no.such.Thing",
        ),
        ("transform.train=no.such.function", "Cannot import transform.train"),
        ("sampler", "key=value"),
    ],
)
def test_faults_are_found_before_any_data_is_read(overrides, words, monkeypatch):
    monkeypatch.setattr("datamod.pipeline.data.source.Source.__init__", None)
    with pytest.raises(ValueError) as caught:
        build(overrides)
    assert isinstance(caught.value, ConfigError) and len(caught.value.faults) == 1
    assert [word for word in words.split("|") if word not in str(caught.value)] == []


def test_all_faults_come_at_once():
    with pytest.raises(ConfigError) as caught:
        build(
            "sampler=weighted loader.shuffle=true loader.timeout=-1 loader.batchsize=3 "
            "collate=pda split.val=lots"
        )
    assert len(caught.value.faults) == 5


def test_python_raises_the_same_errors():
    with pytest.raises(ConfigError) as from_config:
        build("sampler=weighted loader.shuffle=true +loader.num_worker=1")
    with pytest.raises(ConfigError) as from_python:
        DataModule(Apply(9), sampler="weighted", shuffle=True, num_worker=1)
    assert from_python.value.faults == from_config.value.faults
    with pytest.raises(ConfigError, match="IterableDataset"):
        DataModule(Stream(3), shuffle=True)
    with pytest.raises(ConfigError, match=r"sampler\.name"):
        DataModule(Apply(9), sampler={"num_samples": 3})
    with pytest.raises(ConfigError, match=r"dataset\.label=1\.5"):
        DataModule(Apply(9), label=1.5)
    with pytest.raises(ConfigError, match="none of datamod's groups"):
        DataModule.from_config({"data": datamod.compose()})
    with pytest.raises(ConfigError, match=r"(?s)Did you mean sampler.*split\.val=lots"):
        DataModule.from_config({"samplr": "weighted", "split": {"val": "lots"}, "mine": 1})
    with pytest.raises(ConfigError, match="whatever is left"):
        DataModule(Apply(9), split={"train": 0.8, "val": 0.2})
    with pytest.raises(ConfigError, match="'validation'"):
        DataModule({"train": Apply(9), "validation": Apply(2)})
    with pytest.raises(ConfigError, match="train, eval"):
        DataModule(Apply(9), transform=abs)


def make_stream():
    return Stream(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("sampler=weighted sampler.weights=[1,2]", "2 weights|10 classes|1797 rows"),
        (
            "sampler=weighted sampler.weights=[1,1,1,-1,1,1,1,1,1,1]",
            "sampler.weights|entry 3 is -1",
        ),
        ("sampler=weighted sampler.weights=[1,nan,1,1,1,1,1,1,1,1]", "entry 1 is nan"),
        ("sampler=weighted sampler.weights=[0,0,0,0,0,0,0,0,0,0]", "all zero"),
        ("sampler=weighted sampler.weights={11:2}", "names 11"),
        ("sampler=weighted sampler.weights=nope", "sampler.weights=nope is not a field"),
        (
            "sampler=weighted sampler.replacement=false sampler.num_samples=1500",
            "1438 training rows",
        ),
        ("sampler=subset sampler.indices=[1,1797]", "sampler.indices has 1797|0 to 1796"),
        ("sampler=subset sampler.indices=[-1]", "out of range"),
        ("sampler=subset sampler.share=0.0001", "empty"),
        ("sampler=mixture", "ConcatDataset"),
        ("split.val=0.0001", "val split empty"),
        ("split.val=1797", "training split empty"),
        ("split=given", "split.val"),
        ("loader.batch_size=5000 loader.drop_last=true", "epoch empty"),
        ("batch_sampler=per_class batch_sampler.classes=11", "only 10"),
        ("dataset=custom dataset.source._target_=tests.support.Apply", "'rows'"),
        (
            "dataset=custom dataset.source._target_=tests.support.Apply dataset.source.rows=0",
            "no rows",
        ),
        ("dataset=custom dataset.source._target_=builtins.object", "not a dataset"),
        (
            "dataset=custom dataset.source._target_=tests.config.test_rules.make_stream "
            "sampler=random",
            "IterableDataset",
        ),
    ],
)
def test_faults_that_need_the_data(overrides, words):
    module = build(overrides)
    with pytest.raises(ConfigError) as caught:
        module.setup("fit")
    assert [word for word in words.split("|") if word not in str(caught.value)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "sampler=weighted loader.shuffle=false",
        "batch_sampler=fixed loader.shuffle=false loader.drop_last=false",
        f"{STREAM} loader.shuffle=false split.val=0",
        "+loader.batch_size=32",
    ],
)
def test_an_explicit_false_or_a_needless_plus_is_no_fault(overrides):
    assert next(iter(build(overrides).train_dataloader())) is not None


@pytest.mark.slow
def test_worker_settings_are_harmless_without_workers():
    settings = (
        "dataset=custom dataset.source._target_=tests.support.Apply dataset.source.rows=9 "
        "loader.prefetch_factor=2 loader.persistent_workers=true loader.timeout=60 "
        "loader.multiprocessing_context=fork loader.backend=process"
    )
    inline, workers = (
        flat(build(f"{settings} loader.num_workers={n}").train_dataloader()) for n in (0, 2)
    )
    assert inline == workers and len(inline) == 7


def two_parts():
    return Apply(2) + Apply(3)


NEEDS = {
    "split=hash": "split.by=1",
    "dataset=custom": "dataset.source._target_=datamod.datasets.ready.digits.load_digits",
    "dataset=mixture": "dataset.parts={a:digits,b:digits} split.val=5 sampler.num_samples=9 "
    "sampler.shares={a:1,b:2}",
    "split=group": "split.by=1",
    "split=time": "split.by=1",
    "split=given": "split.val=[1,2]",
    "sampler=subset": "sampler.share=0.5",
    "sampler=mixture": "dataset=custom dataset.source._target_=tests.config.test_rules.two_parts",
    "sampler=custom": "sampler.source._target_=tests.support.GlobalShuffle",
    "batch_sampler=grouped": "batch_sampler.by=1",
    "batch_sampler=custom": "batch_sampler.source._target_=torch.utils.data.BatchSampler "
    "batch_sampler.source.batch_size=4 batch_sampler.source.drop_last=false",
    "collate=custom": "collate.source._target_=torch.utils.data.default_collate",
}
FILES = sorted(
    f"{path.parent.name}={path.stem}"
    for path in conf_dir().glob("*/*.yaml")
    if path.parent.name != "sweep"  # these set up Hydra, and have no keys of their own
)


def test_conf_has_a_file_for_each_option():
    assert (
        sorted(
            f"{group}={name}" for group in registry.GROUPS for name in registry.options_of(group)
        )
        == FILES
    )


@pytest.mark.slow
@pytest.mark.parametrize("choice", FILES)
def test_every_option_builds(choice):
    group, name = choice.split("=")
    write = (samples.WRITERS | samples.OTHER_WRITERS).get(name) if group == "dataset" else None
    if choice == "sampler=blocks":
        choice += f" dataset=shards {samples.shards()}"
    module = build(f"{choice} {write() if write else NEEDS.get(choice, '')}")
    for loader in (module.train_dataloader(), module.pipeline.loader("val")):
        assert sum(1 for _ in loader) == len(loader) > 0
    module.teardown()


@pytest.mark.slow
def test_defaults_are_the_same_in_yaml_and_python():
    assert build("").pipeline.settings == DataModule().pipeline.settings
    assert (
        build("loader=workers collate=pad").pipeline.settings
        == DataModule(loader="workers", collate="pad").pipeline.settings
    )
    loader = datamod.compose().loader
    assert (loader.batch_size, loader.shuffle, loader.drop_last) == (None, None, None)


def test_the_inner_sampler_takes_a_name_and_keys():
    module = build(
        "batch_sampler=fixed batch_sampler.sampler=weighted batch_sampler.sampler.num_samples=64"
    )
    assert (
        len(module.train_dataloader()) == 2
        and module.pipeline.settings.batch_sampler.sampler.name == "weighted"
    )


def test_users_classes_get_plain_containers_and_may_share_the_config():
    config = datamod.compose(
        [
            "dataset=custom",
            "dataset.source={_target_:builtins.tuple,_args_:[[{a:[1]},{a:[2]}]]}",
            "split.val=0",
        ]
    )
    config = OmegaConf.create(
        {**config, "wandb": "???", "run": {"number": 5}, "seed": "${run.number}"}
    )
    assert DataModule.from_config(config).train_dataloader().seed == 5
    sample = DataModule.from_config(config).train_dataloader().dataset[0]
    assert type(sample) is dict and type(sample["a"]) is list


@pytest.mark.slow
def test_importing_and_composing_do_not_import_torch():
    run(
        "-c",
        "import sys, datamod; datamod.compose(['sampler=weighted']); assert 'torch' not in "
        "sys.modules",
    )
