"""The findings, remarks and gaps that an inspection collects."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Finding(NamedTuple):
    """A fault or remark: its `code`, a `message`, and a suggested fix in `way_out`."""

    code: str  # stable, for scripts to match
    message: str
    way_out: str


class Gap(NamedTuple):
    """A check that was skipped or only partly done, with the reason."""

    what: str
    why: str


class CannotTell(Exception):
    """Raised when the data does not allow a check. The message says why."""


class Log:
    """Collects an inspection's findings (faults), remarks (possibly intended) and gaps."""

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
        """Runs a check, and logs any error in it as a gap, so that the other checks go on.

        The first error other than `CannotTell` also becomes a finding.
        """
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
    """Returns `key=value`, quoted for Hydra and for a shell."""
    text = str(value)
    if not text.replace(".", "").replace("_", "").isalnum():
        text = '"' + text.replace('"', '\\"') + '"'
    return shlex.quote(f"{key}={text}")


def some(names: list[Any], most: int = 5) -> str:
    """Returns the first `most` names as text, with a count of the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + rest


def _add(entries: list[Any], entry: Any) -> None:
    if entry not in entries:
        entries.append(entry)
