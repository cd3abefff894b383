"""Scripts written for Accelerate, with only their import of DataLoader changed."""

import inspect
import pickle
from itertools import islice

import pytest
import torch
from torch.utils import data

from datamod import DataLoader, DataPipeline
from datamod.errors import ConfigError, DataWarning, StateError
from tests.ranks import on_ranks
from tests.support import (
    Apply,
    GlobalShuffle,
    StatefulSampler,
    StatefulStream,
    Stream,
    flat,
    lists,
    noisy,
    run,
)

accelerate = pytest.importorskip("accelerate")

ROWS = Apply(13, noisy)
UNEVEN = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10, 11, 12]]
SOURCES = {
    "shuffled": lambda: DataLoader(ROWS, 2, shuffle=True),
    "seeded": lambda: DataLoader(ROWS, 2, shuffle=True, drop_last=True, seed=3),
    "own sampler": lambda: DataLoader(ROWS, 2, sampler=GlobalShuffle(ROWS)),
    "stateful sampler": lambda: DataLoader(ROWS, 2, sampler=StatefulSampler(ROWS)),
    "batch sampler": lambda: DataLoader(ROWS, batch_sampler=UNEVEN),
    "stream": lambda: DataLoader(Stream(13, noisy), 2),
    "stateful stream": lambda: DataLoader(StatefulStream(13, noisy), 2),
    "pipeline": lambda: DataPipeline(ROWS, split={"val": 0}, batch_size=2).loader("train"),
}


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def accelerator_with(**options):
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=config)


def train(make_loader, resume=None, skips=True, loads=True, seed=0):
    """Three epochs. Returns the batches, and the epoch and batch of each checkpoint."""
    accelerate.utils.set_seed(seed)
    accelerator = accelerator_with()
    loader = accelerator.prepare(make_loader())
    step, first_epoch, done = resume or (0, 0, 0)
    if resume and loads:
        accelerator.load_state(f"saved-{step}")
    batches, places = [], []
    for epoch in range(first_epoch, 3):
        if not loads:
            loader.set_epoch(epoch)
        active = accelerate.skip_first_batches(loader, done) if done and skips else loader
        for number, batch in enumerate(active, done + 1):
            batches.append(batch.tolist())
            places.append((step + len(batches), epoch, number, loader.end_of_dataloader))
            if not resume:
                accelerator.save_state(f"saved-{len(batches)}")
        done = 0
    accelerator.wait_for_everyone()
    return batches, places


def check_resumes(make_loader, counts_suffice=True):
    """From the first batch, and from the last two of the second epoch."""
    batches, places = train(make_loader)
    assert len({str(batch) for batch in batches}) == len(batches) >= 9
    end = 2 * len(places) // 3
    for step, epoch, number, is_last in (places[0], *places[end - 2 : end]):
        here = step, epoch, number
        onward = (step, epoch + 1, 0) if is_last else here
        # With another global seed, the saved one must take the place of the one that is drawn.
        assert train(make_loader, here, seed=1)[0] == batches[step:], here
        assert train(make_loader, onward, skips=False, seed=1)[0] == batches[step:], here
        if counts_suffice:
            assert train(make_loader, here, loads=False)[0] == batches[step:], here


def synced(accelerator, loader):
    """Whether the optimizer would step after each batch."""
    steps = []
    for _ in loader:
        with accelerator.accumulate():
            steps.append(accelerator.sync_gradients)
    return steps


def gathered(accelerator, loader, as_objects=False):
    gather = accelerator.gather_for_metrics
    if as_objects:
        return [row for batch in loader for row in gather(batch.tolist())]
    return flat(gather({"rows": batch})["rows"] for batch in loader)


def test_prepare_keeps_the_engine_and_leaves_the_original_alone():
    loader = DataLoader(torch.arange(5), 2, batch_transform=lambda batch: batch + 100)
    accelerator = accelerator_with()
    prepared = accelerator.prepare(loader)
    assert lists(prepared) == lists(loader) == [[100, 101], [102, 103], [104]]
    assert isinstance(prepared, DataLoader) and prepared.route().obstacle is None
    assert (len(prepared), prepared.total_batch_size, prepared.total_dataset_length) == (3, 2, 5)
    assert accelerator.prepare(prepared) is prepared
    assert loader.seed is None and prepared.seed is not None
    assert not accelerator.gradient_state.in_dataloader


def test_other_loaders_are_left_to_accelerate():
    DataLoader(ROWS)
    accelerator = accelerator_with()
    stock = accelerator.prepare(data.DataLoader(torch.arange(5), 2))
    assert type(stock) is accelerate.data_loader.DataLoaderShard
    assert gathered(accelerator, accelerate.skip_first_batches(stock, 1)) == [2, 3, 4]
    assert "use_gather_object" in inspect.signature(accelerator.gather_for_metrics).parameters


