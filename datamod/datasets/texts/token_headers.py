"""What a flat file of token ids says about itself, in a header or in an index beside it."""

import struct
from pathlib import Path
from typing import NamedTuple

from datamod.errors import ConfigError

_LLMC = struct.Struct("<3i1012x")  # llm.c and modded-nanogpt: a magic number, a version, a count
_LLMC_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_LIT = struct.Struct("<7sQBQ")  # lit-gpt: a magic word, a version, a dtype's code, a count
# The offset of the dtype's code in an .idx file of Megatron or fairseq, by its magic bytes.
_INDEX_CODE_AT = {b"MMIDIDX\0\0": 17, b"TNTIDX\0\0": 16}
_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32"}
_BARE = "Save the ids alone, with numpy.save or tofile()."


class TokenHeader(NamedTuple):
    dtype: str
    offset: int = 0  # in bytes, of the first token
    tokens: int | None = None


def token_header(path: Path) -> TokenHeader | None:
    """The dtype and offset that a file's header or index gives; None for a file of bare ids."""
    start = _start_of(path)
    if start.startswith(b"PK\3\4"):
        raise ConfigError(f"{path} is a zip archive, as torch.save writes, not token ids.\n{_BARE}")
    if path.name.startswith("chunk-") and path.with_name("index.json").is_file():
        raise ConfigError(f"{path} is a chunk of LitData, with offsets before its ids.\n{_BARE}")
    if start.startswith(b"LITPKDS") and len(start) >= _LIT.size:
        _, _, code, count = _LIT.unpack_from(start)
        return TokenHeader(_dtype(path, code), _LIT.size, count)
    if len(start) == _LLMC.size:
        magic, version, count = _LLMC.unpack(start)
        if dtype := _LLMC_DTYPES.get((magic, version)):
            return TokenHeader(dtype, _LLMC.size, count)
        if 20_200_000 < magic < 21_000_000 and not any(start[512:]):  # a date, and unused fields
            raise ConfigError(
                f"{path} has a header like llm.c's, but of the unknown kind {magic}, version "
                f"{version}.\n{_BARE}"
            )
    if index := index_beside(path):
        start = _start_of(index)
        for magic_word, at in _INDEX_CODE_AT.items():
            if start.startswith(magic_word) and len(start) > at:
                return TokenHeader(_dtype(index, start[at]))
    return None


def index_beside(path: Path) -> Path | None:
    """The .idx file that Megatron or fairseq writes beside a .bin file, if there is one."""
    index = path.with_suffix(".idx")
    return index if path.suffix.lower() == ".bin" and index.is_file() else None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LLMC.size)


def _dtype(path: Path, code: int) -> str:
    if code not in _CODES:
        raise ConfigError(f"{path} gives the type {code}, which is none for token ids.\n{_BARE}")
    return _CODES[code]
