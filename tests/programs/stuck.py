"""Stays in a long training step, with one worker idle and one stuck in a sample."""

import signal
import time
from pathlib import Path

from datamod import DataLoader


class Stuck:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        time.sleep(600 * (index == 1))
        return index


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in DataLoader(Stuck(), num_workers=2, multiprocessing_context="fork"):
        time.sleep(0.5)
        Path("running").touch()
        time.sleep(600)
