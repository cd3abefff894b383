"""What an inspection has to say beside its figures."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Finding(NamedTuple):
    code: str  # stable, for scripts to match
    message: str
    way_out: str


class Gap(NamedTuple):
    """Something that was looked at only in part, or not at all."""

    what: str
    why: str


class CannotTell(Exception):
    """The data does not allow this part of the inspection. The message says why."""


class Log:
    """Findings are faults. Remarks are worth knowing, but may well be intended."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.remarks: list[Finding] = []
        self.gaps: list[Gap] = []

    def finding(self, code: str, message: str, way_out: str) -> None:
        _add(self.findings, Finding(code, message, way_out))

    def remark(self, code: str, message: str, way_out: str = "") -> None:
        _add(self.remarks, Finding(code, message, way_out))

    def gap(self, what: str, why: str) -> None:
        _add(self.gaps, Gap(what, why))

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """An error in the user's code ends this part of the inspection, and not the others."""
        try:
            yield
        except CannotTell as reason:
            self.gap(what, f"Skipped: {reason}.")
        except Exception as error:
            lines = [*str(error).splitlines(), *getattr(error, "__notes__", [])]
            message = f"Reading raised {type(error).__name__}: {' '.join(lines)[:600]}"
            if not any(each.code == "read_error" for each in self.findings):
                self.finding(
                    "read_error",
                    message,
                    "Mend the sample, transform or collate, or leave bad samples out with "
                    "loader.on_error=skip.",
                )
            self.gap(what, f"Skipped: reading raised {type(error).__name__}.")


def override(key: str, value: Any) -> str:
    """As it can be pasted into a shell, whatever the value holds."""
    text = str(value)
    if not text.replace(".", "").replace("_", "").isalnum():
        text = '"' + text.replace('"', '\\"') + '"'
    return shlex.quote(f"{key}={text}")


def some(names: list[Any], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + rest


def _add(entries: list[Any], entry: Any) -> None:
    if entry not in entries:
        entries.append(entry)
