"""URLs in the settings. These are saved and logged, so a secret is named there as $VARIABLE."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from datamod.errors import ConfigError

_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_QUERY = re.compile(r"\?(?=[\w.%-]+=|\$\w)")  # any other question mark is a wildcard
_USER = re.compile(r"(?<=://)(?:[^/@\s:]+:(?!\d+/)[^@\s]*|[^/@\s]+)@")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)")
_SECRET_NAME = re.compile(r"sig|token|key|secret|pass|credential|auth|jwt", re.IGNORECASE)
_ANY_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
# Their user names an account or a container. On the web it may be a token.
_NAMES_A_USER = ("abfs", "az", "ftp", "hdfs", "sftp", "smb", "ssh", "webhdfs", "oci")


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def decoded(url: str, name: str) -> str:
    """A file's own name, from how it is written below `url`. Only the web escapes names."""
    return unquote(name) if is_web(url) else name


def split_query(url: str) -> tuple[str, str]:
    """The URL before its query, and the query with its question mark."""
    found = _QUERY.search(url) if is_url(url) else None
    return (url[: found.start()], url[found.start() :]) if found else (url, "")


def with_secrets(url: str) -> str:
    """For a client only: the variables in its user, password and query are filled in."""

    def value(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise ConfigError(f"{url} needs the environment variable {variable[1]}.\nSet it.")
        return os.environ[variable[1]]

    base, query = split_query(url)
    base = _USER.sub(lambda user: _VARIABLE.sub(value, user[0]), base) if is_url(url) else base
    return base + _VARIABLE.sub(value, query)


def without_secrets(text: str, url: str = "") -> str:
    """For a client's error about `url`, which may quote what it was given."""
    for name in _VARIABLE.findall(url):
        if secret := os.environ.get(name):
            text = text.replace(secret, f"${name}")
    return _ANY_QUERY.sub(r"\1", _USER.sub("", text))


def secret_faults(key: str, value: Any) -> Iterator[str]:
    """For each URL in a setting that spells out a secret. The message does not."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from secret_faults(f"{key}.{name}", item)
    elif isinstance(value, list | tuple):
        for item in value[:100_000]:
            yield from secret_faults(key, item)
    elif is_url(value) and _has_secret(value):
        yield (
            f"{key}={without_secrets(value)} is given with credentials, which would be saved in "
            "the run's config and logs.\nPut them in environment variables, and name those in the "
            "URL, as in 'https://$USER:$PASSWORD@host/a.tar' or 'https://host/a.tar?$SIGNED'. S3 "
            "also reads AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def _has_secret(url: str) -> bool:
    base, query = split_query(url)
    pairs = (pair.partition("=") for pair in query[1:].split("&"))
    secrets = [value for name, _, value in pairs if _SECRET_NAME.search(name)]
    for found in _USER.findall(base):
        user, _, password = found.removesuffix("@").partition(":")
        secrets.append(password or ("" if base.startswith(_NAMES_A_USER) else user))
    return any(secret and not _VARIABLE.fullmatch(secret) for secret in secrets)
