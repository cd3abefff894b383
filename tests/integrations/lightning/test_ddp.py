"""Real processes, over gloo on loopback."""

import contextlib
import json
import socket
from collections import Counter
from pathlib import Path

import pytest

from tests.support import environment, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ddp")]
TRAIN, VAL = list(range(34)), list(range(34, 41))


def launch(folder, world_size, task):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={world_size}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    with contextlib.chdir(folder):
        run(*torchrun * (world_size > 1), "-m", "tests.programs.ddp", task, env=environment())
        return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(world_size)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ddp")


@pytest.fixture(scope="module")
def ranks(folder):
    return launch(folder, 2, "all")


def rows(batches):
    return [int(sample[0]) for batch in batches for sample in batch]


def epoch_rows(ranks, name, epoch):
    runs = [rank[name]["trained"] for rank in ranks]
    steps = len(runs[0]) // 2
    assert {len(run) for run in runs} == {2 * steps}
    return [row for run in runs for row in rows(run[epoch * steps : (epoch + 1) * steps])]


@pytest.mark.parametrize(
    "name",
    ["auto", "sequential", "weighted", "own sampler", "stream", "injected", "injected, seeded"],
)
def test_each_training_row_is_seen_once_an_epoch(ranks, name):
    first, second = (epoch_rows(ranks, name, epoch) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == TRAIN
    assert (first == second) == (name in ("sequential", "stream"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("subset", range(12)),
        ("own batches", range(6)),
        ("token_budget", TRAIN),
        ("per_class", TRAIN),
        ("skipping", range(20, 34)),
    ],
)
def test_every_sampler_gives_equal_steps_and_its_own_rows(ranks, name, expected):
    assert set(epoch_rows(ranks, name, 0)) == set(epoch_rows(ranks, name, 1)) == set(expected)
    assert [rank[name]["validations"] for rank in ranks] == [2, 2]


def test_ranks_draw_their_own_augmentations(ranks):
    draws = [sample[1] for rank in ranks for batch in rank["auto"]["trained"] for sample in batch]
    assert len(set(draws)) == len(draws)


def test_lightnings_injection_gives_what_it_gives_torchs_loader(ranks):
    for rank in ranks:
        assert rows(rank["injected"]["trained"]) == rows(rank["injected, torch"]["trained"])


@pytest.mark.parametrize("name", ["auto", "token_budget"])
def test_validation_counts_each_row_once(ranks, name):
    assert sorted(row for rank in ranks for row in rank[name]["validated"]) == sorted(VAL * 2)
    assert ranks[0][name]["val"] == pytest.approx(37)


def test_prediction_and_a_plain_loop_cover_every_row(ranks):
    assert sorted(ranks[0]["predicted"] + ranks[1]["predicted"]) == TRAIN + VAL
    counts = Counter(ranks[0]["plain"] + ranks[1]["plain"])
    assert sorted(counts) == TRAIN + VAL and counts.total() == 42


@pytest.mark.parametrize("name", ["auto", "own sampler", "injected, seeded"])
def test_resume_is_exact_on_every_rank(ranks, name):
    for rank in ranks:
        assert rank[f"{name}, resumed"]["trained"] == rank[name]["trained"][3:]
        assert rank[f"{name}, resumed"]["weight"] == rank[name]["weight"]


@pytest.mark.parametrize("world_size", [1, 3])
def test_another_world_size_gets_the_rows_that_were_left_and_the_same_metric(
    ranks, folder, world_size
):
    done = [row for rank in ranks for row in rows(rank["auto"]["trained"][:3])]
    resumed = [rank["resumed"] for rank in launch(folder, world_size, "resume")]
    steps = -(-22 // (2 * world_size))
    left = [row for rank in resumed for row in rows(rank["trained"][:steps])]
    assert sorted(set(done + left)) == TRAIN and len(left) == 22 + -22 % world_size
    assert {row for rank in resumed for row in rows(rank["trained"][steps:])} == set(TRAIN)
    assert all(rank["validations"] == 2 and rank["val"] == pytest.approx(37) for rank in resumed)
