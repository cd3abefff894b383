import csv
import io

from hypothesis import example, given
from hypothesis import strategies as st
from rich.console import Console

from datamod.sweeps.reach import keys_without_effect
from datamod.sweeps.records import Run
from datamod.sweeps.repeats import configurations
from datamod.sweeps.table import as_csv, means_as_csv, ranked, show_table
from datamod.training.goal import Goal

GOAL = Goal("score", "maximize", True)


def shown(runs):
    console = Console(file=io.StringIO(), width=1000)
    show_table(runs, GOAL, console)
    return console.file.getvalue()


def cells(runs):
    return list(csv.DictReader(io.StringIO(as_csv(runs, GOAL).decode(), newline="")))


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False)), st.booleans())
def test_the_best_is_first_and_failures_are_last(scores, more_is_better):
    runs = [Run(0, {}, "failed", {"score": None}), Run(1, {}), Run(2, {}, "done")]
    runs += [Run(3, {}, "done", {"score": score}) for score in scores]
    order = ranked(runs, Goal("score", "maximize" if more_is_better else "minimize", True))
    assert [run.number for run in order[-3:]] == [2, 1, 0]
    assert [float(row["score"]) for row in cells(order[:-3])] == sorted(
        scores, reverse=more_is_better
    )


@given(st.text('=+-@\t\r\n ";,a[/]\x1b'))
@example('=HYPERLINK("x")')
def test_users_text_is_no_formula_and_no_escape_code(text):
    runs = [Run(0, {"key": text}, "failed", cause=text, folder=text)]
    (row,) = cells(runs)
    for name in ("key", "cause", "folder"):
        assert row[name] in (text, f"'{text}") and not row[name].lstrip().startswith(tuple("=+-@"))
    assert "\x1b" not in shown(runs)


def test_markup_and_negative_numbers_stay_as_they_are():
    runs = [Run(0, {"[b]": "[/red] :smile:", "steps": "-1"}, "done", {"score": -2.5})]
    assert "[b]" in shown(runs) and "[/red] :smile:" in shown(runs)
    assert (cells(runs)[0]["steps"], cells(runs)[0]["score"]) == ("-1", "-2.5")


def folds(**scores):
    listed = [(lr, fold, score) for lr, each in scores.items() for fold, score in enumerate(each)]
    return [
        Run(n, {"lr": lr, "split.fold": str(fold)}, "done" if score else "failed", {"score": score})
        for n, (lr, fold, score) in enumerate(listed)
    ]


def test_folds_are_ranked_by_their_mean_and_a_lost_fold_is_no_advantage():
    runs = folds(lucky=[9, 1, 2], partial=[8, None, 8], steady=[6, 4, 5])
    text = means_as_csv(configurations(runs, GOAL), GOAL).decode()
    found = [list(row.values()) for row in csv.DictReader(io.StringIO(text))]
    assert found == [
        ["steady", "5.0", "1.0", "3", "3", "6 7 8"],
        ["lucky", "4.0", str(19**0.5), "3", "3", "0 1 2"],
        ["partial", "8.0", "0.0", "2", "3", "3 4 5"],
    ]
    assert not configurations([Run(0, {"lr": "1"}, "done", {"score": 1})], GOAL)


def test_a_key_that_changed_no_metric_is_named():
    assert keys_without_effect(folds(low=[1, 2], high=[1, 2])) == ["lr"]
    assert keys_without_effect(folds(low=[1, 2], high=[1, 3])) == []
