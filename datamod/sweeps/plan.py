"""Works out a sweep's jobs, and checks all their configs before any job starts."""

from dataclasses import dataclass

from omegaconf import DictConfig

from datamod.config.hydra.compose import Composer
from datamod.config.hydra.jobs import check_with_lightning, check_without_lightning, shared_config
from datamod.errors import ConfigError, Faults
from datamod.sweeps import plugins, reach, space
from datamod.training.goal import Goal


@dataclass(frozen=True)
class SweepPlan:
    """A sweep whose settings have been checked."""

    overrides: list[str]  # for Hydra
    keys: list[str]  # the swept keys
    grid: list[list[str]]  # each job's overrides; empty for a search
    goal: Goal
    jobs_at_once: int
    optimizer_keys: tuple[str, ...] = ()  # swept keys that only datamod's optimizer reads

    @property
    def is_search(self) -> bool:
        """Whether a sweeper chooses the points as it goes."""
        return not self.grid

    def settings_in(self, overrides: list[str]) -> dict[str, str]:
        """Returns a job's values of the swept keys, and of any that the sweeper has added."""
        fixed = {space.key_of(line) for line in self.overrides} - {*self.keys}
        lines = {space.key_of(line): line for line in overrides}
        return {key: space.value_of(line) for key, line in lines.items() if key not in fixed}


def plan_sweep(composer: Composer, typed: list[str], faults: Faults) -> SweepPlan:
    """Checks every job, and returns the plan. Raises any faults, together with `faults`."""
    with faults.collect():
        overrides = _with_params(composer, typed, faults)
        config = shared_config(composer, overrides)
        hydra, is_search = config.hydra, plugins.is_search(config.hydra.sweeper)
        keys = [space.key_of(line) for line in space.swept(overrides)]
        _require_keys_to_sweep(keys, hydra.sweeper, is_search)
        if is_search:
            grid, points = [], space.probes(composer, overrides)
        else:
            grid = points = space.grid_points(composer, overrides)
        faults.extend(plugins.launcher_faults(hydra.launcher))
        checked = [check_without_lightning(composer, point, faults) for point in points]
        jobs = [job for job in checked if job is not None]
        for job in jobs:
            faults.extend(plugins.rank_faults(hydra.launcher, job.get("trainer") or {}))
        goal, *others = {Goal.of(job, is_search) for job in jobs} or {Goal.of(config, is_search)}
        if others:
            faults.append(
                f"The jobs differ in metric or direction, such as {goal.metric} and "
                f"{others[0].metric}, so they cannot be ranked.\nGive all of them the same."
            )
        if is_search:
            typed_keys = {space.key_of(line) for line in typed}
            overrides += plugins.optuna_overrides(hydra.sweeper, goal, typed_keys)
        check_with_lightning(jobs, faults)
        pairs = [(point, job) for point, job in zip(points, checked) if job is not None]
        at_risk = [] if faults else reach.optimizer_keys(keys, pairs)
        faults.extend(reach.unreached(at_risk, pairs))
        if len({repr(job.get("model", {}).get("_target_")) for job in jobs}) > 1:
            at_risk = []  # some of the models may use datamod's optimizer
        at_once = plugins.jobs_at_once(hydra, len(points))
    faults.raise_if_any()
    return SweepPlan(overrides, keys, grid, goal, at_once, tuple(at_risk))


def _with_params(composer: Composer, typed: list[str], faults: Faults) -> list[str]:
    """Moves hydra.sweeper.params to the overrides, so that they are checked like typed ones."""
    params = shared_config(composer, typed).hydra.sweeper.get("params") or {}
    given = {space.key_of(line) for line in typed}
    lines = [f"{key}={value}" for key, value in params.items() if space.key_of(key) not in given]
    moved = composer.accept([*lines, *typed], faults) if lines else typed
    return [*moved, "hydra.sweeper.params=null"] if params else moved


def _require_keys_to_sweep(keys: list[str], sweeper: DictConfig, is_search: bool) -> None:
    for key in keys:
        if key == "sweep" or key.startswith(("hydra.", "hydra/")):
            raise ConfigError(
                f"{key} sets up the sweep, so it cannot be swept.\nGive it one value; to combine "
                "ready configs, write sweep=[optuna,joblib]."
            )
    # The sweeper of Hydra 1.4 has no search_space.
    if is_search and not (keys or sweeper.custom_search_space or sweeper.get("search_space")):
        raise ConfigError(
            "Optuna has nothing to search.\nGive it ranges or choices, as in "
            '"lr=tag(log,interval(1e-4,1e-1))" sampler=random,weighted.'
        )
