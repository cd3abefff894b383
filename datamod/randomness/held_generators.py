"""Random generators that a dataset, sampler or collate holds as attributes."""

import copy
import pickle
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from datamod.compat.python import bit_generator
from datamod.randomness.search import Search
from datamod.randomness.seeding import derive, private_globals, seed_globals

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBALS = (np.random.rand.__self__, random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
_SEARCH_WORDS = 1 << 20


class HeldGenerators:
    """The generators inside some objects, by path, to be seeded along with the global ones."""

    def __init__(self, **owners: Any) -> None:
        self._search = Search(_KINDS, _is_private_generator, owners)
        self.by_path = self._search.by_path

    def missed(self) -> str | None:
        """The path of something that holds further generators. This reads all the owners' data."""
        return self._search.missed()

    def seed(self, key: int) -> None:
        for path, generator in self.by_path.items():
            _reseed(generator, derive(key, path))

    def seeded(self, key: int, restore: bool) -> AbstractContextManager[None]:
        """Seed these and the global generators; with `restore`, only inside the block."""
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

    def states(self) -> dict[str, Any]:
        return {path: _state(generator) for path, generator in self.by_path.items()}

    def restore(self, states: dict[str, Any]) -> None:
        for path in states.keys() & self.by_path.keys():
            _set_state(self.by_path[path], states[path])

    def copies(self) -> dict[str, Any]:
        return {path: _clone(generator) for path, generator in self.by_path.items()}

    def keep_unchanged(self, copies: dict[str, Any]) -> None:
        self.by_path = {p: now for p, now in self.by_path.items() if not _moved(copies[p], now)}

    def any_moved(self, copies: dict[str, Any]) -> bool:
        return any(_moved(copies[path], now) for path, now in self.by_path.items())

    def drawn_on_from(self, copies: dict[str, Any]) -> list[str]:
        """Paths of the generators that were used since `copies`, and not seeded anew."""
        return [path for path, now in self.by_path.items() if _continues(copies[path], now)]


def _is_private_generator(value: Any) -> bool:
    if not issubclass(type(value), _KINDS) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is shared for shared in _GLOBALS)


def _clone(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return copy.deepcopy(generator)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _reseed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(key & 0xFFFFFFFF)
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        generator.manual_seed(key)


def _moved(before: Any, now: Any) -> bool:
    if isinstance(now, torch.Generator):
        return not torch.equal(before.get_state(), now.get_state())
    return pickle.dumps(_state(before)) != pickle.dumps(_state(now))


def _continues(before: Any, now: Any) -> bool:
    if not _moved(before, now):
        return False
    if isinstance(now, torch.Generator):
        return bool(before.initial_seed() == now.initial_seed())
    return _next_words(_clone(now), 4) in _next_words(_clone(before), _SEARCH_WORDS)


def _next_words(generator: Any, count: int) -> bytes:
    if isinstance(generator, random.Random):
        return generator.randbytes(4 * count)
    return bytes(bit_generator(generator).random_raw(count))
