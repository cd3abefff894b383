"""Records which batches each step took, for `datamod trace`, and applies `skip_steps`."""

import logging
import math
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from omegaconf import OmegaConf

from datamod.aliases import Batch, Config, State
from datamod.compat.lightning import FitLoop
from datamod.config.parse import data_groups
from datamod.engine.resume.cursor import Progress
from datamod.errors import ConfigError
from datamod.integrations.lightning.datamodule import datamodule_of, pipeline_of
from datamod.pipeline.tracing import NO_PLAN
from datamod.state_codec import require_version
from datamod.training.checkpoints.saving import read_checkpoint
from datamod.training.step_record import VERSION, EpochSteps, Leg, append

log = logging.getLogger("datamod")
_UNKNOWN_BATCHES = (
    "The run had overfit_batches, or a training_step that takes the iterator, so its steps do not "
    "follow the loader's order.\nUse pipeline.rows_at in Python for the loader's own steps."
)


class KeepSteps(Callback):
    """Writes steps.jsonl for `datamod trace`, and skips the steps in `skip_steps`.

    Steps count from 0, as in the logs. A skipped step still uses up its number and its rows.
    """

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._skipped: list[list[int]] = []  # the first and the last step of each range
        self._leg: str | None = None  # the id of the `Leg`: the run since its last start or resume
        self._has_begun = False  # while False, `_leg` is the id from the checkpoint
        self._epoch_steps: EpochSteps | None = None

    def state_dict(self) -> State:
        return {"version": VERSION, "leg": self._leg, "skip_steps": self._skipped}

    def load_state_dict(self, state_dict: State) -> None:
        require_version(state_dict, VERSION, "step record")
        self._leg, self._skipped = state_dict["leg"], state_dict["skip_steps"]

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._take_skip_steps(trainer)
        for first, last in self._skipped:
            if last >= _current_step(trainer) and trainer.is_global_zero:
                log.info("skip:    steps %d to %d", first, last)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._take_skip_steps(trainer)  # a run that had ended never gets to on_train_start

    def _take_skip_steps(self, trainer: Trainer) -> None:
        step, wanted = _current_step(trainer), self._config["skip_steps"]
        for first, last in wanted or ():
            if first < step and not any(a <= first and last <= b for a, b in self._skipped):
                raise ConfigError(
                    f"skip_steps has [{first}, {last}], but the checkpoint has taken the steps up "
                    f"to {step - 1}.\n{_way_back(self._folder, min(each[0] for each in wanted))}"
                )
        if wanted is not None:
            self._skipped = [list(each) for each in wanted]

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Batch, number: int
    ) -> None:
        if self._epoch_steps is None and trainer.is_global_zero:
            self._begin_epoch_steps(trainer, number)
        loop, step = FitLoop(trainer.fit_loop), _current_step(trainer)
        loop.log_as(step)
        if any(first <= step <= last for first, last in self._skipped):
            loop.skip_batch()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._epoch_steps is not None:
            end = FitLoop(trainer.fit_loop).trained_in_epoch
            ended = replace(self._epoch_steps, end=end, known=_loader_mark(trainer), has_ended=True)
            append(self._folder, ended)
        self._epoch_steps = None

    def _begin_epoch_steps(self, trainer: Trainer, batch: int) -> None:
        if not self._has_begun:
            append(self._folder, leg := self._new_leg(trainer))
            self._leg, self._has_begun = leg.id, True
        start, end = _progress(trainer).start, trainer.num_training_batches
        self._epoch_steps = EpochSteps(
            leg=str(self._leg),
            step=_current_step(trainer),
            epoch=start.epoch,
            position=start.position,
            batch=batch,
            end=int(end) if math.isfinite(end) else None,
            accumulation=trainer.accumulate_grad_batches,
            known=_loader_mark(trainer),
        )
        append(self._folder, self._epoch_steps)

    def _new_leg(self, trainer: Trainer) -> Leg:
        assert trainer.train_dataloader is not None
        loop, plan = FitLoop(trainer.fit_loop), trainer.train_dataloader.plan()
        obstacle = None if plan is not None else NO_PLAN
        if loop.overfits or loop.hands_over_iterator:
            obstacle = _UNKNOWN_BATCHES
        data = datamodule_of(trainer)
        return Leg(
            id=uuid.uuid4().hex,
            after=self._leg,
            ckpt_path=self._config["ckpt_path"],
            config=OmegaConf.to_yaml(data_groups(self._config)),
            world_size=1 if plan is None else plan.replicas,
            skip_steps=self._skipped,
            state=data.state_dict() if data and not obstacle else None,
            obstacle=obstacle,
        )


def _way_back(folder: Path, step: int) -> str:
    """Returns advice that names the run's latest checkpoint from before `step`."""
    taken: dict[Path, int] = {}
    for path in folder.rglob("*.ckpt"):
        if not path.name.startswith("earlier_"):  # these may belong to another run
            with suppress(ConfigError):
                taken[path] = read_checkpoint(path)["global_step"]
    if early := [path for path in taken if taken[path] <= step]:
        path = max(early, key=taken.__getitem__)
        return f"Add ckpt_path={path}, which goes on at step {taken[path]}."
    return (
        f"Set ckpt_path to one from before step {step}. As {folder} has none, you may have to "
        f"start anew: `datamod train --from {folder}`, with these skip_steps."
    )


def _current_step(trainer: Trainer) -> int:
    """Returns the number of the current step.

    Under manual optimization batches are counted, because the module may step its optimizers any
    number of times in each batch.
    """
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    return FitLoop(trainer.fit_loop).trained_in_all


def _loader_mark(trainer: Trainer) -> list[Any]:
    """Returns the loader's resume position (`Bookmark`) as a list, without a sampler's state."""
    return list(_progress(trainer).last.without_state())


def _progress(trainer: Trainer) -> Progress:
    progress = pipeline_of(trainer).cursor.progress
    assert progress is not None  # the loader's iteration has begun
    return progress
