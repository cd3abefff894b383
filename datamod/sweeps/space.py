"""Parses a sweep's overrides, and lists the points (one job's overrides) to check in advance."""

import math
import random
from collections.abc import Iterable
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import HydraException

from datamod.config.hydra.compose import Composer
from datamod.errors import ConfigError

_MAX_PROBES = 100


def parse(line: str) -> Override:
    """Parses one override with Hydra's grammar."""
    try:
        return OverridesParser.create().parse_overrides([line])[0]
    except HydraException as error:
        raise ConfigError(
            f"Cannot read {line}: {str(error).splitlines()[0]}\nWrite values as in 1,2 or "
            "interval(0,1), and quote those with spaces, commas or brackets."
        ) from None


def key_of(line: str) -> str:
    """Returns an override's key, without a leading + or ~."""
    return line.partition("=")[0].lstrip("+~")


def value_of(line: str) -> str:
    """Returns an override's value as it was typed, but without quotes."""
    value = parse(line).value()
    return value.text if isinstance(value, QuotedString) else line.partition("=")[2]


def swept(lines: Iterable[str]) -> list[str]:
    """Returns the overrides that have several values or a range."""
    return [line for line in lines if parse(line).is_sweep_override()]


def grid_points(composer: Composer, lines: list[str]) -> list[list[str]]:
    """Returns the overrides of each job in a grid."""
    for line in swept(lines):
        if not parse(line).is_discrete_sweep():
            raise ConfigError(
                f"{line.lstrip('+')} has no values for a grid to go through.\n"
                "List them, or add sweep=optuna."
            )
    return composer.points(lines)


def probes(composer: Composer, lines: list[str]) -> list[list[str]]:
    """Returns points to check in place of a search: its choices, and the ends of its ranges."""
    axes = [_probed_values(composer, line) for line in lines]
    if math.prod(map(len, axes)) <= _MAX_PROBES:
        return [list(point) for point in product(*axes)]
    draws = random.Random(0)
    return [[draws.choice(axis) for axis in axes] for _ in range(_MAX_PROBES)]


def _probed_values(composer: Composer, line: str) -> list[str]:
    override, key = parse(line), line.partition("=")[0]
    if not override.is_sweep_override():
        return [line]
    span: Any = override.value()
    if override.is_interval_sweep():
        return [f"{key}={span.start}", f"{key}={span.end}"]
    if override.is_range_sweep() and not span.shuffle:  # Optuna includes the stop
        last = span.stop - (span.stop - span.start) % span.step
        return [f"{key}={span.start}", f"{key}={last}"]
    return [choice for (choice,) in composer.points([line])]
