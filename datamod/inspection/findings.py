"""What the checks of an inspection report: their figures, findings, remarks and gaps."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

Facts = dict[str, Any]  # what a check has measured, as it appears in the report's JSON


class Finding(NamedTuple):
    """A fault or a remark.

    Attributes:
        code: a stable name, for scripts to match.
        message: what was found.
        way_out: a suggested fix.
    """

    code: str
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
        # The keys are the entries, so each is kept once, in the order found.
        self.findings: dict[Finding, None] = {}
        self.remarks: dict[Finding, None] = {}
        self.gaps: dict[Gap, None] = {}

    def finding(self, code: str, message: str, way_out: str) -> None:
        """Logs a fault."""
        self.findings[Finding(code, message, way_out)] = None

    def remark(self, code: str, message: str, way_out: str = "") -> None:
        """Logs something that may be intended."""
        self.remarks[Finding(code, message, way_out)] = None

    def gap(self, what: str, why: str) -> None:
        """Logs that a check was skipped, or only partly done."""
        self.gaps[Gap(what, why)] = None

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Runs a check, and logs any error in it as a gap, so that the other checks go on.

        The first error other than `CannotTell` also becomes a finding. A later, different error has
        its message in its gap.
        """
        try:
            yield
        except CannotTell as reason:
            self.gap(what, f"Skipped: {reason}.")
        except Exception as error:
            lines = [*str(error).splitlines(), *getattr(error, "__notes__", [])]
            kind, cause = type(error).__name__, " ".join(lines)[:600]
            message = f"Reading raised {kind}: {cause}"
            if not (known := [each.message for each in self.findings if each.code == "read_error"]):
                way_out = "or leave bad samples out with loader.on_error=skip."
                self.finding(
                    "read_error", message, f"Mend the sample, transform or collate, {way_out}"
                )
            ending = f": {cause}" if known and message not in known else "."
            self.gap(what, f"Skipped: reading raised {kind}{ending}")


def override(key: str, value: object) -> str:
    """Returns `key=value`, quoted for Hydra and for a shell."""
    text = str(value)
    if not text.replace(".", "").replace("_", "").isalnum():
        text = '"' + text.replace('"', '\\"') + '"'
    return shlex.quote(f"{key}={text}")


def abbreviate(names: Sequence[object], most: int = 5) -> str:
    """Returns the first `most` names as text, with a count of the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + rest