def test_unseeded_loaders_follow_the_global_seed_and_differ_from_each_other():
    def orders(seed):
        torch.manual_seed(seed)
        loaders = [DataLoader(range(30), 30, shuffle=True) for _ in range(2)]
        return [lists(each) for each in accelerator_with().prepare(*loaders)]

    assert orders(0) == orders(0) != orders(1) and orders(0)[0] != orders(0)[1]


@pytest.mark.parametrize("dataset", [range(9), Stream(9)], ids=["map", "stream"])
def test_the_last_batch_ends_an_accumulation(dataset):
    accelerator = accelerator_with()
    loader = accelerator.prepare(DataLoader(dataset, 2))
    assert synced(accelerator, loader) == [False, True, False, True, True]
    assert synced(accelerator, accelerator.skip_first_batches(loader, 2)) == [False, True, True]


@pytest.mark.parametrize("source", SOURCES)
def test_a_resume_gives_the_same_batches_in_later_epochs_too(source):
    check_resumes(SOURCES[source], counts_suffice="stateful" not in source)


def test_skipping_reads_none_of_the_skipped_rows():
    read = []
    loader = accelerator_with().prepare(DataLoader(Apply(9, lambda n: read.append(n) or n), 2))
    rest = accelerate.skip_first_batches(accelerate.skip_first_batches(loader, 1), 2)
    assert len(rest) == 2 and flat(rest) == read == [6, 7, 8]


def test_a_loader_that_was_not_prepared_skips_within_the_epoch_that_it_is_told():
    loader = DataLoader(ROWS, 2, shuffle=True, seed=0, rank=1, world_size=2)
    loader.set_epoch(1)
    expected, rest = lists(loader)[2:], accelerate.skip_first_batches(loader, 2)
    rest.set_epoch(1)
    assert lists(rest) == expected


def test_the_saved_place_wins_over_a_wrong_count():
    batches, _ = train(SOURCES["shuffled"])
    with pytest.warns(DataWarning, match="was given 1, but the loaded state is 2 batches"):
        assert train(SOURCES["shuffled"], (9, 1, 1))[0] == batches[9:]


def test_only_training_goes_on_from_where_it_was_left():
    def begin(training_rows=10, validation_rows=10):
        accelerator = accelerator_with()
        loaders = (DataLoader(range(rows), 2) for rows in (training_rows, validation_rows))
        return accelerator, *accelerator.prepare(*loaders)

    accelerator, training, validation = begin()
    for _ in islice(training, 2):
        torch.optim.SGD([torch.zeros(1)]).step()
    list(islice(validation, 2))
    accelerator.save_state("saved")
    for rows in (10, 12):
        accelerator, training, validation = begin(validation_rows=rows)
        accelerator.load_state("saved")
        assert flat(training) == list(range(4, 10)) and flat(validation) == list(range(rows))
    with pytest.raises(StateError, match="dataset length"):
        begin(training_rows=12)[0].load_state("saved")


def test_a_subclass_may_change_batches_but_not_their_pace():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    class Hoarding(DataLoader):
        def __iter__(self):
            return iter(list(super().__iter__()))

    assert flat(accelerator_with().prepare(Doubling(range(3), 2))) == [0, 2, 4]
    with pytest.raises(ConfigError, match=r"Hoarding\.__iter__"):
        list(accelerator_with().prepare(Hoarding(range(3), 2)))


def test_a_prepared_loader_can_be_pickled():
    loader = accelerator_with().prepare(DataLoader(range(9), 2, shuffle=True))
    assert lists(pickle.loads(pickle.dumps(loader))) == lists(loader)


