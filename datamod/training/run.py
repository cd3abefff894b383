"""One training run: builds the data and the model, fits, and saves the results."""

import json
import logging
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from omegaconf import DictConfig, OmegaConf

from datamod.aliases import Config, State
from datamod.compat.lightning import load_no_checkpoint
from datamod.config.parse import to_plain, with_defaults
from datamod.config.urls import is_url
from datamod.datasets.engines.ranks import meet_ranks
from datamod.datasets.remote.mirror import local_path
from datamod.indices import RowSet
from datamod.integrations.lightning.datamodule import DataModule
from datamod.randomness.seeding import derive, seed_globals
from datamod.system.atomic_write import write_atomically
from datamod.system.cpus import cpus_per_rank
from datamod.training.checkpoints.best import FollowMetric
from datamod.training.checkpoints.between_steps import waiting_for_spawned_ranks
from datamod.training.checkpoints.restarts import checkpoint_to_resume
from datamod.training.checkpoints.resuming import (
    RunRecord,
    check_checkpoint,
    keep_earlier_checkpoint,
    run_record,
)
from datamod.training.checkpoints.warm_start import WarmStart, freeze
from datamod.training.metrics import merged_results, metrics_json
from datamod.training.networks import factory_sizes
from datamod.training.step_keeping import KeepSteps
from datamod.training.tasks.base import attach_optimizer
from datamod.training.tasks.building import build_model, choose_loss
from datamod.training.trainers import as_config_errors, build_trainer, quiet_lightning

log = logging.getLogger("datamod")
_MOST_LISTED = 1 << 20  # above this many rows, a split computed from the config is not saved


def fit(
    config: DictConfig | Config, folder: Path, jobs: int = 1, swept: Sequence[str] = ()
) -> dict[str, float | None]:
    """Trains as `config` says, and returns the metrics that it writes to metrics.json.

    Args:
        config: the whole config of the run.
        folder: where the run's files are written.
        jobs: the number of runs that share this machine's CPUs.
        swept: the optimizer keys that a sweep varies. A model with its own optimizer refuses them.
    """
    plain = with_defaults(to_plain(config))
    checkpoint = checkpoint_to_resume(plain, folder)
    # Lightning would log the URL's secret.
    if checkpoint and is_url(checkpoint) and "$" in checkpoint:
        checkpoint = str(local_path("ckpt_path", checkpoint))
    plain["ckpt_path"] = checkpoint
    saved, record = check_checkpoint(plain), RunRecord()
    # A resume may still be refused, and the folder's files must then stay unchanged.
    in_place = checkpoint is not None and (folder / "config.yaml").exists()
    once_accepted = LambdaCallback(on_train_start=partial(_record_config, plain, folder))
    steps_kept = KeepSteps(plain, folder)
    with quiet_lightning():
        trainer, follower = build_trainer(plain, folder, record, steps_kept, once_accepted)
        if trainer.world_size > 1:
            meet_ranks()  # ranks read the data before Lightning connects them
        if jobs > 1:
            _share_cpus(jobs * trainer.num_devices)
        data = DataModule.from_config(plain)
        if state := (saved or {}).get(DataModule.__name__):
            data.pipeline.load_fitted(state)  # the model must be built for the checkpoint's classes
            read = data.pipeline.factory().data
            if read.record and not read.is_corrected:  # report changed data before a model mismatch
                read.record.require_training_data()
        is_warm = plain["init_from"] is not None and checkpoint is None  # a resume has its weights
        start = WarmStart(plain, data) if is_warm else None
        model, sizes = _sized_model(plain, data, saved)
        new_head = start.load_into(model, sizes) if start else set()
        if plain["freeze"]:
            freeze(model, plain["freeze"], new_head)
        choose_loss(model, plain, data)
        goal = follower.goal if follower else None
        record.keep(sizes, data.info, attach_optimizer(model, plain, goal, swept))
        _describe(data)
        if checkpoint is None:
            keep_earlier_checkpoint(folder)
            if any(Path(trainer.default_root_dir).glob("hpc_ckpt_*")):  # left by a finished run
                load_no_checkpoint(trainer)
        if not in_place:
            _record_setup(plain, data, folder)
        with as_config_errors(plain), waiting_for_spawned_ranks(trainer):
            trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
        if in_place:
            _record_setup(plain, data, folder)
        metrics, steps = _final_metrics(trainer, model, data, plain, follower)
    content = metrics_json(metrics)
    rank_zero_only(write_atomically)(folder / "metrics.json", content)
    _log_results(metrics, steps, folder)
    if trainer.world_size > 1:
        # Gloo's threads need the GIL to free their last tensors, and abort an exiting Python.
        time.sleep(0.1)
    return dict(json.loads(content))


