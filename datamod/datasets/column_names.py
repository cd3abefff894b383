"""Finding columns by the names that users type, and recognising train, val and test names.

A *part* is one of train, val and test, when the files themselves define that split.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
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
    "validate": "val",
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
_PART_COLUMN = re.compile(r"(.*[-_. ])?(split|set|subset|partition)", re.IGNORECASE)
# Names of held-out rows that some datasets use for validation, and others for the test.
_HELD_OUT = re.compile(
    r"(.*[-_. =/])?(eval|hold[-_ ]?out|held[-_ ]?out)([-_. /].*)?", re.IGNORECASE
)


def is_part_column(name: str) -> bool:
    """Whether a column or a partition has a name such as split or subset."""
    return _PART_COLUMN.fullmatch(name) is not None


def part_named(name: str) -> str:
    """The part that a whole name such as Validation or split=test stands for, or else ""."""
    column, equals, value = name.rpartition("=")
    return PART_NAMES.get(value.strip().lower(), "") if not equals or is_part_column(column) else ""


def split_part(name: str) -> tuple[str, str]:
    """Splits a name such as x_train or train-01 into its part ("" if it has none) and the rest."""
    if not (match := _TAGGED.fullmatch(name)):
        return "", name
    return PART_NAMES[match[2].lower()], "_".join(filter(None, match.group(1, 3)))


def part_in_path(path: str) -> str:
    """The part that a relative path names, or else "". A folder such as split=test comes first."""
    declared = (part_named(piece) for piece in path.split("/") if "=" in piece)
    return next(filter(None, declared), "") or _tagged_part(path)


def _tagged_part(path: str) -> str:
    return next(filter(None, (split_part(piece)[0] for piece in path.split("/"))), "")


def parts_of_files(paths: Sequence[str], notes: list[str]) -> list[str] | None:
    """Each file's part, with "" for one to leave out. None if the files do not come in parts.

    `paths` are relative to the folder that holds them all.
    """
    parts = list(map(part_in_path, paths))
    unnamed = [path for path, part in zip(paths, parts) if not part]
    held_out = set(filter(_HELD_OUT.fullmatch, unnamed))
    has_val_or_test = "val" in parts or "test" in parts
    if "train" not in parts:
        if not has_val_or_test or len(unnamed) == len(held_out):
            return None
        notes.append("No file is named train, so those that are not val or test are trained on.")
        parts = [part or ("" if path in held_out else "train") for path, part in zip(paths, parts)]
    elif not (has_val_or_test or held_out):
        return None
    if others := [path for path, part in zip(paths, parts) if not part]:
        notes.append(f"Left out, as they are not train, val or test: {', '.join(others[:10])}.")
    return parts


def parts_are_corrected(paths: Sequence[str]) -> bool:
    """Whether release 0.1 put these files in other parts than `parts_of_files` does."""
    before = [_tagged_part(re.sub("(?i)validate", "", path)) for path in paths]
    had_parts = "train" in before and ("val" in before or "test" in before)
    return parts_of_files(paths, []) != (before if had_parts else None)


def names_parts(values: Iterable[str]) -> bool:
    """Whether the values of a column such as split tell training rows from held-out ones."""
    parts = {part_named(value) or bool(_HELD_OUT.fullmatch(value)) for value in values} - {False}
    return "train" in parts and len(parts) > 1


def parts_of_rows(
    column: str,
    words: Sequence[str],
    codes: np.ndarray,
    of_files: Parts | None,
    where: Callable[[int], str] = "Row {}".format,
) -> np.ndarray:
    """For each row the index of its part in PARTS, from a column such as split.

    The column's value in a row is `words[codes[row]]`. `of_files` are the parts that the files'
    names give: the rows of a val or test file stay in that part.
    """
    places = [PARTS.index(part) if part else -1 for part in map(part_named, words)]
    parts = np.array(places, np.int8)[codes]
    if of_files is not None:
        for part in ("val", "test"):
            parts[of_files[part]] = PARTS.index(part)
    if (parts < 0).any():
        row = int(parts.argmin())
        raise ConfigError(
            f"{where(row)} has {words[codes[row]]!r} in the column {column}, which gives the other "
            "rows their parts.\nWrite train, val or test in each row. To split the rows anew, drop "
            "or rename the column."
        )
    return parts


def rows_of_parts(parts: np.ndarray) -> Parts:
    """The rows of each part, given each row's index in PARTS."""
    return {part: np.flatnonzero(parts == place) for place, part in enumerate(PARTS)}


