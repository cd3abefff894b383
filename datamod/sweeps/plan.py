"""Working out what a command will run, and checking all of it before any of it starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from datamod.config.hydra.compose import Composer
from datamod.config.parse import to_plain
from datamod.config.rules import check_run_config
from datamod.errors import ConfigError, Faults
from datamod.sweeps import plugins, space
from datamod.sweeps.goal import Goal


@dataclass(frozen=True)
class SweepPlan:
    overrides: list[str]  # for Hydra
    keys: list[str]  # those that are swept
    grid: list[list[str]]  # each job's overrides; empty for a search
    goal: Goal
    jobs_at_once: int

    @property
    def searches(self) -> bool:
        return not self.grid

    def settings_in(self, overrides: list[str]) -> dict[str, str]:
        """A job's values of the swept keys, and of any that the sweeper has added."""
        fixed = {space.key_of(line) for line in self.overrides} - {*self.keys}
        lines = {space.key_of(line): line for line in overrides}
        return {key: space.value_of(line) for key, line in lines.items() if key not in fixed}


def shared_config(composer: Composer, overrides: list[str]) -> DictConfig:
    """The config without what is swept, and with Hydra's own part."""
    swept = space.swept(overrides)
    config = composer.compose([line for line in overrides if line not in swept], as_a_job=True)
    with open_dict(config):
        config.hydra = HydraConfig.get()
    return config


def check_job(composer: Composer, overrides: list[str], faults: Faults) -> dict | None:
    """The job's config, unless it has faults."""
    with faults.collect():
        config = to_plain(composer.compose(overrides, as_a_job=True))
        check_run_config(config)
        return config  # type: ignore[no-any-return]
    return None


def plan_sweep(composer: Composer, typed: list[str], faults: Faults) -> SweepPlan:
    """`faults` are those found so far. All are raised together."""
    with faults.collect():
        overrides = _with_params(composer, typed, faults)
        config = shared_config(composer, overrides)
        hydra, keys = config.hydra, [space.key_of(line) for line in space.swept(overrides)]
        searches = plugins.is_search(hydra.sweeper)
        _require_keys_to_sweep(keys, hydra.sweeper, searches)
        points = (space.probes if searches else space.grid_points)(composer, overrides)
        faults.extend(plugins.launcher_faults(hydra.launcher))
        jobs = [job for point in points if (job := check_job(composer, point, faults))]
        for job in jobs:
            faults.extend(plugins.rank_faults(hydra.launcher, job.get("trainer") or {}))
        goal, *others = {Goal.of(job, searches) for job in jobs} or [Goal.of(config, searches)]  # type: ignore[arg-type]
        if others:
            faults.append(
                f"The jobs differ in metric or direction, such as {goal.metric} and "
                f"{others[0].metric}, so they cannot be ranked.\nGive all of them the same."
            )
        if searches:
            typed_keys = {space.key_of(line) for line in typed}
            overrides += plugins.optuna_overrides(hydra.sweeper, goal, typed_keys)
        at_once = plugins.jobs_at_once(hydra, len(points))
    faults.raise_if_any()
    return SweepPlan(overrides, keys, [] if searches else points, goal, at_once)


def _with_params(composer: Composer, typed: list[str], faults: Faults) -> list[str]:
    """Moves hydra.sweeper.params to the overrides, where they are accepted and checked alike."""
    params = shared_config(composer, typed).hydra.sweeper.get("params") or {}
    given = {space.key_of(line) for line in typed}
    lines = [f"{key}={value}" for key, value in params.items() if space.key_of(key) not in given]
    moved = composer.accept([*lines, *typed], faults) if lines else typed
    return [*moved, *["hydra.sweeper.params=null"] * bool(params)]


def _require_keys_to_sweep(keys: list[str], sweeper: DictConfig, searches: bool) -> None:
    for key in keys:
        if key == "sweep" or key.startswith(("hydra.", "hydra/")):
            raise ConfigError(
                f"{key} sets up the sweep, so it cannot be swept.\nGive it one value; to combine "
                "ready configs, write sweep=[optuna,joblib]."
            )
    if searches and not (keys or sweeper.custom_search_space or sweeper.search_space):
        raise ConfigError(
            "Optuna has nothing to search.\nGive it ranges or choices, as in "
            '"lr=tag(log,interval(1e-4,1e-1))" sampler=random,weighted.'
        )


@contextmanager
def resolving() -> Iterator[None]:
    """For reading Hydra's own keys, which may refer to others."""
    try:
        yield
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        raise ConfigError(
            f"{error.full_key} cannot be resolved: {problem}\nSet it on the command line."
        ) from None
