"""The private parts of torch that datamod relies on. tests/compat/test_torch.py checks each."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch.utils import data
from torch.utils.data._utils import collate, worker

from datamod.aliases import Sample

# Users extend torch's collate through this registry, so our collates obey it too.
COLLATE_REGISTRY = collate.default_collate_fn_map
collate_ints = collate.collate_int_fn
collate_tensors = collate.collate_tensor_fn
collate_arrays = collate.collate_numpy_array_fn


def set_past_guard(loader: data.DataLoader[Sample], name: str, value: object) -> None:
    """Set an attribute, such as `sampler`, that a built DataLoader refuses to have changed."""
    object.__setattr__(loader, name, value)


def given_num_samples(sampler: data.RandomSampler) -> int | None:
    """Return the `num_samples` that the sampler was given, or None if it follows the dataset."""
    return sampler._num_samples


class WatchedWorkerInfo(worker.WorkerInfo):
    """A `WorkerInfo` that notes whether its id was read, a sign that a stream shards itself."""

    id_was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "id":
            WatchedWorkerInfo.id_was_read = True
        return super().__getattribute__(name)


def set_worker_info(number: int, workers: int, seed: int, dataset: data.Dataset[Sample]) -> None:
    """Set what `get_worker_info()` returns in this process."""
    worker._worker_info = WatchedWorkerInfo(
        id=number, num_workers=workers, seed=seed, dataset=dataset
    )


@contextmanager
def no_worker_info() -> Iterator[None]:
    """Inside the block, `get_worker_info()` returns None."""
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


def worker_numpy_seed(base_seed: int, number: int) -> list[int]:
    """What torch seeds NumPy with in that worker."""
    return worker._generate_state(base_seed, number)


def timeout_of(group: Any) -> timedelta | None:
    """How long a process group waits for its ranks, if its backend says."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout
    return None


def default_store() -> torch.distributed.Store:
    """The key-value store through which the default process group was set up."""
    return torch.distributed.distributed_c10d._get_default_store()


def untyped_storage(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """Like `storage.untyped()`, without its deprecation warning."""
    return storage._untyped_storage


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def current_raw_stream(device_index: int) -> int:
    """The address of the current CUDA stream, without the cost of making a Stream object."""
    return torch._C._cuda_getCurrentRawStream(device_index)
