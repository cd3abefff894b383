"""Tells rank 0 from a job's other processes, even before the process group is initialised."""

import os

import torch.distributed as dist


def is_first_process() -> bool:
    """Returns whether this is rank 0, or a process outside any distributed job."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"
