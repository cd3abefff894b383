"""What the usual names of fields and parts mean, and the settings that overrule them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from datamod.datasets.reader import ReadContext
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, is_integer, suggest

PART_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
INPUT_NAMES = ("x", "data", "input", "inputs", "features", "image", "images")
LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class")
TOKEN_NAMES = ("input_ids", "token_ids", "tokens", "ids")
_PART = "|".join(sorted(PART_NAMES, key=len, reverse=True))
_TAGGED = re.compile(rf"(?:(.*)[-_. ])?({_PART})(?:[-_. ](.*))?", re.IGNORECASE | re.ASCII)


def split_part(name: str) -> tuple[str, str]:
    """The part that x_train, train-01 and the like name, or else ""; and the rest of the name."""
    if not (match := _TAGGED.fullmatch(name)):
        return "", name
    return PART_NAMES[match[2].lower()], "_".join(filter(None, match.group(1, 3)))


def rows_by_part(homes: Sequence[str], counts: Sequence[int]) -> Parts | None:
    """Of runs of rows end to end, each with its part and its length. None if none has a part."""
    if not any(homes):
        return None
    return {part: np.flatnonzero(np.repeat(np.equal(homes, part), counts)) for part in PARTS}


def folded(name: object) -> str:
    """What stays of a name whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def loosely(word: str) -> str:
    """What stays of a cell's text however it was typed."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".").split())


def bare_number(word: str) -> str:
    """7 for 007 and 7.0, as spreadsheets and pandas turn one into the other."""
    return match[1] + match[2] if (match := re.fullmatch(r"(-?)0*(\d+)(?:\.0+)?", word)) else word


class Names:
    """Finds columns or arrays by the names that users type."""

    def __init__(self, names: Iterable[str], what: str = "a column") -> None:
        self.names, self._what = list(names), what
        self._exact = set(self.names)
        self._alike: dict[str, list[str]] = {}
        for name in self.names:
            self._alike.setdefault(folded(name), []).append(name)

    def get(self, name: Any) -> str | None:
        """The real name. A number that is no column's name is a position."""
        if str(name) in self._exact:
            return str(name)
        if is_integer(name):
            return self.names[name] if -len(self.names) <= name < len(self.names) else None
        alike = self._alike.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def first(self, *wanted: str | None) -> str | None:
        return next(filter(None, map(self.get, filter(None, wanted))), None)

    def find(self, key: str, name: Any) -> str:
        """As `get`, for a setting that must name one."""
        if (found := self.get(name)) is not None:
            return found
        if alike := self._alike.get(folded(name)):
            raise ConfigError(f"{key}={name} may be {' or '.join(alike)}.\nWrite it exactly.")
        lowered = {each.lower(): each for each in self.names}
        near = suggest(name, lowered).removeprefix("Did you mean ").removesuffix("?")
        advice = f"Did you mean {lowered[near]}?" if near in lowered else suggest("", self.names)
        raise ConfigError(f"{key}={name} is not {self._what}.\n{advice}")

    def find_all(self, key: str, value: Any, context: ReadContext) -> list[str]:
        """For a setting that lists names. A file to try a checkpoint on may lack some."""
        if context.fitted is not None:
            return list(filter(None, map(self.get, listed(value))))
        return [self.find(key, name) for name in listed(value)]


def choose_label(
    names: Names, wish: Any, context: ReadContext, unless: Any = None, also: Iterable[str] = ()
) -> str | None:
    """The checkpoint's label, or dataset.label, or the one with a usual name.

    `unless` is the input, and `also` are names to try after the usual ones.
    """
    if context.fitted is not None:
        return names.first(context.fitted.get("label"))
    if wish is not None:
        return None if wish == "none" and not names.get(wish) else names.find("dataset.label", wish)
    taken = None if unless is None else names.get(unless)
    for usual in (LABEL_NAMES[:1], LABEL_NAMES[1:], also):
        if found := [name for name in map(names.get, usual) if name not in (None, taken)]:
            return only_label(found)
    return None


def only_label(found: list[Any]) -> str | None:
    if len(found) > 1:
        raise ConfigError(
            f"{' and '.join(found)} could each be the label.\nChoose with dataset.label."
        )
    return found[0] if found else None


def listed(value: Any) -> list[Any]:
    """A setting that takes one name, several or none."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def is_hub_name(name: object) -> bool:
    """Such as org/name, if no file is called so. A mistyped path should not go to the network."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", name) is not None
        and not os.path.exists(name)
    )
