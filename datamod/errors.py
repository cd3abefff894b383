"""datamod's exceptions and warnings, and helpers that format their messages."""

import difflib
import numbers
import reprlib
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

__all__ = ["ConfigError", "DataWarning", "SkipLimitError", "StateError", "WorkerError"]


class ConfigError(ValueError):
    """Settings that are wrong, conflict, or do not fit the data."""

    @property
    def faults(self) -> list[str]:
        """The message for each mistake. One error reports all the mistakes that were found."""
        return list(self.args)

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        items = (
            f"{number:>2}. " + textwrap.indent(fault, "    ").lstrip()
            for number, fault in enumerate(self.args, 1)
        )
        return "\n".join([f"{len(self.args)} faults in the settings:", *items])


class StorageError(ConfigError):
    """A file that cannot be reached, or has changed. `on_error="skip"` never passes over it."""


class StateError(ValueError):
    """Saved state that does not belong to this loader, or that this release cannot read."""


class WorkerError(RuntimeError):
    """A worker timed out, or died and could not be replaced."""


class SkipLimitError(RuntimeError):
    """`on_error="skip"` met too many bad samples to go on."""


class DataWarning(UserWarning):
    """Loading goes on, but probably not as intended."""


class Faults(list[str]):
    """A list of error messages, collected so that the user sees all mistakes in one run."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.extend(error.faults)

    def raise_if_any(self) -> None:
        if self:
            raise ConfigError(*dict.fromkeys(self))


def annotate(error: BaseException, note: str) -> None:
    """Add a note to an exception, even to one that is a frozen dataclass."""
    vars(error).setdefault("__notes__", []).append(note)


def conflict(clash: str, way_out: str) -> str:
    """Return the message for two settings that contradict each other."""
    return f"Conflicting settings: {clash}.\n{way_out}."


def suggest(word: object, known: Iterable[object], prefix: str = "") -> str:
    """A sentence that offers the nearest of `known`, or else lists them."""
    names = [str(name) for name in known]
    if near := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean {prefix}{near[0]}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def abbreviate(names: Iterable[str], most: int = 5) -> str:
    """The first `most` names for a message, and a count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def show(value: object) -> str:
    """A value as the user would type it on the command line, kept short."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | numbers.Number):
        return str(value)
    if isinstance(value, list | tuple | dict | range):
        return reprlib.repr(value)
    return getattr(value, "__name__", type(value).__name__)


def import_extra(module: str, wish: str) -> Any:
    """Import a module of an optional dependency. `wish` is the setting that needs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != (package := module.partition(".")[0]):
            raise
        raise ConfigError(
            f"{wish} needs the package {package}.\nRun: pip install {package}"
        ) from None


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def require_count(name: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        raise ConfigError(
            f"{name} should be a positive integer value, but got {name}={show(value)}."
        )
    return int(value)


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} should be a boolean value, but got {name}={value!r}.")
    return value
