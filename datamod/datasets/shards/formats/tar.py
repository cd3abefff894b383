"""Tar files in WebDataset's convention: a/1.jpg and a/1.cls, side by side, are the sample a/1.

Headers are parsed by hand, because `tarfile` takes as long for a sample as decoding a small image
does. A member's name is never used as a path.
"""

import io
import json
import posixpath
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from datamod.aliases import Cell
from datamod.datasets.images.formats import SUFFIXES
from datamod.datasets.shards.formats import lines
from datamod.datasets.shards.formats.base import (
    MAX_ROW_BYTES,
    Schema,
    ShardRecord,
    damaged,
)
from datamod.errors import ConfigError

NAMING = ("key", "folder")  # columns that come from the members' names
PAIRED = "/"  # a pseudo-column (no extension has a slash) that marks a sample of several images
_UNIT = 512  # bytes in a tar block
_BLANK = bytes(_UNIT)
_FILES, _LINKS, _SPARSE = b"0\x007", b"12", b"S"  # type flags in a tar header
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_FLOAT = re.compile(r"-?([0-9]*\.[0-9]+|[0-9]{1,18}(?=[eE]))([eE][-+]?[0-9]+)?|nan")
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|GNU\.sparse\.\w+)=([^\n]*)")
_KINDS: dict[str, str] = {  # a "code" is a number, or a word
    **dict.fromkeys(("cls", "cls2", "class", "label", "index", "inx", "id"), "code"),
    **dict.fromkeys(("txt", "text", "transcript", "caption"), "text"),
    **{suffix[1:]: "image" for suffix in SUFFIXES},
    "json": "other",
    "npy": "array",
}


class Member(NamedTuple):
    key: str  # the sample's name: the path up to the first dot after the last slash
    extension: str
    content: bytes


def rows(stream: BinaryIO, url: str) -> Iterator[bytes]:
    """The bytes of each sample, with any other members before it."""
    taken: list[bytes] = []
    own = 0  # how many items of `taken` reach to the end of the sample's last member
    key, keys, extensions = "", set[str](), set[str]()

    def read(count: int) -> bytes:
        taken.append(stream.read(count))
        return taken[-1]

    try:
        for member in _members(read, checks=True):
            if member.key != key:
                if key:
                    yield b"".join(taken[:own])
                    del taken[:own]
                if (key := member.key) in keys:
                    raise ConfigError(
                        f"The files of the sample {key} are not side by side in {url}.\n"
                        "Write it again in order, as tar --sort=name does."
                    )
                keys.add(key)
                extensions.clear()
            if member.extension in extensions:
                raise ConfigError(f"{url} has {key}.{member.extension} twice.\nWrite it again.")
            extensions.add(member.extension)
            own = len(taken)
        if _BLANK not in taken[-2:]:
            raise ValueError("it lacks the blank block that ends a tar file")
    except ValueError as error:
        raise error if isinstance(error, ConfigError) else damaged(url, str(error)) from None
    if key:
        yield b"".join(taken[:own])


def parse(raw: bytes, names: Sequence[str]) -> ShardRecord:
    """The named cells of a sample: an extension, one of `NAMING`, json.FIELD, or `image`."""
    members = list(_members(io.BytesIO(raw).read))
    contents = {member.extension: member.content for member in members}
    inner = {name: name.removeprefix("json.") for name in names if name.startswith("json.")}
    described = _cell("json", "", contents) if inner.keys() - contents.keys() else None
    cells = {name: _cell(name, members[0].key, contents) for name in names}
    if isinstance(described, dict):
        cells |= {name: described.get(key) for name, key in inner.items() if name not in contents}
    return cells


def survey(raw: bytes) -> tuple[ShardRecord, dict[str, str]]:
    """All of a sample's cells but its arrays, and the fault of each member that cannot be read."""
    members = list(_members(io.BytesIO(raw).read))
    record: ShardRecord = {}
    faults = {}
    for _, extension, content in members:
        try:
            is_array = _kind(extension) == "array"
            record[extension] = None if is_array else _decoded(extension, content)
        except ValueError as error:
            record[extension], faults[extension] = None, str(error)
    if sum(_kind(extension) == "image" for extension in record) > 1:
        record[PAIRED] = None
    if isinstance(inner := record.get("json"), dict):
        record |= {f"json.{n}": v for n, v in inner.items() if not isinstance(v, dict)}
    return {name: _cell(name, members[0].key, {}) for name in NAMING} | record, faults


