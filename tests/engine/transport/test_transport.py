import errno
import gc
import multiprocessing
import os
import socket
import sys
import time
import warnings
from multiprocessing import reduction

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from datamod.engine.transport import pickling, shared_memory, slots
from datamod.errors import DataWarning
from tests.support import ROOT, Apply, Pair, Record, assert_same, run, text_of


class Tagged(torch.Tensor):
    pass


def with_attribute():
    tensor = torch.ones(2)
    tensor.unit = "m"
    return tensor


def read_only():
    array = np.arange(9000)
    array.flags.writeable = False
    return array


def filled(index, size=6000):
    return torch.full((size,), float(index))


def identity(sample):
    return sample


PAYLOADS = {
    "plain": lambda: ["text", b"bytes", 2**200, None, 1.5, Record(1, Pair(2, 3)), {3}],
    "long text": lambda: ["é" * 300_000, torch.arange(9000)],
    "sparse": lambda: [torch.eye(80).to_sparse(), torch.eye(3).to_sparse_csr()],
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(9000)]),
    "jagged": lambda: torch.nested.nested_tensor(
        [torch.ones(2), torch.ones(3)], layout=torch.jagged
    ),
    "strided": lambda: [
        torch.arange(40_000).view(200, 200).T,
        torch.arange(9)[::2],
        torch.ones(1).expand(3, 4),
    ],
    "dtypes": lambda: [
        torch.ones(9000, dtype=d) for d in (torch.bfloat16, torch.bool, torch.complex64)
    ],
    "conjugate": lambda: torch.tensor([1j]).conj(),
    "empty": lambda: [torch.ones(0), torch.ones(2, 0, 3), np.ones(0), torch.tensor(3)],
    "grad": lambda: [torch.ones(9000, requires_grad=True), torch.nn.Parameter(torch.ones(2))],
    "subclass": lambda: [
        torch.arange(9000).as_subclass(Tagged),
        torch.arange(9000).as_subclass(Tagged)[5:9],
    ],
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.quint8),
    "arrays": lambda: [
        np.arange(9000),
        np.asfortranarray(np.eye(99)),
        np.arange(9000)[::2],
        np.array(["a", None]),
    ],
    "many": lambda: [filled(n) for n in range(300)],
}


def through_a_worker(make):
    return list(DataLoader(Apply(3, lambda _: make()), None, num_workers=1, collate_fn=identity))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", PAYLOADS)
def test_any_payload_arrives_as_it_was(name):
    assert_same(through_a_worker(PAYLOADS[name]), [PAYLOADS[name]()] * 3)


def test_flat_batches_keep_their_container_and_a_tensor_that_is_there_twice_stays_one():
    large, small = filled(1), torch.tensor([[True], [False]])
    tensors = [small, large, torch.tensor(2.5), torch.arange(9000), torch.ones(3).half()]
    batches = [large, small, [], (), {}, tensors, tuple(tensors), dict(zip("edcba", tensors))]
    batches += [dict(enumerate(tensors)), Pair(large, small), {"list": large}]
    batches += [[filled(n, 1000) for n in range(40)], {"input": large, "target": large}]
    arrived = list(DataLoader(batches, None, num_workers=1, collate_fn=identity))
    assert_same(arrived, batches)
    assert list(map(type, arrived)) == list(map(type, batches))
    assert list(arrived[7]) == list("edcba") and arrived[-1]["input"] is arrived[-1]["target"]


def test_layout_attributes_and_writability_survive():
    image = torch.rand(2, 3, 40, 40).contiguous(memory_format=torch.channels_last)
    moved, tagged, array = through_a_worker(lambda: (image, with_attribute(), read_only()))[0]
    assert moved.stride() == image.stride() and tagged.unit == "m" and array.flags.writeable


def test_a_gradient_cannot_cross_silently():
    with pytest.raises(RuntimeError, match="detach"):
        through_a_worker(lambda: torch.ones(2, requires_grad=True) * 2)


