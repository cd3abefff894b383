"""Encodes saved state as plain data, which JSON and `torch.load(weights_only=True)` accept."""

import base64
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from datamod.errors import StateError

_TAG = "__datamod__"  # the key that marks an encoded value, and names its original type


class Stateful(Protocol):
    """A user's sampler or dataset that saves and restores its own position."""

    def state_dict(self) -> object: ...

    def load_state_dict(self, state: object, /) -> object: ...


def digest(values: np.ndarray) -> str:
    """Return a short hash of an array, for a fingerprint."""
    raw = repr(values.tolist()).encode() if values.dtype == object else np.ascontiguousarray(values)
    return hashlib.sha256(raw).hexdigest()[:12]  # type: ignore[arg-type]


def encode(value: object) -> object:
    """A deep copy made of dicts, lists and scalars, which `decode` turns back."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value) and _TAG not in value:
            return {key: encode(item) for key, item in value.items()}
        return {_TAG: "dict", "items": [[encode(k), encode(v)] for k, v in value.items()]}
    if type(value) is tuple or type(value) is set:
        return {_TAG: type(value).__name__, "items": [encode(item) for item in value]}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "items": base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor):
        return {_TAG: "tensor", "items": encode(value.detach().cpu().numpy())}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcUSMm":
        return {_TAG: "array", "items": encode([value.tobytes(), value.dtype.str, [*value.shape]])}
    raise TypeError(f"a {type(value).__name__} is not plain data")


def decode(value: object) -> Any:
    """Return the original value, given the result of `encode`."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode(item) for key, item in value.items()}
    return _DECODERS[value[_TAG]](decode(value["items"]))


_DECODERS: dict[str, Callable[..., object]] = {
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "bytes": base64.b64decode,
    "tensor": torch.from_numpy,
    "array": lambda parts: np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy(),
}


def is_stateful(owner: Any) -> TypeGuard[Stateful]:
    """Whether `owner` has `load_state_dict`, and a `state_dict` that needs no arguments."""
    if getattr(type(owner), "state_dict", None) is torch.nn.Module.state_dict:
        return False  # a Module's state_dict holds weights, not a position in the data
    try:
        inspect.signature(owner.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return hasattr(owner, "load_state_dict")


def snapshot(owner: Stateful) -> object:
    """`owner.state_dict()` as plain data. None if that fails; a resume then replays the epoch."""
    try:
        return encode(owner.state_dict())
    except Exception:
        return None


def require_version(state: object, newest: int, what: str) -> None:
    """Raise StateError unless `state` is a mapping with a version of at most `newest`."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise StateError(f"This is not datamod {what} state: pass what state_dict() returned.")
    if version > newest:
        raise StateError(
            f"This {what} state has version {version}, and this release reads up to {newest}.\n"
            "Upgrade datamod."
        )


def begins_anew(read_a_step: Callable[[], object], state: Callable[[], object]) -> bool:
    """Whether passes start at the top once one has used the loaded state, as in torchdata.

    `read_a_step` opens a pass and leaves it early. If the answer is no, load the state again.
    """
    states = []
    for _ in range(3):
        read_a_step()
        states.append(state())
    return states[1] == states[2]
