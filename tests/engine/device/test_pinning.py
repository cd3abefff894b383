import gc
import threading

import pytest
import torch

from datamod import DataLoader
from tests.support import Apply, Pair, Record, assert_same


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
def accelerator(monkeypatch):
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


def test_a_thread_pins_each_batch_once_in_order_and_its_errors_arrive(
    accelerator, gpu, experiments
):
    experiments("copy_thread")
    batches = iter(DataLoader(Apply(8), 2, num_workers=2, collate_fn=Noted, pin_memory=True))
    found = [next(batches), next(batches)]
    with pytest.raises(MemoryError):
        next(batches)
    found += batches
    assert [batch.rows for batch in found] == [[0, 1], [2, 3], [6, 7]]
    (thread,) = found[0].pinned_in
    assert thread is not threading.current_thread()
    del batches
    gc.collect()  # the error's traceback holds it too
    thread.join(20)
    assert not thread.is_alive()
