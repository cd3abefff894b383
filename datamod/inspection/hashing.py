"""64-bit content hashes of samples, batches, rows and files, to find copies and compare passes."""

import hashlib
import numbers
import pickle
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.inspection.findings import CannotTell
from datamod.nested import keys_of, part_of
from datamod.sources.ragged import Flat, spans

_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)  # multipliers for `mix`


def hash_value(value: Sample) -> int:
    """Returns a hash of a sample or batch, by the values nested in it."""
    digest = hashlib.blake2b(digest_size=8)
    for piece in _pieces(value):
        digest.update(len(piece).to_bytes(8) + piece)
    return int.from_bytes(digest.digest())


def hash_file(path: str) -> int:
    """Returns a hash of a file's contents."""
    with open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha1").digest()[:8])


def hash_rows(taken: torch.Tensor | Flat) -> np.ndarray:
    """Returns a hash for each row of a `Column.take` result, without a Python loop."""
    if not isinstance(taken, Flat):
        return _hash_array(as_array(taken))
    lengths = taken.lengths
    places = spans(np.zeros_like(lengths), lengths).astype(np.uint64)
    sums = np.zeros(len(places) + 1, np.uint64)
    np.cumsum(mix(_hash_array(taken.values) + places * _ODD[0]), out=sums[1:])
    ends = lengths.cumsum()
    return sums[ends] - sums[ends - lengths]


def mix(words: np.ndarray) -> np.ndarray:
    """Scrambles 64-bit words in place, so that each bit affects the whole word."""
    for odd in _ODD:
        words ^= words >> np.uint64(32)
        words *= odd
    words ^= words >> np.uint64(29)
    return words


def as_array(value: Sample) -> np.ndarray:
    """Returns a value as a NumPy array, including sparse, nested, quantized and GPU tensors."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    # Avoid numpy(), after which the user's tensor could never be resized.
    with suppress(TypeError, RuntimeError, BufferError):
        return np.from_dlpack(value)
    dense = value.dequantize() if value.is_quantized else value.to_dense()
    dense = dense.to_padded_tensor(0) if dense.is_nested else dense
    is_exotic = dense.is_floating_point() and dense.element_size() < 4
    return (dense.float() if is_exotic else dense.clone()).numpy(force=True)


def _hash_array(array: np.ndarray) -> np.ndarray:
    width = array[:1].nbytes
    words = np.zeros((len(array), -(-width // 8)), np.uint64)
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    words.view(np.uint8)[:, :width] = raw.reshape(len(array), width)
    words += mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
    return mix(words).sum(axis=1, dtype=np.uint64)  # type: ignore[no-any-return]


def _pieces(value: Sample) -> Iterator[bytes]:
    if value is None or isinstance(value, str | bytes | numbers.Number):
        yield ascii(value).encode()
    elif isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "getbands"):
        array = as_array(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield from _pieces(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif isinstance(value, list) and set(map(type, value)) <= {int, float, str}:
        yield ascii(value).encode()
    elif (keys := keys_of(value)) is not None or (keys := _attributes(value)) is not None:
        yield b"%d" % len(keys)
        for key in keys:
            yield ascii(key).encode()
            yield from _pieces(part_of(value, key))
    else:
        try:
            yield pickle.dumps(value)  # these bytes are never loaded
        except Exception:
            raise CannotTell(f"a {type(value).__name__} cannot be compared") from None


def _attributes(value: object) -> list[str] | None:
    """Returns a plain object's attribute names, or None.

    Such objects are hashed by attribute, because their pickles differ with the addresses of
    tensors.
    """
    held = getattr(value, "__dict__", None)
    is_plain = held and not (callable(value) or hasattr(value, "_value_"))
    return list(held or ()) if is_plain else None
