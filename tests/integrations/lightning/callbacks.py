"""Callbacks that save and read wherever a Trainer lets them."""

import tempfile
from pathlib import Path

import lightning


class SaveEverywhere(lightning.Callback):
    def __init__(self):
        self.folder, self.saved = Path(tempfile.mkdtemp(dir=".")), []

    def save(self, trainer, module):
        trainer.save_checkpoint(path := self.folder / f"{len(self.saved)}.ckpt")
        self.saved.append((path, len(module.trained)))

    def on_train_batch_end(self, trainer, module, *_):
        # Lightning does not save gradients, so only a step's end can be resumed exactly.
        if not trainer.fit_loop._should_accumulate():
            self.save(trainer, module)

    on_train_epoch_end = on_validation_end = save


class Peek(lightning.Callback):
    """Reads the training loader whenever it can, as logging callbacks do."""

    def on_fit_start(self, trainer, module):
        if trainer.datamodule is not None:
            assert trainer.estimated_stepping_batches
            next(iter(trainer.datamodule.train_dataloader()))

    def peek(self, trainer, *_):
        next(iter(trainer.train_dataloader))

    on_train_start = on_train_epoch_start = on_train_batch_end = peek
