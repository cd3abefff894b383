"""Resuming users' samplers, streams and datasets: exact, refused, or with a warning."""

import json
import uuid
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import IterableDataset, Subset, get_worker_info

from datamod import DataLoader, DataModule
from datamod.errors import DataWarning, StateError
from datamod.sources import ShardedStream
from tests.support import Apply, Record, StatefulStream, Stream, flat


def resumed_after(make, steps, epochs=0):
    """A new loader with the state of one that has got so far, and the rest of that one's epoch."""
    stopped, resumed = make(), make()
    for _ in range(epochs):
        list(stopped)
    batches = iter(stopped)
    list(islice(batches, steps))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    return resumed, batches


class Place:
    def __init__(self, row):
        self.row = row


KEYS = {
    "pair": lambda row: (row, 224),
    "text": str,
    "path": lambda row: Path(f"{row}.png"),
    "slice": lambda row: slice(row, row + 1),
    "dict": lambda row: {"row": np.float32(row)},
    "dataclass": Record,
    "object": Place,
    "huge": lambda row: 2**70 + row,
}


class Keys:
    def __init__(self, key, seed):
        self.key, self.seed = key, seed

    def __len__(self):
        return 30

    def __iter__(self):
        return map(self.key, np.random.default_rng(self.seed).permutation(30).tolist())

    def __getitem__(self, key):
        return 0


@pytest.mark.parametrize("kind", KEYS)
def test_a_sampler_is_checked_whatever_its_keys_are(kind):
    def loader(seed):
        return lambda: DataLoader(keys := Keys(KEYS[kind], seed), 5, sampler=keys, seed=0)

    assert len(list(resumed_after(loader(0), 2)[0])) == 4
    with pytest.raises(StateError, match="did not repeat"):
        list(resumed_after(loader(None), 2)[0])


def test_state_of_the_first_release_has_no_checksum_of_such_keys():
    stopped, resumed = (DataLoader(Keys(str, 0), 5, sampler=Keys(str, 0), seed=0) for _ in "ab")
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict() | {"detail": {"rank": 0, "check": 0}})
    assert len(list(resumed)) == 5


@pytest.fixture
def shuffled_shards():
    for shard in range(4):
        with webdataset.TarWriter(f"{shard}.tar") as writer:
            for row in range(30 * shard, 30 * shard + 30):
                writer.write({"__key__": str(row), "id.cls": row, "cls": row % 2})

    def stream():
        shards = webdataset.WebDataset("{0..3}.tar", shardshuffle=9, detshuffle=True, seed=0)
        return shards.compose(webdataset.detshuffle(16, seed=0)).decode().to_tuple("id.cls", "cls")

    return stream


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stream_that_counts_its_own_passes_is_resumed_in_the_right_one(shuffled_shards, workers):
    def ids(batches):
        return [batch[0].tolist() for batch in batches]

    resumed, rest = resumed_after(
        lambda: DataLoader(shuffled_shards(), 4, seed=0, **workers), 20, 2
    )
    assert ids(resumed) == ids(rest) != []


class ShufflesAfterEachPass(IterableDataset):
    laps = 0

    def __iter__(self):
        yield from np.random.default_rng(self.laps).permutation(6).tolist()
        self.laps += 1


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return iter(torch.tensor(np.random.default_rng().permutation(1000)))


def test_a_stream_that_gives_other_samples_is_refused_or_without_a_seed_warned_of():
    for kind in (ShufflesAfterEachPass, Unrepeatable):
        with pytest.raises(StateError, match=f"{kind.__name__} did not give the same first 2"):
            list(resumed_after(lambda kind=kind: DataLoader(kind(), 2, seed=0), 2, 1)[0])
    with pytest.warns(DataWarning, match="did not give the same"):
        assert len(list(resumed_after(lambda: DataLoader(Unrepeatable(), 100), 2)[0])) == 8


def test_inspect_does_not_call_a_resume_exact_that_is_so_only_in_the_first_epoch():
    report = DataModule(ShufflesAfterEachPass(), batch_size=2).inspect().to_dict()
    assert report["checks"]["resume_is_exact"]["status"] == "failed"


def test_a_stream_that_has_become_shorter_is_refused():
    list(islice(stopped := DataLoader(Stream(9, lambda row: 0), 2, seed=0), 3))
    (resumed := DataLoader(Stream(3, lambda row: 0), 2, seed=0)).load_state_dict(
        stopped.state_dict()
    )
    with pytest.raises(StateError):
        list(resumed)


def test_a_field_that_differs_between_runs_is_no_reason_to_refuse():
    def loader():
        return DataLoader(Stream(9, lambda row: {"row": row, "path": uuid.uuid4().hex}), 2, seed=0)

    with pytest.warns(DataWarning, match="only some fields"):
        assert [batch["row"].tolist() for batch in resumed_after(loader, 3)[0]] == [[6, 7], [8]]


