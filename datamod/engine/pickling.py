"""Pickling a batch so that the bytes of its tensors and arrays stay outside the pickle."""

import copyreg
import io
import pickle
from collections import ChainMap
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

_REDUCERS: Any = ChainMap(vars(ForkingPickler)["_extra_reducers"], copyreg.dispatch_table)


def dumps(value: Any, keep_inside: Callable[[pickle.PickleBuffer], bool]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=keep_inside).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    # Types that users registered with multiprocessing cross as they would in torch's loader.
    dispatch_table = _REDUCERS

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)  # or it would arrive read-only
        if isinstance(value, torch.TypedStorage):
            return _typed_storage, (value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage):
            as_bytes = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return _untyped_storage, (as_bytes,)
        return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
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
    arguments = raw, str(tensor.dtype)[6:], tuple(values.shape), axes, device, tensor.requires_grad
    return _tensor, arguments, tensor.__dict__ or None, None, None, _set_attributes


def _tensor(raw: Any, dtype: str, shape: Any, axes: Any, device: Any, grad: bool) -> torch.Tensor:
    if len(raw):
        tensor = torch.frombuffer(raw, dtype=getattr(torch, dtype)).view(shape)
    else:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    if axes:
        tensor = tensor.permute(axes)
    if device:
        tensor = tensor.to(device)
    return tensor.detach().requires_grad_(grad)  # detached, or it would count as a view


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def _untyped_storage(as_bytes: torch.Tensor) -> torch.UntypedStorage:
    return as_bytes.untyped_storage()


def _typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
