"""Prints whether the fork server had imported torch before it forked a worker."""

import sys

HAD_TORCH = "torch" in sys.modules


def probe(_):
    return HAD_TORCH


if __name__ == "__main__":
    from datamod import DataLoader

    print(*DataLoader([0], collate_fn=probe, num_workers=1, multiprocessing_context="forkserver"))
