"""URLs in the settings, and keeping secrets out of what a run saves, logs or publishes.

A secret is named in a URL as $VARIABLE, and filled in only for the request.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from datamod.errors import ConfigError, show

_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_QUERY = re.compile(r"\?(?=[\w.%-]+=|\$\w)")  # a query's "?"; any other "?" is a wildcard
_USER = re.compile(r"(?<=://)(?:[^/@\s:]+:(?!\d+/)[^@\s]*|[^/@\s]+)@")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)")
_ANY_QUERY = re.compile(r"(://[^\s?]*)\?\S*")
_PARAMETER = re.compile(r"[?&;#]([\w.%-]+)=([^&;#\s]*)")
_SECRET_PARAMETER = re.compile(
    r"sig|token|key(?!word)|secret|pass|pwd|credential|auth(?!ors?$)|jwt|hmac|session|ticket"
    r"|^(pw|pin|otp|sas|code)$",
    re.IGNORECASE,
)
_ORDINARY_PARAMETER = re.compile(r"(code|session)=.{0,4}", re.IGNORECASE)  # too short for a secret
_NAMES_A_COLUMN = re.compile(r"dataset.*\.(fields|where|train_where)\.")
_SECRET_KEY = re.compile(
    r"(^|[._])(password|passwd|secret|(api|access|secret)_?key|(access|auth|api|hf|hub)_token)$"
    r"|(^|\.)token$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)(_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter values are not secrets, as in `token: cls`
# $NAME or Hydra's ${...}, and then perhaps the end of a quote or a list on the command line.
_REFERENCE = re.compile(r"""\$([A-Za-z_]\w*|\{.*\})(['",\]})].*)?""")
_TYPED_ITEM = re.compile(r"""[{,]\s*(\w+):\s*['"]?([^,{}'"]+)""")  # a key and its value in {...}
_FROM_THE_ENVIRONMENT = (
    "Put them in environment variables. Name those in the URL of a dataset, a split or a "
    "checkpoint, as in 'https://$USER:$PASSWORD@host/a.tar' or 'https://host/a.tar?$SIGNED', and "
    "in Hydra's own keys as ${oc.env:NAME}. Let other code read them itself; S3 reads "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
)


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def decoded(url: str, name: str) -> str:
    """A file's name, with percent-escapes decoded if `url` is an http(s) URL."""
    return unquote(name) if is_web(url) else name


def split_query(url: str) -> tuple[str, str]:
    """The URL before its query, and the query with its question mark."""
    found = _QUERY.search(url) if is_url(url) else None
    return (url[: found.start()], url[found.start() :]) if found else (url, "")


def with_secrets(url: str) -> str:
    """The URL with $VARIABLES expanded in its user, password and query. Use it only to connect."""

    def value(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise ConfigError(f"{url} needs the environment variable {variable[1]}.\nSet it.")
        return os.environ[variable[1]]

    base, query = split_query(url)
    base = _USER.sub(lambda user: _VARIABLE.sub(value, user[0]), base) if is_url(url) else base
    return base + _VARIABLE.sub(value, query)


def without_secrets(text: str, url: str = "") -> str:
    """The text without the secrets of `url`, and without any URL's user and query, for errors."""
    for name in _VARIABLE.findall(url):
        if secret := os.environ.get(name):
            text = text.replace(secret, f"${name}")
    return _ANY_QUERY.sub(r"\1", _USER.sub("", text))


def shown(value: object) -> str:
    """As `show`, unless the value holds a secret."""
    return "..." if any(_secret_keys("value", value)) else show(value)


def publishable(value: Any, key: str = "") -> Any:
    """The settings without anything that may be a secret, for a service that others read."""
    if isinstance(value, Mapping):
        return {name: publishable(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [item if isinstance(item, int) else publishable(item, key) for item in value]
    if value is not None and _SECRET_KEY.search(key):
        return "..."
    if not isinstance(value, str):
        return value
    for name in filter(_SECRET_VARIABLE.search, os.environ):  # ${oc.env:...} has been resolved
        if len(os.environ[name]) >= _SHORTEST_SECRET:
            value = value.replace(os.environ[name], f"${name}")
    return without_secrets(value)


def require_no_secrets(settings: Mapping[str, object]) -> None:
    """Refuses a secret at any depth. Call it before other checks, whose errors quote values."""
    keys = dict.fromkeys(without_secrets(key) for key in _secret_keys("", settings))
    if keys:
        raise ConfigError(
            f"{', '.join(keys)} is given with credentials, which would be saved in the run's "
            f"config and logs.\n{_FROM_THE_ENVIRONMENT}"
        )


def require_no_typed_secrets(arguments: Iterable[str]) -> None:
    """Refuses a secret on a command line, because Hydra saves all arguments, even overridden."""
    for argument in arguments:
        key, _, value = argument.replace("\\", "").lstrip("+~").partition("=")
        if "://" in key:
            key, value = "An argument", argument
        inner = {f"{key}.{name}": item for name, item in _TYPED_ITEM.findall(value)}
        require_no_secrets({key: value.strip("'\""), **inner})


def _secret_keys(key: str, value: object) -> Iterator[str]:
    """The keys at or below `key` whose values contain a literal secret."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if _has_secret(str(name)):
                yield key
            else:
                yield from _secret_keys(f"{key}.{name}".lstrip("."), item)
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int):  # row numbers come in millions
                yield from _secret_keys(key, item)
    elif isinstance(value, str):
        is_secret_key = _SECRET_KEY.search(key) and not _NAMES_A_COLUMN.match(key)
        is_named_so = is_secret_key and len(value) >= _SHORTEST_SECRET
        if _has_secret(value) or (is_named_so and not _REFERENCE.fullmatch(value)):
            yield key


def _has_secret(text: str) -> bool:
    """Whether a URL in the text contains a literal password, token or signature."""
    if "://" not in text:
        return False
    text = re.sub(r"\$\{[^{}]*\}", "$NAME", text)
    parameters = _PARAMETER.findall(text.partition("://")[2])
    secrets = [
        value
        for name, value in parameters
        if _SECRET_PARAMETER.search(unquote(name))
        and not _ORDINARY_PARAMETER.fullmatch(f"{name}={value}")
    ]
    for found in _USER.finditer(text):
        user, _, password = found[0].removesuffix("@").partition(":")
        # An http(s) user with no password may be a token. Elsewhere it is an account or container.
        is_on_the_web = text[: found.start()].lower().endswith(("http://", "https://"))
        secrets.append(password or (user if is_on_the_web else ""))
    return any(secret and not _REFERENCE.fullmatch(secret) for secret in secrets)
