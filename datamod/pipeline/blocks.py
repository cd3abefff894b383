"""Samplers and checks that keep a run from fetching the same data of its shards many times.

A block is a range of consecutive rows of a shard, which is fetched and cached as one piece.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from datamod import samplers
from datamod.aliases import Batch
from datamod.batch_samplers import GroupedBatchSampler
from datamod.config.schema.samplers import BlocksOptions
from datamod.datasets.cache.places import show_size
from datamod.datasets.samples import MapDataset
from datamod.datasets.shards.blocks import Mixing, Placement, mixing_for, require_room
from datamod.datasets.shards.forecast import SIMULATED_DRAWS, each_block_once, simulated
from datamod.engine.fetch.ahead import far_sources
from datamod.engine.loader import DataLoader
from datamod.errors import ConfigError, conflict
from datamod.indices import Floats, Indices, count_below, spread
from datamod.pipeline.rows import SamplerRows
from datamod.randomness.block_order import block_order, streamed_order, weighted_block_order
from datamod.randomness.permutations import Order
from datamod.sources.views import FarRows
from datamod.state_codec import digest
from datamod.system.ranks import is_first_process

log = logging.getLogger("datamod")
MOST_FETCHES = 3.0  # an epoch may fetch at most this many times the data's size
_FEW_OPEN = 24  # with fewer blocks open at once, the user is warned of poor shuffling


class BlockSampler(samplers.ArraySampler):
    """Shuffles the blocks of shards, and the rows within the few blocks that are open at once.

    Block i has the rows from `bounds[i]` to `bounds[i + 1]`. Without `weights`, no row comes twice.
    The order interleaves `mixing.lanes` shuffles, each with `mixing.window` blocks open. For
    compressed files, `streams` has each block's file, and `fits` says that the cache holds all.
    """

    def __init__(
        self,
        bounds: Indices,
        mixing: Mixing,
        weights: Floats | None = None,
        draws: int | None = None,
        streams: Indices | None = None,
        fits: bool = False,
    ) -> None:
        self._streams, self._fits = streams, fits
        self.bounds, (self.lanes, self.window), self.weights = bounds, mixing, weights
        self._draws = draws or int(bounds[-1])
        self.has_same_rows = weights is None and self._draws == bounds[-1]  # in every epoch

    def __len__(self) -> int:
        return self._draws

    def order(self, key: int) -> Order:
        each_once: Callable[..., Order] = block_order
        if self._streams is not None:
            each_once = partial(streamed_order, streams=self._streams, fits=self._fits)
        if self.weights is None:
            return Order(len(self), each_once(self.bounds, self.lanes, self.window, key).at)
        return weighted_block_order(
            self.bounds, self.weights, len(self), self.lanes, self.window, key, each_once
        )

    def describe(self) -> str:
        weights = "" if self.weights is None else f", weights {digest(self.weights.astype('f4'))}"
        mixing = f"lanes={self.lanes}, window={self.window}"
        if self._streams is not None:
            mixing += ", unpacked" if self._fits else ", streamed"
        return f"blocks({len(self)}, {mixing}, bounds {digest(self.bounds)}{weights})"


class StretchSampler(samplers.ArraySampler):
    """Interleaves the rows so that each of `lanes` ranks reads one contiguous range of them."""

    def __init__(self, size: int, lanes: int) -> None:
        self._size, self.lanes = size, lanes

    def __len__(self) -> int:
        return self._size

    def order(self, key: int) -> Order:
        length, longer = divmod(self._size, self.lanes)

        def at(positions: Indices) -> Indices:
            offset, lane = np.divmod(positions, self.lanes)
            return lane * length + np.minimum(lane, longer) + offset  # type: ignore[no-any-return]

        return Order(self._size, at)

    def describe(self) -> str:
        return f"stretches({self._size}, lanes={self.lanes})"


@runtime_checkable
class LiesInBlocks(Protocol):
    """A dataset of shards, which says where its blocks are."""

    placement: Placement


def placement_of(dataset: object) -> Placement | None:
    """The layout of the dataset's blocks, or None if the dataset does not read shards."""
    if isinstance(dataset, FarRows) and isinstance(dataset, LiesInBlocks):
        return dataset.placement
    return None


def has_large_shards(dataset: object) -> bool:
    placements = (placement_of(source) for source, _ in far_sources(dataset))
    return any(each and each.is_large for each in placements)


def prefers_blocks(rows: SamplerRows) -> bool:
    placement = placement_of(rows.built.dataset)
    return placement is not None and placement.prefers_blocks


