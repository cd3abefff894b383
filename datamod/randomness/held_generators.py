"""Seeding, saving and watching the random generators inside a dataset, sampler or collate."""

import copy
import pickle
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, get_args

import numpy as np
import torch

from datamod.aliases import State
from datamod.compat.python import bit_generator
from datamod.randomness.search import Search
from datamod.randomness.seeding import derive, private_globals, seed_globals

Rng = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
_KINDS = get_args(Rng)
_GLOBALS = (np.random.rand.__self__, random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
_SEARCH_WORDS = 1 << 20  # how far ahead `_continues` searches a generator's output


class HeldGenerators:
    """The generators inside some objects, by path, to be seeded along with the global ones."""

    def __init__(self, **owners: object) -> None:
        self._search = Search(_KINDS, _is_private_generator, owners)
        self.by_path: dict[str, Rng] = self._search.by_path

    def missed(self) -> str | None:
        """Return the path of an object whose generators the search missed. Reads all the data."""
        return self._search.missed()

    def seed(self, key: int) -> None:
        """Seed each generator from `key` and its path."""
        for path, generator in self.by_path.items():
            _reseed(generator, derive(key, path))

    def seeded(self, key: int, restore: bool) -> AbstractContextManager[None]:
        """Seed the held and the global generators; with `restore`, only inside the block."""
        if restore:
            return self._seeded_inside(key) if self.by_path else private_globals(key)
        self.seed(key)
        seed_globals(key)
        return nullcontext()

    @contextmanager
    def _seeded_inside(self, key: int) -> Iterator[None]:
        saved = self.states()
        self.seed(key)
        try:
            with private_globals(key):
                yield
        finally:
            self.restore(saved)

    def states(self) -> State:
        return {path: _state(generator) for path, generator in self.by_path.items()}

    def restore(self, states: State) -> None:
        for path in states.keys() & self.by_path.keys():
            _set_state(self.by_path[path], states[path])

    def copies(self) -> dict[str, Rng]:
        return {path: _clone(generator) for path, generator in self.by_path.items()}

    def keep_unchanged(self, copies: dict[str, Rng]) -> None:
        """Forget the generators that have been used or seeded since `copies` were taken."""
        self.by_path = {p: now for p, now in self.by_path.items() if not _moved(copies[p], now)}

    def any_moved(self, copies: dict[str, Rng]) -> bool:
        return any(_moved(copies[path], now) for path, now in self.by_path.items())

    def drawn_on_from(self, copies: dict[str, Rng]) -> list[str]:
        """Paths of the generators that were used since `copies`, and not seeded anew."""
        return [path for path, now in self.by_path.items() if _continues(copies[path], now)]


def _is_private_generator(value: object) -> bool:
    if not issubclass(type(value), _KINDS) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is shared for shared in _GLOBALS)


def _clone(generator: Rng) -> Rng:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return copy.deepcopy(generator)


def _state(generator: Rng) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Rng, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _reseed(generator: Rng, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(key & 0xFFFFFFFF)
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        generator.manual_seed(key)


def _moved(before: Rng, now: Rng) -> bool:
    if isinstance(before, torch.Generator) and isinstance(now, torch.Generator):
        return not torch.equal(before.get_state(), now.get_state())
    return pickle.dumps(_state(before)) != pickle.dumps(_state(now))


def _continues(before: Rng, now: Rng) -> bool:
    if not _moved(before, now):
        return False
    if isinstance(before, torch.Generator) and isinstance(now, torch.Generator):
        return bool(before.initial_seed() == now.initial_seed())
    return _next_words(_clone(now), 4) in _next_words(_clone(before), _SEARCH_WORDS)


def _next_words(generator: Rng, count: int) -> bytes:
    if isinstance(generator, random.Random):
        return generator.randbytes(4 * count)
    assert not isinstance(generator, torch.Generator)
    return bytes(bit_generator(generator).random_raw(count))
