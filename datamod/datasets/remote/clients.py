"""One interface, `Client`, over the file systems of pyarrow and fsspec, for use by `Storage`."""

import os
import re
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar
from urllib.parse import parse_qsl, unquote

from datamod.config.urls import is_url, is_web, split_query, with_secrets, without_secrets
from datamod.datasets.remote.web import as_sent, linked_names
from datamod.errors import ConfigError, suggest
from datamod.system.atomic_write import replacing

if TYPE_CHECKING:
    from pyarrow import fs

T = TypeVar("T")
_OPEN_FILES = 4096  # cached remote handles; each holds no descriptor, and saves a request per read
_DEEPEST_PAGE = 32  # levels of a web server's folder pages that are followed
_COPIED = 8 << 20  # bytes that are copied at a time
_VERSION_KEYS = "ETag etag generation sha blob_id Last-Modified last_modified mtime".split()
_QUERY_KEYS = ("endpoint_override", "scheme", "region", "anonymous")
_WRONG_REGION = re.compile(r"status 30[17]|status 400|Redirect|AuthorizationHeaderMalformed")
_RIGHT_REGION = re.compile(r"bucket is located in '([a-z0-9-]+)'")


class StoredFile(NamedTuple):
    """One version of a file, as a listing describes it."""

    url: str  # or a local path
    size: int | None  # None if a web server does not say
    version: str  # changes when the file is written; empty if the store does not say
    modified: float = 0.0  # the Unix time, if `version` only has a resolution of seconds


# A folder's contents by relative path; a subfolder's path ends with a slash. The value is None
# where the listing gives only the name.
Listing = dict[str, StoredFile | None]


class Client(Protocol):
    """Single attempts at requests to one store. `Storage` adds the retries and messages."""

    def stat(self, url: str) -> StoredFile | None:
        """The file, or None for a folder. Raises FileNotFoundError."""

    def below(self, folder: str, depth: int | None) -> Listing:
        """What a folder holds, down to `depth` levels, or to all for None."""

    def read(self, url: str, start: int, stop: int) -> bytes: ...

    def download(self, url: str, target: Path) -> None: ...

    def upload(self, source: Path, url: str) -> None:
        """Writes a file atomically. Raises PermissionError if the place is read-only."""

    def forget(self) -> None:
        """Clears cached listings and handles, because files may have been rewritten."""


class ArrowClient:
    """The client for local paths and s3://."""

    def __init__(self, system: "fs.FileSystem", is_local: bool) -> None:
        self._system, self._is_local = system, is_local
        self._open = lru_cache(0 if is_local else _OPEN_FILES)(system.open_input_file)

    def stat(self, url: str) -> StoredFile | None:
        from pyarrow.fs import FileType

        info = self._system.get_file_info(self._path(url))
        if info.type == FileType.NotFound:
            raise FileNotFoundError(url)
        return self._described(url, info) if info.is_file else None

    def below(self, folder: str, depth: int | None) -> Listing:
        from pyarrow.fs import FileSelector

        root = self._path(folder)
        listed = self._system.get_file_info(FileSelector(root, recursive=depth != 1))
        found: Listing = {}
        for info in listed:
            name = info.path[len(root) :].lstrip("/")
            if info.is_file:
                found[name] = self._described(name, info)
            else:
                found[name + "/"] = None
        if self._is_local:  # pyarrow passes over broken links
            for inner in ["", *(name for name in found if name.endswith("/") and depth != 1)]:
                for entry in os.scandir(os.path.join(root, inner)):
                    if entry.is_symlink() and not os.path.exists(entry):
                        found[inner + entry.name] = None
        return found

    def read(self, url: str, start: int, stop: int) -> bytes:
        try:
            return self._open(self._path(url)).read_at(stop - start, start)
        except Exception:
            self._open.cache_clear()  # an open file remembers its size
            raise

    def download(self, url: str, target: Path) -> None:
        stream = self._system.open_input_stream(self._path(url), compression=None)
        with stream, target.open("wb") as file:
            shutil.copyfileobj(stream, file, _COPIED)

    def upload(self, source: Path, url: str) -> None:
        if self._is_local:
            with replacing(url) as draft:
                shutil.copyfile(source, draft)
            return
        # S3 shows an object only once it is whole.
        path = self._path(url)
        with source.open("rb") as file, self._system.open_output_stream(path, None) as stream:
            shutil.copyfileobj(file, stream, _COPIED)

    def forget(self) -> None:
        self._open.cache_clear()

    def bucket_region(self, url: str) -> str | None:
        """Where the endpoint says that the bucket lies, if that is not the client's region."""
        try:
            self._system.get_file_info(self._path(url).partition("/")[0])
        except OSError as error:  # only the message has the header x-amz-bucket-region
            if found := _RIGHT_REGION.search(str(error)):
                return found[1]
        return None

    def _path(self, url: str) -> str:
        if self._is_local:
            return url
        bucket, slash, name = split_query(url)[0].partition("://")[2].partition("/")
        return (bucket.rpartition("@")[2] + slash + name).rstrip("/")

    def _described(self, url: str, info: "fs.FileInfo") -> StoredFile:
        if self._is_local:
            return StoredFile(url, info.size, str(info.mtime_ns))
        # A listing's times may be finer than a HEAD request's.
        seconds = (info.mtime_ns or 0) // 10**9
        return StoredFile(url, info.size, str(seconds), seconds)


