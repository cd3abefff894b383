"""The DataModule under LightningCLI, which needs `pip install "jsonargparse[signatures]"`.

python main.py fit --config config.yaml --data.batch_size=128 --data.sampler.power=0.5
python main.py fit --config RUN/config.yaml --ckpt_path RUN/checkpoints/X.ckpt
"""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI

import datamod


class Classifier(lightning.LightningModule):
    def __init__(self, num_classes: int, lr: float = 0.01):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(64, num_classes), lr

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(images.flatten(1)), labels)

    def validation_step(self, batch):
        images, labels = batch
        is_right = self.layer(images.flatten(1)).argmax(1) == labels
        self.log("val/acc", is_right.float().mean(), batch_size=len(is_right), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("seed_everything", "data.seed")
        parser.link_arguments(
            "data.info", "model.num_classes", lambda info: info.num_classes, apply_on="instantiate"
        )


if __name__ == "__main__":
    CLI(Classifier, datamod.DataModule, seed_everything_default=0)
