"""Without a seed the loader is torch's, which is the oracle here."""

import copy
import inspect
import itertools
import pickle
import random
import time
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from datamod import DataLoader
from tests.support import Apply, SizedStream, Stream, assert_same, flat, lists, noisy, run


def both(build, epochs=3, stop=None, seed=0):
    """Compare batches and every generator's state, with the consumer drawing at each step."""

    def trace(kind):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        loader, seen = build(kind), []
        for _ in range(epochs):
            batches = iter(loader)
            seen.append(torch.rand(1))
            for batch in itertools.islice(batches, stop):
                seen.append((batch, torch.rand(1), torch.rand(1, generator=loader.generator)))
        return seen, random.random(), np.random.rand(), torch.rand(1)

    assert_same(trace(DataLoader), trace(data.DataLoader))


class Eager(data.Sampler):
    """Draws as soon as it is opened."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __iter__(self):
        return iter(torch.randperm(self.rows).tolist())


ORDERS = {
    "in order": lambda n, g: {},
    "shuffled": lambda n, g: {"shuffle": True},
    "replacement": lambda n, g: {"sampler": data.RandomSampler(range(n), True, 70, g)},
    "laps": lambda n, g: {"sampler": data.RandomSampler(range(n), False, 2 * n + 1, g)},
    "weighted": lambda n, g: {"sampler": data.WeightedRandomSampler([1] * n, n, generator=g)},
    "subset": lambda n, g: {"sampler": data.SubsetRandomSampler(range(0, n, 2), g)},
    "list": lambda n, g: {"sampler": [n - 1, 0, 0]},
    "eager": lambda n, g: {"sampler": Eager(n)},
    "distributed": lambda n, g: {"sampler": data.DistributedSampler(range(n), 2, 1)},
}


@st.composite
def builders(draw, workers):
    rows, order = draw(st.integers(1, 24)), ORDERS[draw(st.sampled_from(sorted(ORDERS)))]
    arrays = data.TensorDataset(torch.arange(rows), torch.arange(rows * 2.0).view(rows, 2))
    dataset = draw(st.sampled_from([arrays, Apply(rows, noisy)]))
    size, own_generator = draw(st.none() | st.integers(1, 8)), draw(st.booleans())
    arguments = {"batch_size": size, "drop_last": size is not None and draw(st.booleans())}
    if count := draw(workers):
        arguments |= {"num_workers": count, "persistent_workers": draw(st.booleans())}
        arguments["prefetch_factor"] = draw(st.integers(1, 3))

    def build(kind):
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return kind(dataset, generator=generator, **order(rows, generator), **arguments)

    return build


@settings(max_examples=300)
@given(builders(st.just(0)), st.none() | st.integers(0, 4))
def test_same_batches_and_generator_use_without_workers(build, stop):
    both(build, stop=stop)
    assert len(build(DataLoader)) == len(build(data.DataLoader))


@pytest.mark.slow
@given(builders(st.integers(1, 2)), st.none() | st.integers(1, 4))
def test_same_batches_and_generator_use_with_workers(build, stop):
    both(build, epochs=2, stop=stop)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.integers(0, 14),
    st.none() | st.integers(1, 4),
    st.booleans(),
    st.integers(0, 3),
    st.booleans(),
)
def test_streams(rows, size, drop_last, workers, persistent):
    arguments = {
        "drop_last": drop_last and bool(size),
        "persistent_workers": persistent and workers > 0,
    }
    both(lambda kind: kind(Stream(rows, noisy), size, num_workers=workers, **arguments), epochs=2)
    sized = [
        kind(SizedStream(rows), size, drop_last=arguments["drop_last"])
        for kind in (DataLoader, data.DataLoader)
    ]
    assert len(sized[0]) == len(sized[1])


class OwnIterator(data.IterableDataset):
    def __iter__(self):
        self.left = [3, 1, 2]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


def test_iterables_that_are_their_own_iterator():
    both(lambda kind: kind(OwnIterator(), 2), stop=5)
    both(lambda kind: kind(range(4), None, sampler=OwnIterator()), stop=5)


def test_a_stream_without_a_length_gives_a_loader_without_one():
    with pytest.raises(TypeError):
        len(DataLoader(Stream(3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_datapipes(arguments):
    both(
        lambda kind: kind(
            IterableWrapper(range(20)).shuffle().sharding_filter(), 3, True, **arguments
        )
    )
    both(lambda kind: kind(SequenceWrapper(range(9)), 2, True, **arguments), epochs=1)


class Batched(data.Dataset):
    def __len__(self):
        return 7

    def __getitems__(self, keys):
        return [(key, type(keys).__name__, type(key).__name__) for key in keys]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"dataset": Batched(), "batch_size": 3, "shuffle": True},
        lambda: {"dataset": data.Subset(Batched(), [4, 2, 6]), "batch_size": 2},
        lambda: {"dataset": Batched(), "batch_sampler": [np.array([1, 2]), (3,)]},
        lambda: {"dataset": {"a": 1, "b": 2}, "sampler": ["b", "a", "b"], "batch_size": 2},
        lambda: {"dataset": torch.eye(3), "sampler": [(0, 0), (1, 2)], "batch_size": 2},
        lambda: {"dataset": torch.eye(3), "sampler": [[0, 1], [2]], "batch_size": None},
        lambda: {"dataset": torch.eye(3), "sampler": torch.tensor([2, -1, 0]), "batch_size": 2},
        lambda: {"dataset": torch.eye(3), "sampler": itertools.cycle([2, 1]), "batch_size": 3},
        lambda: {"dataset": torch.eye(3), "sampler": (n for n in [2, 1, 0]), "batch_size": 2},
        lambda: {"dataset": torch.eye(3), "batch_sampler": [[0], [], [2, 1]], "collate_fn": len},
        lambda: {"dataset": [None, np.ones(2), "text"], "batch_size": None},
        lambda: {"dataset": [], "batch_size": 2},
    ],
)
def test_keys_samplers_and_getitems(arguments, workers):
    both(lambda kind: kind(**arguments(), num_workers=workers), epochs=2, stop=5)


def worker_view(_):
    info = data.get_worker_info()
    return (
        info.id,
        info.num_workers,
        info.seed,
        len(info.dataset),
        torch.initial_seed(),
        info.dataset.mark,
    )


def mark_dataset(worker):
    data.get_worker_info().dataset.mark = f"{worker} {random.random()} {np.random.rand()}"


@pytest.mark.parametrize(
    ("method", "persistent"),
    [
        ("fork", False),
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("forkserver", False, marks=pytest.mark.slow),
    ],
)
def test_worker_info_and_init_after_seeding_and_before_loading(method, persistent):
    def epochs(kind, context):
        torch.manual_seed(1)
        arguments = {"multiprocessing_context": context, "persistent_workers": persistent}
        loader = kind(
            Apply(4, worker_view), num_workers=2, worker_init_fn=mark_dataset, **arguments
        )
        return [list(loader) for _ in range(1 if method == "forkserver" else 2)]

    assert_same(epochs(DataLoader, method), epochs(data.DataLoader, "fork"))


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_several_live_iterators(arguments):
    def pairs(kind):
        torch.manual_seed(0)
        loader = kind(Apply(8), 2, shuffle=True, **arguments)
        return list(zip(loader, loader))

    assert_same(pairs(DataLoader), pairs(data.DataLoader))


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_out_of_order_delivery_passes_a_slow_batch(tmp_path, backend):
    def slow_first(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(
        DataLoader(Apply(12, slow_first), num_workers=2, in_order=False, backend=backend)
    )
    early = flat(itertools.islice(batches, 8))
    (tmp_path / "go").touch()
    assert 0 not in early and sorted(early + flat(batches)) == list(range(12))


def test_signature_and_public_attributes():
    theirs = list(inspect.signature(data.DataLoader).parameters.values())
    ours = list(inspect.signature(DataLoader).parameters.values())[: len(theirs)]
    assert [(p.name, p.default, p.kind) for p in ours] == [
        (p.name, p.default, p.kind) for p in theirs
    ]
    mine, oracle = (
        kind(range(5), 2, True, num_workers=1) for kind in (DataLoader, data.DataLoader)
    )
    for name in (name for name in vars(oracle) if not name.startswith("_")):
        is_sampler = name.endswith("sampler")
        assert type(getattr(mine, name)) is type(getattr(oracle, name))
        assert is_sampler or getattr(mine, name) == getattr(oracle, name)
    assert len(iter(mine)) == 3
    with pytest.raises(ValueError, match="should not be set"):
        mine.batch_size = 3


def test_it_never_uses_torchs_iterators(monkeypatch):
    monkeypatch.setattr(data.dataloader._BaseDataLoaderIter, "__init__", None)
    assert flat(DataLoader(Apply(3))) == flat(DataLoader(Apply(3), num_workers=1)) == [0, 1, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"num_workers": "2"},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"prefetch_factor": -1, "num_workers": 1},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "spoon", "num_workers": 1},
        {"multiprocessing_context": 3, "num_workers": 1},
        {"batch_size": 0},
        {"batch_size": 2.0},
        {"batch_size": True},
        {"batch_size": None, "drop_last": True},
        {"drop_last": 1},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
        {"dataset": Stream(3), "shuffle": True},
        {"dataset": Stream(3), "sampler": [0]},
        {"dataset": Stream(3), "batch_sampler": [[0]]},
        {"dataset": [], "shuffle": True},
        {"sampler": [9]},
        {"sampler": 3},
        {"dataset": torch.ones(3), "sampler": [9]},
        {"nonsense": 1},
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_bad_arguments_raise_torchs_exception_types(arguments):
    arguments = {"dataset": range(3)} | arguments
    with pytest.raises(Exception) as theirs:
        list(data.DataLoader(**arguments))
    with pytest.raises(theirs.type):
        list(DataLoader(**arguments))


def test_all_faults_are_reported_at_once():
    with pytest.raises(ValueError) as caught:
        DataLoader(range(3), 0, True, [0], num_workers=-1, backend="proces", rank=2, world_size=2)
    assert len(caught.value.faults) == 5 and "Did you mean process" in str(caught.value)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
@pytest.mark.parametrize("seed", [None, 3])
def test_a_running_loader_can_be_copied(clone, seed):
    loader = DataLoader(Apply(6), 2, bool(seed), num_workers=1, persistent_workers=True, seed=seed)
    next(iter(loader))
    assert lists(clone(loader)) == lists(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_iteration_goes_on_after_an_error(workers):
    batches = iter(DataLoader(Apply(3, lambda n: 6 // (n - 1)), num_workers=workers))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert flat(batches) == [6]


def test_sizes_and_order_of_the_worked_examples():
    loader = DataLoader(np.arange(11), 5, shuffle=True, seed=0)
    first, second = lists(loader), lists(loader)
    assert list(map(len, first)) == [5, 5, 1] and first != second
    assert list(map(len, DataLoader(np.arange(11), 5, shuffle=True, drop_last=True))) == [5, 5]
    assert len(list(DataLoader(np.arange(100), 64, drop_last=True))) == 1
    for backend in ("auto", "process"):
        loader = DataLoader(
            np.arange(10000), 100, num_workers=5, prefetch_factor=3, backend=backend
        )
        assert lists(loader) == np.arange(10000).reshape(100, 100).tolist()


def test_pin_memory_without_an_accelerator_warns_and_goes_on():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert flat(DataLoader(torch.arange(2), pin_memory=True)) == [0, 1]
    assert "no accelerator" in str(caught[0].message)


@pytest.mark.slow
def test_inside_joblib_jobs():
    assert run("-m", "tests.programs.in_joblib").split() == ["4", "4", "4"]


def test_a_subclass_keeps_its_own_names_and_overrides():
    def build(kind):
        class Mine(kind):
            def __init__(self):
                self.seed = 3
                super().__init__(Apply(8), 2, sampler=range(0, 8, 2))
                self.rank, self.world_size, self.skipped = 0, 2, "mine"

            def _get_iterator(self):
                return ((batch, self.seed, self.skipped) for batch in super()._get_iterator())

        return Mine()

    both(build)


class Reused:
    def __iter__(self):
        batch = []
        for first in range(0, 8, 2):
            batch[:] = first, first + 1
            yield batch


@pytest.mark.parametrize("arguments", [{}, {"seed": 0}, {"num_workers": 2}])
def test_a_batch_sampler_may_reuse_its_list(arguments):
    assert flat(DataLoader(np.arange(8), batch_sampler=Reused(), **arguments)) == list(range(8))


def test_a_batch_samplers_own_length_counts():
    class Endless(data.BatchSampler):
        def __len__(self):
            return 100

    assert len(DataLoader(range(3), batch_sampler=Endless(itertools.count(), 2, False))) == 100


def test_iter_fixes_the_epoch_for_workers():
    def orders(kind):
        sampler, opened = data.DistributedSampler(range(12), 1, 0), []
        loader = kind(Apply(12), 3, sampler=sampler, num_workers=1)
        for epoch in (0, 1):
            sampler.set_epoch(epoch)
            opened.append(iter(loader))
        return list(map(lists, opened))

    assert orders(DataLoader) == orders(data.DataLoader)


@pytest.mark.parametrize("seed", [None, 0])
def test_samplers_may_be_changed_between_epochs(seed):
    sampler = data.WeightedRandomSampler([1, 0, 0, 0], 4)
    loader = DataLoader(Apply(4), 4, sampler=sampler, seed=seed)
    assert lists(loader) == [[0] * 4]
    sampler.weights = torch.eye(4, dtype=torch.float64)[3]
    assert lists(loader) == [[3] * 4]
    loader.sampler.weights, loader.batch_sampler.batch_size = sampler.weights.flip(0), 2
    assert lists(loader) == [[0, 0]] * 2


def test_workers_without_a_task_still_run_their_init(tmp_path):
    list(DataLoader(Apply(1), num_workers=3, worker_init_fn=lambda n: (tmp_path / str(n)).touch()))
    assert len(list(tmp_path.iterdir())) == 3


def test_a_streams_unusable_state_dict_does_no_harm():
    class Grumpy(Stream):
        load_state_dict = None

        def state_dict(self):
            raise RuntimeError("not now")

    both(lambda kind: kind(Grumpy(5), 2))
