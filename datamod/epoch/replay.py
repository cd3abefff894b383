"""Resumable iteration of a sampler that cannot jump to a position, such as a user's own sampler.

Users' samplers keep their state in many ways, so a resume tries several, and checks each result
against a saved checksum of the draws.
"""

import copy
import re
import warnings
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice, repeat
from typing import Literal

import numpy as np
import torch

from datamod import state_codec
from datamod.aliases import Sample
from datamod.epoch.checksums import checksum
from datamod.epoch.position import Bookmark, Group, Keys, ResumeDetail, detail_rank, process_rank
from datamod.epoch.sampling import Sampling
from datamod.errors import DataWarning, StateError
from datamod.indices import length_of
from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.permutations import regroup
from datamod.randomness.rewinder import Rewinder
from datamod.randomness.seeding import derive, private_globals
from datamod.samplers import SequentialSampler

_NOTHING = nullcontext()
_UNREAD: Keys = object()  # nothing has been peeked at; None means that the sampler has ended
_IN_SAMPLER = re.compile(r"sampler(\.sampler)?(\.[^.]+)?")  # a path that enters no other object
ALONE = (
    "The checkpoint was saved after an exception or a signal, and lacks the other ranks' places, "
    "so an earlier one may still resume. "
)


class Replay:
    """Iterates a sampler for one epoch, from the position `start` on.

    Each step's draws come with a `ResumeDetail` from which they can be resumed.
    """

    def __init__(self, sampling: Sampling, start: Bookmark) -> None:
        self.sampling, self.start = sampling, start
        self.head: list[Keys] = []  # the epoch's first draws, to pad its last step, if replayable
        rank = detail_rank(sampling.world_size)
        # A framework may hand rank 0's state to every rank, where its details may not apply.
        self.saved: ResumeDetail = {}
        if start.detail and start.detail["rank"] == rank:
            self.saved = start.detail
        self.detail: ResumeDetail = {"rank": rank, **self.saved}
        self.detail.pop("alone", None)
        self.owner = sampling.stateful_sampler()  # the sampler that has state_dict(), if any
        # The first release left keys that are not ints out of its checksums.
        self.checks_any_key = not self.saved or "any_key" in self.saved
        self.has_other_keys = "any_key" in self.saved
        self._reader = None if start.position else self._from_the_top()

    def groups(self) -> Iterator[Group]:
        """Yield each step's draws, whether it is known to be the last step, and its detail."""
        if self.start.position and self.start.detail and not self.saved:
            self._require_replay_to_fit()
        sampling, reader = self.sampling, self._reader or self._find_the_place()
        shortest = sampling.width if sampling.drop_last else 1
        while (group := reader.read()) is not None:
            detail = self.detail | {"check": reader.check}
            # A short group has run the sampler to its end, where it may have rewound itself.
            if self.owner is not None and len(group) == sampling.width:
                detail |= {"own": state_codec.snapshot(self.owner), "at": reader.position}
                if detail["own"] is None and sampling.seed is not None:
                    with suppress(Exception):  # the user's state_dict may raise, or not be copyable
                        detail["unsaved"] = copy.deepcopy(self.owner.state_dict())
            last = False
            if sampling.may_peek:
                following = reader.peek()
                last = following is None or len(following) < shortest
                if self.owner is not None:
                    detail["next"] = reader.checksum(following)
            if self.has_other_keys:
                detail["any_key"] = True
            self.detail = detail
            yield group, last, detail
            if sampling.seed is None and self.owner is None and _is_rows(group):
                yield from reader.plain_groups(detail)

    def restore_sampler(self) -> None:
        """Restore the sampler to its state at `start`, where an earlier epoch stopped."""
        sampling = self.sampling
        if self.start.over:
            if not self.saved:
                return
            reader = self._find_the_place(has_stopped=True)
            while self.saved.get("check") == reader.check and reader.read() is not None:
                pass
        elif self.owner is not None:
            self._load_for_next_pass(self.owner)
        # Ranks that shard for themselves must all replay or none, and some may lack their place.
        elif sampling.seed is not None and sampling.world_size >= process_rank()[1]:
            reader = self._find_the_place(has_stopped=True)
            if self.saved.get("check") == reader.check:
                reader.stop_early()

    def _load_for_next_pass(self, owner: state_codec.Stateful) -> None:
        """Load the state of a pass that was left early, but not as an offset for the next one."""
        if (own := self.saved.get("own")) is not None:
            loaded, expected = state_codec.decode(own), own
        elif (loaded := self.saved.get("unsaved")) is not None:
            expected = checksum(loaded)
        else:
            return

        def state() -> object:
            return checksum(owner.state_dict()) if own is None else state_codec.snapshot(owner)

        owner.load_state_dict(copy.deepcopy(loaded))
        if state() == expected:
            return
        # The state does not show yet, so the sampler holds it for its next pass.
        with private_globals(0):
            if not state_codec.begins_anew(lambda: self._from_the_top().read(), state):
                owner.load_state_dict(copy.deepcopy(loaded))

    def _from_the_top(self, epoch: int | None = None) -> "_Draws":
        reader = _Draws(self, self.start.epoch if epoch is None else epoch, 0)
        if self.owner is not None and "first" not in self.detail:
            self.detail = self.detail | {"first": state_codec.snapshot(self.owner)}
        return reader

    def _find_the_place(self, has_stopped: bool = False) -> "_Draws":
        """A reader at the saved position, by the first way whose checksum matches.

        `has_stopped` says that the saved pass went no further.
        """
        ways = self._ways_by_replay(has_stopped) if self.owner is None else self._ways_by_state()
        for reader, by_own_state in ways:
            reader.read_up_to(self.start.position)
            if by_own_state:
                reader.check = self.saved["check"]
                following = self.saved.get("next")
                found = following is None or following == reader.checksum(reader.peek())
            else:
                found = self.saved.get("check", reader.check) == reader.check
            if found and reader.position >= self.start.position:
                return reader
        if not has_stopped:
            self._complain()
        return reader

    def _ways_by_state(self) -> Iterator[tuple["_Draws", bool]]:
        """Yield a reader from the sampler's latest state, then one from the epoch's first."""
        if self.saved.get("own") is not None:
            reader = _Draws(self, self.start.epoch, self.saved["at"])
            self._load("own")
            yield reader, True
        reader = self._from_the_top()
        self._load("first")
        yield reader, False

    def _ways_by_replay(self, has_stopped: bool) -> Iterator[tuple["_Draws", bool]]:
        """Yield a reader of this epoch alone, and one that follows all the earlier epochs.

        The order may depend on those, as when a sampler shuffles a list in place. If none fits, the
        sampler is left as it was found, since the user may have restored it.
        """
        sampling, is_short = self.sampling, has_stopped and not self.start.over
        passes_end = has_stopped or hasattr(sampling.source, "__len__")
        if sampling.seed is None or not passes_end or "alone" in self.saved:
            yield self._from_the_top(), False
            return
        rewinder = _rewinder_of(sampling)
        # An iterator in the sampler cannot be rewound, so all the epochs must be its first try.
        holds_iterator = bool(_IN_SAMPLER.fullmatch(rewinder.obstacle or ""))
        tries: list[Callable[[], _Draws]] = [
            self._from_the_top,
            partial(self._after_passes, is_short),
        ]
        if holds_iterator:
            tries.reverse()
        yield (first := tries[0]()), False
        has_state = rewinder.rewind() or holds_iterator
        if is_short and not has_state:  # a whole pass might still change the sampler at its end
            return
        yield (last := tries[1]()), False
        has_state |= rewinder.rewind()
        if has_stopped and has_state and first.check != last.check:
            warnings.warn(
                f"A replay did not bring {type(sampling.source).__name__} back to the saved order. "
                "If it keeps state from pass to pass that you have not restored, the next epochs "
                "may repeat or leave out rows.\nGive it state_dict and load_state_dict.",
                DataWarning,
                stacklevel=2,
            )

    def _after_passes(self, is_short: bool) -> "_Draws":
        """A reader of this epoch after the earlier ones. `is_short` cuts them like the saved."""
        sampling, start = self.sampling, self.start
        # A sampler may be endless, and its length missing. A finished pass shows the usual size.
        most = max(length_of(sampling.source) or 0, 2 * start.position if start.over else 0)
        for epoch in range(start.epoch):
            sampling.tell_epoch(epoch)
            reader = self._from_the_top(epoch)
            if is_short:
                reader.read_up_to(start.position)
                reader.stop_early()
            else:
                while reader.position <= most and reader.read() is not None:
                    pass
        sampling.tell_epoch(start.epoch)
        return self._from_the_top()

    def _load(self, key: Literal["first", "own"]) -> None:
        if self.owner is not None and self.saved.get(key) is not None:
            self.owner.load_state_dict(state_codec.decode(self.saved[key]))

    def _require_replay_to_fit(self) -> None:
        """Raise or warn if this rank's order may depend on state that only another rank saved.

        A stateless sampler with `set_epoch` is taken to depend on the epoch alone.
        """
        sampling = self.sampling
        if sampling.differs_by_rank and (self.owner is not None or not sampling.wants_epoch):
            name, is_seeded = type(sampling.source).__name__, sampling.seed is not None
            report_unchecked_replay(name, self.start, self.owner is not None, is_seeded)

    def _complain(self) -> None:
        problem = (
            f"{type(self.sampling.source).__name__} did not repeat the order that it had before "
            "the restart, so rows would be repeated or lost in this epoch."
        )
        if self.sampling.seed is None:
            warnings.warn(f"{problem}\nGive the loader a seed.", DataWarning, stacklevel=2)
        else:
            alone = ALONE if "alone" in self.saved else ""
            raise StateError(
                f"{problem}\n{alone}Make its order follow set_epoch, or give it state_dict and "
                "load_state_dict."
            )