def kinds(records: Sequence[ShardRecord]) -> dict[str, set[str]]:
    """The kinds of each column's values. A member's kind follows from its extension."""
    inner = [{n: v for n, v in each.items() if n.startswith("json.")} for each in records]
    names = dict.fromkeys(name for record in records for name in record)
    described = lines.kinds(inner)
    found: dict[str, set[str]] = {n: {"text" if n in NAMING else _kind(n)} for n in names}
    for name in (name for name in names if found[name] == {"code"} and name not in described):
        found[name] = {_spelled(each[name]) for each in records if each.get(name)}
    return found | described


def _spelled(code: str) -> str:
    return "integer" if _INTEGER.fullmatch(code) else "float" if _FLOAT.fullmatch(code) else "text"


def with_one_image(schema: Schema) -> Schema:
    """The schema with its .jpg, .png and so on as one column `image`, if no sample has two."""
    images = {name for name, found in schema.items() if found == ["image"]}
    if len(images) < 2 or PAIRED in schema:
        return schema
    return {"image": ["image"]} | {name: schema[name] for name in schema if name not in images}


def _kind(extension: str) -> str:
    return _KINDS.get(extension.rpartition(".")[2], "bytes")


def _cell(name: str, key: str, contents: dict[str, bytes]) -> Cell:
    if name in contents:
        return _decoded(name, contents[name])
    if name in NAMING:
        return key if name == "key" else posixpath.dirname(key)
    if name == "image":
        return next((contents[each] for each in contents if _kind(each) == "image"), None)
    return None


def _decoded(extension: str, content: bytes) -> Cell:
    """A member as text, JSON or an array, by its extension. Others, pickles too, stay bytes."""
    kind = _kind(extension)
    try:
        if kind in ("code", "text"):
            text = content.decode("utf-8-sig")
            return text.strip() if kind == "code" else text
        if kind == "array":
            return np.load(io.BytesIO(content), allow_pickle=False)
        return json.loads(content) if kind == "other" else content
    except (ValueError, EOFError, RecursionError, MemoryError) as error:
        raise ValueError(f"its .{extension} cannot be read ({error})") from None


def _members(read: Callable[[int], bytes], checks: bool = False) -> Iterator[Member]:
    """The files of a tar stream. Blank blocks are skipped, as `cat` leaves them between tars."""
    long_name = None
    while header := read(_UNIT):
        if header == _BLANK:
            continue
        if checks and (len(header) < _UNIT or not _has_its_sum(header)):
            raise ValueError("it has no tar header where one is due")
        kind, size = header[156:157], _number(header[124:136])
        name = long_name or _name(header)
        if size > MAX_ROW_BYTES:
            raise ValueError(f"{name!r} is past the limit of {MAX_ROW_BYTES:,} bytes")
        if len(content := read(size)) < size:
            raise ValueError(f"it ends inside {name!r}")
        read(-size % _UNIT)
        if kind == b"L":
            long_name = content.rstrip(b"\0")
        elif kind == b"x":
            fields = dict(_PAX_FIELD.findall(content))
            if fields.keys() - {b"path"}:
                raise ValueError("it has sparse files")
            long_name = fields.get(b"path")
        elif kind != b"K":
            long_name = None
            folder, slash, base = name.decode(errors="replace").removeprefix("./").rpartition("/")
            stem, _, extension = base.partition(".")
            if not (stem and extension) or folder.startswith("__MACOSX"):
                continue
            if kind in _LINKS + _SPARSE:
                raise ValueError(f"{name!r} is a link or sparse; tar -h --hard-dereference helps")
            if kind in _FILES:
                yield Member(folder + slash + stem, extension.lower(), content)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_prefix else name


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU tar's base-256 encoding of large numbers
        return int.from_bytes(field[1:])
    return abs(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _has_its_sum(header: bytes) -> bool:
    # Adler-32 adds up bytes far faster than sum() does. Half a header cannot overflow it.
    total = sum(zlib.adler32(half, 0) & 0xFFFF for half in (header[:256], header[256:]))
    try:
        return _number(header[148:156]) == total - sum(header[148:156]) + 8 * ord(" ")
    except ValueError:
        return False
