import socket

import pytest
from pyarrow import fs

from tests.servers import server  # noqa: F401


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client that lost its endpoint must fail here, and not ask the real service."""
    look_up, s3 = socket.getaddrinfo, fs.S3FileSystem

    def checked_look_up(host, *arguments, **keywords):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **keywords)

    def checked_s3(**keys):  # pyarrow does not use Python's sockets
        assert keys["endpoint_override"].startswith("http://127.0.0.1:")
        return s3(**keys)

    monkeypatch.setattr(socket, "getaddrinfo", checked_look_up)
    monkeypatch.setattr(fs, "S3FileSystem", checked_s3)
    monkeypatch.delattr(fs, "resolve_s3_region")
