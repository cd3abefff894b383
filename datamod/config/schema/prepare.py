"""The keys of `datamod prepare`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from datamod.config.schema.base import Count, Options
from datamod.config.value_types import fits
from datamod.errors import show


@dataclass
class PrepareOptions(Options):
    """Where `datamod prepare` runs its tasks."""

    engine: Literal["local", "slurm", "ray"] = "local"
    workers: Count | None = None  # of one core each
    address: str | None = None  # of a Ray cluster
    slurm: dict[str, Any] | None = None  # arguments of submitit's SlurmExecutor, and its folder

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
