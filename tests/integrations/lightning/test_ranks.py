"""Strategies other than plain DDP, and ranks whose data ends at different steps."""

import logging
import os
import threading
from itertools import chain, islice
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import IterableDataset

import datamod
from datamod import DataModule, DataPipeline
from datamod.errors import ConfigError, StateError
from datamod.sources import ArrayDataset
from datamod.training.supervised import Supervised
from tests.fitting import Recorder, trainer
from tests.ranks import on_ranks
from tests.support import Apply, noisy

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


def module(rows=17, val=9, function=noisy, **arguments):
    split = {"name": "given", "val": range(rows - val, rows)} if val else 0
    batching = {} if "batch_sampler" in arguments else {"batch_size": 4}
    return DataModule(Apply(rows, function), split=split, num_classes=0, **batching | arguments)


def rows_of(batches):
    return [int(sample[0]) for batch in batches for sample in batch]


def fit(model, data, strategy="ddp", **arguments):
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    (fitter := trainer(devices=devices, strategy=strategy, **{"max_epochs": 1} | arguments)).fit(
        model, data
    )
    return fitter


class Mindful(Recorder):
    """Leaves fillers out, as the docs say."""

    def validation_step(self, batch, index):
        is_filler = self.trainer.datamodule.is_filler(index)
        self.validated += [] if is_filler else batch[:, 0].long().tolist()
        size = 0 if is_filler else len(batch)
        self.log("val", batch[:, 0].mean(), sync_dist=True, batch_size=size)


class Meshed(Mindful):
    def configure_model(self):
        pass

    def validation_step(self, batch, index):
        torch.distributed.all_reduce(torch.zeros(1))  # as a sharded model does in every step
        super().validation_step(batch, index)


def tensor_parallel():
    fit(model := Meshed(), module(), ModelParallelStrategy(1, 2))
    return model.trained, model.validated


def test_tensor_parallel_peers_get_the_same_batches_and_draws():
    first, second = on_ranks(2, tensor_parallel)
    assert first == second
    (trained, validated), warned = first
    assert sorted(rows_of(trained)) == list(range(8)) and validated == list(range(8, 17))
    assert not warned


def one_rank():
    fit(model := Recorder(), module(sampler="sequential"))
    budget = {"name": "token_budget", "max_tokens": 3, "by": np.ones(17, int)}
    fit(budgeted := Recorder(), module(batch_sampler=budget))
    return rows_of(model.trained), rows_of(budgeted.trained)


def test_ddp_on_one_device_keeps_the_sampler():
    [((in_order, budgeted), _)] = on_ranks(1, one_rank)
    assert in_order == sorted(budgeted) == list(range(8))


def unsharded():
    fit(model := Recorder(), module(), use_distributed_sampler=False)
    return sorted(rows_of(model.trained))


def test_use_distributed_sampler_false_gives_each_rank_every_row_and_says_so():
    for rows, warned in on_ranks(2, unsharded):
        assert rows == list(range(8)) and "every rank reads all rows" in warned[0]


def bad_if_odd(row):
    return None if row > 7 and row % 2 else noisy(row)


class OwnShare(IterableDataset):
    """Shards itself unevenly: each rank has as many rows as `counts` says."""

    def __init__(self, *counts):
        self.counts = counts

    def __iter__(self):
        rank = int(os.environ["RANK"])
        return map(noisy, range(100 * rank, 100 * rank + self.counts[rank]))


class SizedShare(OwnShare):
    def __len__(self):
        return self.counts[int(os.environ["RANK"])]


def streams(train, val):
    return DataModule({"train": train, "val": val}, shard=False, batch_size=2)


UNEVEN = {
    "a step fewer": (module, range(8, 17)),
    "no batch": (lambda: module(9, 1), [8]),
    "all skipped": (lambda: module(function=bad_if_odd, on_error="skip"), range(8, 17, 2)),
    "streams": (lambda: streams(OwnShare(2, 2), OwnShare(5, 1)), [0, 1, 2, 3, 4, 100]),
    "sized streams": (lambda: streams(OwnShare(2, 2), SizedShare(1, 4)), [0, 100, 101, 102, 103]),
}


def validate_unevenly(is_sharded, name):
    model = Meshed() if is_sharded else Mindful()
    strategy = ModelParallelStrategy(2, 1) if is_sharded else "ddp"
    fitter = fit(model, UNEVEN[name][0](), strategy, max_epochs=2)
    return model.validated, float(fitter.callback_metrics["val"])


