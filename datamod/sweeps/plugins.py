"""Checks and sets up Hydra's launchers and sweepers, for `plan_sweep`."""

import os
from collections.abc import Iterator
from importlib import metadata

from omegaconf import DictConfig

from datamod.aliases import Config
from datamod.errors import ConfigError, conflict, show
from datamod.system.cpus import usable_cpus
from datamod.training.goal import Goal


def kind_of(plugin: DictConfig) -> str:
    """Returns the class name of a Hydra launcher or sweeper."""
    return str(plugin._target_).rpartition(".")[2]


def is_search(sweeper: DictConfig) -> bool:
    """Returns whether the sweeper is Optuna's rather than a grid, and refuses any other."""
    if kind_of(sweeper) not in ("BasicSweeper", "OptunaSweeper"):
        raise ConfigError(
            f"hydra.sweeper._target_={sweeper._target_} cannot be told which way the metric is "
            "better.\nUse a grid, or sweep=optuna."
        )
    return kind_of(sweeper) == "OptunaSweeper"


def optuna_overrides(sweeper: DictConfig, goal: Goal, typed: set[str]) -> list[str]:
    """Returns the overrides that set Optuna up. Keys in `typed` were on the command line."""
    direction = getattr(sweeper.direction, "name", sweeper.direction)
    is_chosen = direction != "minimize" or "hydra.sweeper.direction" in typed
    if is_chosen and direction != goal.direction:
        raise ConfigError(
            conflict(
                f"metric={goal.metric} is one to {goal.direction}, but "
                f"hydra.sweeper.direction={direction}",
                "Remove hydra.sweeper.direction, and choose with metric",
            )
        )
    if sweeper.storage and _major_version("optuna") < 3 and _major_version("sqlalchemy") >= 2:
        raise ConfigError(
            "hydra.sweeper.storage needs an SQLAlchemy older than 2, as Hydra's Optuna does.\n"
            'Run: pip install "sqlalchemy<2"'
        )
    has_limit = sweeper.max_failure_rate or "hydra.sweeper.max_failure_rate" in typed
    overrides = [f"hydra.sweeper.direction={goal.direction}"]
    if not has_limit:
        overrides.append("hydra.sweeper.max_failure_rate=1.0")
    return overrides


def _major_version(package: str) -> int:
    return int(metadata.version(package).partition(".")[0])


def jobs_at_once(hydra: DictConfig, points: int) -> int:
    """Returns how many jobs share this machine."""
    sweeper, launcher = hydra.sweeper, hydra.launcher
    if is_search(sweeper):
        batch = min(sweeper.n_jobs, sweeper.n_trials)
    else:
        batch = min(sweeper.max_batch_size or points, points)
    if kind_of(launcher) == "JoblibLauncher":
        limit = launcher.n_jobs
        if limit <= 0:  # n_jobs=-1 means all CPUs, -2 all but one, and so on
            limit += usable_cpus() + 1
        return max(min(batch, limit), 1)
    return max(batch, 1) if kind_of(launcher) == "LocalLauncher" else 1


def launcher_faults(launcher: DictConfig) -> Iterator[str]:
    """Yields the faults of a set-up that would run each job several times."""
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        if (count := os.environ.get(name, "")).isdigit() and int(count) > 1:
            yield (
                f"{name}={count} says that this is one of several ranks, each of which would run "
                "a sweep of its own.\nStart the sweep once, without torchrun or srun, and set "
                "trainer.devices; for several nodes, add sweep=slurm."
            )
    if kind_of(launcher) == "LocalLauncher" and launcher.tasks_per_node != 1:
        yield (
            f"hydra.launcher.tasks_per_node={launcher.tasks_per_node} would run each job that many "
            "times, as only Slurm makes ranks of tasks.\nRemove it, and set trainer.devices."
        )


def rank_faults(launcher: DictConfig, trainer: Config) -> Iterator[str]:
    """Yields the faults of a set-up whose ranks would wait for others that nobody starts."""
    nodes, devices = trainer.get("num_nodes", 1), trainer.get("devices", 1)
    if kind_of(launcher) != "SlurmLauncher":
        if nodes != 1 and kind_of(launcher) in ("BasicLauncher", "JoblibLauncher", "LocalLauncher"):
            yield conflict(
                f"trainer.num_nodes={show(nodes)}, but this sweep's jobs run on one machine",
                "Remove trainer.num_nodes, or add sweep=slurm",
            )
        return
    count = len(devices) if isinstance(devices, list) else devices
    for key, wish, name in (("num_nodes", nodes, "nodes"), ("devices", count, "tasks_per_node")):
        if isinstance(wish, int) and wish > 0 and wish != launcher[name]:
            yield conflict(
                f"trainer.{key}={show(trainer.get(key, 1))}, but Slurm is asked for "
                f"hydra.launcher.{name}={launcher[name]}",
                "Make them equal; the jobs of one sweep all get the same resources",
            )
