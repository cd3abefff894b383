"""One face for pyarrow's file systems and fsspec's, and a client for each process."""

import os
import shutil
import threading
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl, unquote

from datamod.config.urls import is_url, split_query, with_secrets, without_secrets
from datamod.errors import ConfigError, suggest

_OPEN_FILES = 4096  # a remote one holds no descriptor, and spares a request for each read
_DEEPEST_PAGE = 8
_COPIED = 8 << 20
_WEB = ("http://", "https://")
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "sha",
    "blob_id",
    "Last-Modified",
    "last_modified",
    "mtime",
)
_QUERY_KEYS = ("endpoint_override", "scheme", "region", "anonymous")


class StoredFile(NamedTuple):
    url: str  # or a local path
    size: int | None  # None if a web server does not say
    version: str  # changes when it is written
    modified: float = 0.0  # seconds since 1970, where `version` is no finer than those


class Client(Protocol):
    def stat(self, url: str) -> StoredFile | None:
        """None for a folder. Raises FileNotFoundError."""

    def below(self, folder: str, depth: int | None) -> list[str | StoredFile]:
        """The files in it, by their paths from there. Just a path if the listing says no more."""

    def read(self, url: str, start: int, stop: int) -> bytes: ...

    def download(self, url: str, target: Path) -> None: ...


class ArrowClient:
    """For local paths and s3://."""

    def __init__(self, system: Any, is_local: bool) -> None:
        self._system, self._is_local = system, is_local
        self._open = lru_cache(0 if is_local else _OPEN_FILES)(system.open_input_file)

    def stat(self, url: str) -> StoredFile | None:
        from pyarrow.fs import FileType

        info = self._system.get_file_info(self._path(url))
        if info.type == FileType.NotFound:
            raise FileNotFoundError(url)
        return self._described(url, info) if info.is_file else None

    def below(self, folder: str, depth: int | None) -> list[str | StoredFile]:
        from pyarrow.fs import FileSelector

        root = self._path(folder)
        listed = self._system.get_file_info(FileSelector(root, recursive=depth != 1))
        files = (info for info in listed if info.is_file)
        return [self._described(info.path[len(root) :].lstrip("/"), info) for info in files]

    def read(self, url: str, start: int, stop: int) -> bytes:
        try:
            return self._open(self._path(url)).read_at(stop - start, start)  # type: ignore[no-any-return]
        except Exception:
            self._open.cache_clear()  # an open file remembers its size
            raise

    def download(self, url: str, target: Path) -> None:
        stream = self._system.open_input_stream(self._path(url), compression=None)
        with stream, target.open("wb") as file:
            shutil.copyfileobj(stream, file, _COPIED)

    def forget(self) -> None:
        self._open.cache_clear()

    def _path(self, url: str) -> str:
        if self._is_local:
            return url
        bucket, slash, name = split_query(url)[0].partition("://")[2].partition("/")
        return (bucket.rpartition("@")[2] + slash + name).rstrip("/")

    def _described(self, url: str, info: Any) -> StoredFile:
        if self._is_local:
            return StoredFile(url, info.size, str(info.mtime_ns))
        seconds = (info.mtime_ns or 0) // 10**9  # a listing may be finer than a file's own headers
        return StoredFile(url, info.size, str(seconds), seconds)


