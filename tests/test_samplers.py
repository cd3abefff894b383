import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from datamod import DataLoader, samplers
from datamod.batch_samplers import BucketBatchSampler
from datamod.errors import ConfigError, DataWarning
from datamod.randomness import permutations
from tests.support import flat

WEIGHTS = [0, 3, 1.1, 1.1, 1.1, 1.1, 1.1]


@st.composite
def constructions(draw):
    rows, replacement = draw(st.integers(1, 70)), draw(st.booleans())
    weights = draw(st.lists(st.floats(0.01, 100), min_size=rows, max_size=rows))
    return draw(
        st.sampled_from(
            [
                (
                    "RandomSampler",
                    (range(rows), replacement, draw(st.none() | st.integers(1, 150))),
                ),
                ("SubsetRandomSampler", (list(range(5, 5 + 2 * rows, 2)),)),
                ("SubsetRandomSampler", ([f"key{n}" for n in range(rows)],)),
                ("WeightedRandomSampler", (weights, draw(st.integers(1, rows)), replacement)),
            ]
        )
    )


@given(constructions(), st.booleans(), st.integers(0, 99))
def test_without_a_seed_samplers_draw_what_torchs_draw(construction, own_generator, seed):
    def epochs(module):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        sampler = getattr(module, construction[0])(*construction[1], generator=generator)
        return len(sampler), list(sampler), list(sampler), torch.rand(1, generator=generator)

    assert epochs(samplers) == epochs(data)


def test_they_work_in_torchs_loader():
    rows = torch.arange(7)
    batches = samplers.BatchSampler(samplers.SequentialSampler(rows), 3, False)
    assert flat(data.DataLoader(rows, batch_sampler=batches)) == list(range(7))
    weighted = samplers.WeightedRandomSampler(WEIGHTS, 6, replacement=False)
    assert sorted(flat(data.DataLoader(rows, 2, sampler=weighted, num_workers=1))) == [*range(1, 7)]


def test_batch_sampler_takes_any_iterable():
    assert list(samplers.BatchSampler([1, 5, 78, 9, 68], 2, False)) == [[1, 5], [78, 9], [68]]
    assert list(samplers.BatchSampler(iter([1, 5, 78, 9, 68]), 2, True)) == [[1, 5], [78, 9]]


def drawn(sampler, rows, seed):
    return np.array(flat(DataLoader(np.arange(rows), 4096, sampler=sampler, seed=seed)))


@pytest.mark.parametrize("seed", [None, 0])
def test_weights_need_not_sum_to_one_and_zero_is_never_drawn(seed):
    torch.manual_seed(0)
    shares = np.bincount(drawn(samplers.WeightedRandomSampler(WEIGHTS, 200_000), 7, seed)) / 200_000
    assert shares[0] == 0
    assert shares[1] == pytest.approx(3 / 8.5, abs=0.005)


@pytest.mark.slow
def test_without_replacement_the_first_draw_follows_the_weights():
    loader = DataLoader(
        np.arange(7), 6, sampler=samplers.WeightedRandomSampler(WEIGHTS, 6, False), seed=0
    )
    epochs = np.array([flat(loader) for _ in range(3000)])
    assert (np.sort(epochs) == np.arange(1, 7)).all()
    assert (epochs[:, 0] == 1).mean() == pytest.approx(3 / 8.5, abs=0.03)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_long_race_has_every_drawable_row_once(seed):
    weights = np.arange(3 * permutations.BLOCK) % 3 * 1.0
    sampler = samplers.WeightedRandomSampler(weights, 2 * permutations.BLOCK, False)
    assert np.array_equal(np.sort(drawn(sampler, len(weights), seed)), np.flatnonzero(weights))


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("replacement", [True, False])
def test_extreme_weights(seed, replacement):
    sampler = samplers.WeightedRandomSampler([0, 1e308, 0, 1e308, 1e-300, 0], 3, replacement)
    assert set(drawn(sampler, 6, seed)) <= {1, 3, 4}


@pytest.mark.slow
def test_weighted_sampling_has_no_limit_at_2_to_the_24():
    weights = np.zeros(2**24 + 1)
    weights[-1] = 1
    assert list(samplers.WeightedRandomSampler(weights, 4)) == [2**24] * 4
    assert len(set(samplers.WeightedRandomSampler(weights + 1, 4, replacement=False))) == 4


@pytest.mark.parametrize(("rows", "weights"), [(100, 2), (80, 100)])
def test_weights_of_another_length_are_named_when_the_loader_is_built(rows, weights):
    message = f"{weights} weights, but the dataset has {rows} rows"
    with pytest.raises(ConfigError, match=message):
        DataLoader(range(rows), sampler=samplers.WeightedRandomSampler([1] * weights, 10))
    with pytest.warns(DataWarning, match=message):
        DataLoader(range(rows), sampler=data.WeightedRandomSampler([1] * weights, 10))