def test_an_unpicklable_batch_is_named():
    with pytest.raises(Exception) as caught:
        through_a_worker(lambda: lambda: 0)
    assert "pickling sample 0" in text_of(caught.value)


@pytest.mark.slow
def test_batches_may_grow_and_shrink():
    sizes = [1, 5000, 2_000_000, 3, 9000, 3_000_000, 5000] * 2
    dataset = Apply(len(sizes), lambda n: (filled(n, sizes[n]), np.full(sizes[-n], n)))
    assert_same(list(DataLoader(dataset, num_workers=2)), list(data.DataLoader(dataset)))


def test_slots_are_reused_and_the_parent_makes_no_copy():
    addresses = {batch.data_ptr() for batch in DataLoader(Apply(200, filled), 2, num_workers=1)}
    assert len(addresses) <= 5
    assert all(address % 4096 == 0 for address in addresses)  # each begins a mapping


@pytest.mark.parametrize(
    "view", [identity, lambda b: b[1:, 5], torch.Tensor.numpy, lambda b: b.numpy()[:, 1]]
)
def test_a_kept_view_is_never_overwritten(view):
    kept = [view(batch) for batch in DataLoader(Apply(120, filled), 2, num_workers=2)]
    assert [float(each.max()) for each in kept] == list(range(1, 120, 2))


def test_what_a_collate_keeps_in_the_worker_is_never_overwritten():
    history = []

    def remember(samples):
        history.append(data.default_collate(samples))
        return history[-1], [int(batch[0, 0]) for batch in history]

    for step, (_, firsts) in enumerate(
        DataLoader(Apply(30, filled), num_workers=1, collate_fn=remember)
    ):
        assert firsts == list(range(step + 1))


def test_a_graph_style_collate_that_uses_torchs_shared_memory():
    def merge(graphs):
        storage = graphs[0].x.untyped_storage()._new_shared(sum(graph.x.nbytes for graph in graphs))
        out = graphs[0].x.new(storage).resize_(sum(len(graph.x) for graph in graphs))
        return Record(torch.cat([graph.x for graph in graphs], out=out), len(graphs))

    graphs = Apply(8, lambda n: Record(filled(n, 3000 + n)))
    assert_same(
        *(
            list(kind(graphs, 3, num_workers=2, collate_fn=merge))
            for kind in (DataLoader, data.DataLoader)
        )
    )


@pytest.mark.slow
def test_keeping_batches_costs_few_descriptors_also_across_epochs():
    gc.collect()
    before, loader = psutil.Process().num_fds(), DataLoader(Apply(200, filled), num_workers=1)
    kept = [batch for _ in range(10) for batch in loader]
    assert psutil.Process().num_fds() - before < 64
    assert [int(batch[0, -1]) for batch in kept] == list(range(200)) * 10
    del kept
    assert psutil.Process().num_fds() <= before


