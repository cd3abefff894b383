"""Prints whether the fork server had imported torch before it forked a worker.

Then, whether two processes of the user's own draw different numbers.
"""

import multiprocessing

import psutil


def probe(_):
    return any("libtorch" in each.path for each in psutil.Process().parent().memory_maps())


def draw(results):
    import numpy as np
    import torch

    results.put((np.random.rand(), torch.rand(1).item()))


if __name__ == "__main__":
    from datamod import DataLoader

    print(*DataLoader([0], collate_fn=probe, num_workers=1, multiprocessing_context="forkserver"))
    context = multiprocessing.get_context("forkserver")
    results = context.SimpleQueue()
    for _ in range(2):
        context.Process(target=draw, args=(results,)).start()
    print(all(one != other for one, other in zip(results.get(), results.get())))
