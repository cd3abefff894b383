"""Anonymous shared memory, made by a worker and handed to its parent.

It has no name, so nothing is left behind however the processes end, and it takes no room in
/dev/shm.
"""

import mmap
import os
import sys
import tempfile
import uuid
from multiprocessing import reduction
from typing import Any


class Segment:
    def __init__(self, size: int) -> None:
        self.size = size
        self.handle: Any
        if sys.platform == "win32":
            self.handle = f"datamod-{uuid.uuid4().hex}"
            self.memory = mmap.mmap(-1, size, tagname=self.handle)
        else:
            self.handle = _anonymous_file(size)
            self.memory = mmap.mmap(self.handle.fileno(), size)

    def send(self, connection: Any) -> None:
        if sys.platform == "win32":
            connection.send(self.handle)
        else:
            with self.handle:
                reduction.send_handle(connection, self.handle.fileno(), os.getppid())
        self.handle = None


def receive_segment(connection: Any, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=connection.recv())
    else:  # noqa: RET505  (mypy reads this branch by platform)
        descriptor = reduction.recv_handle(connection)
        try:
            return mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)


def _anonymous_file(size: int) -> Any:
    file: Any
    try:
        file = open(os.memfd_create("datamod"), "r+b", buffering=0)  # noqa: SIM115
    except (AttributeError, OSError):
        file = tempfile.TemporaryFile()  # noqa: SIM115
        # Written out, so that a full disk is an error here and not a bus error later.
        for _ in range(0, size, 1 << 20):
            file.write(bytes(min(size, 1 << 20)))
        file.flush()
    file.truncate(size)
    return file
