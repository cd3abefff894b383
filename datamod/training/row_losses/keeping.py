"""Records each training row's mean loss and likeliest class, for `datamod suspects`."""

import io
import json
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from datamod.aliases import State
from datamod.compat.lightning import is_emergency
from datamod.engine.equal_steps import from_all_ranks
from datamod.indices import as_indices
from datamod.integrations.lightning.datamodule import pipeline_of
from datamod.pipeline.factory import Factory
from datamod.state_codec import require_version
from datamod.system.atomic_write import write_atomically
from datamod.training.row_losses.scores import RowScores, Unscored, all_scored
from datamod.training.tasks.base import TaskModule

FILE, KEY, VERSION = "row_losses.npz", "datamod_row_losses", 1
MOST_ROWS = 1 << 21  # of a larger dataset, only this many rows with the highest loss are kept
# One row's record. `visits` counts the times that the row was trained on, and `loss` is the sum
# over them. `likeliest` is the latest prediction that differed from the label.
RECORD = np.dtype(
    [("row", "<i8"), ("visits", "<f4"), ("loss", "<f4"), ("label", "<f4"), ("likeliest", "<f4")]
)
_STEPS_AT_ONCE = 256  # the steps whose scores are copied from the device as one block
_NO_LOSS = (
    "the model gives no loss for each row.\nReturn a dict from training_step with the loss, and "
    "under row_losses a tensor with one for each row of the batch."
)
_OTHER_ROWS = (
    "nothing shows which loss in a batch is which row's.\nTrain without collate=pack. A collate or "
    "batch transform of your own must keep the order, and needs one label for each row to show it."
)


