"""Checks sharded data: how well the order mixes the classes, and how much an epoch downloads.

A block is the unit of rows that is fetched and cached. A span is a run of consecutive draws.
"""

import numpy as np

from datamod.datasets.cache.places import show_size
from datamod.datasets.shards.blocks import Placement
from datamod.datasets.shards.forecast import Traffic, each_block_once, simulated
from datamod.engine.fetch.ahead import far_sources
from datamod.epoch.plan import Epoch
from datamod.indices import Indices
from datamod.inspection.findings import Facts
from datamod.inspection.inspected import Inspected
from datamod.pipeline.blocks import keeps_to_blocks, placement_of
from datamod.sources.ragged import spans

_LONG_SPANS = (16, 256)  # in steps
_MOST_SPANS = 200
_POOR, _WASTEFUL = 3.0, 1.5  # limits for `_stray`, and for the ratio of bytes fetched to needed
_SIMULATED_RANKS = 4


def describe_fetching(inspected: Inspected, epoch: Epoch, world_size: int) -> Facts | None:
    """Returns each split's traffic and the mixing of classes; None unless rows are in blocks."""
    loader = inspected.factory.loader("train", 0, world_size)
    if not any(far_sources(loader.dataset)):
        return None
    shares = [
        epoch.rows[spans(epoch.starts[rank::world_size], epoch.sizes[rank::world_size])]
        for rank in range(world_size)
    ]
    is_local, plan = keeps_to_blocks(loader), loader.plan()
    scale = 1.0 if epoch.is_whole or plan is None else len(plan.source) / epoch.draws
    together = _traffic(loader.dataset, epoch.rows, is_local, scale)
    tried = shares if is_local else shares[:_SIMULATED_RANKS]
    each = np.mean([_traffic(loader.dataset, rows, is_local, scale) for rows in tried], axis=0)
    traffic = {"train": together, "train, each rank alone": each * world_size}
    for split in (split for split in inspected.splits if split != "train"):
        view = inspected.factory.view(split)
        traffic[split] = _traffic(view, np.arange(len(view)), True, 1.0)
    if world_size == 1:
        del traffic["train, each rank alone"]
    _judge_traffic(inspected, traffic, world_size, getattr(plan and plan.ours, "lanes", None))
    return {
        "traffic": {
            name: {"bytes": round(size), "requests": round(count)}
            for name, (size, count) in traffic.items()
            if together[0]
        },
        "mixing": _mixing(inspected, epoch, shares[0], world_size),
    }


def _traffic(dataset: object, rows: Indices, is_local: bool, scale: float) -> np.ndarray:
    """Returns the bytes and requests to read `rows` from an empty cache, scaled up by `scale`."""
    total = np.zeros(2)
    for source, narrow in far_sources(dataset):
        placement = placement_of(source)
        if placement is not None and placement.limit is not None and len(own := narrow(rows)):
            total += _of_source(placement, own, is_local, scale)
    return total


def _of_source(placement: Placement, rows: Indices, is_local: bool, scale: float) -> Traffic:
    blocks = placement.blocks
    if placement.exceeds_cache and not is_local:
        return simulated(blocks, rows, round(scale * len(rows)), placement.limit or 0)
    once, most = each_block_once(blocks, rows), (blocks.fetched.sum(), len(blocks.fetched))
    return Traffic(*(int(min(scale * each, limit)) for each, limit in zip(once, most)))


def _judge_traffic(
    inspected: Inspected, traffic: dict[str, np.ndarray], world_size: int, lanes: int | None
) -> None:
    train = traffic["train"][0]
    alone = traffic.get("train, each rank alone", [0])[0]
    # The block sampler deals blocks to `lanes`. Ranks share blocks unless their number divides it.
    if lanes and lanes % world_size and alone > _WASTEFUL * train:
        inspected.log.remark(
            "shared_blocks",
            f"{world_size} ranks share the blocks of {lanes} lanes, so on machines of their own "
            f"they would fetch {alone / train:.1f} times the data.",
            f"Use sampler=blocks sampler.lanes={world_size * -(-lanes // world_size)}.",
        )
    sources = far_sources(inspected.factory.view("train"))
    exceeds = any((each := placement_of(source)) and each.exceeds_cache for source, _ in sources)
    if exceeds and "val" in traffic and traffic["val"][0] > train / 2:
        share = len(inspected.rows["val"]) / inspected.data.size
        if share < 1 / 3:
            inspected.log.remark(
                "scattered_validation",
                f"Each validation fetches {show_size(traffic['val'][0])} for {share:.0%} of the "
                "rows, as they lie all over the data.",
                "Name validation shards, or use split.blocks=true or split=hash split.by=shard.",
            )


def _mixing(
    inspected: Inspected, epoch: Epoch, of_one_rank: Indices, world_size: int
) -> list[Facts]:
    """Returns how far the class mix in spans of draws is from the epoch's; a full shuffle has 1."""
    numbers = inspected.factory.numbers("train")
    codes = inspected.classes_of(numbers[epoch.rows])
    if codes is None or not len(codes) or codes.min() == codes.max():
        return []
    size = int(np.median(epoch.sizes))
    wanted = {"a batch": (inspected.classes_of(numbers[of_one_rank]), size)}
    if world_size > 1:
        wanted["a step on all ranks"] = codes, size * world_size
    wanted |= {f"{steps} steps": (codes, steps * size * world_size) for steps in _LONG_SPANS}
    shares = np.bincount(codes) / len(codes)
    found: list[Facts] = [
        {"span": name, "draws": span, "stray": _stray(drawn, span, shares, len(codes))}
        for name, (drawn, span) in wanted.items()
        if drawn is not None and 4 * span <= len(drawn)
    ]
    if found and found[0]["stray"] > _POOR:
        inspected.log.remark(
            "poorly_mixed",
            f"The classes in {found[0]['span']} stray {found[0]['stray']:.1f} times as far from "
            "their shares as under a full shuffle.",
            "Raise dataset.cache_limit, or use smaller blocks.",
        )
    return found


def _stray(codes: Indices, span: int, shares: np.ndarray, total: int) -> float:
    """Returns the spans' mean chi-square of class counts, relative to that of a full shuffle."""
    count, due = len(codes) // span, shares[shares > 0] * span
    starts = np.unique(np.linspace(0, count - 1, _MOST_SPANS).astype(int)) * span
    seen = (np.bincount(codes[at : at + span], minlength=len(shares))[shares > 0] for at in starts)
    chi_square = np.mean([((each - due) ** 2 / due).sum() for each in seen])
    return float(chi_square / ((len(due) - 1) * (total - span) / (total - 1)))