def test_without_shared_memory_the_epoch_completes_with_one_warning(monkeypatch):
    def full(size):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shared_memory, "_anonymous_file", full)
    monkeypatch.setattr(slots, "_warned", False)
    dataset = Apply(12, lambda n: (filled(n, 2**18), "x" * 100_000))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        batches = list(DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork"))
    assert_same(batches, list(data.DataLoader(dataset, 2)))
    (warning,) = (each for each in caught if each.category is DataWarning)
    assert "2.2 MiB" in str(warning.message)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_python_built_without_memfd_still_keeps_batches_off_the_disk(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    batches = iter(DataLoader(Apply(20, filled), 2, num_workers=2, multiprocessing_context="fork"))
    first = next(batches)
    maps = psutil.Process().memory_maps(grouped=False)
    starts = {int(each.addr.split("-")[0], 16): each.path for each in maps}
    assert "memfd:datamod" in starts[max(each for each in starts if each <= first.data_ptr())]
    assert_same([first, *batches], list(data.DataLoader(Apply(20, filled), 2)))


def test_without_memfd_a_temporary_file_serves_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("ctypes.CDLL", lambda *_, **__: object())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    batches = iter(DataLoader(Apply(20, filled), 2, num_workers=2, multiprocessing_context="fork"))
    first = next(batches)
    assert any(str(tmp_path) in each.path for each in psutil.Process().memory_maps())
    assert_same([first, *batches], list(data.DataLoader(Apply(20, filled), 2)))
    assert not list(tmp_path.iterdir())


def test_slots_arrive_where_python_wants_a_receipt_for_each_descriptor(monkeypatch):
    monkeypatch.setattr(reduction, "ACKNOWLEDGE", True, raising=False)  # as on macOS
    loader = DataLoader(Apply(20, filled), 2, num_workers=2, multiprocessing_context="fork")
    assert_same(list(loader), list(data.DataLoader(Apply(20, filled), 2)))


@pytest.mark.slow
def test_a_default_socket_timeout_leaves_the_pipes_blocking():
    dataset = Apply(20, lambda index: (time.sleep(0.02), filled(index))[1])
    socket.setdefaulttimeout(0.001)
    try:
        loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True)
        epochs = [(list(loader), time.sleep(0.1))[0] for _ in range(2)]
    finally:
        socket.setdefaulttimeout(None)
    assert_same(epochs, [list(data.DataLoader(dataset, 2))] * 2)


def test_requests_larger_than_the_pipe_do_not_deadlock():
    loader = DataLoader(
        np.arange(10**6), 100_000, num_workers=2, prefetch_factor=4, backend="process"
    )
    assert_same(torch.cat(list(loader)), torch.arange(10**6))
    many = DataLoader(Apply(3000, lambda n: "x" * 30_000), num_workers=1, prefetch_factor=2000)
    assert sum(1 for _ in many) == 3000


def test_a_batch_stays_intact_for_a_process_that_the_user_forks():
    context = multiprocessing.get_context("fork")
    finished, batches = context.Event(), iter(DataLoader(Apply(40, filled), num_workers=1))
    child = context.Process(
        target=lambda b: finished.wait() and os._exit(int(b[0, 0])), args=[next(batches).detach_()]
    )
    child.start()
    assert [int(batch[0, 0]) for batch in batches] == list(range(1, 40))
    finished.set()
    child.join()
    assert child.exitcode == 0


def test_tensor_indices_travel_without_their_storage():
    request = list(torch.arange(10**6)[:64])
    assert len(pickling.dumps(request, lambda _: True)) < 10_000
    assert len(next(iter(DataLoader(Apply(64), 64, sampler=request, num_workers=1)))) == 64


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads on Linux only")
def test_a_fork_server_imports_torch_once_for_all_workers():
    assert run(ROOT / "tests/programs/forkserver.py").split() == ["True", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.slow
def test_large_batches_take_two_slots_for_each_worker(keeps):
    dataset, kept = Apply(18, lambda index: filled(index, 2 << 20)), []
    with DataLoader(dataset, num_workers=3, persistent_workers=True) as loader:
        for step, batch in enumerate(loader):
            assert batch[0, -1] == step
            if keeps:
                kept.append(batch)
        maps = psutil.Process().memory_maps(grouped=False)
    assert [batch[0, 0] for batch in kept] == list(range(18 if keeps else 0))
    assert sum("memfd:datamod" in each.path and each.size > 8 << 20 for each in maps) == (
        18 if keeps else 6
    )


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("workers", [1, 2])
def test_an_epoch_of_large_batches_can_be_left_early(workers, in_order):
    dataset = Apply(9, lambda index: filled(index, 2 << 20))
    settings = {"persistent_workers": True, "prefetch_factor": 3, "in_order": in_order}
    with DataLoader(dataset, num_workers=workers, timeout=60, **settings) as loader:
        held = next(iter(loader))
        first = held[0, 0].item()
        assert sorted(batch[0, -1].item() for batch in loader) == list(range(9))
    assert (held == first).all()