class KeepRowLosses(Callback):
    """Accumulates each row's loss, and saves the sums in checkpoints and in row_losses.npz.

    Scores are copied from the device in blocks, and a block is read only when the next is sent, so
    no step waits. Each rank keeps its own sums until rank 0 collects them, at a save or an epoch's
    end.
    """

    def __init__(self, folder: Path) -> None:
        self._file, self._is_training = folder / FILE, False
        self._all = np.empty(0, RECORD)  # the collected sums, on rank 0
        self._own = [np.empty(0, RECORD)]  # this rank's sums, then its newer blocks
        self._latest: deque[RowScores | Unscored] = deque(maxlen=1)  # filled by `score_rows`
        self._steps: list[tuple[object, RowScores | Unscored]] = []  # with their batches' keys
        # The block being copied: its rows' positions, scores, CUDA event, and whether MixUp or the
        # like has mixed rows.
        self._sent: tuple[np.ndarray, torch.Tensor, torch.cuda.Event | None, bool] | None = None
        self._obstacle: str | None = None  # why the rows have no losses

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        pipeline = pipeline_of(trainer)
        self._cursor, factory = pipeline.cursor, pipeline.factory()
        self._data, self._ranks = factory.data, trainer.world_size
        self._obstacle = _obstacle(factory)
        self._cursor.keeps_keys = self._obstacle is None
        if isinstance(module, TaskModule) and self._obstacle is None:
            module.row_scores = self._latest
        # A user's module is trusted to keep the rows' order. For ours, the labels must confirm it.
        self._is_checked = isinstance(module, TaskModule) and _may_reorder(factory)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_training = True
        self._save(trainer)  # replaces any file of an earlier run

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, *_: object
    ) -> None:
        if not self._cursor.keeps_keys or self._cursor.progress is None:
            return
        delivered = self._cursor.progress.keys
        keys = delivered.popleft() if delivered else None
        scores = self._latest.pop() if self._latest else None
        if len(delivered) > 1:  # Lightning prefetches at most one, so the step took several batches
            self._obstacle = self._obstacle or _OTHER_ROWS
            delivered.clear()
        if self._obstacle or not outputs:  # no losses can be kept, or the step was skipped
            return
        if "row_losses" in outputs:
            scores = RowScores(torch.as_tensor(outputs["row_losses"]).detach().flatten().clone())
        if scores is None:
            self._obstacle = _NO_LOSS
            return
        self._steps.append((keys, scores))
        if len(self._steps) == _STEPS_AT_ONCE:
            self._send()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._collect(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._collect(trainer)
        self._save(trainer)
        self._is_training = False

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: State
    ) -> None:
        if self._is_training and not is_emergency():
            self._collect(trainer)
            if self._saved_step != trainer.global_step:  # best.ckpt and last.ckpt may share a step
                self._save(trainer)
        columns = {name: torch.from_numpy(self._all[name].copy()) for name in RECORD.names or ()}
        checkpoint[KEY] = {"version": VERSION, **columns}

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: State
    ) -> None:
        if KEY in checkpoint and trainer.is_global_zero:
            require_version(saved := checkpoint[KEY], VERSION, "row losses")
            self._all = np.empty(len(saved["row"]), RECORD)
            for name in RECORD.names or ():
                self._all[name] = saved[name].cpu().numpy()

    def _send(self) -> None:
        """Starts copying the pending steps' scores to the CPU, without waiting."""
        self._receive()
        if not self._steps:
            return
        (keys, scores), self._steps = zip(*self._steps), []
        positions: list[Any] = list(map(as_indices, keys))
        if any(at is None or len(at) != len(each[0]) for at, each in zip(positions, scores)):
            self._obstacle = _OTHER_ROWS
            return
        *columns, are_mixed = zip(*all_scored(list(scores)))
        losses = torch.cat(columns[0]).float()
        none = torch.full_like(losses, torch.nan)
        others = [
            none if any(part is None for part in each) else torch.cat(each).float()
            for each in columns[1:]
        ]
        block = torch.stack([losses, *others]).to("cpu", non_blocking=losses.is_cuda)
        arrival = (
            torch.cuda.current_stream(losses.device).record_event() if losses.is_cuda else None
        )
        self._sent = np.concatenate(positions), block, arrival, any(are_mixed)

    def _receive(self) -> None:
        """Adds the block that was last sent to this rank's records."""
        if self._sent is None:
            return
        (positions, block, arrival, is_mixed), self._sent = self._sent, None
        if arrival is not None:
            arrival.synchronize()
        visits = np.ones(len(positions), RECORD)
        visits["row"] = self._data.rows["train"][positions]
        visits["loss"], visits["label"], visits["likeliest"] = block.numpy()
        visits["likeliest"][visits["likeliest"] == visits["label"]] = np.nan
        if self._is_checked:
            # An image mixed by MixUp or the like counts only if its row's class dominates it.
            is_own = np.isclose(visits["label"], self._labels_of(visits["row"]), 1e-6, 0)
            visits = visits[is_own]
            if not (is_own.any() if is_mixed else is_own.all()):
                self._obstacle = _OTHER_ROWS
        self._own.append(visits[np.isfinite(visits["loss"])])
        if sum(map(len, self._own[1:])) > len(self._own[0]):  # keeps the total work near linear
            self._own = [self._summed(self._own, MOST_ROWS // self._ranks)]

    def _labels_of(self, rows: np.ndarray) -> np.ndarray | float:
        """Returns the rows' labels, or NaN unless each has a single one that is already known."""
        source, labels = self._data.source, self._data.reader.labels
        if source.classes:
            return source.classes.codes[rows]
        return labels.values[rows] if labels and labels.values.ndim == 1 else np.nan

    def _collect(self, trainer: Trainer) -> None:
        """Merges all ranks' records on rank 0. Every rank must call it."""
        self._send()
        self._receive()
        own = self._summed(self._own, MOST_ROWS // self._ranks), self._obstacle
        records, obstacles = zip(*(from_all_ranks(own) if self._ranks > 1 else [own]))
        self._own, self._obstacle = [np.empty(0, RECORD)], next(filter(None, obstacles), None)
        if trainer.is_global_zero and any(map(len, records)):
            self._all = self._summed([self._all, *records], MOST_ROWS)

    def _summed(self, parts: list[np.ndarray], most: int) -> np.ndarray:
        """Merges records into one for each row.

        Above `MOST_ROWS` training rows, only the `most` with the highest loss are kept.
        """
        given = np.concatenate(parts)
        _, first, places = np.unique(given["row"], return_index=True, return_inverse=True)
        records = given[first]
        for name in ("visits", "loss"):
            records[name] = np.bincount(places, given[name])
        disagrees = ~np.isnan(given["likeliest"])
        records["likeliest"][places[disagrees]] = given["likeliest"][disagrees]
        if len(records) > most and len(self._data.rows["train"]) > MOST_ROWS:
            return records[np.sort(np.argpartition(-mean_losses(records), most)[:most])]
        return records

    def _save(self, trainer: Trainer) -> None:
        self._saved_step = trainer.global_step
        if trainer.is_global_zero:
            record = self._data.record
            about = {"version": VERSION, "obstacle": self._obstacle, "size": self._data.size}
            text = json.dumps(about | {"dataset": record and record.content})
            np.savez(file := io.BytesIO(), about=text.encode(), records=self._all)
            write_atomically(self._file, file.getvalue())


def mean_losses(records: np.ndarray) -> np.ndarray:
    """Returns each record's mean loss over its visits."""
    return records["loss"] / records["visits"]  # type: ignore[no-any-return]


def _may_reorder(factory: Factory) -> bool:
    """Returns whether a custom collate or a batch transform could reorder a batch's rows."""
    transform, steps = factory.settings.transform, factory.stages("train").batch
    has_steps = transform.train is not None and steps is not None
    return factory.settings.collate.name == "custom" or (
        has_steps and (transform.per == "batch" or factory.data.source.classes is not None)
    )


def _obstacle(factory: Factory) -> str | None:
    """Returns why this data can have no loss for each row, or None."""
    data = factory.data
    if data.is_stream:
        return "a stream has no row numbers.\nUse a dataset with a length, or dataset=shards."
    if data.regrouped is not data:
        return (
            "it trained on packs or windows, which each hold several rows.\nTrain without "
            "dataset.pack or dataset.window."
        )
    return None