class _Draws:
    """One iteration of the sampler, a step's draws at a time, with a running checksum."""

    def __init__(self, replay: Replay, epoch: int, position: int) -> None:
        self._replay, self._epoch, sampling = replay, epoch, replay.sampling
        self.position, self.check, self._peeked = position, 0, _UNREAD
        self._draws_batches = sampling.draws_batches
        if sampling.seed is not None:
            HeldGenerators(sampler=sampling.source).seed(derive(sampling.seed, "sampler", epoch))
        self._groups: Iterator[Keys]
        if sampling.ours is not None and sampling.batch_size:
            self._groups = regroup(sampling.ours.unseeded_blocks(), sampling.width)
            return
        # torch calls iter(sampler) at the first batch, or at once if it does no batching itself.
        draws: Iterator[Keys]
        if sampling.batch_size or sampling.seed is not None or replay.start.position:
            draws = chain.from_iterable([sampling.source])
        else:
            draws = opened(sampling.source)
        if not sampling.batch_size:
            draws = map(_detached, draws)
        self._draws = draws
        self._groups = iter(lambda: list(islice(self._draws, sampling.width)), [])

    def read_up_to(self, position: int) -> None:
        while (wanted := position - self.position) > 0 and (group := self.peek()) is not None:
            if wanted < len(group):  # the position was saved with another batch size
                self._peeked, rest = group[:wanted], group[wanted:]
                if isinstance(group, list):
                    self._draws = chain(rest, self._draws)
                else:
                    self._groups = regroup(chain([rest], self._groups), self._replay.sampling.width)
            self.read()

    def stop_early(self) -> None:
        """Leave the sampler as a `break` after the last `read` does."""
        if self._replay.sampling.may_peek:
            self.peek()

    def peek(self) -> Keys:
        if self._peeked is not _UNREAD:
            return self._peeked
        if self.position and self._replay.sampling.seed is None:
            self._peeked = next(self._groups, None)
        else:
            with self._randomness():
                self._peeked = next(self._groups, None)
        return self._peeked

    def read(self) -> Keys:
        group, self._peeked = self.peek(), _UNREAD
        if group is not None:
            if not self.position and self._replay.owner is None:
                self._replay.head[:] = group[: self._replay.sampling.width]
            self.position += len(group)
            self.check = self.checksum(group, self.check)
        return group

    def plain_groups(self, detail: ResumeDetail) -> Iterator[Group]:
        """Yield the remaining groups of our own stateless sampler, in half the time of `read`."""
        for group in self._groups:
            self.check = zlib.crc32(group.tobytes(), self.check)
            yield group, False, {**detail, "check": self.check}

    def checksum(self, group: Keys, running: int = 0) -> int:
        if group is None:
            return -1
        if _is_rows(group):
            return zlib.crc32(group.tobytes(), running)
        for keys in group if self._draws_batches else [group]:
            if not hasattr(keys, "__len__"):  # reading a generator would use it up
                continue
            try:
                running = zlib.crc32(array("q", keys), running)
            except (TypeError, OverflowError):
                if not self._replay.checks_any_key:
                    break
                self._replay.has_other_keys = True
                for key in keys:
                    running = checksum(key, running)
        return running

    def _randomness(self) -> AbstractContextManager[None]:
        """The context to draw in, which seeds or restores the generators that the sampler uses."""
        replay, sampling = self._replay, self._replay.sampling
        if sampling.seed is not None:
            return private_globals(derive(sampling.seed, "sampler", self._epoch, self.position))
        if isinstance(sampling.ours, SequentialSampler):
            return _NOTHING
        # Without a seed, the order follows from the state of torch's generator at this moment.
        own = getattr(sampling.samplers[-1], "generator", None)
        generator = own if isinstance(own, torch.Generator) else torch.default_generator
        if (state := replay.saved.get("generator")) is None:
            replay.detail = replay.detail | {"generator": generator.get_state()}
        elif generator is torch.default_generator:
            return _borrowed(state)
        else:
            generator.set_state(state)
        return _NOTHING


