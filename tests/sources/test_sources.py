import pickle
import random
import sys

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset, PackedList, Ragged, ShardedStream
from tests.support import Apply, Stream, flat


def test_array_dataset_gives_tuples_or_dicts_that_own_their_memory():
    x = np.zeros((3, 2))
    sample = ArrayDataset(x=x, y=torch.arange(3), name=["a", "b", "c"], ids=[[1], [2, 3], []])[1]
    sample["x"] += 1
    assert not x.any()
    assert (sample["y"], sample["name"], sample["ids"].tolist()) == (1, "b", [2, 3])
    assert type(ArrayDataset(x, [1, 2, 3])[0]) is tuple


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (ArrayDataset, "at least one"),
        (lambda: ArrayDataset([1], y=[1]), "all by position"),
        (lambda: ArrayDataset(x=[1], y=[1, 2]), "'x': 1, 'y': 2"),
        (lambda: ArrayDataset(x=3), "Column 'x'"),
        (lambda: Ragged([["a"]]), "PackedList"),
        (lambda: Ragged([np.ones((1, 2)), np.ones((1, 3))]), "first axis"),
        (lambda: Ragged.from_flat(np.ones(3), [1, 1]), "add up to 2"),
    ],
)
def test_bad_columns_are_named(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_ragged_indexes_like_a_list():
    column = Ragged([[1, 2], [], [3]])
    assert [row.tolist() for row in column] == [[1, 2], [], [3]]
    assert column[-1].dtype == np.int64 and column.lengths.tolist() == [2, 0, 1]


def test_packed_list_reads_like_the_list():
    items = ["", "añb\udcff", ("path", 3), None, b"raw"]
    packed = pickle.loads(pickle.dumps(PackedList(items)))
    assert list(packed) == items and packed[-2] is None and packed[1:3] == items[1:3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_worker_does_not_copy_a_packed_list():
    packed = PackedList(f"{n:0100d}" for n in range(300_000))

    def growth(_):
        before = psutil.Process().memory_full_info().uss
        assert sum(map(len, packed)) == 30_000_000
        return psutil.Process().memory_full_info().uss - before

    (grown,) = DataLoader(Apply(1, growth), None, num_workers=1, multiprocessing_context="fork")
    assert grown < 5 * 2**20


@pytest.mark.parametrize("shards_itself", [False, True])
@pytest.mark.parametrize("workers", [0, 2, 3])
def test_a_sharded_stream_gives_each_value_once(workers, shards_itself):
    stream = ShardedStream(Stream(50, shards=shards_itself))
    assert sorted(flat(DataLoader(stream, 2, num_workers=workers))) == list(range(50))


@pytest.mark.parametrize("seed", [None, 0])
def test_a_sharded_stream_may_shuffle_itself(seed):
    class Buffered(data.IterableDataset):
        def __iter__(self):
            left = list(range(70))
            while left:
                yield left.pop(random.randrange(len(left)))

    loader = DataLoader(
        ShardedStream(Buffered()), 4, num_workers=2, persistent_workers=True, seed=seed
    )
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(70)) and first != second
