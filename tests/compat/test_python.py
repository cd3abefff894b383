"""The private parts of Python and NumPy are still there, and do what we rely on."""

import multiprocessing
import sys
import threading
from multiprocessing import reduction

import numpy as np
import pytest

from datamod.compat import python as compat


def test_reducers_registered_later_are_seen():
    class Handle:
        pass

    reduction.register(Handle, repr)
    assert compat.MULTIPROCESSING_REDUCERS.pop(Handle) is repr


@pytest.mark.skipif(sys.platform == "win32", reason="has no fork server")
def test_a_fork_servers_preloads_can_be_read():
    before = compat.forkserver_preloads()
    multiprocessing.set_forkserver_preload(["json"])
    try:
        assert compat.forkserver_preloads() == ["json"]
    finally:
        multiprocessing.set_forkserver_preload(before)


def test_a_running_thread_has_a_frame():
    assert compat.current_frame(threading.current_thread()).f_code.co_name == "current_frame"
    assert compat.current_frame(threading.Thread()) is None


@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
def test_a_generator_gives_the_bits_that_it_draws_from(kind):
    bits = np.random.PCG64(0)
    assert compat.bit_generator(kind(bits)) is bits
