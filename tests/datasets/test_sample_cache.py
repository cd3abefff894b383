from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from datamod import DataLoader
from datamod.datasets.sample_cache import cached_samples
from tests.support import assert_same


@dataclass
class Options:
    name: str = "rows"
    path: str = "data"


class Rows:
    def __init__(self, bad=(), size=200):
        self.bad, self.size, self.reads = bad, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.reads.append(row)
        if row in self.bad:
            raise OSError(f"row {row} is damaged")
        return {"mask": np.full(2, row, np.int64)}


def through_the_cache(rows):
    if not Path("data").exists():
        Path("data").touch()
    reader = SimpleNamespace(size=len(rows), files=["data"], version=1, labels=None)
    return cached_samples(reader, Options(), {}, rows, ())


@pytest.mark.parametrize("bad", [[], [0, 7, 199], list(range(64))])
def test_bad_samples_are_skipped_as_without_the_cache(bad):
    def batches(dataset):
        return list(DataLoader(dataset, 8, shuffle=True, seed=0, num_workers=0, on_error="skip"))

    through_the_cache(Rows(bad))
    rows = Rows(bad)
    assert_same(batches(through_the_cache(rows)), batches(Rows(bad)))
    assert set(rows.reads) == set(bad)


def test_a_bad_sample_raises_its_own_error_until_it_can_be_read():
    with pytest.raises(OSError, match="row 3 is damaged"):
        through_the_cache(Rows([3]))[3]
    assert through_the_cache(Rows())[3]["mask"].tolist() == [3, 3]


def test_an_entry_with_fewer_rows_is_not_used():
    assert [len(through_the_cache(Rows(size=size))) for size in (5, 6)] == [5, 6]
