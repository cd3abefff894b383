"""A resumed Hugging Face stream gives the rows of one that never stopped."""

from itertools import islice

import pytest
import torch

from datamod import DataLoader
from datamod.compat import huggingface
from datamod.sources import ShardedStream

datasets = pytest.importorskip("datasets")
distributed = pytest.importorskip("datasets.distributed")

pytestmark = pytest.mark.filterwarnings("error::datamod.errors.DataWarning")


def numbers(first=0, column="n"):
    table = datasets.Dataset.from_dict({column: range(first, first + 48)})
    return table.to_iterable_dataset(4)


def generated():
    def rows(shards):
        yield from ({"n": 12 * shard + n} for shard in shards for n in range(12))

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})


def shuffled(stream):
    return stream.shuffle(seed=0, buffer_size=20)


def doubled(batch):
    return {"n": [*batch["n"], *(n + 1000 for n in batch["n"])]}


class Wrapper(torch.utils.data.IterableDataset):
    """Passes the state on, as training code commonly does."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        yield from self.stream

    def state_dict(self):
        return {"stream": self.stream.state_dict()}

    def load_state_dict(self, state):
        self.stream.load_state_dict(state["stream"])


STEPS = {
    "plain": lambda rows: rows,
    "shuffled": shuffled,
    "wrapped": Wrapper,
    "shuffled, wrapped": lambda rows: Wrapper(shuffled(rows)),
    "shuffled, sharded": lambda rows: ShardedStream(shuffled(rows)),
    "shuffled, chained": lambda rows: torch.utils.data.ChainDataset([Wrapper(shuffled(rows))]),
    "shuffled, mapped": lambda rows: shuffled(rows).map(doubled, batched=True, batch_size=5),
    "shuffled, interleaved": lambda rows: datasets.interleave_datasets(
        [shuffled(rows), numbers(100)], [0.5, 0.5], seed=0
    ),
    "mapped": lambda rows: rows.map(lambda row: {"n": row["n"] + 1}),
    "mapped in batches": lambda rows: rows.map(doubled, batched=True, batch_size=5),
    "filtered": lambda rows: rows.filter(lambda row: row["n"] % 3),
    "formatted": lambda rows: rows.with_format("torch"),
    "selected": lambda rows: rows.select_columns("n"),
    "skipped": lambda rows: rows.skip(7),
    "taken": lambda rows: rows.take(40),
    "repeated": lambda rows: rows.repeat(2),
    "of a node": lambda rows: distributed.split_dataset_by_node(rows, 1, 3),
    "in turns": lambda rows: datasets.interleave_datasets([rows, numbers(100)]),
    "interleaved": lambda rows: datasets.interleave_datasets(
        [rows, numbers(100)], [0.5, 0.5], seed=0, stopping_strategy="all_exhausted"
    ),
    "end to end": lambda rows: datasets.concatenate_datasets([rows, numbers(100)]),
    "side by side": lambda rows: datasets.concatenate_datasets([rows, numbers(0, "m")], axis=1),
}


def rows_of(batches):
    return [batch["n"].tolist() for batch in batches]


def check_resumes(make, stops, **arguments):
    def loader():
        return DataLoader(make(), 3, **arguments)

    unbroken = loader()
    epochs = [rows_of(unbroken) for _ in range(3)]
    for epoch, stop in stops:
        stopped, resumed = loader(), loader()
        for _ in range(epoch):
            list(stopped)
        list(islice(stopped, stop))
        resumed.load_state_dict(stopped.state_dict())
        if rest := epochs[epoch][stop:]:
            assert rows_of(resumed) == rest, (epoch, stop)
        assert rows_of(resumed) == epochs[epoch + 1], (epoch, stop)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("name", [name for name in STEPS if "shuffled" in name] + ["wrapped"])
def test_no_row_is_lost_or_repeated(name, seed):
    check_resumes(lambda: STEPS[name](numbers()), [(0, 5), (0, 99)], seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("source", [numbers, generated])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STEPS)
def test_every_stage_resumes(name, workers, source):
    stops = [(1, 3)] if workers else [(0, 1), (0, 4), (0, 9), (0, 15), (1, 3), (0, 99)]
    check_resumes(lambda: STEPS[name](source()), stops, seed=0, num_workers=workers)


def test_a_state_that_was_saved_without_the_buffer_is_not_trusted(monkeypatch):
    stopped, resumed = (DataLoader(shuffled(numbers()), 3, seed=0) for _ in "ab")
    with monkeypatch.context() as patch:
        patch.setattr(huggingface, "has_exact_state", lambda stream: True)
        batches = iter(stopped)
        list(islice(batches, 5))
    assert "shard_idx" in str(stopped.state_dict())
    resumed.load_state_dict(stopped.state_dict())
    assert rows_of(resumed) == rows_of(batches)


def test_a_look_at_the_stream_before_training_costs_a_resume_nothing():
    next(iter(stream := numbers()))
    resumed = DataLoader(numbers(), 3, seed=0)
    resumed.load_state_dict(DataLoader(stream, 3, seed=0).state_dict())
    assert rows_of(resumed)[0] == [0, 1, 2]
