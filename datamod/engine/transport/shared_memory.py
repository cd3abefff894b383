"""Anonymous shared memory, made by a worker and handed to its parent.

It has no name, so nothing is left behind however the processes end, and it takes no room in
/dev/shm.
"""

import ctypes
import mmap
import os
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

_MFD_CLOEXEC = 1


class Segment:
    """A block of shared memory that a worker creates and maps."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.handle: Any
        if sys.platform == "win32":
            self.handle = f"datamod-{uuid.uuid4().hex}"
            self.memory = mmap.mmap(-1, size, tagname=self.handle)
        else:
            self.handle = _anonymous_file(size)
            self.memory = mmap.mmap(self.handle.fileno(), size)

    def send(self, connection: Connection) -> None:
        """Give the parent access to the segment, once. The parent calls `receive_segment`."""
        if sys.platform == "win32":
            connection.send(self.handle)
        else:
            # multiprocessing's send_handle waits for a receipt on macOS and from Python 3.14 on,
            # and would mistake the next request for that receipt.
            with self.handle, _as_socket(connection) as channel:
                socket.send_fds(channel, [b"\0"], [self.handle.fileno()])
        self.handle = None


def receive_segment(connection: Connection, size: int) -> mmap.mmap:
    """Map the memory that a worker has sent with `Segment.send`."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=connection.recv())
    else:  # noqa: RET505  (mypy reads this branch by platform)
        with _as_socket(connection) as channel:
            message, descriptors, *_ = socket.recv_fds(channel, 1, 1)
        if not message:
            raise EOFError
        if not descriptors:
            raise RuntimeError(
                "A worker's shared memory could not be opened, as this process has too many open "
                "files.\nRaise `ulimit -n`, or lower num_workers or prefetch_factor."
            )
        try:
            return mmap.mmap(descriptors[0], size)
        finally:
            os.close(descriptors[0])


@contextmanager
def _as_socket(connection: Connection) -> Iterator[socket.socket]:
    channel = socket.socket(fileno=connection.fileno())
    try:
        channel.setblocking(True)  # socket.setdefaulttimeout() would leave the pipe non-blocking
        yield channel
    finally:
        channel.detach()


def _anonymous_file(size: int) -> BinaryIO:
    file: BinaryIO
    try:
        file = open(_memfd(), "r+b", buffering=0)  # noqa: SIM115
    except (AttributeError, OSError):
        file = tempfile.TemporaryFile()  # noqa: SIM115
        # Write zeros, so that a full disk is an error here and not a bus error later.
        for _ in range(0, size, 1 << 20):
            file.write(bytes(min(size, 1 << 20)))
        file.flush()
    file.truncate(size)
    return file


def _memfd() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("datamod")
    # conda's Python is built for C libraries that lack the call, but runs on ones that have it.
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.memfd_create(b"datamod", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
