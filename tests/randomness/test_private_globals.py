"""The global generators are left exactly as they were, with any normal draw that they hold back."""

import random

import numpy as np
import pytest
import torch

from datamod.compat import generators
from datamod.randomness.seeding import derive, derive_each, private_globals


def draws(count):
    kinds = (random.gauss, random.random, np.random.randn, np.random.rand, lambda: torch.randn(()))
    return [float(draw()) for draw in kinds for _ in range(count)]


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64])
def start(request):
    def seed():
        np.random.set_bit_generator(request.param(1))
        random.seed(1)
        torch.manual_seed(1)

    usual = np.random.get_bit_generator()
    yield seed
    np.random.set_bit_generator(usual)


@pytest.mark.parametrize("before", [0, 1, 2, 311, 312])
@pytest.mark.parametrize("inside", [0, 1, 700])
def test_the_callers_draws_go_on_as_if_nothing_had_happened(start, before, inside):
    start()
    expected = draws(before), draws(5)
    start()
    first = draws(before)
    with private_globals(7):
        own = draws(inside)
        with private_globals(7):
            assert draws(inside) == own
    assert (first, draws(5)) == expected


def test_the_quick_way_is_taken_with_these_versions():
    assert generators._state_memories(np.random.get_bit_generator()) is not None


def test_the_draws_inside_are_those_of_the_public_ways_to_seed():
    key = derive_each(3, "batch", 1)(40)
    assert key == derive(3, "batch", 1, 40)
    draws(1)  # which leaves spare normal draws
    with private_globals(key):
        own = draws(3)
    random.seed(key)
    np.random.seed(key >> 31 & 0xFFFFFFFF)
    torch.manual_seed(key)
    assert own == draws(3)