class FsspecClient:
    """The client for any other scheme that fsspec knows."""

    def __init__(self, url: str, **keywords: object) -> None:
        from fsspec.core import url_to_fs

        self._system = url_to_fs(with_secrets(url), skip_instance_cache=True, **keywords)[0]

    def stat(self, url: str) -> StoredFile | None:
        self._system.invalidate_cache()
        return _described(url, self._system.info(self._path(url)))

    def below(self, folder: str, depth: int | None) -> Listing:
        path = self._path(folder)
        root = self._system.info(path)["name"].rstrip("/")
        found: Listing = {}
        # By default, a folder that cannot be listed would be passed over.
        for _, folders, files in self._system.walk(path, depth, on_error="raise", detail=True):
            for info in (*folders.values(), *files.values()):
                name = info["name"][len(root) :].strip("/")
                file = _described(name, info)
                found[name if file else name + "/"] = file
        return found

    def read(self, url: str, start: int, stop: int) -> bytes:
        return self._system.cat_file(self._path(url), start=start, end=stop)

    def download(self, url: str, target: Path) -> None:
        self._system.get_file(self._path(url), str(target))

    def upload(self, source: Path, url: str) -> None:
        if is_web(url) or isinstance(self, HubClient):
            raise PermissionError("such a place can only be read")
        path = self._path(url)
        try:
            self._system.put_file(str(source), path)
        except FileNotFoundError:  # a store that has real folders
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._system.put_file(str(source), path)
        except NotImplementedError:
            raise PermissionError("such a place can only be read") from None

    def forget(self) -> None:
        self._system.invalidate_cache()

    def _path(self, url: str) -> str:
        return with_secrets(url)


class WebClient(FsspecClient):
    """The client for http(s)://. URLs are not re-encoded, which would break their signatures."""

    def __init__(self, url: str, timeout: float) -> None:
        from aiohttp import ClientTimeout

        session = {
            "timeout": ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout),
            "trust_env": True,
            "requote_redirect_url": False,
            # Ranges and sizes must be those of the file, and not of a compressed reply.
            "headers": {"Accept-Encoding": "identity"},
        }
        super().__init__(url, encoded=True, client_kwargs=session)

    def stat(self, url: str) -> StoredFile | None:
        if split_query(url)[0].endswith("/"):
            return None
        try:
            return super().stat(url)
        except FileNotFoundError as error:  # fsspec raises this for every failure
            cause = error.__cause__
            if cause and getattr(cause, "status", None) not in (404, 410):
                raise cause from None
            raise

    def below(self, folder: str, depth: int | None) -> Listing:
        return dict.fromkeys(self._linked(*split_query(folder), depth, 1))

    def _linked(self, folder: str, query: str, depth: int | None, level: int) -> list[str]:
        if level > _DEEPEST_PAGE:
            raise ConfigError(
                f"{folder} lies {_DEEPEST_PAGE} folders deep, so its pages may link in a circle.\n"
                "Name the files with a glob, such as */*.csv."
            )
        page = self._system.cat_file(self._path(folder + query))
        names = []
        for name in linked_names(page, folder):
            if name.startswith("."):  # a server may list what it will not send
                names.append(name.rstrip("/") + "/")
                continue
            names.append(name)
            if name.endswith("/") and level != depth:
                inner = self._linked(folder + name, query, depth, level + 1)
                names += [name + each for each in inner]
        return names

    def _path(self, url: str) -> str:
        return as_sent(with_secrets(url))


class HubClient(FsspecClient):
    """The client for repositories at hf://, each of which is read at one commit.

    A commit never changes, so a folder is listed once. The Hub allows few such requests.
    """

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._commit = cache(self._latest_commit)
        self._lock = threading.Lock()  # or each thread would make the same requests

    def stat(self, url: str) -> StoredFile | None:
        path = self._path(url)
        with self._lock:
            return _described(url, self._system.info(path))

    def read(self, url: str, start: int, stop: int) -> bytes:
        self.stat(url)
        path = self._path(url)
        return self._system.cat_file(path, start, stop, cache_type="none")

    def forget(self) -> None:
        self._commit.cache_clear()

    def _path(self, url: str) -> str:
        with self._lock:
            try:
                at = self._system.resolve_path(url)
            except ValueError:  # it names no repository
                raise FileNotFoundError(url) from None
            commit = self._commit(at.repo_type, at.repo_id, at.revision)
            kind = "" if at.repo_type == "model" else f"{at.repo_type}s/"
            path = f"{kind}{at.repo_id}@{commit}/{at.path_in_repo}"
            self._system.resolve_path(path)  # caches that the commit exists, under the lock
        return path

    def _latest_commit(self, kind: str, repository: str, revision: str) -> str:
        from huggingface_hub import HfApi

        api = HfApi(self._system.endpoint, self._system.token)
        return str(api.repo_info(repository, repo_type=kind, revision=revision).sha)


