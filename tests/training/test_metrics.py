import pytest
import torch

from datamod.training.metrics import Scores
from datamod.training.tasks.segmentation import PixelScores
from datamod.training.tasks.several_labels import MultiTargetScores

ONE, SMALL, HUGE, STEPS = torch.ones(1), 1.0, 2.0**26, 200


@pytest.mark.parametrize(
    ("scores", "squared", "as_outputs", "as_targets"),
    [
        (Scores(0, torch.zeros(1)), ["rmse", "baseline_rmse"], ONE.mul, ONE.mul),
        (
            MultiTargetScores(["y"], torch.zeros(1)),
            ["y/rmse", "y/baseline_rmse"],
            lambda root: torch.zeros(1, 1),
            ONE[None].mul,
        ),
        (PixelScores(1, 255), [], lambda root: ONE[None], lambda root: ONE.long() - 1),
    ],
)
def test_batches_that_are_small_beside_the_sum_still_count(scores, squared, as_outputs, as_targets):
    for loss in [HUGE, *[SMALL] * STEPS]:
        scores.update(torch.tensor(loss), as_outputs(loss**0.5), as_targets(loss**0.5))
    found = scores.compute()
    means = [float(found["loss"]), *(float(found[name]) ** 2 for name in squared)]
    assert means == pytest.approx([(HUGE + STEPS * SMALL) / (STEPS + 1)] * len(means), rel=5e-7)


def test_an_infinite_loss_stays_infinite():
    scores = Scores(0)
    for loss in [1.0, float("inf"), 1.0]:
        scores.update(torch.tensor(loss), ONE, ONE)
    assert scores.compute()["loss"].isposinf()
