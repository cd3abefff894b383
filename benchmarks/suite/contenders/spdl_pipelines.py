"""SPDL in the three shapes that it advises trying: threads, a subprocess, and a pool of processes.

Each task is a whole batch, which spares its event loop a turn for each sample.
"""

import os
import queue
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from multiprocessing import resource_tracker
from typing import Any

import numpy as np
import spdl.io
import torch
from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, run_pipeline_in_subprocess
from spdl.pipeline.defs import MAIN_PROCESS, ProcessPoolExecutorConfig
from torch.utils.data import default_collate

from suite.contenders.feed import Feed, Setups, as_tensors, shuffled_batches
from suite.workloads.limits import SIDE, normalise, random_box
from suite.workloads.workload import Workload

Read = Callable[[np.ndarray], Any]

_LARGE_BYTES = 1 << 20  # from here shared memory is faster than pickling
_TIMEOUT = 60


def settings(load: Workload) -> Setups:
    if load.numpy_dataset is None:
        read = partial(_read, load.dataset, default_collate)
    else:
        read = partial(_read, load.numpy_dataset, load.numpy_collate or _stack)
    found = {"1 thread": partial(SpdlPipeline, load, read, 1)} if 0 in load.torch_workers else {}
    if not any(load.torch_workers):
        return found
    found["2 threads"] = partial(SpdlPipeline, load, read, 2)
    found["2 processes"] = partial(SpdlPipeline, load, read, 1, processes=2)
    if load.is_random:
        found["2 threads, spdl.io"] = partial(_with_own_decoder, load)
    else:
        found["2 threads in a subprocess"] = partial(SpdlSubprocess, load, read)
    return found


class SpdlPipeline(Feed):
    """It stays up between epochs, but its source waits until the next one is asked for."""

    def __init__(self, load: Workload, read: Read, threads: int, processes: int = 0) -> None:
        self._source = _Gated()
        builder = PipelineBuilder().add_source(self._source, continuous=True)
        if processes:
            is_large = _batch_bytes(load) > _LARGE_BYTES
            together = 1 if is_large else 8
            pool = ProcessPoolExecutorConfig(processes, initializer=_one_thread, mp_context="fork")
            builder.to(pool, buffer_size=together)
            builder.pipe(read if is_large else partial(_in_numpy, read), concurrency=threads)
            builder.to(MAIN_PROCESS, buffer_size=together)
        else:
            builder.pipe(read, concurrency=threads)
        pipeline = builder.add_sink(3).build(num_threads=threads, use_thread_output_queue=True)
        pipeline.start()
        super().__init__(load, pipeline, self._stop)

    def epoch(self, steps: int | None = None) -> Iterable[Any]:
        self._source.epochs.put(shuffled_batches(len(self.load), self.load.batch_size)[:steps])
        return map(as_tensors, self.loader.get_iterator(timeout=_TIMEOUT))

    def _stop(self) -> None:
        self._source.epochs.put(None)
        self.loader.stop()


class SpdlSubprocess(Feed):
    def __init__(self, load: Workload, read: Read) -> None:
        builder = PipelineBuilder().add_source(_Shuffled(len(load), load.batch_size))
        builder.pipe(partial(_in_numpy, read), concurrency=2).add_sink(3)
        _start_a_quiet_tracker()
        size = _batch_bytes(load)
        arena = SharedMemorySegmentPool(size + _LARGE_BYTES, 8) if size > _LARGE_BYTES else None
        batches = run_pipeline_in_subprocess(
            builder.get_config(),
            num_threads=2,
            arena=arena,
            initializer=_one_thread,
            mp_context="fork",
        )
        super().__init__(load, batches)

    def epoch(self, steps: int | None = None) -> Iterable[Any]:
        return map(as_tensors, islice(self.loader, steps))


class _Gated:
    def __init__(self) -> None:
        self.epochs: queue.SimpleQueue[list[np.ndarray] | None] = queue.SimpleQueue()

    def __iter__(self) -> Iterator[np.ndarray]:
        if (batches := self.epochs.get()) is None:
            self.epochs.put(None)  # it may be asked again before it has stopped
        yield from batches or ()


class _Shuffled:
    def __init__(self, rows: int, batch_size: int) -> None:
        self._sizes = rows, batch_size

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(shuffled_batches(*self._sizes))


def _with_own_decoder(load: Workload) -> Feed:
    try:
        spdl.io.demux_image(load.dataset.samples[0][0])
    except RuntimeError as error:
        raise ImportError("it needs FFmpeg's shared libraries") from error
    return SpdlPipeline(load, partial(_decode, load.dataset.samples), 2)


def _decode(samples: list[tuple[str, int]], rows: np.ndarray) -> Any:
    out = np.empty((len(rows), 3, SIDE, SIDE), np.float32)
    for row, target in zip(rows, out):
        packets = spdl.io.demux_image(samples[row][0])
        top, left, height, width = random_box(packets.height, packets.width)
        steps = [f"crop={width}:{height}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        if random.random() < 0.5:
            steps.append("hflip")
        steps.append("format=pix_fmts=rgb24")
        frames = spdl.io.decode_packets(packets, filter_desc=",".join(steps))
        normalise(spdl.io.to_numpy(spdl.io.convert_frames(frames)).transpose(2, 0, 1), target)
    return out, np.array([samples[row][1] for row in rows])


def _read(dataset: Any, collate: Callable[[Any], Any], rows: np.ndarray) -> Any:
    return collate([dataset[row] for row in rows.tolist()])


def _stack(samples: list[Any]) -> list[np.ndarray]:
    return [np.array(field) for field in zip(*samples)]


def _in_numpy(read: Read, rows: np.ndarray) -> Any:
    batch = read(rows)
    return [np.asarray(field) for field in batch] if isinstance(batch, list) else batch


def _start_a_quiet_tracker() -> None:
    """The arena unregisters each segment twice, for which Python's tracker prints a traceback."""
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    resource_tracker.ensure_running()
    os.dup2(stderr, 2)
    os.close(stderr)


def _one_thread() -> None:
    torch.set_num_threads(1)


def _batch_bytes(load: Workload) -> int:
    return load.dataset[0][0].nbytes * load.batch_size
