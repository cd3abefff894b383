import numpy as np
import pytest
import torch

from datamod import DataLoader
from datamod.collate import Collate, Pad
from datamod.collate.tuples import AsTuple
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset
from tests.support import assert_same

ROWS = ArrayDataset([[1], [2, 3]], [4, 5])


def first_batch(dataset, collate):
    loader = DataLoader(dataset, 2, collate_fn=collate)
    return next(iter(loader)), loader.explain().startswith("reading: gather")


def test_a_subclass_of_pad_is_never_skipped():
    def negated(self, fields):
        return [-field for field in super(parent, self).combine(fields)]

    parent = type("Negated", (Pad,), {"combine": negated})
    batch, was_gathered = first_batch(ROWS, type("Child", (parent,), {})())
    assert_same(batch, (torch.tensor([[-1, 0], [-2, -3]]), torch.tensor([-4, -5])))
    assert not was_gathered


def test_a_subclass_of_pad_that_takes_gathered_fields_still_combines_them():
    class Negated(Pad):
        takes_gathered = True

        def combine(self, fields):
            return [-field for field in super().combine(fields)]

    batch, was_gathered = first_batch(ROWS, Negated())
    assert_same(batch, (torch.tensor([[-1, 0], [-2, -3]]), torch.tensor([-4, -5])))
    assert was_gathered


def test_gathered_fields_go_to_a_collate_that_declares_it_takes_them():
    given = []

    class Doubled(Collate):
        takes_gathered = True

        def combine(self, fields):
            given.extend(type(values) for _, values in fields)
            return [2 * field for field in super().combine(fields)]

    dataset = ArrayDataset([1, 2], [[3, 4], [5, 6]])
    batch, _ = first_batch(dataset, Doubled())
    assert set(given) == {torch.Tensor}
    assert_same(batch, Doubled()([dataset[0], dataset[1]]))
    assert batch[0].tolist() == [2, 4]


@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_seed_covers_the_draws_of_a_collate_that_takes_gathered_fields(as_tuple):
    class Noisy(Collate):
        def __init__(self):
            self.rng = np.random.default_rng()

        def combine(self, fields):
            return [each + torch.rand(1) + self.rng.random() for each in super().combine(fields)]

    class Gathered(Noisy):
        takes_gathered = True

    def loader(collate):
        collate = AsTuple(["x"], collate) if as_tuple else collate
        return DataLoader(ArrayDataset(x=torch.zeros(4)), 2, collate_fn=collate, seed=0)

    gathered, before = loader(Gathered()), torch.get_rng_state()
    assert gathered.explain().startswith("reading: gather")
    assert_same(list(gathered), list(loader(Noisy())))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_result_for_each_field_is_required():
    class Short(Collate):
        def combine(self, fields):
            return super().combine(fields[1:])

    with pytest.raises(ConfigError, match=r"Short\.combine returned 1 results for 2 fields"):
        Short()([(1, 2)])