@pytest.mark.parametrize(
    ("is_sharded", "name"), [*((True, name) for name in UNEVEN), (False, "all skipped")]
)
def test_uneven_validation_ends_and_counts_each_row_once(is_sharded, name):
    results, rows = on_ranks(2, validate_unevenly, is_sharded, name), list(UNEVEN[name][1])
    assert sorted(row for (seen, _), _ in results for row in seen) == sorted(rows * 2)
    for (_, mean), warned in results:
        assert mean == pytest.approx(np.mean(rows)) and not warned


class Heedless(Recorder):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.log("sum", batch[:, 0].sum(), sync_dist=True, reduce_fx="sum")
        self.mean.update(batch[:, 0].float())
        self.log("mean", self.mean)


def heedless(name):
    data = module(equal_steps=True) if name == "a step fewer" else UNEVEN[name][0]()
    metrics = fit(Heedless(), data, max_epochs=2).callback_metrics
    return [float(metrics[key]) for key in ("val", "mean", "sum")]


@pytest.mark.parametrize("name", ["a step fewer", "all skipped"])
def test_a_module_that_never_asks_about_fillers_logs_the_right_metrics(name):
    (metrics, first), (_, second) = on_ranks(2, heedless, name)
    rows = UNEVEN[name][1]
    assert metrics == pytest.approx([np.mean(rows), np.mean(rows), sum(rows)])
    assert not first and "is_filler" in second[0]


def validate_a_bare_loader():
    loader = datamod.DataLoader(Apply(5, noisy), 2, rank=int(os.environ["RANK"]), world_size=2)
    return trainer(devices=2, strategy="ddp").validate(Recorder(), loader, verbose=False)


def test_a_bare_loaders_uneven_ranks_log_the_right_mean():
    assert on_ranks(2, validate_a_bare_loader) == [([{"val": pytest.approx(2)}], [])] * 2


class FullyShardedTask(Supervised):
    def configure_model(self):
        if self.trainer.world_size > 1:
            torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])


def reported_metrics(classes):
    inputs = np.random.default_rng(0).random((17, 3), np.float32)
    labels = np.arange(17) % classes if classes else inputs[:, 0]
    data = DataModule(ArrayDataset(inputs, labels), split=9, batch_size=4)
    torch.manual_seed(0)
    quantities = None if classes else torch.from_numpy(labels)
    task = FullyShardedTask(torch.nn.Linear(3, classes or 1), data.info, 0, quantities)
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    fitter = fit(task, data, ModelParallelStrategy(2, 1) if ranks > 1 else "auto")
    return {name: float(v) for name, v in fitter.callback_metrics.items() if "val/" in name}


@pytest.mark.parametrize("classes", [0, 2])
def test_a_fully_sharded_model_reports_the_metrics_of_one_device(classes):
    [(alone, _)] = on_ranks(1, reported_metrics, classes)
    assert len(alone) == 3
    for metrics, warned in on_ranks(2, reported_metrics, classes):
        assert metrics == pytest.approx(alone, rel=1e-5) and not warned


class LooksAlone(lightning.Callback):
    def on_train_batch_end(self, fitter, *_):
        if fitter.is_global_zero:
            next(iter(fitter.train_dataloader))
        if fitter.global_step == 3:
            fitter.save_checkpoint("third.ckpt")


def train_unevenly(kind):
    logging.getLogger("datamod").addHandler(logging.FileHandler(f"{os.environ['RANK']}.log"))
    model, resumed = Recorder(), Recorder()
    fit(model, streams(kind(9, 4), OwnShare(2, 2)), max_epochs=3, callbacks=[LooksAlone()])
    trainer(devices=2, strategy="ddp", max_epochs=3).fit(
        resumed, streams(kind(9, 4), OwnShare(2, 2)), ckpt_path="third.ckpt"
    )
    return rows_of(model.trained), model.validations, rows_of(resumed.trained)


@pytest.mark.parametrize("kind", [OwnShare, SizedShare])
def test_streams_of_uneven_length_end_the_epoch_together_and_say_what_is_left(kind):
    for first, (result, _) in zip((0, 100), on_ranks(2, train_unevenly, kind)):
        whole = list(range(first, first + 4)) * 3
        assert result == (whole, 3, whole[6:])
    assert "Rank 0 leaves out 3 batches" in Path("0.log").read_text()
    assert not Path("1.log").read_text()


def plain_loop():
    torch.distributed.init_process_group("gloo")
    loader = datamod.DataLoader(
        np.arange(5), 2, rank=int(os.environ["RANK"]), world_size=2, equal_steps=True
    )
    steps = [(batch.tolist(), loader.is_filler(step)) for step, batch in enumerate(loader)]
    return len(loader), steps


