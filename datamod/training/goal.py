"""The metric that checkpoints and runs are ranked by, and which way is better."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from omegaconf import DictConfig

from datamod.aliases import Config
from datamod.errors import ConfigError, conflict

_SCORES = dict.fromkeys(("loss", "rmse"), "minimize")
_SCORES |= dict.fromkeys(("acc", "balanced_acc", "miou", "f1", "macro_f1"), "maximize")
_KNOWN = {
    **{f"{split}/{name}": way for split in ("val", "test") for name, way in _SCORES.items()},
    "train/loss": "minimize",
}


@dataclass(frozen=True)
class Goal:
    """A metric's name, and whether to "minimize" or "maximize" it."""

    metric: str
    direction: str
    is_required: bool  # whether a run must log the metric; a grid may have runs without validation

    @classmethod
    def of(cls, config: Config | DictConfig, is_search: bool) -> "Goal":
        """Returns the goal that the config's `metric` and `direction` name, by default val/loss."""
        metric, given = str(config.get("metric") or "val/loss"), config.get("direction")
        overall = re.sub("/.+/", "/", metric)  # val/web/loss has the direction of val/loss
        direction = _KNOWN.get(metric, given or _KNOWN.get(overall))
        if direction is None:
            raise ConfigError(
                f"metric={metric} is not one of datamod's.\nChoose from: {', '.join(_KNOWN)}. For "
                "one that your own code logs, add direction=maximize or direction=minimize."
            )
        if given not in (None, direction):
            raise ConfigError(
                conflict(
                    f"metric={metric} is one to {direction}, but direction={given}",
                    "Remove direction, or name your own metric",
                )
            )
        return cls(metric, direction, is_search or config.get("metric") is not None)

    def on_validation(self) -> "Goal":
        """Returns the goal with val/ in place of test/: selecting on test biases its score."""
        return Goal(re.sub("^test/", "val/", self.metric), self.direction, self.is_required)

    def prefers(self, value: float, best: float | None) -> bool:
        """Returns whether `value` is finite and better than `best`."""
        if not math.isfinite(value) or best is None:
            return math.isfinite(value)
        return value > best if self.direction == "maximize" else value < best

    def fault_in(self, metrics: Mapping[str, float | None]) -> str | None:
        """Returns why a run with these metrics cannot be ranked, or None."""
        if self.metric in metrics:
            return f"{self.metric} is NaN or infinite" if metrics[self.metric] is None else None
        if self.is_required:
            return f"The run has no metric={self.metric}. It has: {', '.join(metrics) or 'none'}"
        return None

    def badness(self, metrics: Mapping[str, float | None]) -> float:
        """Returns a sort key that puts the best run first, and runs without the metric last."""
        value = metrics.get(self.metric)
        if value is None:
            return float("inf")
        return -value if self.direction == "maximize" else value
