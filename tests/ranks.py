"""Real ranks over gloo on loopback, forked from a server that imports Lightning once."""

import multiprocessing
import os
import socket
import time
import traceback
import warnings
from multiprocessing.connection import wait

import torch

from datamod.errors import DataWarning


def on_ranks(count, function, *arguments, seconds=120):
    """What `function`, which must be importable, returns on each rank, with its DataWarnings."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "tests.fitting", "datamod.training.run"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started = []
    try:
        for rank in range(count):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_PORT": port}
            place |= {"LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1"}
            environment = os.environ | {name: str(value) for name, value in place.items()}
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(theirs, environment, function, arguments))
            process.start()
            theirs.close()
            started.append((process, ours))
        deadline, results = time.monotonic() + seconds, {}
        while waiting := [pipe for _, pipe in started if pipe not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, f"{len(waiting)} of {count} ranks hang"
            failure, results[ready[0]] = ready[0].recv()
            assert failure is None, failure
        return [results[pipe] for _, pipe in started]
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def _rank(pipe, environment, function, arguments):
    os.environ.clear()  # the server has the variables of the test that started it
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = function(*arguments)
        ours = [str(each.message) for each in caught if each.category is DataWarning]
        pipe.send((None, (result, ours)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    pipe.poll(None)  # the others may still need this rank
