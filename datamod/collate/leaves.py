"""Stacking the values of one field, with torch's results."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from datamod.batch_memory import reserve
from datamod.compat.torch import COLLATE_REGISTRY, collate_arrays, collate_ints, collate_tensors
from datamod.errors import annotate
from datamod.nested import Path, blame, name, odd_one

# Programs match on these phrases of torch's.
_BATCHABLE = "batch must contain tensors, numpy arrays, numbers, dicts or lists"
_EQUAL_TENSORS = "stack expects each tensor to be equal size"
_EQUAL_LISTS = "each element in list of batch should be of equal size"


def stack_tensors(values: Sequence[Any], **_: Any) -> torch.Tensor:
    first, out = values[0], None
    if first.is_nested or first.layout != torch.strided:
        raise RuntimeError(
            f"Batches of {'nested' if first.is_nested else 'sparse'} tensors are not currently "
            "supported by the default collate_fn.\nKeep them as a list with collate.AsList."
        )
    is_plain = first.is_cpu and not (first.is_quantized or first.requires_grad)
    room, dtype = reserve(first.nbytes * len(values)) if is_plain else None, first.dtype
    if room is not None and all(type(v) is torch.Tensor and v.dtype is dtype for v in values):
        out = torch.from_numpy(room).view(dtype).view(len(values), *first.shape)
    return torch.stack(tuple(values), out=out)


def stack_arrays(values: Sequence[Any], **_: Any) -> torch.Tensor:
    dtype, shape = values[0].dtype, values[0].shape
    if dtype.kind in "OSU":
        raise TypeError(f"The {_BATCHABLE}; found {dtype}.\nKeep it with collate.AsList.")
    if not shape or not all(
        isinstance(v, np.ndarray) and v.dtype == dtype and v.shape == shape for v in values
    ):
        return stack_tensors([torch.as_tensor(value) for value in values])
    room = reserve(values[0].nbytes * len(values))
    out = np.empty(values[0].size * len(values), dtype) if room is None else room.view(dtype)
    np.concatenate(values, out=out.reshape(len(values) * shape[0], *shape[1:]))
    return torch.from_numpy(out.reshape(len(values), *shape))


def stack_ints(values: Sequence[Any], **_: Any) -> torch.Tensor:
    # NumPy is five times as fast at this, but knows of no default device.
    if set(map(type, values)) == {int} and not torch.overrides.has_torch_function_unary(0):
        try:
            return torch.from_numpy(np.array(values, np.int64))
        except OverflowError:
            pass
    return torch.tensor(values)


_OURS: dict[Any, Callable[..., Any]] = {
    collate_ints: stack_ints,
    collate_tensors: stack_tensors,
    stack_tensors: stack_tensors,  # which workers register
    collate_arrays: stack_arrays,
}


def stacker(kind: type) -> Callable[..., Any] | None:
    """What stacks values of this type, or None if it is a container or unknown."""
    found = COLLATE_REGISTRY.get(kind)
    if found is None and kind not in (tuple, dict, list):
        registered = COLLATE_REGISTRY.items()
        found = next((each for base, each in registered if issubclass(kind, base)), None)
    return _OURS.get(found, found)


def own_stackers(fields: Iterable[Any]) -> list[Any] | None:
    """Our function for each of a sample's fields, if we have one for all of them."""
    found = [_OURS.get(COLLATE_REGISTRY.get(type(field))) for field in fields]
    return None if None in found else found


def stacks_as_usual() -> bool:
    """False if a user has registered their own way to stack tensors, arrays or records."""
    return all(
        function is stack_tensors or function.__module__ == collate_tensors.__module__
        for kinds, function in COLLATE_REGISTRY.items()
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
        if kind in (torch.Tensor, np.ndarray, np.memmap, tuple, list, dict)
        or issubclass(kind, np.generic)
    )


def stack(values: Sequence[Any], path: Path) -> Any:
    """Stack one field. A failure keeps torch's exception type, and names the field."""
    if (function := stacker(type(values[0]))) is None:
        error = TypeError(
            f"Cannot batch {name(path)}, which is a {type(values[0]).__name__}: a {_BATCHABLE}."
            "\nUse collate.auto for dataclasses and None, or collate.AsList (collate=list) to keep "
            "it as a list."
        )
        raise blame(error, values, type)
    try:
        return function(values, collate_fn_map=COLLATE_REGISTRY)
    except Exception as error:
        if isinstance(error, RuntimeError) and (other := odd_one(values, _shape)) is not None:
            raise mismatch(values, path, other, _shape) from None
        annotate(error, f"Raised while batching {name(path)}.")
        raise blame(error, values, type)  # noqa: B904  (it is the same error)


def mismatch(
    values: Sequence[Any], path: Path, other: int, size: Callable[[Any], Any]
) -> Exception:
    rule = _EQUAL_LISTS if size is len else _EQUAL_TENSORS
    error = RuntimeError(
        f"Cannot stack {name(path)}: its size is {size(values[0])} in one sample and "
        f"{size(values[other])} in another, but {rule}.\nPad it with "
        "collate.Pad (collate=pad), or keep it as a list with collate.AsList (collate=list)."
    )
    return blame(error, values, size)


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if not _is_nested(value) and hasattr(value, "shape") else None


def _is_nested(value: Any) -> bool:
    return getattr(value, "is_nested", False)
