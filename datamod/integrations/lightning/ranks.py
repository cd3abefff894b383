"""Builds each rank's loaders for the DataModule, as the Trainer's strategy requires."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from datamod.aliases import Batch
from datamod.compat.lightning import (
    lets_loaders_be_sharded,
    trainer_is_asking_for_loaders,
    use_exact_means,
)
from datamod.engine.autotune.timing import Auto
from datamod.engine.equal_steps import StepRule, agreed_length, from_all_ranks
from datamod.engine.loader import DataLoader
from datamod.epoch.position import process_rank
from datamod.errors import ConfigError, DataWarning
from datamod.indices import length_of
from datamod.pipeline.pipeline import DataPipeline
from datamod.system.cpus import cpus_per_rank


def data_ranks(trainer: Trainer | None, pipeline: DataPipeline, split: str) -> dict[str, Any]:
    """Returns the data-parallel `rank` and `world_size`. Tensor-parallel peers share one rank.

    Under a distributed strategy they are given even for one rank, or Lightning would replace the
    sampler with its own. As in Lightning, use_distributed_sampler does not apply to streams.
    """
    place = trainer.distributed_sampler_kwargs if trainer else None
    if trainer and not place and trainer.world_size > 1:  # no sampler kwargs given
        place = {"rank": trainer.global_rank, "num_replicas": trainer.world_size}
    if place and (lets_loaders_be_sharded(trainer) or pipeline.factory(split).data.is_stream):
        return {"rank": place["rank"], "world_size": place["num_replicas"]}
    return {"rank": None, "world_size": None}


def loader_for(trainer: Trainer, pipeline: DataPipeline, split: str) -> DataLoader[Batch]:
    """Returns the split's loader for this rank and device, kept in step with the other ranks."""
    ranks, rule = data_ranks(trainer, pipeline, split), _step_rule(trainer, pipeline, split)
    make = partial(pipeline.loader, split, **ranks, device=trainer.strategy.root_device)
    loader = make(equal_steps=rule or False)
    # Lightning stops at a loader's length, so ranks whose data shards itself must agree on one.
    is_own = rule and not rule.first_step_only and _shards_itself(loader, pipeline)
    if rule and is_own and _can_agree() and (length := length_of(loader)) is not None:
        loader = make(equal_steps=replace(rule, length=agreed_length(length, split == "train")))
    if isinstance(loader.num_workers, Auto):
        loader.num_workers = Auto(cpus_per_rank(trainer.num_devices))
    if trainer.world_size == 1:
        return loader
    if split == "train":
        is_unsharded = ranks["rank"] is None and pipeline.settings.loader.rank is None
        if is_unsharded and not _shards_itself(loader, pipeline):
            warnings.warn(
                "With use_distributed_sampler=False, every rank reads all rows, in the same "
                "order.\nRemove that setting, and each rank gets its share from your sampler.",
                DataWarning,
                stacklevel=4,
            )
        return loader
    use_exact_means(trainer.strategy)
    steps = _steps_of_ranks(trainer, pipeline, split) if split == "predict" else []
    if len(set(steps)) > 1 and is_sharded_model(trainer):
        counts = " and ".join(map(str, dict.fromkeys(steps)))
        raise ConfigError(
            f"The ranks would predict {counts} batches, but a sharded model "
            "hangs unless all take the same steps.\nPredict on one device, or with strategy=ddp."
        )
    return loader


def require_a_batch_for_each_rank(trainer: Trainer, pipeline: DataPipeline, split: str) -> None:
    """Refuses a split that leaves a rank empty. Lightning would leave the others waiting."""
    rule = _step_rule(trainer, pipeline, split)
    is_filled = rule is not None and not rule.first_step_only
    if not is_filled and 0 in _steps_of_ranks(trainer, pipeline, split):
        raise ConfigError(
            f"The {split} split is too small to give each of {trainer.world_size} ranks a batch.\n"
            f"Raise split.{split}, make the batch sampler's batches smaller, or use fewer devices."
        )


def _step_rule(trainer: Trainer, pipeline: DataPipeline, split: str) -> StepRule | None:
    """Returns how the ranks are made to take equal steps, or None if they need not."""
    option = pipeline.settings.loader
    if option.equal_steps is False or split == "predict" or trainer.world_size == 1:
        return None
    if option.equal_steps or split == "train" or is_sharded_model(trainer):
        return StepRule(trainer_only=True)
    if 0 in _steps_of_ranks(trainer, pipeline, split):
        # One small evaluation set among several ("val/NAME") must not end the run. A whole split
        # that leaves a rank empty is refused, unless empty loaders are allowed, and then Lightning
        # never iterates over that rank's loader.
        return StepRule(trainer_only=True) if "/" in split else None
    # Under DDP only a rank without any batch would hang the others, because it logs nothing.
    may_be_empty = option.on_error == "skip" or pipeline.factory(split).data.is_stream
    return StepRule(first_step_only=True, trainer_only=True) if may_be_empty else None


def is_sharded_model(trainer: Trainer) -> bool:
    """Returns whether the weights are sharded, so that all ranks must make every forward pass."""
    is_plain = isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
    return not is_plain or getattr(trainer.strategy, "zero_stage_3", False)


def _shards_itself(loader: DataLoader[Batch], pipeline: DataPipeline) -> bool:
    if (plan := loader.plan()) is not None:
        return plan.presharded
    return getattr(pipeline.settings.dataset, "shard", True) is False


def _can_agree() -> bool:
    """Returns whether all ranks are making this call, so that they can exchange their lengths."""
    return process_rank()[1] > 1 and trainer_is_asking_for_loaders()


def _steps_of_ranks(trainer: Trainer, pipeline: DataPipeline, split: str) -> list[int | None]:
    """Returns the first and last rank's step counts, or all ranks' if the data shards itself."""
    count = data_ranks(trainer, pipeline, split)["world_size"] or 1
    make = partial(pipeline.loader, split, world_size=count, equal_steps=False)
    if count == 1:
        return []
    if _shards_itself(first := make(rank=0), pipeline) and _can_agree():
        return from_all_ranks(length_of(first))
    return [length_of(first), length_of(make(rank=count - 1))]
