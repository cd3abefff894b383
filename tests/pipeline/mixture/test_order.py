"""Parts a, b and c have the rows 0 to 39, 100 to 111 and 200 to 224."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from datamod import DataModule, DataPipeline
from datamod.errors import ConfigError, StateError
from tests.fitting import Recorder, trainer
from tests.support import Apply, GlobalShuffle, Stream, flat

GOLDEN = json.loads((Path(__file__).parents[2] / "golden.json").read_text())["mixture, version 1"]
ROWS = {"a": range(40), "b": range(100, 112), "c": range(200, 225)}
EARLY, LATE = {"a": 6, "b": 3, "c": 0}, {"a": 1, "b": 1, "c": 2}


def mixture(shares=None, kind=DataPipeline, column=np.array, **arguments):
    parts = {name: column(rows) for name, rows in ROWS.items()}
    if shares is not None:
        arguments["sampler"] = {"shares": shares, **arguments.get("sampler", {})}
    batching = {} if "batch_sampler" in arguments else {"batch_size": 4}
    return kind({"parts": parts}, **{"split": 0, **batching, **arguments})


def epochs(pipeline, count):
    return [row for _ in range(count) for row in flat(pipeline.loader("train"))]


def assert_whole_laps(rows):
    for span in ROWS.values():
        own = [row for row in rows if row in span]
        laps = [own[start : start + len(span)] for start in range(0, len(own), len(span))]
        assert all(len(set(lap)) == len(lap) for lap in laps)


def shares_in(rows):
    return [np.isin(rows, span).mean() for span in ROWS.values()]


def stopped(steps, shares=EARLY, state=None, **arguments):
    pipeline = mixture(shares, **arguments)
    if state is not None:
        pipeline.load_state_dict(state)
    rows = flat(islice(pipeline.loader("train"), steps))
    return rows, json.loads(json.dumps(pipeline.state_dict()))


def test_without_shares_each_epoch_has_every_row_once():
    pipeline = mixture()
    first, second = epochs(pipeline, 1), epochs(pipeline, 1)
    assert sorted(first) == sorted(second) == [row for rows in ROWS.values() for row in rows]
    assert first != second and first != epochs(mixture(seed=1), 1)


def test_a_schedule_changes_the_shares_at_its_draw():
    schedule = [{"after": 100, "shares": LATE}]
    rows = epochs(mixture(EARLY, sampler={"schedule": schedule}), 4)
    assert rows[:100] == epochs(mixture(EARLY), 2)[:100]
    assert shares_in(rows[:100]) == pytest.approx([2 / 3, 1 / 3, 0], abs=0.03)
    assert shares_in(rows[100:]) == pytest.approx([0.25, 0.25, 0.5], abs=0.03)
    assert_whole_laps(rows)


@pytest.mark.parametrize("steps", [0, 7, 20])
@pytest.mark.parametrize("later", [EARLY, LATE, None])
def test_shares_may_change_at_a_resume_together_with_the_batch_size(steps, later):
    before, state = stopped(steps)
    resumed = mixture(later, batch_size=5)
    resumed.load_state_dict(state)
    after = epochs(resumed, 4)
    assert_whole_laps(before + after)
    due = np.array(list((later or {n: len(rows) for n, rows in ROWS.items()}).values()))
    assert shares_in(after) == pytest.approx(due / due.sum(), abs=0.02)
    if later is EARLY:
        assert before + after == epochs(mixture(EARLY), 5)[: len(before + after)]


def test_changed_shares_are_remembered_at_the_next_resume_on_other_ranks():
    first, state = stopped(5)
    second, state = stopped(4, LATE, state, batch_size=3)
    ranks = [mixture(EARLY, batch_size=2) for _ in range(3)]
    drawn = []
    for rank, pipeline in enumerate(ranks):
        pipeline.load_state_dict(state)
        drawn.append(flat(pipeline.loader("train", rank=rank, world_size=3)))
    third = [row for rows in zip(*drawn) for row in rows]
    schedule = [{"after": 20, "shares": LATE}, {"after": 32, "shares": EARLY}]
    assert first + second + third == epochs(mixture(EARLY, sampler={"schedule": schedule}), 1)
    assert ranks[0].state_dict() == ranks[2].state_dict()


def test_under_a_batch_sampler_new_shares_wait_for_the_next_epoch(caplog):
    def bucketed(shares, **more):
        inner = {"shares": shares, **more}
        batching = {"name": "bucket", "batch_size": 4, "by": np.arange(77) % 5, "sampler": inner}
        return mixture(batch_sampler=batching)

    first = bucketed(EARLY)
    before = flat(islice(first.loader("train"), 6))
    (resumed := bucketed(LATE)).load_state_dict(first.state_dict())
    planned = bucketed(EARLY, schedule=[{"after": 77, "shares": LATE}])
    assert before + epochs(resumed, 2) == epochs(planned, 2)
    assert "new shares begin with epoch 1" in caplog.text


@pytest.mark.parametrize("stop", [7, 20])
def test_a_trainer_resumes_with_other_shares(stop):
    def fit(shares, checkpoint=None, **arguments):
        data = mixture(shares, DataModule, lambda rows: np.c_[rows, np.zeros((len(rows), 3))])
        trainer(max_epochs=2, **arguments).fit(model := Recorder(), data, ckpt_path=checkpoint)
        return [np.array(batch, int)[:, 0] for batch in model.trained]

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=stop, save_top_k=-1)
    before = flat(fit(EARLY, callbacks=[saver], enable_checkpointing=True)[:stop])
    after = flat(fit(LATE, f"step={stop}.ckpt"))
    schedule = [{"after": len(before), "shares": LATE}]
    assert before + after == epochs(mixture(EARLY, sampler={"schedule": schedule}), 2)


def test_a_part_is_drawn_by_its_own_sampler_and_cut_by_its_own_split():
    a = {
        "source": np.array(ROWS["a"]),
        "sampler": "sequential",
        "split": {"val": [0, 1], "name": "given"},
    }
    data = DataModule({"parts": {"a": a, "b": np.array(ROWS["b"])}}, split={"val": 3})
    rows = flat(data.train_dataloader())
    assert [row for row in rows if row < 100] == list(range(2, 40))
    held_out = {name: flat(loader) for name, loader in data.val_dataloader().items()}
    assert held_out["a"] == [0, 1] and len(held_out["b"]) == 3
    assert sorted(held_out["b"] + [row for row in rows if row >= 100]) == list(ROWS["b"])


def test_a_saved_split_is_shared_out_among_the_parts():
    (first := mixture(split={"val": 0.2, "test": 2, "seed": 5})).save_split("split.npz")
    again = mixture(split={"path": "split.npz"})
    for split in ("train", "val/b", "test/c"):
        assert again.indices(split).tolist() == first.indices(split).tolist()


def test_state_of_other_parts_or_damaged_state_is_refused():
    state = stopped(3)[1]
    with pytest.raises(StateError, match="different loader"):
        mixture(EARLY, split=2).resume(state)
    state["train"]["mixture"]["phases"][0][1].pop()
    with pytest.raises(StateError, match="damaged"):
        mixture(EARLY).resume(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shares": {"a": 1, "b": 1}}, "no share for c"),
        ({"shares": {"a": 1, "b": 1, "cc": 1}}, r"'cc', which is no part.\nDid you mean c\?"),
        ({"shares": [0, 0, 0]}, "all zero"),
        ({"shares": [1, 2]}, "2 shares for 3 parts"),
        ({"shares": {"a": -1, "b": 1, "c": 1}}, "Wrong value: sampler.shares"),
        ({"shares": LATE, "sampler": {"schedule": [{"at": 3}]}}, "a list such as"),
        ({"shares": LATE, "sampler": {"schedule": [{"after": 3, "shares": LATE}] * 2}}, "rise"),
        ({"shares": LATE, "sampler": {"unit": "tokens"}}, "the parts have none"),
        ({"batch_sampler": {"name": "token_budget", "sampler": {"shares": LATE}}}, "drop some"),
        ({"split": {"name": "given", "val": [1]}}, "split by itself"),
        ({"split": 20}, "In dataset.parts.b: "),
    ],
)
def test_wrong_settings_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        mixture(**arguments).loader("train")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("mixture", "needs its parts"),
        ({"parts": {"a": {"name": "text"}}}, "In dataset.parts.a: dataset=text needs its files"),
        ({"parts": {"a": {"name": "text", "path": "a"}}, "pakc": 8}, "Did you mean dataset.pack"),
        ({"parts": {"a": {"name": "text", "path": "a"}}, "path": "b"}, "set their own"),
        ({"parts": {"a": {"name": "text", "path": "a"}, "b": "digits"}}, "of one kind"),
        ({"parts": {"a": {"parts": {"b": "digits"}}}}, "cannot be a mixture"),
        ({"parts": {"a": Apply(9), "b": Stream(9)}}, "In dataset.parts.b: A stream"),
        ({"parts": {"a": [{"x": 1}] * 9, "b": [{"y": 1}] * 9}}, "a has the fields x, and b has"),
        ({"parts": {"a": {"source": Apply(9), "sampler": GlobalShuffle}}}, "cannot be computed"),
    ],
)
def test_wrong_parts_are_named(dataset, message):
    with pytest.raises(ConfigError, match=message):
        DataPipeline(dataset).loader("train")


def test_a_seed_keeps_its_order_and_version_1_state_still_resumes():
    assert epochs(mixture(seed=1), 2) == GOLDEN["by size"]
    assert epochs(mixture(EARLY, seed=1), 2) == GOLDEN["by shares"]
    (resumed := mixture(LATE)).load_state_dict(GOLDEN["state"])
    assert epochs(resumed, 2) == GOLDEN["rest"]
