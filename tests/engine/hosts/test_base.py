"""The `Host` contract is enough for a framework to resume exactly, whatever its habits."""

from itertools import islice, product

import pytest

from datamod import DataLoader, DataPipeline
from datamod.engine.hosts.base import Host
from datamod.engine.resume.cursor import Cursor
from tests.fake_host import ROWS, SOURCES, FakeHost, loaders_of
from tests.support import Apply, lists, noisy

GOALS = {"max_epochs": {"max_epochs": 3}, "max_steps": {"max_steps": 10}}
HABITS = {
    "plain": {},
    "limit": {"limit": 2},
    "peeking": {"peeks": True},
    "reloading": {"reloads": True},
}
# These sources have one position, which is also moved by batches that nobody trains on.
INEXACT = {"stateful sampler": ["peeking"], "stateful stream": ["peeking", "limit", "reloading"]}
RUNS = [
    pytest.param(source, GOALS[goal] | HABITS[habit], id=f"{source}, {habit}, {goal}")
    for source, habit, goal in product(SOURCES, HABITS, GOALS)
    if habit not in INEXACT.get(source, [])
]


class PlainLoop(Host):
    pass


def unfinished(run):
    return [saved for saved in run.checkpoints if saved.step < len(run.trained)]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "arguments"), RUNS)
def test_resume_from_every_checkpoint(source, arguments):
    unbroken = FakeHost(**arguments).fit(loaders_of(source))
    assert len({str(batch) for batch in unbroken.trained}) == len(unbroken.trained) >= 6
    for saved in unfinished(unbroken):
        resumed = FakeHost(**arguments).fit(loaders_of(source), saved)
        assert resumed.trained == unbroken.trained[saved.step :], saved


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("source", SOURCES)
def test_resuming_again_and_again(source, goal):
    arguments = GOALS[goal]
    unbroken, saved = FakeHost(**arguments).fit(loaders_of(source)), None
    for done in range(len(unbroken.trained)):
        resumed = FakeHost(**arguments).fit(loaders_of(source), saved)
        assert resumed.trained == unbroken.trained[done:], saved
        saved = next(each for each in resumed.checkpoints if each.step == done + 1)


@pytest.mark.parametrize(("source", "arguments"), RUNS)
def test_a_host_trains_on_the_batches_of_a_plain_loop(source, arguments):
    trained, expected = FakeHost(**arguments).fit(loaders_of(source)).trained, []
    loader = loaders_of(source)(PlainLoop())
    while len(expected) < len(trained):
        expected += lists(islice(loader, arguments.get("limit")))
    assert trained == expected[: len(trained)]


@pytest.mark.slow
@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("habit", HABITS)
def test_a_pipeline_resumes_under_the_host_that_it_is_given(habit, goal):
    def fit(saved=None):
        pipeline = DataPipeline(Apply(14, noisy), split={"val": 3}, batch_size=3)
        host = FakeHost(**GOALS[goal], **HABITS[habit])
        return host.fit(lambda host: pipeline.loader("train", host=host), saved)

    unbroken = fit()
    assert len({str(batch) for batch in unbroken.trained}) == len(unbroken.trained) >= 6
    for saved in unfinished(unbroken):
        assert fit(saved).trained == unbroken.trained[saved.step :], saved


@pytest.mark.parametrize("source", ["seekable", "own sampler", "stateful sampler"])
def test_a_run_resumes_with_workers_that_read_ahead(source):
    unbroken = FakeHost(max_epochs=2).fit(loaders_of(source))
    workers = {"num_workers": 2, "persistent_workers": True}
    saved = FakeHost(max_epochs=1).fit(loaders_of(source, **workers)).checkpoints[1]
    resumed = FakeHost(max_epochs=2).fit(loaders_of(source, **workers), saved)
    assert resumed.trained == unbroken.trained[2:]


def test_a_host_is_told_how_far_another_world_size_moves_its_step():
    first = FakeHost(max_steps=1).fit(loaders_of("seekable", rank=0, world_size=2))
    resumed = FakeHost(max_epochs=1).fit(loaders_of("seekable"), first.checkpoints[0])
    assert [saved.step_in_epoch for saved in resumed.checkpoints] == [3, 4, 0]


@pytest.mark.parametrize(("needs_full_epoch", "steps"), [(True, 8), (False, 6)])
def test_emptied_batches_are_replaced_if_the_host_needs_a_full_epoch(needs_full_epoch, steps):
    dataset = Apply(8, lambda row: noisy(row) if row % 4 else None)
    host = FakeHost(max_epochs=1)
    host.needs_full_epoch = needs_full_epoch
    host.fit(loaders_of("seekable", dataset=dataset, batch_size=1, on_error="skip"))
    assert len(host.trained) == steps


def test_the_default_host_continues_the_saved_epoch_and_then_starts_the_next():
    first, second = (
        DataLoader(ROWS, 3, True, seed=0, resume_cursor=Cursor(PlainLoop())) for _ in "ab"
    )
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert lists(second) + lists(second) == lists(batches) + lists(first)
