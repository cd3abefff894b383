"""A model and a Trainer. Apart from support.py, so that spawned workers skip Lightning."""

import lightning
import torch


class Recorder(lightning.LightningModule):
    """Learns from batches of `noisy` rows, and notes what it is given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.trained, self.validated, self.validations = [], [], 0

    def training_step(self, batch, index):
        self.trained.append(batch.tolist())
        return ((batch[:, 1:] @ self.weight - batch[:, 0]) ** 2).mean()

    def validation_step(self, batch, index):
        self.validated += batch[:, 0].long().tolist()
        self.log("val", batch[:, 0].mean(), sync_dist=True, batch_size=len(batch))

    def on_validation_end(self):
        self.validations += 1

    def predict_step(self, batch, index):
        return batch[:, 0].long()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)


def trainer(**arguments):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return lightning.Trainer(**quiet | arguments)