def test_a_bare_loader_takes_equal_steps_on_request():
    assert [result for result, _ in on_ranks(2, plain_loop)] == [
        (2, [([0, 2], False), ([4], False)]),
        (2, [([1, 3], False), ([1, 3], True)]),
    ]


def predict_sharded():
    with pytest.raises(ConfigError, match="one device"):
        trainer(devices=2, strategy=ModelParallelStrategy(2, 1)).predict(Meshed(), module())


def test_a_sharded_model_is_not_left_to_hang_in_uneven_prediction():
    assert on_ranks(2, predict_sharded) == [(None, [])] * 2


def test_drop_last_that_leaves_the_ranks_no_step_is_refused():
    data = DataPipeline(np.arange(10), split=0, batch_size=6, drop_last=True)
    assert len(data.loader("train")) == 1
    with pytest.raises(ConfigError, match="batch_size=6 on each of 2 ranks"):
        data.loader("train", rank=0, world_size=2)


class CountsItsPasses(OwnShare):
    """Each rank's order follows from its number of passes, as WebDataset's does."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        rows = list(super().__iter__())
        return (rows[at] for at in np.random.default_rng(self.passes).permutation(len(rows)))


def resume_own_shares():
    def run(**arguments):
        fitter = trainer(devices=2, strategy="ddp", max_epochs=3, **saving)
        fitter.fit(model := Recorder(), streams(CountsItsPasses(8, 8), OwnShare(2, 2)), **arguments)
        return model.trained

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=6, save_top_k=-1)
    saving = {"callbacks": [saver], "enable_checkpointing": True}
    return run()[6:], run(ckpt_path="step=6.ckpt")


def test_each_rank_resumes_a_stream_that_shards_itself_from_its_own_state():
    for (rest, resumed), warned in on_ranks(2, resume_own_shares):
        assert resumed == rest and len(rest) == 6 and not warned


class KeepsItsPlace(OwnShare):
    def state_dict(self):
        return {"place": 0}

    def load_state_dict(self, state):
        pass


class SavesInAnEmergency(lightning.Callback):
    def on_train_batch_end(self, fitter, *_):
        try:
            raise ZeroDivisionError
        except ZeroDivisionError:
            fitter.save_checkpoint(f"{fitter.global_step}.ckpt")


def resume_after_an_emergency(kind):
    def data():
        return DataModule({"train": kind(8, 8)}, shard=False, batch_size=2)

    fit(model := Recorder(), data(), max_epochs=2, callbacks=[SavesInAnEmergency()])
    (resumed := data()).load_state_dict(torch.load("6.ckpt")["DataModule"])
    try:
        return rows_of(resumed.train_dataloader()) == rows_of(model.trained[6:])
    except StateError as error:
        return str(error)


def test_a_checkpoint_without_the_other_ranks_places_resumes_exactly_or_is_refused():
    assert on_ranks(2, resume_after_an_emergency, OwnShare) == [(True, [])] * 2
    (first, _), _ = on_ranks(2, resume_after_an_emergency, CountsItsPasses)
    assert "after an exception or a signal" in first
    _, (second, _) = on_ranks(2, resume_after_an_emergency, KeepsItsPlace)
    assert "rank 0's KeepsItsPlace only" in second


class OwnSampler:
    """Shards itself unevenly, in an order that follows from its number of passes."""

    num_replicas, passes = 2, 0

    def __init__(self):
        self.rank = int(os.environ["RANK"])

    def __len__(self):
        return (6, 9)[self.rank]

    def __iter__(self):
        self.passes += 1
        order = np.random.default_rng(self.passes).permutation(15).tolist()
        return iter((order[:6], order[6:])[self.rank])


class SumsItsRows(Apply):
    """What it gives depends on the rows that this rank has read."""

    total = 0

    def __getitem__(self, row):
        self.total += row
        return np.array([row, 0, 0, self.total % 7 / 7])

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


OWN_STATE = {
    "sampler": lambda: module(15, 0, sampler=OwnSampler(), batch_size=2),
    "dataset": lambda: DataModule(SumsItsRows(12), split=0, num_classes=0, batch_size=2),
}


def resume_each_ranks_state(name):
    def run(**arguments):
        fitter = trainer(devices=2, strategy="ddp", max_epochs=2, **saving)
        fitter.fit(model := Recorder(), OWN_STATE[name](), **arguments)
        return model.trained

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    saving = {"callbacks": [saver], "enable_checkpointing": True}
    whole, saving = run(), {}
    return whole, [run(ckpt_path=f"step={step}.ckpt") for step in (1, 4)]


@pytest.mark.parametrize("name", OWN_STATE)
def test_each_rank_resumes_its_own(name):
    for (whole, resumed), warned in on_ranks(2, resume_each_ranks_state, name):
        assert resumed == [whole[1:], whole[4:]] and len(whole) == 6 and not warned


def resume_from_the_first_ranks_state(name):
    torch.distributed.init_process_group("gloo")
    place = {"rank": int(os.environ["RANK"]), "world_size": 2}
    stopped, resumed = (OWN_STATE[name]().pipeline.loader("train", **place) for _ in "ab")
    next(iter(stopped))
    torch.distributed.broadcast_object_list(states := [stopped.state_dict()])
    resumed.load_state_dict(states[0])
    return len(list(resumed)) == len(resumed) - 1


@pytest.mark.parametrize(("name", "word"), [("sampler", "unchecked"), ("dataset", "another rank")])
def test_a_rank_that_gets_only_the_first_ranks_state_is_warned(name, word):
    first, (goes_on, [warning]) = on_ranks(2, resume_from_the_first_ranks_state, name)
    assert first == (True, []) and goes_on and word in warning


class NumbersItsEpochs(OwnShare):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (10 * self.epoch + int(sample[0]) for sample in super().__iter__())


def resume_after_the_last_common_step():
    torch.distributed.init_process_group("gloo")
    stopped, resumed = (
        datamod.DataLoader(NumbersItsEpochs(5, 2), None, seed=0, equal_steps=True) for _ in "ab"
    )
    list(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    with torch.inference_mode():  # as Lightning evaluates on GPUs
        return list(resumed), list(resumed)


def test_uneven_ranks_begin_the_same_epoch_after_a_resume():
    assert [epochs for epochs, _ in on_ranks(2, resume_after_the_last_common_step)] == [
        ([10, 11], [20, 21]),
        ([110, 111], [120, 121]),
    ]


class Counter(Recorder):
    def validation_step(self, batch, index):
        self.validated.append(index)


def with_a_lock(samples):
    return samples, threading.Lock()


def validate_streams_under_ddp():
    parts = {"train": OwnShare(2, 2), "val": OwnShare(2, 4)}
    uncopyable = DataModule(parts, shard=False, batch_size=2, collate=with_a_lock)
    trainer(devices=2, strategy="ddp").validate(first := Counter(), uncopyable, verbose=False)
    with pytest.raises(ConfigError, match="each of 2 ranks"):
        fit(Recorder(), streams(OwnShare(2, 2), SizedShare(3, 0)))
    allowed = streams(OwnShare(2, 2), SizedShare(3, 0))
    allowed.allow_zero_length_dataloader_with_multiple_devices = True
    trainer(devices=2, strategy="ddp").validate(second := Counter(), allowed, verbose=False)
    return first.validated, second.validated


def test_ddp_copies_no_batch_and_treats_an_empty_share_alike_on_all_ranks():
    results = [result for result, _ in on_ranks(2, validate_streams_under_ddp)]
    assert results == [([0], [0, 1]), ([0, 1], [])]


def two_epochs(size, checkpoint=None):
    saver = ModelCheckpoint(".", f"{size}-{{step}}", every_n_train_steps=1, save_top_k=-1)
    saving = {"callbacks": [saver], "enable_checkpointing": True}
    devices = int(os.environ["WORLD_SIZE"])
    trainer(devices=devices, strategy="ddp", max_epochs=2, **saving).fit(
        model := Recorder(), module(42, 6, batch_size=size), ckpt_path=checkpoint
    )
    return [rows_of([batch]) for batch in model.trained], model.validations


def test_two_ranks_of_six_go_on_as_three_ranks_of_four():
    def steps(results):
        return [sorted(chain(*step)) for step in zip(*(batches for (batches, _), _ in results))]

    before, after = on_ranks(2, two_epochs, 6), on_ranks(3, two_epochs, 4, "6-step=1.ckpt")
    assert steps(after) == steps(before)[1:] and len(steps(after)) == 5
    assert all(validations == 2 and not warned for (_, validations), warned in after)


def too_few_to_validate():
    with pytest.raises(ConfigError, match="each of 2 ranks"):
        fit(Recorder(), module(9, 1))


def test_a_rank_without_a_validation_batch_is_refused_on_every_rank():
    assert on_ranks(2, too_few_to_validate) == [(None, [])] * 2