@pytest.mark.parametrize("rows", [1, 7, 12, 13])
@pytest.mark.parametrize("split_batches", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_rank_gets_the_batches_of_accelerates_own_loader(rows, split_batches, drop_last):
    accelerator_with()
    for rank in range(3):
        prepare = accelerate.data_loader.prepare_data_loader
        place = {"num_processes": 3, "process_index": rank, "split_batches": split_batches}
        ours, theirs = (
            prepare(kind(range(rows), 3, drop_last=drop_last), **place)
            for kind in (DataLoader, data.DataLoader)
        )
        assert lists(ours) == lists(theirs) and len(ours) == len(theirs)
        epoch = ours.plan().whole_epoch(0)
        planned = [epoch.rows[at : at + n].tolist() for at, n in zip(epoch.starts, epoch.sizes)]
        assert planned[rank::3] == lists(ours)


def check_gathering(accelerator):
    everything = list(range(13))
    for loader in (
        DataLoader(range(13), 4),
        DataLoader(range(13), 4, seed=0, training=False),
        DataLoader(range(13), 13),
        DataLoader(Stream(13), 4),
        DataLoader(range(13), batch_sampler=[[row] for row in everything]),
    ):
        prepared = accelerator.prepare(loader)
        assert gathered(accelerator, prepared) == everything
        assert gathered(accelerator, prepared, as_objects=True) == everything
    for _ in accelerator.prepare(DataLoader(range(10), 4)):  # as trainers gather their counters
        assert accelerator.gather_for_metrics(torch.tensor(1)).sum() == accelerator.num_processes
    uneven = accelerator.prepare(DataLoader(range(13), batch_sampler=UNEVEN))
    assert gathered(accelerator, uneven, as_objects=True) == everything
    # Each worker's copy of a stream ends in a short step.
    for loader in (DataLoader(Stream(13), 2, num_workers=2), DataLoader(range(13), 4, True)):
        assert sorted(gathered(accelerator, accelerator.prepare(loader))) == everything


def test_gathering_gives_each_row_once():
    check_gathering(accelerator_with())


def check_refusals(rank):
    sharded = data.DistributedSampler(range(13))
    for loader, options, message in [
        (DataLoader(ROWS, 3), {"split_batches": True}, "split_batches=True"),
        (DataLoader(ROWS, batch_sampler=UNEVEN), {"split_batches": True}, "split_batches=True"),
        (DataLoader(ROWS), {"dispatch_batches": True}, "dispatch_batches=True"),
        (DataLoader(ROWS), {"even_batches": False}, "even_batches=False"),
        (DataLoader(ROWS, rank=0, world_size=1), {}, "Remove rank and world_size"),
        (DataLoader(ROWS, sampler=data.DistributedSampler(ROWS, 3, 0)), {}, "rank 0 of 3"),
        (DataLoader(ROWS, seed=rank), {}, r"seed: \[0, 1\]"),
        (DataLoader(range(5 + rank)), {}, r"dataset length: \[5, 6\]"),
        (DataLoader(Stream(9), equal_steps=True), {}, "shards itself"),
        (DataLoader(Stream(9, lambda n: 2 * n + rank)), {}, "different samples"),
        (DataLoader(range(13), sampler=sharded), {}, "DistributedSampler repeats rows"),
        (DataLoader(range(13), on_error="skip"), {}, "on_error=skip"),
    ]:
        accelerator = accelerator_with(**options)
        with pytest.raises(ConfigError, match=message):
            gathered(accelerator, accelerator.prepare(loader))


def check_peers(accelerator):
    mesh = torch.distributed.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp_shard", "tp"))

    def prepare(loader):
        return accelerate.data_loader.prepare_data_loader(loader, torch_device_mesh=mesh)

    ours = lists(prepare(DataLoader(ROWS, 4, shuffle=True)))
    assert accelerate.utils.gather_object([ours]) == [ours, ours] and len(ours) == 4
    for as_objects in (False, True):
        loader = prepare(DataLoader(range(13), 4))
        assert gathered(accelerator, loader, as_objects) == list(range(13))


def on_each_of_two_ranks():
    accelerator = accelerator_with()
    rank = accelerator.process_index
    torch.manual_seed(rank)
    assert accelerator.num_processes == 2
    check_gathering(accelerator)
    check_refusals(rank)
    check_peers(accelerator)
    assert synced(accelerator, accelerator.prepare(DataLoader(range(9), 2))) == [False, True, True]
    for loader in (
        DataLoader(range(12), 3, sampler=data.DistributedSampler(range(12))),
        DataLoader(range(12), 3, shuffle=True, rank=rank, world_size=2),
    ):
        assert sorted(gathered(accelerator, accelerator.prepare(loader))) == list(range(12))
    for source, make_loader in SOURCES.items():
        check_resumes(make_loader, counts_suffice="stateful" not in source)
    check_resumes(lambda: DataLoader(ROWS, 2, sampler=data.DistributedSampler(ROWS)))
    check_resumes(lambda: DataLoader(Stream(13, noisy), 2, num_workers=2))


@pytest.mark.slow
def test_two_ranks():
    assert on_ranks(2, on_each_of_two_ranks) == [(None, [])] * 2


@pytest.mark.slow
def test_accelerate_may_be_imported_after_the_loader_is_built():
    script = """
import sys, torch
from datamod import DataLoader
loader = DataLoader(torch.arange(4), 2, batch_transform=lambda batch: batch + 100)
assert "accelerate" not in sys.modules
from accelerate import Accelerator, skip_first_batches
print(list(skip_first_batches(Accelerator(cpu=True).prepare(loader), 1)))
"""
    assert "[tensor([102, 103])]" in run("-c", script)


@pytest.mark.parametrize("kind", [data.DataLoader, DataLoader])
def test_the_last_batch_of_a_generator_ends_an_accumulation(kind):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = kind(ROWS, batch_sampler=(batch for batch in UNEVEN))
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    steps = []
    for _ in loader:
        with accelerator.accumulate(model):
            steps.append(accelerator.sync_gradients)
    assert steps == [False, True, False, True, True]