def _sized_model(
    config: Config, data: DataModule, saved: State | None
) -> tuple[LightningModule, dict[str, int]]:
    """Returns the model, and the size arguments that its factory accepted."""

    def build(sizes: dict[str, int]) -> tuple[LightningModule, dict[str, int]]:
        seed_globals(derive(config["seed"], "weights"))
        return build_model(sizes | config["model"], data, config["lr"]), sizes

    if saved is not None:
        return build(run_record(saved)["sizes"])
    sizes = factory_sizes(config["model"], data.info)
    try:
        return build(sizes)
    except (TypeError, ValueError) as error:
        # A function with `**kwargs` does not say what it takes, so only its error can tell.
        if not any(name in str(error) for name in sizes):
            raise
    return build({})


def _final_metrics(
    trainer: Trainer,
    model: LightningModule,
    data: DataModule,
    config: Config,
    follower: FollowMetric | None,
) -> tuple[dict[str, float], int]:
    """Returns the metrics of the final weights, and the number of steps.

    With early stopping the metrics are those of the best weights.
    """
    metrics: dict[str, Any] = dict(trainer.callback_metrics)
    steps = int(metrics.get("_steps", trainer.global_step))
    was_spawned = steps != trainer.global_step  # under ddp_spawn, this trainer took no step
    if was_spawned and "logger" not in config["trainer"]:
        trainer.loggers = []  # newly spawned ranks would erase the log of the training
    load_no_checkpoint(trainer)
    if data.info.sizes["val"] != 0 and not metrics.get("_validated"):
        metrics |= _evaluate(trainer.validate, model, "validation_step", data)
        if follower:
            follower.offer_last(trainer, metrics, steps)
    if best := follower.switch_to_best(trainer, steps) if follower else None:
        warnings.filterwarnings("ignore", "`trainer.ckpt_path =")
        metrics |= _evaluate(trainer.validate, model, "validation_step", data, best)
    if data.info.sizes["test"] != 0:
        metrics |= _evaluate(trainer.test, model, "test_step", data, best)
    if follower:
        follower.report(trainer)
    return {name: float(v) for name, v in metrics.items() if not name.startswith("_")}, steps


def _share_cpus(processes: int) -> None:
    """Divides the CPUs among `processes`, for `num_workers=auto` and torch's threads.

    The ranks that this process starts inherit the setting.
    """
    os.environ["LOCAL_WORLD_SIZE"] = str(processes)
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(cpus_per_rank())
        torch.set_num_threads(cpus_per_rank())


def _evaluate(
    run: Callable[..., list[Mapping[str, float]]],
    model: LightningModule,
    step: str,
    data: DataModule,
    checkpoint: str | None = None,
) -> dict[str, float]:
    if not has_step(model, step):
        return {}
    return merged_results(run(model, data, ckpt_path=checkpoint, verbose=False, weights_only=True))


def has_step(model: LightningModule, step: str) -> bool:
    """Returns whether the model's class overrides LightningModule's method named `step`."""
    return getattr(type(model), step) is not getattr(LightningModule, step)


def _record_config(
    config: Config, folder: Path, trainer: Trainer | None = None, *_: object
) -> None:
    if trainer is None or trainer.is_global_zero:
        write_atomically(folder / "config.yaml", OmegaConf.to_yaml(config).encode())


@rank_zero_only
def _record_setup(config: Config, data: DataModule, folder: Path) -> None:
    _record_config(config, folder)
    read = data.pipeline.factory().data
    is_computed = isinstance(read.rows.get("train"), RowSet) and read.size > _MOST_LISTED
    if not (read.is_stream or is_computed):
        data.save_split(folder / "split.npz")


@rank_zero_only
def _describe(data: DataModule) -> None:
    info = data.info
    sizes = ", ".join(f"{size:,} {part}" for part, size in info.sizes.items() if size)
    classes = f"{info.num_classes} classes" if info.classes else "no classes"
    shape = f" {info.input_shape}" if info.input_shape else ""
    fields = f"input {info.input!r}{shape}; label {info.label!r}, {classes}"
    log.info("data:    %s; %s", sizes or "a stream", fields)
    for line in data.pipeline.factory().data.columns_in_words():
        log.info("%s", line)
    for line in data.train_dataloader().explain().splitlines():
        log.info("%s", line)


@rank_zero_only
def _log_results(metrics: dict[str, float], steps: int, folder: Path) -> None:
    shown = ", ".join(
        f"{name} {value:.4f}" for name, value in metrics.items() if name != "train/loss"
    )
    log.info("result:  %s after %d steps", shown or "no metrics", steps)
    log.info("saved:   %s", folder)
