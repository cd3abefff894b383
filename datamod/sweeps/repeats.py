"""Groups a sweep's runs that differ only in fold or seed, so that their scores are averaged."""

import statistics
from dataclasses import dataclass

from datamod.sweeps.records import Run
from datamod.training.goal import Goal

REPEATING_KEYS = ("split.fold", "split.seed", "seed", "loader.seed")


@dataclass
class Configuration:
    """The runs that share all swept settings but their fold or seed."""

    settings: dict[str, str]  # the swept settings that its runs share
    runs: list[Run]

    @property
    def done(self) -> list[Run]:
        """The runs that have finished successfully."""
        return [run for run in self.runs if run.status == "done"]

    def mean(self, metric: str) -> float | None:
        """Returns the metric's mean over the runs that are done."""
        return statistics.fmean(values) if (values := self._values(metric)) else None

    def spread(self, metric: str) -> float | None:
        """Returns the metric's sample standard deviation over the runs that are done."""
        return statistics.stdev(values) if len(values := self._values(metric)) > 1 else None

    def _values(self, metric: str) -> list[float]:
        return [value for run in self.done if (value := run.metrics.get(metric)) is not None]


def configurations(runs: list[Run], goal: Goal) -> list[Configuration]:
    """Groups the runs, with the best mean first; [] unless a fold or seed is swept.

    A group with a run that is not done comes after the complete groups, because it may lack the
    hardest fold.
    """
    if not any(key in run.settings for run in runs for key in REPEATING_KEYS):
        return []
    found: dict[tuple[tuple[str, str], ...], Configuration] = {}
    for run in sorted(runs, key=lambda each: each.number):
        shared = {key: value for key, value in run.settings.items() if key not in REPEATING_KEYS}
        found.setdefault(tuple(shared.items()), Configuration(shared, [])).runs.append(run)

    def order(each: Configuration) -> tuple[int, float]:
        return len(each.runs) - len(each.done), goal.badness({goal.metric: each.mean(goal.metric)})

    return sorted(found.values(), key=order)
