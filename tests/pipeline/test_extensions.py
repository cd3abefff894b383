"""What a package gets for the options that it registers. The example is examples/extension."""

import json
import shutil
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import datamod
from datamod import DataModule, DataPipeline, FieldSpec
from datamod.config import registry
from datamod.errors import ConfigError, StateError
from tests import runs
from tests.support import ROOT, assert_same, environment, run

EXAMPLE = ROOT / "examples/extension"
FASTA = {"name": "fasta", "path": "genes.fa"}
ONE_EACH = {"name": "one_each", "by": "family"}


def write_fasta(path="genes.fa", rows=60, letters=("AC", "GT")):
    """The class shows in the letters. Row 3 has no label."""
    rng, lines = np.random.default_rng(0), []
    for row in range(rows):
        label = "" if row == 3 else f" label={'ab'[row % 2]}"
        sequence = "".join(rng.choice(list(letters[row % 2]), 20 + row % 7))
        lines += [f">s{row}{label} family=f{row // 3}", sequence[:10], sequence[10:]]
    Path(path).write_text("\n".join(lines))


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    """The example, laid out as pip would, with a registry that is forgotten afterwards."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    site = tmp_path / "site"
    shutil.copytree(EXAMPLE / "datamod_fasta", site / "datamod_fasta")
    (info := site / "datamod_fasta-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0")
    ((group, entries),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {module}" for name, module in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(registry, "_added", {group: {} for group in registry.GROUPS})
    registry._load_installed.cache_clear()
    write_fasta()
    yield site
    for name in [name for name in sys.modules if name.startswith("datamod_fasta")]:
        del sys.modules[name]


def test_the_example_has_under_100_lines():
    files = [EXAMPLE / "pyproject.toml", *EXAMPLE.rglob("*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) < 100


def test_its_keys_are_checked_together():
    with pytest.raises(ConfigError) as caught:
        DataPipeline({"name": "fasta", "max_length": "long", "max_len": 3}, sampler="one_each")
    for words in (
        "a whole number",
        "Did you mean dataset.max_length?",
        "dataset.path",
        "sampler.by",
    ):
        assert words in str(caught.value)


def test_it_is_split_by_its_columns_and_sampled_within_the_split():
    data = DataPipeline(FASTA, split={"name": "group", "by": "family"}, sampler=ONE_EACH)
    train, val = data.indices("train"), data.indices("val")
    assert sorted([*train, *val]) == [row for row in range(60) if row != 3]
    assert not set(train // 3) & set(val // 3)
    drawn = train[list(data.loader("train").sampler)]
    assert sorted(drawn // 3) == sorted(set(train // 3))
    assert "a resume is a seek" in data.loader("train").explain()
    info = data.info
    assert (info.kind, info.vocab_size, info.classes) == ("text", 6, ["a", "b"])
    assert info.shapes == {"tokens": (None,), "label": ()}


def test_it_resumes_and_refuses_other_data():
    def make():
        return DataPipeline(FASTA, sampler=ONE_EACH, batch_size=4)

    batches = iter((first := make()).loader("train"))
    next(batches)
    state = json.loads(json.dumps(first.state_dict()))
    (second := make()).load_state_dict(state)
    assert_same(list(second.loader("train")), list(batches))
    write_fasta(letters=("AT", "GC"))
    (third := make()).load_state_dict(state)
    with pytest.raises(StateError, match="trained on other data"):
        third.loader("train")


@pytest.mark.slow
def test_it_trains_and_predicts_new_files_with_what_it_fitted():
    assert runs.train("dataset=fasta dataset.path=genes.fa trainer.max_epochs=3")["val/acc"] == 1
    write_fasta("new.fa", 4, ("GT", "GT"))  # fitted anew, G and T would get the ids of A and C
    assert [row["prediction"] for row in runs.predictions("dataset.path=new.fa")] == ["b"] * 4


def test_inspect_finds_its_copies():
    assert not DataModule(FASTA).inspect().findings
    Path("genes.fa").write_text("\n".join([Path("genes.fa").read_text()] * 2))
    assert "identical_samples" in str(DataModule(FASTA).inspect().to_dict()["findings"])


@pytest.mark.slow
def test_the_commands_find_it_by_its_entry_point(installed):
    env = environment(PYTHONPATH=f"{ROOT}:{installed}")
    chosen = "dataset=fasta dataset.path=genes.fa sampler=one_each sampler.by=family".split()
    output = run(ROOT / "train.py", *chosen, "dataset.cache=true", "trainer.max_epochs=1", env=env)
    assert "2 classes" in output and "fasta" in run("-m", "datamod", "cache", env=env)
    check = f"import sys, datamod; datamod.compose({chosen}); assert 'torch' not in sys.modules"
    run("-c", check, env=env)


@dataclass
class ClipOptions(datamod.DatasetOptions):
    gain: float = 1
    text: str = "a key that built-in datasets have too"


class Clips(datamod.DatasetReader):
    """Its samples are made one at a time, and vary in length."""

    reads = 0

    def __init__(self, options, context):
        self.files, self.size, self.options = [options.path], 70, options
        self.labels = context.labels(np.arange(70) % 2)

    def dataset(self, fitted):
        return self

    def fields(self, fitted):
        return {
            "audio": FieldSpec("input", "audio", (None, 2), pad=-1),
            "label": FieldSpec("target"),
        }

    def __len__(self):
        return 70

    def __getitem__(self, row):
        Clips.reads += 1
        audio = torch.full((row % 5 + 1, 2), row * float(self.options.gain))
        return {"audio": audio, "label": self.labels.values[row]}


def clips(reader=Clips, **keys):
    datamod.register("dataset", "clips", ClipOptions, reader)
    return DataPipeline({"name": "clips", "path": "genes.fa", **keys}, batch_size=3)


def test_a_declared_axis_is_padded_with_the_declared_value():
    audio = next(iter(clips().loader("predict")))["audio"]
    assert audio[:, :, 0].tolist() == [[0, -1, -1], [1, 1, -1], [2, 2, 2]]


def test_samples_are_cached_until_a_file_a_key_or_the_version_changes(monkeypatch):
    def reads(**keys):
        monkeypatch.setattr(Clips, "reads", 0)
        batches, count = list(clips(cache=True, **keys).loader("predict")), Clips.reads
        assert_same(batches, list(clips(**keys).loader("predict")))
        return count

    assert [reads(), reads(), reads(gain=2), reads()] == [70, 0, 70, 0]
    write_fasta(rows=4)
    assert reads() == 70
    monkeypatch.setattr(Clips, "version", 2)
    assert [reads(), reads()] == [70, 0]


def test_a_checkpoint_leaves_its_keys_alone():
    (later := clips(text="mine")).load_state_dict(clips(text="mine").state_dict())
    assert later.factory().data.reader.options.text == "mine"


@pytest.mark.parametrize(
    ("members", "keys", "words"),
    [
        ({"__len__": lambda self: 71}, {}, "size=70, but gives 71 samples"),
        ({"fit": lambda self, train: {"mean": np.zeros(2)}}, {}, "only JSON values"),
        ({"__init__": lambda self, options, context: None}, {}, "has no size"),
        ({"fields": lambda self, fitted: {}}, {}, "declares no field with the role input"),
        ({"fields": lambda self, f: {"sound": FieldSpec("input")}}, {}, "Did you mean|Choose from"),
        (
            {"fields": lambda self, f: {"audio": FieldSpec("input")}},
            {"cache": True},
            "rows 0 to 63",
        ),
    ],
)
def test_a_reader_that_breaks_the_contract_is_told_how(members, keys, words):
    with pytest.raises(ConfigError, match=words):
        _ = clips(type("Broken", (Clips,), members), **keys).info


def test_a_reader_may_give_streams():
    class Lines(IterableDataset):
        def __iter__(self):
            return ({"x": row} for row in range(5))

    class Streamed(Clips):
        def __init__(self, options, context):
            self.files, self.size = [options.path], None

        def dataset(self, fitted):
            return {"train": Lines(), "val": Lines()}

        def fields(self, fitted):
            return {"x": FieldSpec("input")}

    next(iter((first := clips(Streamed)).loader("train")))
    (second := clips(Streamed)).load_state_dict(first.state_dict())
    assert [batch["x"].tolist() for batch in second.loader("train")] == [[3, 4]]
    assert second.has("val") and second.info.input == "x"


@dataclass
class NoKeys(datamod.Options):
    pass


def test_a_registered_split_leaves_the_rest_to_training_and_cannot_leak():
    datamod.register("split", "ends", NoKeys, lambda _, rows: {"val": rows.numbers[-2:]})
    data = DataPipeline(FASTA, split="ends")
    assert data.indices("val").tolist() == [58, 59] and len(data.indices("train")) == 57
    datamod.register("split", "ends", NoKeys, lambda _, rows: {"train": [0, 1], "val": [1]})
    with pytest.raises(ConfigError, match="share 1 rows"):
        DataPipeline(FASTA, split="ends").indices("val")


def test_a_registered_batch_sampler_collate_and_transform():
    @dataclass
    class Pairs(datamod.BatchingOptions):
        pass

    @dataclass
    class Scale(datamod.TransformOptions):
        factor: int = 2

    def by_length(options, rows):
        return datamod.batch_samplers.BucketBatchSampler(rows.sampler, rows.lengths(), 2)

    def scale(options, training):
        return [lambda sample: sample | {"label": options.factor}] if training else []

    datamod.register("batch_sampler", "pairs", Pairs, by_length)
    datamod.register("collate", "plain", NoKeys, lambda options, samples: list)
    datamod.register("transform", "scale", Scale, scale)
    data = DataPipeline(FASTA, batch_sampler="pairs", collate="plain", transform="scale")
    batches = list(data.loader("train"))
    assert {type(batch) for batch in batches} == {list} and max(map(len, batches)) == 2
    assert {sample["label"] for batch in batches for sample in batch} == {2}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("sampler", "weighted", NoKeys), "is taken by"),
        (("samplers", "mine", NoKeys), "Did you mean sampler"),
        (("sampler", "a/b", NoKeys), "cannot name an option"),
        (("dataset", "mine", NoKeys), "extends datamod.DatasetOptions"),
        (("sampler", "mine", type("Plain", (NoKeys,), {})), "must be a dataclass"),
    ],
)
def test_a_wrong_registration_is_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        datamod.register(*arguments, "never:imported")


def test_a_broken_package_stops_only_what_needs_it(installed, caplog):
    (installed / "datamod_fasta/__init__.py").write_text("import absent_library")
    assert DataPipeline(list(range(9))).has("val") and "absent_library" in caplog.text
    datamod.register("sampler", "mine", NoKeys, "absent_library:build")
    with pytest.raises(ConfigError, match="sampler=mine is built by absent_library:build"):
        DataPipeline(list(range(9)), sampler="mine").loader("train")


def test_a_registered_option_does_not_change_what_a_mapping_means():
    assert DataPipeline(FASTA, sampler={"by": "family"}).settings.sampler.name == "weighted"


def test_every_built_in_option_has_its_builder():
    for group in ("dataset", "split", "sampler", "batch_sampler", "collate", "transform"):
        for name in set(registry.built_in_options(group)) - {"none"}:
            assert callable(registry.builder_of(group, name))
