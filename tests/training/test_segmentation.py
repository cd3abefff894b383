import math

import pytest
import torch
from sklearn.metrics import jaccard_score

from datamod.errors import ConfigError
from datamod.models import UNet
from datamod.training.tasks.segmentation import PixelScores, pixel_loss
from tests import samples
from tests.runs import train


@pytest.mark.parametrize("ignore", [255, 0])
def test_the_scores_are_those_of_all_pixels_whatever_the_batches(ignore):
    torch.manual_seed(0)
    outputs, masks = torch.randn(6, 5, 7, 9), torch.randint(4, (6, 7, 9))
    outputs[:, 4] = -9  # a class that is neither there nor predicted
    masks[:2], masks[2, :5] = ignore, ignore
    scores = PixelScores(5, ignore)
    for some, truth in zip(outputs.split(2), masks.split(2)):
        scores.update(pixel_loss([some], truth, ignore), some, truth)
    true, predicted = masks[masks != ignore], outputs.argmax(1)[masks != ignore]
    expected = {
        "loss": torch.nn.functional.cross_entropy(outputs, masks, ignore_index=ignore).item(),
        "acc": (true == predicted).float().mean().item(),
        "miou": jaccard_score(true, predicted, labels=true.unique(), average="macro"),
    }
    assert {name: v.item() for name, v in scores.compute().items()} == pytest.approx(expected)


def test_the_unet_takes_any_size():
    assert UNet(1, 4)(torch.zeros(2, 1, 13, 1, dtype=torch.uint8)).shape == (2, 4, 13, 1)


@pytest.mark.slow
def test_masks_are_learnt_from_config_alone():
    files = samples.segmentation(((24, 32), (30, 28)))
    metrics = train(f"dataset=segmentation {files} transform=cifar trainer.max_epochs=8")
    assert metrics["val/miou"] > 0.8


@pytest.mark.slow
def test_a_model_for_another_task_is_refused():
    with pytest.raises(ConfigError, match=r"no small model for boxes"):
        train(f"dataset=coco {samples.coco()}")
    with pytest.raises(ConfigError, match=r"\[batch, 3, height, width\], but .* \[8, 3\]"):
        train("dataset=segmentation dataset.path=scenes model=cnn")


@pytest.mark.slow
def test_torchvisions_models_train():
    pytest.importorskip("torchvision")
    model = "model._target_=torchvision.models.segmentation.deeplabv3_mobilenet_v3_large"
    keys = "model.weights_backbone=null model.aux_loss=true trainer.max_steps=2"
    metrics = train(f"dataset=segmentation {samples.segmentation()} {model} {keys}")
    assert math.isfinite(metrics["val/loss"]) and 0 < metrics["val/miou"] <= 1
