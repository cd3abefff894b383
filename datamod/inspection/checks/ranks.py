"""Checks how the steps and rows are divided among the ranks."""

from datamod.epoch.plan import Epoch
from datamod.errors import ConfigError
from datamod.indices import length_of
from datamod.inspection.findings import Facts
from datamod.inspection.inspected import Inspected

_NOTABLE_SHARE = 0.05  # of the rows; dropping or repeating more gets a remark


def describe_ranks(inspected: Inspected, world_size: int, epoch: Epoch | None) -> Facts:
    """Returns each split's steps on each rank, and its numbers of dropped and repeated rows."""
    splits: dict[str, Facts] = {}
    for split in inspected.splits:
        at_first = None if inspected.data.is_stream else 0
        steps = _steps(inspected, split, world_size)
        splits[split] = {"steps": steps, "dropped": at_first, "repeated": at_first}
        if split == "train":
            _add_epoch(inspected, splits[split], epoch, world_size)
        if idle := (splits[split]["steps"] or []).count(0):
            way_out = f"Raise split.{split}"
            if split == "train":
                way_out = "Lower the batch size, or remove drop_last"
            inspected.log.finding(
                "empty_rank",
                f"{idle} of {world_size} ranks get no batch of {split}.",
                f"{way_out}, or use fewer devices.",
            )
    return {"world_size": world_size, "splits": splits}


def _steps(inspected: Inspected, split: str, world_size: int) -> list[int] | None:
    try:
        loader = inspected.factory.loader(split, 0, world_size)
    except ConfigError as error:
        if not inspected.data.is_stream:
            raise
        inspected.log.finding("stream_not_sharded", *str(error).split("\n", 1))
        return None
    if (plan := loader.plan()) is None:
        if length_of(loader) is None or (world_size > 1 and not inspected.settings.dataset.shard):
            inspected.log.gap(
                "steps", "Skipped: a stream's share of each rank has no known length."
            )
            return None
        return [len(inspected.factory.loader(split, r, world_size)) for r in range(world_size)]
    if plan.presharded and plan.replicas != world_size:
        inspected.log.finding(
            "sharded_sampler",
            f"The sampler shards itself over {plan.replicas} ranks, but there are {world_size}.",
            "Give the unsharded sampler, or inspect with that --world-size.",
        )
    if (draws := length_of(plan.source)) is None:
        return None
    # A loader that does not shard gives every rank the same steps.
    return [plan.for_rank(rank % plan.world_size).steps_in(draws) for rank in range(world_size)]


def _add_epoch(inspected: Inspected, entry: Facts, epoch: Epoch | None, ranks: int) -> None:
    if epoch is None or not epoch.is_whole:
        entry.update(dropped=None, repeated=None)
        return
    entry.update(dropped=epoch.dropped, repeated=epoch.repeated)
    entry["steps"] = entry["steps"] or [len(epoch.sizes) // ranks] * ranks
    total = len(epoch.rows) + epoch.dropped - (epoch.repeated or 0)
    if len(epoch.rows) and epoch.dropped > _NOTABLE_SHARE * total:
        inspected.log.remark(
            "rows_dropped",
            f"drop_last leaves out {epoch.dropped:,} of {total:,} rows in each epoch.",
            "Lower the batch size, or remove drop_last.",
        )
    if epoch.repeated and epoch.repeated > _NOTABLE_SHARE * total:
        inspected.log.remark(
            "rows_repeated",
            f"{epoch.repeated:,} of {total:,} rows are repeated to give all ranks equal steps.",
            "Lower the batch size, or use fewer devices.",
        )
