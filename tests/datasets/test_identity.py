import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from datamod import DataPipeline
from datamod.datasets import identity
from datamod.errors import StateError
from tests import samples


def flip_a_bit(path, place):
    """Neither the size nor the time shows it."""
    content, status = bytearray(Path(path).read_bytes()), os.stat(path)
    content[place] ^= 1
    Path(path).write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "path", "file"),
    [
        ("image_folder", "images", "images/b/31.png"),
        ("audio_folder", "clips", "clips/b/28.wav"),
        ("segmentation", "scenes", "scenes/masks/31.png"),
        ("coco", "scenes/instances.json", "scenes/images/31.png"),
    ],
)
def test_a_change_in_any_one_file_is_refused_at_a_resume(name, path, file):
    (samples.WRITERS | samples.OTHER_WRITERS)[name]()
    state = DataPipeline({"name": name, "path": path}).state_dict()
    shutil.copytree(Path(path).parts[0], Path("copy", Path(path).parts[0]))
    copy = {"name": name, "path": f"copy/{path}"}
    DataPipeline(copy).resume(state)
    flip_a_bit(f"copy/{file}", -1)
    with pytest.raises(StateError, match="other data"):
        DataPipeline(copy).resume(state)


@pytest.mark.parametrize("cache", [False, True])
def test_every_byte_of_a_large_table_counts(monkeypatch, cache):
    monkeypatch.setattr(identity, "MOST_BYTES", 10)
    monkeypatch.setattr(identity, "_BLOCKS", 2)
    monkeypatch.setattr(identity, "_PROBE", 4)
    samples.table()
    keys = {"name": "table", "path": "table.csv", "cache": cache}
    DataPipeline(keys).resume(state := DataPipeline(keys).state_dict())
    flip_a_bit("table.csv", -3)
    with pytest.raises(StateError, match="other data"):
        DataPipeline(keys).resume(state)


def test_large_data_is_known_by_every_size_and_a_probe_of_every_block(monkeypatch):
    files = ["a", "empty", "b"]
    for name, size in zip(files, (1 << 29, 0, 1 << 29)):
        Path(name).touch()
        os.truncate(name, size)
    read, crc32 = [], identity.zlib.crc32
    monkeypatch.setattr(identity.zlib, "crc32", lambda b: read.append(len(b)) or crc32(b))
    seen = [b"".join(identity.checksums(files))]
    assert sum(read) == 64 << 20
    with open("b", "r+b") as file:
        file.seek(123_456_789)
        file.write(b"x" * (1 << 18))  # as long as a block
    seen.append(b"".join(identity.checksums(files)))
    Path("empty").write_bytes(b"\0")
    assert len({*seen, b"".join(identity.checksums(files))}) == 3


@pytest.mark.parametrize("most", [100, 1 << 20])
def test_buffers_are_known_by_their_bytes(monkeypatch, most):
    monkeypatch.setattr(identity, "MOST_BYTES", most)
    arrays = [np.arange(5000), np.arange(5000), np.arange(5000)]
    arrays[2][4000] = 0
    one, copy, other = (b"".join(identity.buffer_checksums([b"x", each])) for each in arrays)
    assert one == copy != other
