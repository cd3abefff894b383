"""The names of columns, as files write them and as users type them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.tables.columns import kind_of, plain
from datamod.datasets.tables.files import Page
from datamod.errors import ConfigError, is_integer, suggest

UNNAMED = "unnamed_"


def typed_name(name: str) -> str:
    """A name as it goes into a list on the command line."""
    return name if re.fullmatch(r"\w+", name, re.ASCII) else f'"{name}"'


def folded(name: object) -> str:
    """What stays of a name whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def with_own_names(page: Page) -> Page:
    """Gives each column a name of its own."""
    columns: dict[str, pa.ChunkedArray] = {}
    for place, (name, column) in enumerate(zip(page.names, page.columns)):
        name = " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())
        if re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name):
            if kind_of(text := plain(column)) == "categorical" and not (
                pc.any(pc.match_substring_regex(text, r"\S")).as_py()
            ):
                continue
            name = f"{UNNAMED}{place}"
        if name in columns:
            if column.equals(columns[name]):
                page.notes.append(f"{page.path.name}: left out a copy of the column {name}.")
                continue
            first, name = name, f"{name}_{place}"
            while name in columns or name in page.names:
                name += "_"
            page.notes.append(f"{page.path.name}: a further column {first} is called {name}.")
        columns[name] = column
    page.names, page.columns = list(columns), list(columns.values())
    return page


class Names:
    """Finds columns by the names that users type."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._exact = list(names), set(names)
        self._alike: dict[str, list[str]] = {}
        for name in names:
            self._alike.setdefault(folded(name), []).append(name)

    def get(self, name: object) -> str | None:
        if str(name) in self._exact:
            return str(name)
        alike = self._alike.get(folded(name), [])
        return alike[0] if len(alike) == 1 else None

    def find(self, key: str, name: Any) -> str:
        """The real name. A number that is no column's name is a position."""
        if (found := self.get(name)) is not None:
            return found
        if is_integer(name) and -len(self.names) <= name < len(self.names):
            return self.names[name]
        if alike := self._alike.get(folded(name)):
            raise ConfigError(f"{key}={name} may be {' or '.join(alike)}.\nWrite it exactly.")
        lowered = {each.lower(): each for each in self.names}
        near = suggest(name, lowered).removeprefix("Did you mean ").removesuffix("?")
        advice = f"Did you mean {lowered[near]}?" if near in lowered else suggest("", self.names)
        raise ConfigError(f"{key}={name} is not a column.\n{advice}")