def block_sampler(
    options: BlocksOptions, rows: SamplerRows, weights: Floats | None = None
) -> BlockSampler:
    """The sampler of sampler=blocks, which keeps as many blocks open as the cache can hold."""
    if (placement := placement_of(rows.built.dataset)) is None:
        clash = f"{rows.key}=blocks shuffles the blocks of shards, and this dataset has none"
        raise ConfigError(conflict(clash, f"Use dataset=shards, or {rows.key}=random"))
    bounds = count_below(rows.numbers, placement.blocks.bounds)
    is_filled, streams = np.diff(bounds) > 0, placement.blocks.streams
    stored, files = (
        placement.blocks.stored[is_filled],
        None if streams is None else streams[is_filled],
    )
    mixing = mixing_for(stored, placement.planned_limit, options.lanes, options.window, files)
    fits = streams is not None and placement.blocks.stored.sum() <= placement.planned_limit
    if placement.limit is not None:
        require_room(stored, Mixing(1, len(stored)) if fits else mixing, placement.limit)
    if weights is None and (options.num_samples or 0) > len(rows):
        weights = np.ones(len(rows))
    count = mixing.lanes * mixing.window
    if count < min(_FEW_OPEN, len(stored)) and options.lanes is None and is_first_process():
        log.warning(
            "Only %d blocks of %s can be open at once, so data that is stored in order mixes "
            "poorly. Raise dataset.cache_limit, or write smaller row groups.",
            *(count, show_size(stored.mean())),
        )
    return BlockSampler(bounds, mixing, weights, options.num_samples, streams, fits)


def keeps_to_blocks(loader: DataLoader[Batch]) -> bool:
    """Whether the loader's order is one that fetches each block about once."""
    if (plan := loader.plan()) is None or plan.regroups:
        return False
    return isinstance(plan.ours, BlockSampler | samplers.SequentialSampler)


def refuse_refetching(loader: DataLoader[Batch], choice: str) -> None:
    """Raises if an epoch would fetch the data many times. `choice` is the setting to blame."""
    plan = loader.plan()
    for source, narrow in far_sources(loader.dataset):
        placement = placement_of(source)
        if plan is None or placement is None or not placement.exceeds_cache:
            continue
        if not plan.seeks:  # simulating the order would advance the sampler's state
            log.warning(
                "The order of %s cannot be foreseen, so blocks are not fetched ahead, and may be "
                "fetched many times. sampler=blocks avoids both.",
                choice,
            )
        elif not keeps_to_blocks(loader):
            drawn, is_whole = plan.draws(0, SIMULATED_DRAWS)
            rows = narrow(np.asarray(drawn.values))
            draws = len(rows) if is_whole else len(plan.source) * len(rows) // len(drawn.values)
            advice = "Use sampler=blocks, which also takes weights"
            if isinstance(plan.source, GroupedBatchSampler) and hasattr(plan.ours, "lanes"):
                advice = "Lower batch_sampler.batch_size, store each group's rows together"
            _require_few_fetches(placement, rows, draws, choice, advice)


def warn_of_scattered_rows(validation: MapDataset) -> None:
    """Warns if the validation rows are so scattered that each pass fetches most of the shards."""
    for source, narrow in far_sources(validation):
        placement = placement_of(source)
        if placement is None or not placement.exceeds_cache or not is_first_process():
            continue
        blocks, tried = placement.blocks, np.array(spread(len(validation), SIMULATED_DRAWS))
        fetched = each_block_once(blocks, rows := narrow(tried)).bytes
        share = len(rows) / len(tried) * len(validation) / blocks.bounds[-1]
        if fetched > max(2 * share, 0.5) * blocks.fetched.sum():
            log.warning(
                "Each validation fetches %s or more, as its rows lie all over the data. In a new "
                "run, hold out neighbours with split=holdout split.blocks=true, or whole files "
                "with split=hash split.by=shard.",
                show_size(fetched),
            )


def _require_few_fetches(
    placement: Placement, rows: Indices, draws: int, choice: str, advice: str
) -> None:
    blocks, limit = placement.blocks, placement.limit or 0
    fetched, total = simulated(blocks, rows, draws, limit).bytes, blocks.fetched.sum()
    if fetched > MOST_FETCHES * total * max(draws / blocks.bounds[-1], 1):
        clash = (
            f"{choice} would fetch about {show_size(fetched)} in each epoch, "
            f"{fetched / total:,.1f} times the data, with dataset.cache_limit={show_size(limit)}"
        )
        way_out = f"{advice}, or raise dataset.cache_limit to {placement.limit_for_all}"
        raise ConfigError(conflict(clash, way_out))
