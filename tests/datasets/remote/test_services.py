"""What real services do, each played by a server on loopback."""

import hashlib
import json
import os
import signal
import sys
import threading
import time
from email.utils import formatdate
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pyarrow as pa
import pytest
from pyarrow import parquet

from datamod import DataPipeline
from datamod.datasets.remote import clients, storage
from datamod.datasets.remote.listing import find_files
from datamod.datasets.remote.mirror import mirrored
from datamod.datasets.remote.storage import Storage, in_parallel
from datamod.errors import StorageError


@pytest.fixture(autouse=True)
def content(monkeypatch):
    monkeypatch.setattr(storage, "_bans", {})
    Path("bucket").mkdir()
    Path("bucket/a.txt").write_text("content")


def fetched(url):
    return Path(mirrored("path", url, Storage())).read_text()


@pytest.mark.parametrize("as_date", [False, True])
def test_a_wait_that_the_server_asks_for_is_kept(server, monkeypatch, as_date):
    pauses = []
    monkeypatch.setattr(storage, "_pause", pauses.append)
    header = {"Retry-After": formatdate(time.time() + 300, usegmt=True) if as_date else "300"}
    server.intercept = lambda request: (429, b"", header) if sum(pauses) < 200 else None
    assert Storage(retries=1).stat(server.url("http", "bucket/a.txt")).size == 7
    assert 200 < sum(pauses) < 301


def test_a_long_ban_is_named_and_no_request_is_made_within_it(server):
    server.intercept = lambda request: (429, b"", {"Retry-After": "86400"})
    for _ in range(2):
        server.requests.clear()
        with pytest.raises(StorageError, match="asks for a wait of 86,"):
            fetched(server.url("http", "bucket/a.txt"))
    assert not server.requests


@pytest.mark.parametrize("path", ["bucket/%61.txt?$SIGNED", "moved"])
def test_a_signed_url_arrives_as_it_is_spelt(server, monkeypatch, path):
    query = "type=text%2Fplain&name=UTF-8%27%27a.txt&Signature=a~b%3D"
    monkeypatch.setenv("SIGNED", query)
    signed = f"/bucket/%61.txt?{query}"
    answers = {signed: None, "/moved": (302, b"", {"Location": signed})}
    server.intercept = lambda request: answers.get(request.path, (403, b""))
    assert fetched(server.url("http", path)) == "content"


@pytest.mark.parametrize("path", ["a.txt", "*.txt"])
def test_a_bucket_is_followed_to_its_region_at_the_same_endpoint(server, path):
    moved = (301, b"", {"x-amz-bucket-region": "us-west-2"})
    server.intercept = lambda request: (
        None if "/us-west-2/s3/" in request.headers["Authorization"] else moved
    )
    (file,) = find_files("path", f"s3://bucket/{path}", Storage(retries=0))
    assert Storage(retries=0).read(file, 1, 4) == b"ont"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a signal")
def test_ctrl_c_does_not_wait_for_a_request_and_ends_its_retries(server):
    may_answer, threads = threading.Event(), []

    def stall(request):
        if len(server.requests) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        may_answer.wait()  # the test's timeout bounds it
        return 503, b""

    def look_up(url):
        threads.append(threading.current_thread())
        return Storage(timeout=1000).stat(url)

    server.intercept = stall
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(in_parallel(look_up, [server.url("http", "bucket/a.txt")], 2))
    finally:
        signal.signal(signal.SIGINT, before)
        may_answer.set()
    threads[0].join()
    assert [method for method, *_ in server.requests] == ["HEAD", "GET"]  # one attempt


class Hub:
    """The Hub's API for the dataset me/rows. The server's folders hold its commits."""

    def __init__(self):
        self.calls, self.head = [], None

    def commit(self, first):
        self.head = hashlib.sha1(str(first).encode()).hexdigest()
        folder = self.folder(self.head) / "data"
        folder.mkdir(parents=True)
        for part in range(3):
            rows = {"x": range(20), "label": [first + 20 * part + n + 0.5 for n in range(20)]}
            parquet.write_table(pa.table(rows), folder / f"{part}.parquet", row_group_size=2)

    def folder(self, commit):
        return Path("datasets/me/rows/resolve", commit)

    def __call__(self, request):
        path = urlsplit(request.path).path.replace("%2F", "/")
        if not path.startswith("/api/datasets/me/rows"):
            return None
        self.calls.append(path)
        verb, revision, *inner = path.split("/")[5:] or ["revision", "main"]
        commit = self.head if revision == "main" else revision
        answer = {"id": "me/rows", "sha": commit}
        if verb == "tree":
            root = self.folder(commit)
            answer = [self.described(root, each) for each in root.joinpath(*inner).iterdir()]
        return 200, json.dumps(answer).encode()

    def described(self, root, path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(root).as_posix(),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }


@pytest.fixture
def hub(server, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.endpoint, "token": "dummy"})
    monkeypatch.setattr(clients, "_clients", {})
    monkeypatch.setenv("no_proxy", "*")
    server.intercept = Hub()
    server.intercept.commit(0)
    return server.intercept


@pytest.mark.parametrize("pattern", ["*.parquet", "{0..2}.parquet"])
@pytest.mark.slow
def test_an_epoch_at_the_hub_reads_one_commit_without_listing_again(hub, pattern):
    option = {"name": "shards", "path": f"hf://datasets/me/rows/data/{pattern}"}
    data = DataPipeline(option, split={"val": 0}, num_workers=0)
    data.factory()
    calls = list(hub.calls)
    hub.commit(1000)
    rows = [int(label) for batch in data.loader("train") for label in batch["label"]]
    assert sorted(rows) == list(range(60)) and hub.calls == calls and len(calls) <= 6


def test_a_later_commit_is_seen_by_the_next_search_and_by_a_new_worker(hub):
    url = "hf://datasets/me/rows/data/0.parquet"
    (old,) = find_files("path", url, Storage())
    hub.commit(1000)
    assert parquet.read_table(mirrored("path", url, Storage()))["label"][0].as_py() == 1000.5
    clients._clients.clear()
    with pytest.raises(StorageError, match="since it was indexed"):
        Storage().require_unchanged(old)
