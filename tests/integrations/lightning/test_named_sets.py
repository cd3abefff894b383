import json
import socket
from pathlib import Path

import pytest

from datamod import DataModule, DataPipeline
from datamod.errors import ConfigError
from datamod.training.goal import Goal
from tests import runs
from tests.programs.named_sets import expected, labelled, scored
from tests.support import Apply, Stream, environment, flat, run


def numbers(start, stop):
    return Apply(stop - start, start.__add__)


def assert_exact(metrics):
    wanted = expected("val") | expected("test")
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, abs=1e-6)


def test_each_set_has_its_loader_and_its_rows():
    sets = {"web": numbers(10, 13), "code": numbers(13, 18)}
    data = DataModule({"train": numbers(0, 10), "val": sets, "test": [numbers(18, 20)] * 2})
    loaders = data.val_dataloader()
    assert data.sets("val") == list(loaders) == ["web", "code"]
    for name, rows in (("web", [10, 11, 12]), ("code", [13, 14, 15, 16, 17])):
        assert flat(loaders[name]) == data.indices(f"val/{name}").tolist() == rows
    assert flat(data.pipeline.loader("val")) == list(range(10, 18))
    assert type(data.test_dataloader()) is list and data.sets("test") == ["0", "1"]
    assert list(map(flat, data.test_dataloader())) == [[18, 19]] * 2
    assert data.info.sizes == {"train": 10, "val": 8, "test": 4}


def test_streams_can_be_named_sets():
    data = DataModule({"train": Stream(9), "val": {"short": Stream(2), "long": Stream(3)}})
    seen = {name: flat(loader) for name, loader in data.val_dataloader().items()}
    assert seen == {"short": [0, 1], "long": [0, 1, 2]}


def test_a_list_of_samples_is_still_one_dataset():
    data = DataPipeline({"train": [[1, 2]] * 4, "val": [[3, 4], [5, 6]]})
    assert data.sets("val") == [] and len(data.indices("val")) == 2


def test_rows_that_a_given_split_adds_are_evaluated_too():
    parts = {"train": numbers(0, 10), "val": {"a": numbers(10, 12), "b": numbers(12, 14)}}
    data = DataModule(parts, split={"name": "given", "val": [0, 10, 13]})
    assert flat(data.val_dataloader()) == [0, 10, 13]


def test_a_wrong_set_is_named():
    with pytest.raises(ConfigError, match=r"dataset.val_source.web is a .* val/web split is empty"):
        DataPipeline({"train": Apply(4), "val": {"web": Apply(0)}}).loader("val")
    with pytest.raises(ConfigError, match=r"Did you mean val/web\?"):
        DataPipeline({"train": Apply(4), "val": {"web": Apply(2)}}).loader("val/wep")


@pytest.mark.parametrize(
    "batching",
    [
        {"batch_size": 2},
        {"batch_sampler": {"name": "token_budget", "max_tokens": 2, "by": [1] * 20}},
    ],
)
def test_evaluation_has_its_own_batch_size(batching):
    data = DataPipeline(Apply(20), split={"val": 7, "test": 5}, eval_batch_size=5, **batching)
    sizes = {s: list(map(len, data.loader(s))) for s in ("train", "val", "test", "predict")}
    assert sizes == {"train": [2] * 4, "val": [5, 2], "test": [5], "predict": [5] * 4}


def test_an_evaluation_batch_size_needs_batches():
    with pytest.raises(ConfigError, match="eval_batch_size=5 needs batches"):
        DataPipeline(Apply(20), batch_size="none", eval_batch_size=5)


def test_metrics_come_under_the_sets_names_and_over_all_rows():
    assert_exact(scored(1))


def test_a_run_from_config_reports_each_set_and_a_sweep_can_rank_by_it():
    def spec(rows):
        return f"{{_target_:{labelled.__module__}.labelled,rows:{rows}}}"

    metrics = runs.train(
        f"dataset=custom dataset.source={spec(24)} dataset.val_source={{a:{spec(4)},b:{spec(12)}}} "
        f"dataset.test_source=[{spec(5)},{spec(6)}] trainer.max_epochs=1"
    )
    pooled = (metrics["val/a/loss"] + 3 * metrics["val/b/loss"]) / 4
    assert metrics["val/loss"] == pytest.approx(pooled)
    assert {"test/loss", "test/0/loss", "test/1/acc"} <= set(metrics)
    assert Goal.of({"metric": "val/a/acc"}, is_search=True).direction == "maximize"


@pytest.mark.slow
def test_two_ranks_count_each_row_once_although_a_set_has_only_one():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", *place
    run(*torchrun, "-m", "tests.programs.named_sets", env=environment())
    for rank in range(2):
        for metrics in json.loads(Path(f"rank{rank}.json").read_text()):
            assert_exact(metrics)