class FsspecClient:
    def __init__(self, url: str, timeout: float) -> None:
        from fsspec.core import url_to_fs

        self._is_web, keywords = url.startswith(_WEB), {}
        if self._is_web:
            from aiohttp import ClientTimeout

            limits = ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout)
            # Ranges and sizes must be those of the file, and not of a compressed reply.
            headers = {"Accept-Encoding": "identity"}
            keywords = {"client_kwargs": {"timeout": limits, "trust_env": True, "headers": headers}}
        self._system = url_to_fs(with_secrets(url), skip_instance_cache=True, **keywords)[0]

    def stat(self, url: str) -> StoredFile | None:
        if self._is_web and split_query(url)[0].endswith("/"):
            return None
        self._system.invalidate_cache()
        try:
            info = self._system.info(with_secrets(url))
        except FileNotFoundError as error:  # on the web, fsspec says so of every failure
            cause = error.__cause__
            if self._is_web and cause and getattr(cause, "status", None) not in (404, 410):
                raise cause from None
            raise
        return None if info["type"] == "directory" else self._described(url, info)

    def below(self, folder: str, depth: int | None) -> list[str | StoredFile]:
        if self._is_web:
            return list(self._linked(*split_query(folder), depth or _DEEPEST_PAGE))
        root = self._system.info(folder := with_secrets(folder))["name"].rstrip("/")
        # By default, a folder that cannot be listed would be passed over.
        walked = self._system.walk(folder, depth, on_error="raise", detail=True)
        infos = (info for _, _, files in walked for info in files.values())
        return [self._described(info["name"][len(root) :].lstrip("/"), info) for info in infos]

    def _linked(self, folder: str, query: str, depth: int) -> Iterator[str]:
        """What a server's page of a folder links to, inside that folder."""
        page = with_secrets(folder + query)
        for link in self._system.ls(page, detail=False):
            name = link.removeprefix(page.rstrip("/")).lstrip("/").removeprefix("./")
            if not name or "?" in name or "#" in name or name.startswith(".") or is_url(name):
                continue
            if not name.endswith("/"):
                yield name
            elif depth > 1:
                yield from (name + each for each in self._linked(folder + name, query, depth - 1))

    def read(self, url: str, start: int, stop: int) -> bytes:
        return self._system.cat_file(with_secrets(url), start=start, end=stop)  # type: ignore[no-any-return]

    def download(self, url: str, target: Path) -> None:
        self._system.get_file(with_secrets(url), str(target))

    def _described(self, url: str, info: dict[str, Any]) -> StoredFile:
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return StoredFile(url, info.get("size"), version)


# A forked process that used its parent's client would share its connections, and could be given
# the parent's bytes. Nor may it close them, so the parent's clients stay in here.
_clients: dict[tuple[Any, ...], Client] = {}
_locks: dict[int, threading.Lock] = {}


def client_for(url: str, timeout: float) -> Client:
    base, query = split_query(url)
    scheme, _, rest = base.partition("://") if is_url(url) else ("", "", "")
    account = map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID"))
    host = rest if "::" in base else rest.partition("/")[0]  # a chain opens a file of its own
    key = (os.getpid(), scheme, host, scheme == "s3" and query, timeout, *account)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _clients:
            _clients[key] = _new_client(scheme, url, timeout)
        return _clients[key]


def forget_open_files() -> None:
    """Before files are looked for, as they may have been written again."""
    for key, client in list(_clients.items()):
        if key[0] == os.getpid() and isinstance(client, ArrowClient):
            client.forget()


def _new_client(scheme: str, url: str, timeout: float) -> Client:
    from pyarrow import fs

    if not scheme:
        return ArrowClient(fs.LocalFileSystem(), is_local=True)
    try:
        if scheme == "s3":
            return ArrowClient(_s3(url, timeout), is_local=False)
        # Also for gs://, as pyarrow starts to download each file that it opens, holding the GIL.
        return FsspecClient(url, timeout)
    except ConfigError:
        raise
    except (ImportError, ValueError) as error:  # fsspec names the package that it needs
        raise ConfigError(f"Cannot open {url}: {without_secrets(str(error), url)}") from None


def _s3(url: str, timeout: float) -> Any:
    from pyarrow import fs

    keys, variable = _query_keys(url), os.environ.get
    user, _, bucket = with_secrets(url).partition("://")[2].partition("?")[0].rpartition("@")
    if "$" in url.partition("://")[2].partition("/")[0]:
        keys["access_key"], _, keys["secret_key"] = map(unquote, user.partition(":"))
    else:
        bucket = split_query(url)[0].partition("://")[2]
    keys.setdefault(
        "endpoint_override", variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL") or None
    )
    if "region" not in keys:
        region = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION")
        is_amazon = keys["endpoint_override"] is None
        keys["region"] = region or (
            fs.resolve_s3_region(bucket.partition("/")[0]) if is_amazon else "us-east-1"
        )
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)  # the retries are counted by us
    return fs.S3FileSystem(
        request_timeout=timeout, connect_timeout=timeout, retry_strategy=once, **keys
    )


def _query_keys(url: str) -> dict[str, Any]:
    keys: dict[str, Any] = dict(parse_qsl(split_query(with_secrets(url))[1][1:]))
    for key in keys.keys() - set(_QUERY_KEYS):
        raise ConfigError(f"{url} has the unknown option {key}.\n{suggest(key, _QUERY_KEYS)}")
    return keys | {"anonymous": keys.get("anonymous", "").lower() in ("true", "1")}