RECORDS = {
    "many fields": lambda row: dict.fromkeys(range(20), row) | {"path": uuid.uuid4().hex},
    "dataclass": lambda row: Record(row, uuid.uuid4().hex),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_nor_is_it_in_another_kind_of_record(kind):
    def loader():
        return DataLoader(Stream(9, RECORDS[kind]), 2, seed=0, collate_fn=len)

    with pytest.warns(DataWarning, match="only some fields"):
        assert list(resumed_after(loader, 3)[0]) == [2, 1]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("same_rows", [0, 170])
def test_a_stream_is_refused_that_differs_late_or_only_in_a_little_of_its_padding(form, same_rows):
    def loader(shift):
        def padded(row):
            return form([1, row + shift * (row >= same_rows), *[0] * 1022])

        return DataLoader(Stream(300, padded), None, seed=0, collate_fn=len)

    list(islice(stopped := loader(0), 200))
    for each in (same := loader(0), other := loader(1)):
        each.load_state_dict(stopped.state_dict())
    assert len(list(same)) == 100
    with pytest.raises(StateError, match="did not give the same"):
        list(other)


class Frames(Sequence):
    reads = 0

    def __len__(self):
        return 1000

    def __getitem__(self, frame):
        self.reads += 1
        return frame


def test_checking_a_stream_reads_little_of_its_samples():
    frames = Frames()
    list(DataLoader(Stream(2000, lambda row: ([frames] * 64, row)), None, collate_fn=len))
    assert frames.reads < 4 * 2000


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("wrap", [lambda stream: stream, ShardedStream])
def test_the_state_that_a_stream_began_with_is_restored(wrap, seed, steps):
    stream = StatefulStream(9)
    stream.position = 4
    stopped, resumed = (
        DataLoader(wrap(each), 2, seed=seed) for each in (stream, StatefulStream(9))
    )
    list(islice(stopped, steps))
    resumed.load_state_dict(stopped.state_dict())
    assert flat(resumed) == list(range(4 + 2 * steps, 9))


class GoesOn(StatefulStream):
    """Each pass gives the next five numbers."""

    def __iter__(self):
        while (self.position + 1) % 6:
            self.position += 1
            yield self.position
        self.position += 1


@pytest.mark.parametrize("how", [{}, {"seed": 0}, {"num_workers": 1, "persistent_workers": True}])
def test_a_stream_goes_on_from_where_the_epoch_before_has_left_it(how):
    resumed, _ = resumed_after(lambda: DataLoader(GoesOn(0), 2, **how), steps=0, epochs=2)
    assert flat(resumed) == [13, 14, 15, 16, 17]


class GoesOnInEachWorker(GoesOn):
    def __iter__(self):
        return (100 * get_worker_info().id + number for number in super().__iter__())


def test_a_worker_that_has_yet_to_deliver_in_this_epoch_goes_on_from_the_one_before():
    def loader():
        return DataLoader(GoesOnInEachWorker(0), 2, num_workers=3, persistent_workers=True)

    resumed, _ = resumed_after(loader, steps=1, epochs=1)
    assert next(iter(resumed)).tolist() == [107, 108]
    (again := loader()).load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    assert flat(again) == [207, 208, 9, 10, 109, 110, 209, 210, 11, 111, 211]


def test_a_transform_does_not_hide_a_streams_state():
    def loader():
        data = DataModule({"train": GoesOn(0)}, batch_size=2, transform={"train": float})
        return data.train_dataloader()

    assert flat(resumed_after(loader, steps=1, epochs=1)[0]) == [9, 10, 11]


class Counting(Apply):
    reads = 0

    def __getitem__(self, row):
        self.reads += 1
        return self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def test_a_map_style_datasets_state_is_restored():
    resumed, rest = resumed_after(lambda: DataLoader(Subset(Counting(9), range(6)), 2), 1, 1)
    assert flat(resumed) == flat(rest) == [9, 10, 11, 12]


def test_state_that_cannot_be_restored_is_warned_of():
    with pytest.warns(DataWarning, match="Counting is not restored.*workers"):
        resumed_after(lambda: DataLoader(Counting(6), 2, num_workers=1), 1)
    (dataset := Counting(6)).state_dict = lambda: {"file": object()}
    with pytest.warns(DataWarning, match="not plain data"):
        resumed_after(lambda: DataLoader(dataset, 2), 1)


def test_stop_iteration_from_a_seeded_dataset_is_an_error():
    def row(number):
        return number if number < 3 else next(iter(()))

    with pytest.raises(RuntimeError, match="rest of the epoch"):
        list(DataLoader(Apply(6, row), seed=0))
    with pytest.warns(DataWarning, match="ended the epoch early"):
        assert len(list(DataLoader(Apply(6, row)))) == 3
