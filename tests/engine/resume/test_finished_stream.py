from torch.utils import data

from datamod import DataLoader


class Six(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(6) if info is None else range(info.id, 6, info.num_workers))


def test_the_rest_of_an_epoch_that_other_workers_finished_is_empty():
    first = DataLoader(Six(), 3, num_workers=2, seed=0)
    assert len(list(first)) == 2
    resumed = DataLoader(Six(), 3, seed=0)
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(0)
    assert [[batch.tolist() for batch in resumed] for _ in "ab"] == [[], [[0, 1, 2], [3, 4, 5]]]
