"""A server on loopback that serves a folder as the web and S3 do, and can be made to fail."""

import datetime
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from datamod.datasets.remote import storage

LONG_AGO = 10**9  # taken off the files' times, so that nothing waits for the clock to move on


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query, name = parse_qs(url.query), unquote(url.path)
        server.requests.append((self.command, self.path, dict(self.headers)))
        if answer := server.intercept(self):
            return self.reply(*answer)
        path = server.root / name.lstrip("/")
        if "list-type" in query:
            return self.reply(200, listing(path, query.get("prefix", [""])[0]).encode())
        if path.is_dir() and path.parent == server.root and self.command == "HEAD":  # a bucket
            return self.reply(200, b"")
        if path.is_dir() and name.endswith("/") and "amz" not in str(self.headers).lower():
            links = (f'<a href="{quote(p.name)}{"/" * p.is_dir()}">x</a>' for p in path.iterdir())
            return self.reply(200, "".join(links).encode(), {"Content-Type": "text/html"})
        if not path.is_file():
            return self.reply(404, b"")
        content, status = path.read_bytes(), path.stat()
        headers = {
            "Last-Modified": formatdate(status.st_mtime - LONG_AGO, usegmt=True),
            "ETag": f'"{status.st_mtime_ns}"',
        }
        headers = headers if server.has_versions else {}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span and server.has_ranges:
            start, stop = int(span[1]), min(int(span[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            content = content[start:stop]
        fault = server.faults.pop(0) if server.faults and self.command == "GET" else None
        if fault == "stall":
            server.is_over.wait(10)
        if isinstance(fault, int):
            return self.reply(fault, b"")
        status = 206 if "Content-Range" in headers else 200
        return self.reply(status, content, headers, cuts=fault is not None)

    def reply(self, status, content, headers=(), cuts=False):
        self.send_response(status)
        for pair in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(*pair)
        self.end_headers()
        self.close_connection = cuts
        if self.command == "GET":
            self.server.sent.append(len(content))
            self.wfile.write(content[: len(content) // 2] if cuts else content)


def listing(bucket, prefix):
    files = {p.relative_to(bucket).as_posix(): p.stat() for p in bucket.rglob("*") if p.is_file()}
    entries = "".join(
        f"<Contents><Key>{name}</Key><Size>{status.st_size}</Size><LastModified>"
        f"{_iso(status.st_mtime - LONG_AGO)}</LastModified></Contents>"
        for name, status in sorted(files.items())
        if name.startswith(prefix)
    )
    count = f"<KeyCount>{entries.count('<Key>')}</KeyCount><IsTruncated>false</IsTruncated>"
    return f"<ListBucketResult>{count}{entries}</ListBucketResult>"


def _iso(seconds):
    return f"{datetime.datetime.fromtimestamp(int(seconds), datetime.UTC):%FT%TZ}"


class Server(ThreadingHTTPServer):
    """`faults` are the next replies to GET: a status, "cut" or "stall".

    `intercept` sees each request first, and may answer it with a status, a body and headers.
    """

    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.has_ranges, self.is_over = Path(root).absolute(), True, threading.Event()
        self.faults, self.requests, self.sent = [], [], []
        self.has_versions, self.intercept = True, lambda request: None
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self._older_threads = set(threading.enumerate())

    def await_fetches(self):
        """A pass that has ended or was left still finishes the fetches that it had begun."""
        for thread in set(threading.enumerate()) - self._older_threads:
            if thread.name.startswith("datamod-prefetch"):
                thread.join()

    def url(self, scheme, path):
        return f"{self.endpoint}/{path}" if scheme == "http" else f"s3://{path}"


@contextmanager
def serving(root):
    with Server(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_over.set()
            server.shutdown()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the current folder, whose folders are the buckets."""
    monkeypatch.setattr(storage, "FIRST_PAUSE", 0.001)
    with serving(tmp_path) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def moto(monkeypatch):
    """A client of a real S3 server, which the environment names."""
    boto3 = pytest.importorskip("boto3")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{port}")
            yield boto3.client("s3", endpoint_url=endpoint)
        finally:
            process.kill()
