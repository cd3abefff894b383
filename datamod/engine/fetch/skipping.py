"""Counting what `on_error="skip"` leaves out, and stopping when it is too much."""

import logging

from datamod.engine.messages import BatchReport
from datamod.errors import SkipLimitError

log = logging.getLogger("datamod")

ALLOWED_COUNT = 100  # an epoch fails once its skipped samples exceed both this and the share
ALLOWED_SHARE = 0.05
_LOGGED = 10  # skips logged one by one in an epoch; after that, every 100th


class Skips:
    """Counts and logs skipped samples, and raises SkipLimitError if an epoch has too many."""

    def __init__(self) -> None:
        self.skipped = self.replaced = 0
        self.begin_epoch(0)

    def begin_epoch(self, expected_samples: int) -> None:
        self._expected, self._tried, self._bad = expected_samples, 0, 0

    def count(self, report: BatchReport) -> None:
        self._tried += report.tried
        self.replaced += report.replaced
        for reason in report.skipped:
            self.skipped += 1
            self._bad += 1
            if self._bad <= _LOGGED or self._bad % 100 == 0:
                log.warning("Skipped %s (%d in this epoch)", reason, self._bad)
        if report.replaced:
            log.info("%d other training rows took the place of an empty batch.", report.replaced)
        samples = max(self._expected, self._tried)
        if report.skipped and self._bad > max(ALLOWED_COUNT, ALLOWED_SHARE * samples):
            raise SkipLimitError(
                f"on_error=skip has left out {self._bad} of {samples} samples in this epoch, which "
                f"is more than both {ALLOWED_COUNT} and {ALLOWED_SHARE:.0%}. The last was "
                f"{report.skipped[-1]}\nMend the data, or use on_error=raise to see the traceback."
            )

    def end_epoch(self) -> None:
        if self._bad > _LOGGED:
            log.warning("Skipped %d of %d samples in this epoch.", self._bad, self._tried)