def _described(url: str, info: dict[str, Any]) -> StoredFile | None:
    if info["type"] == "directory":
        return None
    key = next(filter(info.get, _VERSION_KEYS), "")
    modified = 0.0
    if key == "Last-Modified":
        with suppress(ValueError):
            modified = parsedate_to_datetime(info[key]).timestamp()
    return StoredFile(url, info.get("size"), str(info.get(key, "")), modified)


# Clients are keyed by process id. A forked process that used its parent's client would share its
# connections, and could receive the parent's bytes. It must not close them either, so they are
# kept.
_clients: dict[tuple[object, ...], Client] = {}
_locks: dict[int, threading.Lock] = {}


def send(url: str, timeout: float, request: Callable[[Client], T]) -> T:
    """Calls `request` with this process's client for the URL. A wrong S3 region is corrected."""
    base, query = split_query(url)
    scheme, _, rest = base.partition("://") if is_url(url) else ("", "", "")
    account = (s3_endpoint(), os.environ.get("AWS_ACCESS_KEY_ID"))
    # A chained fsspec URL needs its own client.
    host = rest if "::" in base else rest.partition("/")[0]
    key = (os.getpid(), scheme, host, scheme == "s3" and query, timeout, *account)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _clients:
            _clients[key] = _new_client(scheme, url, timeout)
        client = _clients[key]
    try:
        return request(client)
    except OSError as error:
        may_be_elsewhere = scheme == "s3" and _WRONG_REGION.search(str(error))
        if not (may_be_elsewhere and isinstance(client, ArrowClient)):
            raise
        if (region := client.bucket_region(url)) is None:
            raise
    # Only the region changes: an endpoint that was given stays.
    client = _clients[key] = ArrowClient(_s3(url, timeout, region), is_local=False)
    return request(client)


def forget_files() -> None:
    """Clears this process's cached listings and handles, as files may have been rewritten."""
    for key, client in list(_clients.items()):
        if key[0] == os.getpid():
            client.forget()


def s3_endpoint() -> str | None:
    """The endpoint that the environment gives in place of Amazon's, if any."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def _new_client(scheme: str, url: str, timeout: float) -> Client:
    from pyarrow import fs

    if not scheme:
        return ArrowClient(fs.LocalFileSystem(), is_local=True)
    try:
        if scheme == "s3":
            return ArrowClient(_s3(url, timeout), is_local=False)
        if is_web(url):
            return WebClient(url, timeout)
        if scheme == "hf" and not url.startswith("hf://buckets/"):
            return HubClient(url)
        # Also for gs://, because pyarrow starts to download each file it opens, holding the GIL.
        return FsspecClient(url)
    except ConfigError:
        raise
    except (ImportError, ValueError) as error:  # fsspec names the package that it needs
        raise ConfigError(f"Cannot open {url}: {without_secrets(str(error), url)}") from None


def _s3(url: str, timeout: float, region: str | None = None) -> "fs.S3FileSystem":
    from pyarrow import fs

    keys, variable = _query_keys(url), os.environ.get
    user, _, bucket = with_secrets(url).partition("://")[2].partition("?")[0].rpartition("@")
    if "$" in url.partition("://")[2].partition("/")[0]:
        keys["access_key"], _, keys["secret_key"] = map(unquote, user.partition(":"))
    else:
        bucket = split_query(url)[0].partition("://")[2]
    keys.setdefault("endpoint_override", s3_endpoint())
    if region:
        keys["region"] = region
    elif "region" not in keys:
        region = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION")
        is_amazon = keys["endpoint_override"] is None
        keys["region"] = region or (
            fs.resolve_s3_region(bucket.partition("/")[0]) if is_amazon else "us-east-1"
        )
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)  # `Storage` does the retrying
    return fs.S3FileSystem(
        request_timeout=timeout, connect_timeout=timeout, retry_strategy=once, **keys
    )


def _query_keys(url: str) -> dict[str, Any]:
    keys: dict[str, Any] = dict(parse_qsl(split_query(with_secrets(url))[1][1:]))
    if key := next((key for key in keys if key not in _QUERY_KEYS), None):
        raise ConfigError(f"{url} has the unknown option {key}.\n{suggest(key, _QUERY_KEYS)}")
    return keys | {"anonymous": keys.get("anonymous", "").lower() in ("true", "1")}
