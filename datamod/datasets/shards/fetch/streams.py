"""Reads the blocks of a compressed shard, which can only be decompressed from its start.

A process keeps its streams open where they stopped, so blocks that come in order cost one pass.
Blocks that a stream reads past are cached unparsed until they are needed.
"""

import io
import os
import threading
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.blocks import Blocks, mixing_for
from datamod.datasets.shards.fetch import framing
from datamod.datasets.shards.fetch.block_cache import BlockCache, BlockContent
from datamod.datasets.shards.formats.base import READ_AT_ONCE, RangedFile, codec_of, damaged
from datamod.datasets.shards.index import ShardIndex

_MOST_OPEN = 128  # open streams for each dataset; each takes a few MB
_SMALLEST_REQUEST = 1 << 16


class _Stream:
    """An open compressed file. `at` is its unpacked position, and `ahead` the size of a request."""

    def __init__(self, storage: Storage, file: StoredFile, ahead: int) -> None:
        self.file, self.at, self.packed = file, 0, RangedFile(storage, file)
        buffered = io.BufferedReader(self.packed, min(max(ahead, _SMALLEST_REQUEST), READ_AT_ONCE))
        self._unpacked = pa.CompressedInputStream(buffered, codec_of(file.url))

    def between(self, start: int, stop: int) -> bytes:
        try:
            for at in range(self.at, start, READ_AT_ONCE):
                self._unpacked.read(min(READ_AT_ONCE, start - at))
            self.at = stop
            return self._unpacked.read(stop - start)
        except OSError as error:
            raise damaged(self.file.url, str(error)) from None


class _IdleStreams:
    """The streams that no thread is reading, by their dataset."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._streams: WeakKeyDictionary[ShardIndex, list[_Stream]] = WeakKeyDictionary()

    def take(self, index: ShardIndex, file: StoredFile, start: int) -> _Stream | None:
        """Removes and returns the file's stream that is nearest before `start`, if any."""
        with self._lock:
            own = self._streams.get(index, [])
            if not (behind := [each for each in own if each.file == file and each.at <= start]):
                return None
            own.remove(nearest := max(behind, key=lambda stream: stream.at))
            return nearest

    def put(self, index: ShardIndex, stream: _Stream) -> None:
        with self._lock:
            self._streams[index] = [*self._streams.get(index, []), stream][-_MOST_OPEN:]


_idle = _IdleStreams()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.reset)


def unpack_block(
    index: ShardIndex, blocks: Blocks, block: int, storage: Storage, cache: BlockCache | None
) -> bytes:
    """The unpacked bytes of a block. Without a `cache`, ask for a file's blocks in order."""
    assert blocks.streams is not None
    head = int(blocks.streams[block])
    file = index.shards.files[index.shard_of(blocks.bounds[block])]
    end = int(blocks.streams.searchsorted(head, "right"))
    starts = np.r_[0, blocks.stored[head:end].cumsum()]

    def resumed() -> _Stream:
        stream = _idle.take(index, file, starts[block - head])
        stream = stream or _Stream(storage, file, int(blocks.fetched[block]))
        stream.packed.storage = storage  # the prefetcher's storage has fewer retries
        return stream

    def read(number: int) -> bytes:
        return stream.between(*starts[number - head :][:2].tolist())

    def put_back() -> None:
        if stream.at < starts[-1]:
            _idle.put(index, stream)

    if cache is None:
        stream = resumed()
        content = read(block)
        put_back()
    else:
        passed = replace(cache, variant=f"{cache.variant}-raw")
        with passed.writing(head) as write:
            if (waiting := _taken(passed, block)) is not None:
                return waiting
            stream = resumed()
            first = head + int(starts.searchsorted(stream.at))
            for number in _worth_keeping(blocks, cache, range(first, end), block):
                if number == block:
                    content = read(block)
                elif not (cache.has(number) or passed.has(number)):
                    write(number, BlockContent.of([read(number)]))
            put_back()  # inside the lock, before the next thread looks for it

    return content


def _worth_keeping(blocks: Blocks, cache: BlockCache, ahead: range, block: int) -> range:
    """Of the blocks `ahead` of a stream, those to unpack on its way to `block`."""
    assert blocks.streams is not None
    if ahead.start == block or ahead.start > blocks.streams[block]:
        return range(ahead.start, block + 1)
    # As after a resume: only blocks in the shuffle window are still needed.
    if blocks.stored.sum() > cache.limit:
        window = mixing_for(blocks.stored, cache.limit, streams=blocks.streams).window
        return range(max(block - window, ahead.start), block + 1)
    # If another process has begun this file too, decompress all of it once for both.
    return ahead if cache.has(ahead.start) else range(ahead.start, block + 1)


def _taken(passed: BlockCache, block: int) -> bytes | None:
    """Removes and returns a block that a stream has cached. None if it is missing or damaged."""
    try:
        with passed.open_cached(block) as file:
            return framing.read_record(file, 0, passed.limit)
    except FileNotFoundError:
        return None
    finally:
        passed.drop(block)
