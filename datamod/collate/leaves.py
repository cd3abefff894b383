"""Stacking the values of one field, with the same results as torch's default collate."""

from array import array
from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import torch
from torch.overrides import has_torch_function_unary

from datamod.aliases import Batch, Sample
from datamod.batch_memory import reserve, tensor_in
from datamod.compat.torch import COLLATE_REGISTRY, collate_arrays, collate_ints, collate_tensors
from datamod.errors import annotate
from datamod.nested import Path, blame, name, odd_one

# Programs match on these phrases of torch's.
_BATCHABLE = "batch must contain tensors, numpy arrays, numbers, dicts or lists"
_EQUAL_TENSORS = "stack expects each tensor to be equal size"
_EQUAL_LISTS = "each element in list of batch should be of equal size"
_dtype_of = attrgetter("dtype")


def stack_tensors(values: Sequence[torch.Tensor], collate_fn_map: object = None) -> torch.Tensor:
    """`torch.stack`, into any memory reserved for the batch. It has torch's collate signature."""
    first = values[0]
    if first.is_nested or first.layout is not torch.strided:
        raise RuntimeError(
            f"Batches of {'nested' if first.is_nested else 'sparse'} tensors are not currently "
            "supported by the default collate_fn.\nKeep them as a list with collate.AsList."
        )
    room = reserve(first.nbytes * len(values)) if first.is_cpu else None
    if room is None or first.is_quantized or set(map(type, values)) != {torch.Tensor}:
        return torch.stack(tuple(values))
    if len(set(map(_dtype_of, values))) > 1:  # torch promotes dtypes, but not with `out`
        return torch.stack(tuple(values))
    out = tensor_in(room, (len(values), *first.shape), first.dtype)
    try:
        return torch.stack(tuple(values), out=out)
    except RuntimeError:  # `out` is refused if a value needs a gradient
        return torch.stack(tuple(values))


def stack_arrays(values: Sequence[np.ndarray], collate_fn_map: object = None) -> torch.Tensor:
    """Stack NumPy arrays into a tensor, with one copy."""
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


def stack_ints(values: Sequence[int], collate_fn_map: object = None) -> torch.Tensor:
    """`torch.tensor(values)`, in a third of the time unless a default device is set."""
    if type(values[0]) is int and not has_torch_function_unary(0):
        try:
            return torch.frombuffer(array("q", values), dtype=torch.int64)
        except (OverflowError, TypeError):
            pass
    return torch.tensor(values)


Stacker = Callable[..., Batch]
# Our replacement for each of torch's functions.
OURS: dict[Stacker | None, Stacker] = {
    collate_ints: stack_ints,
    collate_tensors: stack_tensors,
    stack_tensors: stack_tensors,  # workers put this in torch's registry
    collate_arrays: stack_arrays,
}


def stacker(kind: type) -> Stacker | None:
    """The function that stacks values of this type, or None if it is a container or unknown."""
    found = COLLATE_REGISTRY.get(kind)
    if found is None and kind not in (tuple, dict, list):
        registered = COLLATE_REGISTRY.items()
        found = next((each for base, each in registered if issubclass(kind, base)), None)
    return OURS.get(found, found)


def stacks_as_usual() -> bool:
    """False if a user has registered their own way to stack tensors, arrays or records."""
    return all(
        function is stack_tensors or function.__module__ == collate_tensors.__module__
        for kinds, function in COLLATE_REGISTRY.items()
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
        if kind in (torch.Tensor, np.ndarray, np.memmap, tuple, list, dict)
        or issubclass(kind, np.generic)
    )


def stack(values: Sequence[Sample], path: Path) -> Batch:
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
    values: Sequence[Sample], path: Path, other: int, size: Callable[[Sample], object]
) -> Exception:
    """The error for a field whose `size` in sample number `other` differs from sample 0."""
    rule = _EQUAL_LISTS if size is len else _EQUAL_TENSORS
    error = RuntimeError(
        f"Cannot stack {name(path)}: its size is {size(values[0])} in one sample and "
        f"{size(values[other])} in another, but {rule}.\nPad it with "
        "collate.Pad (collate=pad), or keep it as a list with collate.AsList (collate=list)."
    )
    return blame(error, values, size)


def _shape(value: Sample) -> list[int] | None:
    has_shape = not getattr(value, "is_nested", False) and hasattr(value, "shape")
    return list(value.shape) if has_shape else None
