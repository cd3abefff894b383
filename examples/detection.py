"""Training one of torchvision's detectors on COCO annotations, from random weights.

python detection.py instances.json --root images
"""

import argparse

import lightning
import torch
from torchvision.models import detection
from torchvision.ops import box_iou
from torchvision.transforms import v2

import datamod


class Detector(lightning.LightningModule):
    def __init__(self, num_classes, size):
        super().__init__()
        self.network = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights=None, weights_backbone=None, num_classes=num_classes, min_size=size
        )

    def training_step(self, batch, index):
        targets = [{"boxes": b, "labels": c} for b, c in zip(batch["boxes"], batch["labels"])]
        loss = sum(self.network(list(batch["image"]), targets).values())
        self.log("train/loss", loss, prog_bar=True, on_epoch=True, batch_size=len(targets))
        return loss

    def validation_step(self, batch, index):
        """The share of the true boxes that a confident box of their class covers."""
        found = self.network(list(batch["image"]))
        for boxes, labels, guess in zip(batch["boxes"], batch["labels"], found):
            fits = (box_iou(boxes, guess["boxes"]) > 0.5) & (labels[:, None] == guess["labels"])
            if len(boxes):
                hits = (fits & (guess["scores"] > 0.5)).any(1).float()
                self.log("val/recall", hits.mean(), prog_bar=True, batch_size=len(boxes))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def train(path, root, size, epochs):
    lightning.seed_everything(0)
    as_floats = v2.ToDtype(torch.float32, scale=True)
    data = datamod.DataModule(
        {"name": "coco", "path": path, "root": root, "background": True},
        transform={"train": [v2.RandomHorizontalFlip(), as_floats], "eval": as_floats},
        batch_size=4,
    )
    trainer = lightning.Trainer(max_epochs=epochs, devices=1)
    trainer.fit(Detector(data.info.num_classes, size), data)
    print({name: round(float(value), 3) for name, value in trainer.callback_metrics.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the annotations")
    parser.add_argument("--root", help="the folder of images")
    parser.add_argument("--size", type=int, default=320, help="the shorter side, in pixels")
    parser.add_argument("--epochs", type=int, default=10)
    train(**vars(parser.parse_args()))