def test_a_million_weighted_draws():
    sampler = samplers.WeightedRandomSampler(np.arange(10**6) % 2, 10**6)
    rows = drawn(sampler, 10**6, seed=0)
    assert len(rows) == 10**6 and (rows % 2).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, -1], 1), "entry 1 is -1"),
        (([1, float("nan")], 1), "entry 1 is nan"),
        (([float("inf"), 1], 1), "entry 0 is inf"),
        (([0, 0], 1), "all zero"),
        (([[1, 2]], 1), "1d sequence"),
        ((["a"], 1), "flat list"),
        (([1, 1], 0), "num_samples=0"),
        (([1, 0, 1], 3, False), "only 2 rows"),
    ],
)
def test_impossible_weighted_requests_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        samplers.WeightedRandomSampler(*arguments)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_mixture_gives_each_dataset_its_share_and_cycles_the_small_one(seed):
    sampler = samplers.MixtureSampler(
        data.ConcatDataset([range(900), range(10), range(5)]), [3, 1, 0], 400
    )
    counts = np.bincount(drawn(sampler, 915, seed), minlength=915)
    assert counts[:900].sum() == 300 and counts[:900].max() == 1
    assert counts[900:].tolist() == [10] * 10 + [0] * 5


def test_a_subclass_that_changes_iteration_is_obeyed():
    class Backwards(samplers.SequentialSampler):
        def __iter__(self):
            return reversed(range(len(self)))

    assert drawn(Backwards(range(3)), 3, seed=0).tolist() == [2, 1, 0]


def test_a_billion_rows_shuffle_without_being_listed():
    batch = next(iter(DataLoader(range(10**9), 1000, shuffle=True, seed=0)))
    assert len(batch.unique()) == 1000 and batch.max() > 9 * 10**8


class Evens(samplers.ArraySampler):
    def __len__(self):
        return 6

    def order(self, key):
        return 2 * np.random.default_rng(key).permutation(6)

    def describe(self):
        return "evens"


def seeded(sampler, **options):
    return DataLoader(range(12), 2, sampler=sampler, seed=0, **options)


@pytest.mark.parametrize("form", [np.int32, list, torch.from_numpy, samplers.Order.of])
def test_a_third_partys_sampler_is_sharded_and_resumed(form):
    class Formed(Evens):
        def order(self, key):
            return form(super().order(key))

    assert sorted(Formed()) == [0, 2, 4, 6, 8, 10]
    whole = flat(seeded(Formed()))
    assert whole == flat(seeded(Evens()))
    assert flat(seeded(Formed(), rank=1, world_size=2)) == whole[1::2]
    first, second = seeded(Formed()), seeded(Formed())
    next(iter(first))
    assert "evens" in str(first.state_dict())
    second.load_state_dict(first.state_dict())
    assert flat(second) == whole[2:]


@pytest.mark.parametrize("method", ["__len__", "order", "describe"])
def test_a_missing_method_is_named(method):
    methods = {name: vars(Evens)[name] for name in {"__len__", "order", "describe"} - {method}}
    with pytest.raises(NotImplementedError, match=rf"Half has no {method}\("):
        loader = seeded(type("Half", (samplers.ArraySampler,), methods)())
        flat(loader)
        loader.state_dict()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.arange(5), r"returned 5 rows, but its len\(\) is 6"),
        (samplers.Order(7, np.copy), "returned 7 rows"),
        (np.zeros(6), "whole row numbers"),
        (np.zeros((6, 1), int), "a flat array"),
        (None, "returned None"),
    ],
)
def test_a_wrong_order_is_refused(result, message):
    class Wrong(Evens):
        def order(self, key):
            return result

    with pytest.raises(ConfigError, match=message):
        flat(seeded(Wrong()))


@pytest.mark.parametrize("in_a_mixin", [False, True])
def test_an_override_is_obeyed(in_a_mixin):
    def inherited(self, name):
        return getattr(super(holder, self), name)

    methods = {
        "order": lambda self, key: samplers.Order.of(inherited(self, "order")(key)[::-1]),
        "describe": lambda self: "backwards " + inherited(self, "describe")(),
    }
    holder = type("Backwards", () if in_a_mixin else (samplers.SequentialSampler,), methods)
    sampler = type("Child", (holder, samplers.SequentialSampler), {})(range(12))
    assert list(sampler) == flat(seeded(sampler)) == list(range(12))[::-1]
    assert "backwards sequential(12)" in str(seeded(sampler).state_dict())


@pytest.mark.parametrize("name", ["order", "blocks", "batches"])
@pytest.mark.parametrize("own", ["on the instance", [3], property(len), lambda self: [3]])
def test_a_subclass_may_use_our_method_names_for_its_own_ends(name, own):
    def mine(base, *arguments):
        if not isinstance(own, str):
            return type("Mine", (base,), {name: own})(*arguments)
        instance = type("Mine", (base,), {})(*arguments)
        setattr(instance, name, own)
        return instance

    def epochs(make):
        torch.manual_seed(0)
        sampler = make(samplers.RandomSampler, range(12))
        buckets = make(BucketBatchSampler, sampler, np.arange(12), 3)
        batched = DataLoader(range(12), batch_sampler=buckets, seed=0)
        return list(sampler), flat(seeded(sampler)), flat(batched)

    assert epochs(mine) == epochs(lambda base, *arguments: base(*arguments))
