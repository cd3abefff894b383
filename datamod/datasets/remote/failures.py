"""Classifies the errors of pyarrow, fsspec and aiohttp, so that `Storage` knows what to retry."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from datamod.config.urls import is_web, without_secrets

_S3_DENIAL = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|status 403")


class RequestFailure(NamedTuple):
    cause: str  # without secrets
    is_absent: bool
    is_denied: bool
    is_answered: bool  # False if the server was not reached
    wait: float  # the seconds that the server's Retry-After header asks for


def failure_of(error: Exception, url: str) -> RequestFailure:
    """What a client's error for `url` means."""
    is_absent = isinstance(error, FileNotFoundError)
    text = "it is missing (404)" if is_absent and is_web(url) else str(error)
    reply = getattr(error, "response", error)
    status = getattr(reply, "status", None) or getattr(reply, "status_code", None)
    is_from_s3 = "AWS Error" in text and "NETWORK_CONNECTION" not in text
    is_denied = isinstance(error, PermissionError) or bool(_S3_DENIAL.search(text))
    return RequestFailure(
        cause=without_secrets(text, url).strip()[:300].rstrip(".") or type(error).__name__,
        is_absent=is_absent,
        is_denied=is_denied or status in (401, 403),
        is_answered=status is not None or is_from_s3 or is_absent,
        wait=_seconds((getattr(reply, "headers", None) or {}).get("Retry-After", "0")),
    )


def _seconds(retry_after: str) -> float:
    """The wait in seconds, from a Retry-After header that holds a number or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return 0
