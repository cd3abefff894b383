"""The keys of `datamod prepare`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from datamod.config.schema.base import Count, Options
from datamod.config.value_types import fits
from datamod.errors import show


@dataclass
class PrepareOptions(Options):
    """Where `datamod prepare` runs the tasks of `dataset=shards`.

    Training ignores these keys.
    """

    engine: Literal["local", "slurm", "ray"] = "local"
    """`local` processes, a `slurm` job array, or a `ray` cluster."""
    workers: Count | None = None
    """The tasks that run at once, on one core each. Unset, this machine's cores, 64 on Slurm, or
    all of a Ray cluster."""
    address: str | None = None
    """The Ray cluster to join. Unset, `RAY_ADDRESS`, or else a Ray on this machine."""
    slurm: dict[str, Any] | None = None
    """Arguments of submitit's `SlurmExecutor`, such as `partition`, `mem`, `cpus_per_task` (1) and
    `time` (240 minutes), and the `folder` for its logs (`outputs/prepare`)."""

    def faults(self, key: str) -> Iterator[str]:
        for name, engine in (("address", "ray"), ("slurm", "slurm")):
            if getattr(self, name) and self.engine != engine:
                yield (
                    f"{key}.{name} has no effect under {key}.engine={self.engine}.\n"
                    f"Remove it, or set {key}.engine={engine}."
                )
        slurm = self.slurm or {}
        for name, unit in (("time", "minutes"), ("cpus_per_task", "cores")):
            if not fits(slurm.get(name, 1), Count):
                yield f"{key}.slurm.{name}={show(slurm[name])} is no count.\nGive it in {unit}."
        for name in sorted({"nodes", "ntasks_per_node"} & {*slurm}):
            yield f"Each job is one process, so {key}.slurm.{name} has no use.\nSet {key}.workers."
