import struct
from pathlib import Path

import numpy as np
import pytest

from datamod import DataPipeline
from datamod.errors import ConfigError

TOKENS = np.arange(100, 701)


def llmc(magic, version, count=601):
    return struct.pack("<3i1012x", magic, version, count)


def data_of(path="a.bin", **keys):
    keys = {"name": "text", "path": path, "window": 4, **keys}
    return DataPipeline(keys, split={"val": 0}).factory().data


@pytest.mark.parametrize(
    ("header", "index", "dtype"),
    [
        (llmc(20240520, 1), None, "uint16"),
        (llmc(20240801, 7), None, "uint32"),
        (b"LITPKDS" + struct.pack("<QBQ", 1, 8, 601), None, "uint16"),
        (b"", b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 1, 2), "int32"),
    ],
    ids=["gpt2", "llama3", "lit", "megatron"],
)
def test_a_header_gives_the_dtype_and_is_no_tokens(header, index, dtype):
    for name in "ab":
        Path(f"{name}.bin").write_bytes(header + TOKENS.astype(dtype).tobytes())
        if index:
            Path(f"{name}.idx").write_bytes(index)
    for data, count in ((data_of(), 150), (data_of("*.bin", dtype=dtype), 300)):
        assert data.size == count and data.reader.corrected == bool(header)
        assert data.dataset[count - 150]["tokens"].tolist() == [100, 101, 102, 103]
    with pytest.raises(ConfigError, match=rf"dtype=uint8, but a\.bin holds {dtype}"):
        data_of(dtype="uint8")


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (llmc(20240520, 1, 700), "has 601 tokens, but its header says 700"),
        (llmc(20240522, 1), "unknown kind 20240522"),
        (b"PK\3\4", "zip archive"),
    ],
    ids=["cut", "unknown", "zip"],
)
def test_a_header_that_cannot_be_obeyed_is_refused(header, words):
    Path("a.bin").write_bytes(header + TOKENS.astype("uint16").tobytes())
    with pytest.raises(ConfigError, match=words):
        data_of(dtype="uint16")
