"""The CPUs that this process may use, and whether it can start others."""

import math
import multiprocessing
import os
from contextlib import suppress
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """Returns the number of CPUs that the affinity mask and any container's quota allow."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([count, *(math.ceil(quota) for quota in _quotas())]))


def cpus_per_rank(local_ranks: int | None = None) -> int:
    """Returns this rank's share of the CPUs. LOCAL_WORLD_SIZE overrides `local_ranks`."""
    usable, under_torchrun = usable_cpus(), _count_in("LOCAL_WORLD_SIZE")
    ranks = under_torchrun or local_ranks or 1
    # Slurm may have bound this task to its share already, so divide Slurm's own totals.
    total = _count_in("SLURM_CPUS_ON_NODE") or usable
    if for_each_task := _count_in("SLURM_CPUS_PER_TASK"):
        tasks = ranks_on_node(_count_in("SLURM_NTASKS") or ranks)
        total = for_each_task * (1 if under_torchrun else min(tasks, ranks))
    return max(min(usable, total // ranks), 1)


def ranks_on_node(world_size: int) -> int:
    """Returns the number of ranks on this machine; all of them unless the launcher says so."""
    nodes = _count_in("SLURM_NNODES", "GROUP_WORLD_SIZE", "NNODES") or 1
    under_mpi = _count_in("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    return under_mpi or math.ceil(world_size / nodes)


def _count_in(*variables: str) -> int:
    """Returns the number in the first of these environment variables that holds one, or 0."""
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdigit()), 0)


def foreign_start_method() -> str | None:
    """Returns multiprocessing's start method if it is a third party's, such as joblib's "loky"."""
    method = multiprocessing.get_start_method(allow_none=True)
    return None if method in ("fork", "spawn", "forkserver") else method


def _quotas() -> list[float]:
    """Returns the CPU quotas of this process's cgroups (v1 or v2) and their parents."""
    own = ["/"]
    with suppress(OSError):
        own += [line.split(":", 2)[-1] for line in _OWN_CGROUPS.read_text().splitlines()]
    groups = {each.relative_to("/") for path in own for each in (Path(path), *Path(path).parents)}
    quotas = []
    for group in groups:
        with suppress(OSError, ValueError):  # "max" is no limit
            quota, period = (_CGROUPS / group / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):
            folder = _CGROUPS / "cpu" / group
            quota, period = ((folder / f"cpu.cfs_{n}_us").read_text() for n in ("quota", "period"))
            quotas.append(int(quota) / int(period))
    return [quota for quota in quotas if quota > 0]
