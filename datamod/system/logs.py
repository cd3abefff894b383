"""Keeps chosen lines out of a log for a while."""

import logging
from contextlib import ExitStack


def hiding_log_lines(logger: str, *phrases: str) -> ExitStack:
    """Returns a context, in force at once, that drops the logger's lines with any such phrase."""

    def keeps(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in phrases)

    logging.getLogger(logger).addFilter(keeps)
    (undo := ExitStack()).callback(logging.getLogger(logger).removeFilter, keeps)
    return undo
