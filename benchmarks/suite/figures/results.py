"""A row's figures, and the goals that they meet or miss. This imports no torch."""

import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

TORCH, PRELOADED, LIMIT = "torch", "torch, preloaded", "limit"
BARE, MODULE = "datamod.DataLoader", "DataModule, seeded"
BEST_PEER, AUTO = "the best peer", "auto"

AUTO_SHARE = 0.85
SEED_MICROSECONDS = 200
LATER_EPOCH_SECONDS = 0.1


def workers_label(count: int | str) -> str:
    if count == AUTO:
        return AUTO
    return "1 worker" if count == 1 else f"{count} workers"


@dataclass
class Measurement:
    family: str
    setting: str
    values: list[float] = field(default_factory=list)
    note: str = ""
    later: list[float] = field(default_factory=list)  # seconds to the first batch of later epochs

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.family, self.setting)))

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def is_ours(self) -> bool:
        return self.family in (BARE, MODULE)


class Verdict(NamedTuple):
    goal: str
    found: str
    is_met: bool


@dataclass
class Row:
    name: str
    title: str
    unit: str  # "samples/s" or "s"
    goal: float  # times the reference's speed
    judged: list[tuple[str, str]]  # the families and settings of ours that the goal is for
    against: str = TORCH
    entries: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seed_batch: int | None = None  # the batch size, where the cost of a seed has a goal
    scaling: list[float] = field(default_factory=list)  # µs a sample at this size and at ten times

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved | {"entries": [Measurement(**entry) for entry in saved["entries"]]})

    @property
    def reference(self) -> Measurement:
        best = self.best_peer() if self.against == BEST_PEER else self.best(self.against)
        if best is None:
            raise ValueError(f"The row {self.name} has no figure for {self.against}.")
        return best

    def speed(self, entry: Measurement) -> float:
        return 1 / entry.median if self.unit == "s" else entry.median

    def ratio(self, entry: Measurement, other: Measurement | None = None) -> float:
        return self.speed(entry) / self.speed(other or self.reference)

    def find(self, family: str, setting: str) -> Measurement | None:
        return self._fastest([e for e in self.entries if e.setting == setting], family)

    def best(self, family: str) -> Measurement | None:
        return self._fastest(self.entries, family)

    def best_peer(self, *but: str) -> Measurement | None:
        families = {e.family for e in self.entries if not e.is_ours} - {LIMIT, *but}
        return self._fastest(self.entries, *families)

    def contestants(self) -> list[Measurement]:
        judged = set(map(tuple, self.judged))
        return [entry for entry in self.entries if (entry.family, entry.setting) in judged]

    def verdicts(self) -> list[Verdict]:
        verdicts = []
        for entry in self.contestants():
            goal, ratio = f"{entry.name}: {self.goal:g}× {self.against}", self.ratio(entry)
            verdicts.append(Verdict(goal, f"{ratio:.2f}×", ratio >= self.goal))
            if entry.later:
                later = statistics.median(entry.later)
                goal = f"{entry.name}: later epochs under {LATER_EPOCH_SECONDS} s"
                verdicts.append(Verdict(goal, f"{later:.3f} s", later < LATER_EPOCH_SECONDS))
        return verdicts + self._seed_verdict() + self._auto_verdict()

    def _seed_verdict(self) -> list[Verdict]:
        if not self.seed_batch or not (seeded := self.find(MODULE, workers_label(0))):
            return []
        extra = (1 / seeded.median - 1 / self.reference.median) * self.seed_batch * 1e6
        goal = f"with seed: at most {SEED_MICROSECONDS} µs a batch more than torch"
        return [Verdict(goal, f"{extra:+.0f} µs", extra <= SEED_MICROSECONDS)]

    def _auto_verdict(self) -> list[Verdict]:
        fixed = self._fastest([e for e in self.entries if e.setting != AUTO], MODULE)
        if fixed is None or not (auto := self.find(MODULE, AUTO)):
            return []
        goal = f"auto: within {1 - AUTO_SHARE:.0%} of the best fixed setting ({fixed.setting})"
        share = self.ratio(auto, fixed)
        return [Verdict(goal, f"{share:.0%}", share >= AUTO_SHARE)]

    def _fastest(self, entries: list[Measurement], *families: str) -> Measurement | None:
        return max((e for e in entries if e.family in families), key=self.speed, default=None)
