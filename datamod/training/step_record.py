"""The format of a run's steps.jsonl, from which the batches of any step can be found again.

Each start or resume appends a `Leg`. Each epoch appends an `EpochSteps` when it begins, and another
when it ends. Nothing is ever removed, because any checkpoint may still be resumed.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from datamod.aliases import State
from datamod.errors import ConfigError
from datamod.state_codec import require_version

FILE, VERSION = "steps.jsonl", 1


@dataclass
class Leg:
    """The part of a run from one start or resume to the next."""

    id: str  # also stored in its checkpoints
    after: str | None  # the id of the leg whose checkpoint this one resumed
    ckpt_path: str | None
    config: str  # the seed and the data's groups, as YAML
    world_size: int
    skip_steps: list[list[int]]
    state: State | None  # the pipeline's state before the first batch
    obstacle: str | None  # why its steps cannot be traced


@dataclass
class EpochSteps:
    """The steps that one leg took in one epoch."""

    leg: str
    step: int  # the number of the first step
    epoch: int  # the loader's epoch
    position: int  # the draws that all ranks had used before the first batch
    batch: int  # the Trainer's number for that batch
    end: int | None  # the Trainer's number for the batch after the last, if known
    accumulation: int  # the Trainer's accumulate_grad_batches
    known: list[Any]  # the resume position (`Bookmark`), with the checksum of a user's sampler
    has_ended: bool = False  # while False, `end` is only where the epoch would end

    def batches_of(self, step: int) -> range:
        """Returns the Trainer's numbers for the batches of `step`.

        The Trainer steps at multiples of `accumulation`, whichever batch it began at.
        """
        first = (self.batch // self.accumulation + step - self.step) * self.accumulation
        end = first + self.accumulation
        return range(max(first, self.batch), end if self.end is None else min(end, self.end))


def append(folder: Path, entry: Leg | EpochSteps) -> None:
    """Appends an entry to the folder's steps.jsonl."""
    with (folder / FILE).open("a") as file:
        # A leg starts on a new line, even if a kill has cut the last line short.
        lead = "\n" if isinstance(entry, Leg) and file.tell() else ""
        file.write(lead + json.dumps({"version": VERSION, **asdict(entry)}) + "\n")


def find_step(folder: Path, step: int) -> tuple[Leg, EpochSteps]:
    """Returns the leg and epoch that took `step`, among those that led to the latest weights."""
    legs = _read(folder)
    if not legs:
        raise ConfigError(
            f"{folder} has no steps in {FILE}, so its ranks and resumes are not known: it took no "
            "step, or datamod 0.1 trained it.\nIf you know them, use pipeline.rows_at in Python."
        )
    wanted: str | None = legs[-1][0].id
    for leg, stretches in reversed(legs):
        if leg.id != wanted:
            continue
        if leg.obstacle and stretches[0].step <= step:
            raise ConfigError(leg.obstacle)
        if begun := [each for each in stretches if each.step <= step]:
            if not begun[-1].batches_of(step):
                raise ConfigError(f"The run has not reached step {step}.\nSteps count from 0.")
            return leg, begun[-1]
        wanted, earliest = leg.after, leg
    raise ConfigError(
        f"Step {step} was before the run resumed from {earliest.ckpt_path}, and {folder} has no "
        "record of it.\nTrace the run that saved that checkpoint, unless datamod 0.1 trained it."
    )


def _read(folder: Path) -> list[tuple[Leg, list[EpochSteps]]]:
    """Returns the legs that have begun a step, oldest first, each with its epochs."""
    legs: dict[str, tuple[Leg, list[EpochSteps]]] = {}
    for line in (folder / FILE).read_bytes().splitlines() if (folder / FILE).exists() else ():
        try:
            entry = json.loads(line)
        except ValueError:  # the line is empty, or a kill has cut it short
            continue
        require_version(entry, VERSION, "step record")
        del entry["version"]
        try:
            if "leg" in entry:
                legs[entry["leg"]][1].append(EpochSteps(**entry))
            else:
                legs[entry["id"]] = Leg(**entry), []
        except (KeyError, TypeError) as error:
            raise ConfigError(f"{folder / FILE} is damaged ({error!r}).\nRestore it.") from None
    return [each for each in legs.values() if each[1]]
