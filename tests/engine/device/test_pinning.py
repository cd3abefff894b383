import gc
import threading

import pytest
import torch

from datamod import DataLoader, DataPipeline
from datamod.engine.workers.process import ProcessWorker
from datamod.errors import DataWarning
from tests.support import Apply, Pair, Record, Stream, assert_same, kill_once, lists, noisy


class Leaf:
    def pin_memory(self):
        return "pinned"


class Own(dict):
    def pin_memory(self):
        return "by its own method"


class Subclass(dict):
    pass


def deliver(batch, **arguments):
    return next(iter(DataLoader([0], collate_fn=lambda _: batch, pin_memory=True, **arguments)))


@pytest.fixture
def accelerator(monkeypatch, gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "wrap",
    [lambda x: (x, 1), lambda x: [[x]], lambda x: Pair(x, "a"), Record, lambda x: Subclass(a=x)],
)
def test_pinning_keeps_containers_and_reaches_every_leaf(accelerator, wrap, workers):
    assert_same(deliver(wrap(Leaf()), num_workers=workers), wrap("pinned"))


def test_a_batch_types_own_method_is_preferred(accelerator):
    assert deliver(Own(a=Leaf())) == "by its own method"


def test_a_long_list_of_strings_is_passed_on_untouched(accelerator):
    names = ["name"] * 10**5
    leaf, passed = deliver((Leaf(), names))
    assert leaf == "pinned" and passed is names


class Noted:
    def __init__(self, rows):
        self.rows, self.pinned_in = rows, []

    def pin_memory(self):
        if self.rows == [4, 5]:
            raise MemoryError
        self.pinned_in.append(threading.current_thread())
        return self


@pytest.fixture
def early(accelerator, monkeypatch):
    """Workers' answers have always come by the time that the loader looks."""
    ready = ProcessWorker.ready

    def patiently(workers, seconds):
        return ready(workers, 60) or ready(workers, 60)  # a worker's first message is no answer

    monkeypatch.setattr(ProcessWorker, "ready", staticmethod(patiently))
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)


def test_a_thread_pins_each_batch_once_in_order_and_its_errors_arrive(early):
    batches = iter(DataLoader(Apply(8), 2, num_workers=2, collate_fn=Noted, pin_memory=True))
    found = [next(batches), next(batches)]
    with pytest.raises(MemoryError):
        next(batches)
    found += batches
    assert [batch.rows for batch in found] == [[0, 1], [2, 3], [6, 7]]
    assert [len(batch.pinned_in) for batch in found] == [1, 1, 1]
    (thread,) = found[1].pinned_in
    assert thread is not threading.current_thread()
    del batches
    gc.collect()  # the error's traceback holds it too
    thread.join(20)
    assert not thread.is_alive()


@pytest.mark.parametrize("dataset", [Apply(23, noisy), Stream(23, noisy)])
@pytest.mark.slow
def test_pinning_ahead_changes_no_batch_also_after_a_break_or_a_resume(early, dataset):
    def run(**pinning):
        settings = {"batch_size": 4, "seed": 1, "num_workers": 2, "persistent_workers": True}
        with DataLoader(dataset, **settings, **pinning) as loader:
            head, state = lists([next(iter(loader))]), loader.state_dict()
            second = lists(loader)
            loader.load_state_dict(state)
            return head, second, lists(loader)

    assert run(pin_memory=True) == run()


def test_pinning_ahead_draws_from_the_sampler_when_torch_does(early):
    def drawn_by_each_step(kind, **pinning):
        drawn = []
        sampler = (drawn.append(row) or row for row in range(9))
        return [len(drawn) for _ in kind(Apply(9), sampler=sampler, num_workers=2, **pinning)]

    theirs = drawn_by_each_step(torch.utils.data.DataLoader)
    assert drawn_by_each_step(DataLoader, pin_memory=True) == theirs


def test_a_death_that_is_seen_early_loses_no_batch(early, tmp_path):
    dataset = Apply(8, lambda row: kill_once(tmp_path / "killed") or row if row == 5 else row)
    with pytest.warns(DataWarning, match="redoing"):
        assert lists(DataLoader(dataset, 2, num_workers=2, pin_memory=True)) == lists(
            DataLoader(Apply(8), 2)
        )


def test_pinning_goes_on_after_the_main_thread_has_ended(early, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as Python then sets it
    batches = list(DataLoader(Apply(4), num_workers=1, collate_fn=Noted, pin_memory=True))
    assert [(batch.rows, len(batch.pinned_in)) for batch in batches] == [([n], 1) for n in range(4)]


def test_a_batch_does_not_wait_for_the_next_one(accelerator):
    asked = threading.Event()
    dataset = Apply(2, lambda row: str(row == 0 or asked.wait(20)))
    batches = iter(DataLoader(dataset, num_workers=1, backend="thread", pin_memory=True))
    assert next(batches) == ["True"]
    asked.set()
    assert list(batches) == [["True"]]


@pytest.mark.parametrize(
    ("device", "settings", "pins"),
    [("cuda", {}, True), ("cuda", {"pin_memory": False}, False), ("cpu", {}, False)],
)
def test_a_pipeline_pins_for_a_trainer_on_cuda(device, settings, pins):
    loader = DataPipeline(Apply(20), **settings).loader("train", device=torch.device(device))
    assert loader.pin_memory is pins
