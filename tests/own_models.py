"""Models as users and their libraries write them, for a table's features."""

from types import SimpleNamespace

import lightning
import torch
from torch.nn.functional import cross_entropy


class Plain(lightning.LightningModule):
    """It makes its layer late, and leaves the optimizer to the config."""

    def __init__(self, in_features, num_classes, lr=0.1):
        super().__init__()
        self.sizes, self.rate, self.layer = (in_features, num_classes), lr, None

    def setup(self, stage):
        self.layer = self.layer or torch.nn.Linear(*self.sizes)

    def forward(self, features):
        return self.layer(features["numeric"])

    def training_step(self, batch, index):
        return cross_entropy(self(batch["features"]), batch["label"])

    def validation_step(self, batch, index):
        self.log("val/loss", self.training_step(batch, index), batch_size=len(batch["label"]))


class Own(Plain):
    """`gives` is the method of a tensor that its predictions go through."""

    def __init__(self, in_features, num_classes, lr=0.1, gives="softmax"):
        super().__init__(in_features, num_classes, lr)
        self.gives = gives

    def predict_step(self, batch, index):
        return getattr(self(batch["features"]), self.gives)(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


class Wrapped(torch.nn.Linear):
    def __init__(self, width, num_classes=1000):
        super().__init__(width, num_classes)

    def forward(self, features):
        return SimpleNamespace(logits=super().forward(features["numeric"][:, : self.in_features]))


def create_model(**keywords):
    return Wrapped(**keywords)


def create_fixed(**keywords):
    return Wrapped(num_classes=7, **keywords)


def create_own(in_features, num_classes):
    return Own(in_features, num_classes)
