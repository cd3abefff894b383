"""Keeps chosen lines out of a log for a while."""

import logging
from contextlib import ExitStack


def hiding_log_lines(logger: str, *phrases: str) -> ExitStack:
    """Drops the logger's lines with any of `phrases`, from now until the context exits."""

    def keeps(record: logging.LogRecord) -> bool:
        return not any(phrase in record.getMessage() for phrase in phrases)

    logging.getLogger(logger).addFilter(keeps)
    (undo := ExitStack()).callback(logging.getLogger(logger).removeFilter, keeps)
    return undo
