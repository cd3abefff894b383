"""The calls that need a GPU, in one place so that tests can replace them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cache

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: the pages count as pinned for every device


def has_streams(device: torch.device) -> bool:
    """Whether copies to the device can run on a separate stream."""
    return device.type == "cuda"


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream for copies. All passes share it, because torch caches memory for each stream."""
    return torch.cuda.Stream(device)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.current_stream(device)


def on_stream(stream: torch.cuda.Stream) -> AbstractContextManager[object]:
    return torch.cuda.stream(stream)


def pinned_bytes(nbytes: int) -> torch.Tensor:
    """An uninitialised block from torch's pinned allocator."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    # Not pin_memory(), which could return a view of a block that the allocator does not track.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def start_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for the copy to end."""
    return tensor.to(device, non_blocking=True)


def used_on(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """Keep the tensor's memory from being reused until the stream's queued work is done."""
    tensor.record_stream(stream)


def lock_pages(address: int, nbytes: int) -> bool:
    """Page-lock memory, so that a GPU can read it. False if the system does not allow that."""
    index, register = torch.cuda.current_device(), torch.cuda.cudart().cudaHostRegister
    # CUDA would report a refusal again at the calling thread's next kernel, so another thread asks.
    # Python starts none once its main thread has ended.
    with (
        suppress(RuntimeError),
        ThreadPoolExecutor(1, "", torch.cuda.set_device, (index,)) as other,
    ):
        return int(other.submit(register, address, nbytes, _PORTABLE).result()) == 0
    return False


def unlock_pages(address: int) -> None:
    torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(address)))


def copying_thread() -> ThreadPoolExecutor:
    """A thread for pinning on the current device. It ends when it is garbage-collected."""
    index = torch.cuda.current_device()

    def prepare() -> None:
        torch.set_num_threads(1)  # in this thread only, so copies leave the workers their CPUs
        torch.cuda.set_device(index)  # a new thread would start CUDA on the first device

    return ThreadPoolExecutor(1, "datamod-pin", prepare)
