import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader, transforms
from datamod.collate import Pad
from datamod.sources import ArrayDataset, Ragged

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SIZE = 1 << 18


class Filled(data.Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        return {
            "x": torch.full((SIZE,), index, dtype=torch.int32),
            "row": index,
            "name": str(index),
        }


def filled_arrays():
    rows = np.arange(640)
    return ArrayDataset(x=np.repeat(rows.astype(np.int32)[:, None], SIZE, 1), row=rows)


def stall():
    """Keep the consumer's stream busy, so that its reads of a batch come late."""
    torch.cuda._sleep(20_000_000)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Filled, filled_arrays])
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_consumer_never_sees_a_wrong_byte(make, workers, how):
    wrong, rows = torch.zeros((), dtype=torch.int64, device="cuda"), []
    with DataLoader(make(), 16, shuffle=True, seed=0, num_workers=workers, **how) as loader:
        expected = list(loader.sampler)
        for batch in loader:
            assert batch["x"].is_cuda if "device" in how else batch["x"].is_pinned()
            stall()
            x, row = (batch[name].to("cuda", non_blocking=True) for name in ("x", "row"))
            wrong += (x != row[:, None]).sum()
            rows.append(row.clone())
    assert wrong.item() == 0 and torch.cat(rows).tolist() == expected


def test_kept_batches_stay_whole():
    batches = list(DataLoader(Filled(), 16, num_workers=2, device="cuda"))
    assert all((batch["x"] == batch["row"][:, None]).all() for batch in batches)
    assert batches[0]["name"][:2] == ["0", "1"]


def test_padded_fields_keep_their_container():
    loader = DataLoader(Ragged([[1, 2], [3]]), 2, collate_fn=Pad(mask=True), device="cuda")
    (batch,) = loader
    assert batch.values.is_cuda and batch.mask.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("resident", [False, True])
def test_transforms_on_the_gpu_match_those_on_the_cpu(resident):
    images = torch.randint(256, (64, 3, 40, 40), dtype=torch.uint8)
    steps = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.Normalize([0.5], [0.25]),
        ]
    )
    settings = {"batch_size": 16, "shuffle": True, "seed": 0, "batch_transform": steps}
    there = list(DataLoader(images, device="cuda", resident=resident, **settings))
    assert all(batch.is_cuda for batch in there)
    torch.testing.assert_close(torch.cat(there).cpu(), torch.cat([*DataLoader(images, **settings)]))


def test_a_resume_counts_delivered_batches_not_copied_ones():
    first, second = (
        DataLoader(torch.arange(20), 2, shuffle=True, seed=0, device="cuda") for _ in range(2)
    )
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == [batch.tolist() for batch in batches]


def test_draws_on_the_gpu_follow_the_seed_and_leave_the_models_generator_alone():
    settings = {"seed": 0, "device": "cuda", "batch_transform": torch.randn_like}
    before = torch.cuda.get_rng_state()
    first, again = (torch.cat([*DataLoader(torch.zeros(8), 2, **settings)]) for _ in range(2))
    assert torch.equal(first, again) and len(first.unique()) == 8
    assert torch.equal(torch.cuda.get_rng_state(), before)
