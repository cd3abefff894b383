"""The workloads by name."""

import torch

from suite.workloads.in_memory import arrays, inline, large, small, tokens
from suite.workloads.workload import Workload

_IN_MEMORY = {"arrays": arrays, "tokens": tokens, "small": small, "inline": inline, "large": large}


def make(name: str, scale: float, photos: str = "") -> Workload:
    torch.manual_seed(0)
    if name in _IN_MEMORY:
        return _IN_MEMORY[name](scale)
    from suite.workloads.photos import workload  # it needs torchvision

    return workload(photos, scale, cache=name == "cached")