def rows_by_part(part_names: Sequence[str], counts: Sequence[int]) -> Parts | None:
    """Each part's rows, from the part and row count of consecutive files. None if no parts."""
    if not any(part_names):
        return None
    return {part: np.flatnonzero(np.repeat(np.equal(part_names, part), counts)) for part in PARTS}


def folded(name: object) -> str:
    """A column's name without case, spaces, hyphens and underscores, for comparing."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def loosely(word: str) -> str:
    """A cell's text without case, extra spaces and a final full stop, for comparing."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".").split())


def bare_number(word: str) -> str:
    """The text "7" for "007" and "7.0", as spreadsheets turn one into the other."""
    return match[1] + match[2] if (match := re.fullmatch(r"(-?)0*(\d+)(?:\.0+)?", word)) else word


class Names:
    """Finds columns or arrays by the names that users type."""

    image_members: Sequence[str] = ()  # the columns that are a tar's image files

    def __init__(self, names: Iterable[str], what: str = "a column") -> None:
        self.names, self._what = list(names), what
        self._exact = set(self.names)
        self._alike: dict[str, list[str]] = {}
        for name in self.names:
            self._alike.setdefault(folded(name), []).append(name)

    def get(self, name: Any) -> str | None:
        """The stored name that matches, ignoring case and spacing. A number may be a position."""
        if str(name) in self._exact:
            return str(name)
        if is_integer(name):
            return self.names[name] if -len(self.names) <= name < len(self.names) else None
        alike = self._alike.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def first(self, *wanted: str | None) -> str | None:
        """The stored name of the first of `wanted` that exists, or None."""
        return next(filter(None, map(self.get, filter(None, wanted))), None)

    def find(self, key: str, name: object) -> str:
        """Like `get`, but raises an error that names the setting `key` if nothing matches."""
        if (found := self.get(name)) is not None:
            return found
        if alike := self._alike.get(folded(name)):
            raise ConfigError(f"{key}={name} may be {' or '.join(alike)}.\nWrite it exactly.")
        lowered = {each.lower(): each for each in self.names}
        near = suggest(name, lowered).removeprefix("Did you mean ").removesuffix("?")
        advice = f"Did you mean {lowered[near]}?" if near in lowered else suggest("", self.names)
        raise ConfigError(f"{key}={name} is not {self._what}.\n{advice}")

    def find_all(self, key: str, value: object, context: ReadContext) -> list[str]:
        """`find` for a setting that lists names. Under a checkpoint, missing ones are skipped."""
        if context.fitted is not None:
            return list(filter(None, map(self.get, listed(value))))
        return [self.find(key, name) for name in listed(value)]


def choose_label(
    names: Names,
    wish: object,
    context: ReadContext,
    unless: object = None,
    also: Iterable[str] = (),
) -> str | None:
    """The label's column: the checkpoint's, or else `wish`, or else one with a usual name.

    `wish` is dataset.label, `unless` is the input's column, and `also` are further names to try.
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
    """The one candidate for the label, or None. Several are refused."""
    if len(found) > 1:
        raise ConfigError(
            f"{' and '.join(found)} could each be the label.\nChoose with dataset.label."
        )
    return found[0] if found else None


def listed(value: Any) -> list[Any]:
    """A setting as a list: empty for None, and of one item for a single value."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def is_hub_name(name: object) -> bool:
    """Whether this looks like org/name on the Hugging Face Hub, and is no local path."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", name) is not None
        and not os.path.exists(name)
    )