def report_unchecked_replay(name: str, saved: Bookmark, has_state: bool, is_seeded: bool) -> None:
    """Warn that a self-sharding source is replayed unchecked, because the state is another rank's.

    It raises instead if the source has state and the loader has a seed. A stateless source passes
    silently if `saved.is_alone`, because the rank that saved the state checks the same replay.
    """
    assert saved.detail is not None
    if saved.is_alone and not has_state:
        return
    problem = (
        f"The checkpoint has the place of rank {saved.detail['rank']}'s {name} only, so rank "
        f"{detail_rank(1)} would replay it unchecked, and may repeat or lose rows.\nResume from a "
        "checkpoint that all ranks have saved together, or let the loader shard the data."
    )
    if has_state and is_seeded:
        raise StateError(problem)
    warnings.warn(problem, DataWarning, stacklevel=3)


def opened(iterable: Iterable[Sample]) -> Iterator[Sample]:
    """An iterator over `iterable` that ignores later iter() calls, which restart some iterators."""
    return map(next, repeat(iter(iterable)))


def _is_rows(group: Keys) -> bool:
    return isinstance(group, np.ndarray) and group.dtype != object


def _detached(value: object) -> object:
    """A copy of a container that the sampler may go on to change."""
    return copy.copy(value) if isinstance(value, list | dict | np.ndarray) else value


def _rewinder_of(sampling: Sampling) -> Rewinder:
    """A record of the sampler, with all of its own arrays, as any may be shuffled in place."""
    rewinder = Rewinder(sampler=sampling.source)
    for sampler in sampling.samplers:
        for value in getattr(sampler, "__dict__", {}).values():
            if type(value) is np.ndarray and value.flags.writeable:
                rewinder.keep(value)
    return rewinder


@contextmanager
def _borrowed(state: torch.Tensor) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        yield
