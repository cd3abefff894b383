"""Pickling batches with their tensors' bytes out of band, so those can go in shared memory."""

import copyreg
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from datamod.aliases import Batch
from datamod.compat.python import MULTIPROCESSING_REDUCERS
from datamod.compat.torch import typed_storage, untyped_storage
from datamod.engine.messages import EpochSetup
from datamod.epoch.position import Keys

# The container's type name or a dict's keys; then each tensor's bytes (if small), dtype and shape.
_FlatTensor = tuple[pickle.PickleBuffer | None, str, tuple[int, ...]]
FlatBatch = tuple[str | list[str], list[_FlatTensor]]
Buffer: TypeAlias = Any  # bytes of any type; Python 3.11 has no name for that
_FIELD_BYTES = 64  # an upper bound on the pickled size of a tensor's dtype and shape


def dump_request(setup: EpochSetup | None, indices: Keys, position: int, free: list[int]) -> bytes:
    """Pickle a task for a worker. `free` lists the shared-memory slots that were released."""
    is_packed = type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1
    # The usual case, for which NumPy's pickling would take ten times as long.
    if is_packed and not (setup and setup.spares):
        return pickle.dumps((True, setup, bytearray(indices.tobytes()), position, free), 5)
    return dumps((False, setup, indices, position, free), keep_inside=lambda _: True)


def load_request(raw: bytes) -> tuple[EpochSetup | None, Keys, int, list[int]]:
    """The arguments that were given to `dump_request`."""
    is_packed, setup, indices, position, free = pickle.loads(raw)
    return setup, np.frombuffer(indices, np.int64) if is_packed else indices, position, free


def dumps(value: object, keep_inside: Callable[[pickle.PickleBuffer], bool]) -> bytes:
    """Pickle `value`, leaving out each buffer for which `keep_inside` returns False."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5, buffer_callback=keep_inside)
    # Types that users registered with multiprocessing are pickled as they would be in torch's
    # loader.
    pickler.dispatch_table = copyreg.dispatch_table | MULTIPROCESSING_REDUCERS
    pickler.dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)  # or it would arrive read-only
        if isinstance(value, torch.TypedStorage):
            return typed_storage, (untyped_storage(value), value.dtype)
        if isinstance(value, torch.UntypedStorage):
            as_bytes = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return _storage_of, (as_bytes,)
        return NotImplemented


def flatten(batch: Batch, small: int) -> tuple[FlatBatch, list[np.ndarray]] | None:
    """The layout and large buffers of a tensor, or of a flat list, tuple or dict of tensors.

    Most batches are of that kind, and this takes a third of the pickler's time. It returns None for
    any other batch. Buffers under `small` bytes stay in the layout.
    """
    container: str | list[str] = type(batch).__name__
    if type(batch) is dict and set(map(type, batch)) == {str}:
        container, tensors = list(batch), list(batch.values())
    else:
        tensors = list(batch) if type(batch) in (list, tuple) else [batch]
    fields: list[_FlatTensor] = []
    large, inside = [], 0
    for tensor in tensors:
        if (array := _usual_array(tensor)) is None or inside > small:
            return None
        if array.nbytes < small:
            fields.append((pickle.PickleBuffer(array.data), array.dtype.char, array.shape))
            inside += array.nbytes + _FIELD_BYTES
        else:
            fields.append((None, array.dtype.char, array.shape))
            large.append(np.frombuffer(array, np.uint8))
    # A tensor that is in the batch twice must arrive as one object.
    return ((container, fields), large) if len(set(map(id, tensors))) == len(fields) else None


def unflatten(layout: FlatBatch, large: list[Buffer]) -> Batch:
    """Rebuild the batch from the results of `flatten`."""
    container, fields = layout
    tensors = [_usual_tensor(raw or large.pop(0), dtype, shape) for raw, dtype, shape in fields]
    if container == "list":
        return tensors
    if container == "Tensor":
        return tensors[0]
    return tuple(tensors) if container == "tuple" else dict(zip(container, tensors))


def _usual_array(tensor: object) -> np.ndarray | None:
    """A NumPy view of a plain, contiguous, non-empty CPU tensor, or None for any other value."""
    if type(tensor) is not torch.Tensor or tensor.__dict__:
        return None
    try:  # numpy() refuses unusual tensors, which is quicker than testing for them
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        return None
    return array if array.size and array.flags.c_contiguous else None


def _reduce_tensor(tensor: torch.Tensor) -> object:
    if (array := _usual_array(tensor)) is not None:
        return _usual_tensor, (pickle.PickleBuffer(array.data), array.dtype.char, array.shape)
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            "A batch holds a tensor that was computed with gradients, which cannot leave the "
            "worker process.\nCall detach() on it, or load with num_workers=0."
        )
    dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    if type(tensor) is not torch.Tensor:
        # A view pickles with all of its storage, which may be the whole dataset.
        if dense and not tensor.requires_grad and tensor.untyped_storage().nbytes() > tensor.nbytes:
            attributes, tensor = tensor.__dict__, tensor.clone()
            tensor.__dict__.update(attributes)
        return tensor.__reduce_ex__(5)
    if tensor.is_meta or tensor.is_quantized:
        return tensor.__reduce_ex__(5)
    if not dense:
        return reduce_tensor(tensor)
    device = None if tensor.is_cpu else tensor.device
    values, axes = tensor, None
    if device or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        values = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not values.is_contiguous():  # sent in memory order, so that channels-last stays so
        by_stride = sorted(range(values.ndim), key=values.stride, reverse=True)
        values, axes = values.permute(by_stride).contiguous(), np.argsort(by_stride).tolist()
    raw = pickle.PickleBuffer(
        values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
    )
    dtype = str(tensor.dtype).removeprefix("torch.")
    arguments = raw, dtype, tuple(values.shape), axes, device, tensor.requires_grad
    return _tensor, arguments, tensor.__dict__ or None, None, None, _set_attributes


def _usual_tensor(raw: Buffer, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, raw))


def _tensor(
    raw: Buffer,
    dtype: str,
    shape: tuple[int, ...],
    axes: list[int] | None,
    device: torch.device | None,
    grad: bool,
) -> torch.Tensor:
    if len(raw):
        tensor = torch.frombuffer(raw, dtype=getattr(torch, dtype)).view(shape)
    else:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    if axes:
        tensor = tensor.permute(axes)
    if device:
        tensor = tensor.to(device)
    return tensor.detach().requires_grad_(grad)  # detached, or it would count as a view


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, object]) -> None:
    tensor.__dict__.update(attributes)


def _storage_of(as_bytes: torch.Tensor) -> torch.UntypedStorage:
    return as_bytes.untyped_storage()
