"""All that datamod knows of Lightning's internals. It does not import Lightning.

pyproject.toml caps Lightning at the versions that this file has been tested with.
"""

import functools
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from datamod.aliases import State
from datamod.errors import DataWarning

TESTED_VERSIONS = ("2.6",)
_TRAINERS = ("lightning.pytorch.", "pytorch_lightning.")
_FABRICS = ("lightning.fabric.", "lightning_fabric.")


class FitLoop:
    """A Trainer's fit loop, held by a weak reference."""

    def __init__(self, loop: Any) -> None:
        self._reference = weakref.ref(loop)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FitLoop) and self._loop is other._loop

    @property
    def _loop(self) -> Any:
        return self._reference()

    @property
    def is_alive(self) -> bool:
        return self._loop is not None

    @property
    def epoch(self) -> int:
        return int(self._loop.epoch_progress.current.processed)

    @property
    def trained_in_all(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.total.processed)

    @property
    def trained_in_epoch(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.current.processed)

    @property
    def epoch_limit(self) -> float:
        """The most batches that Lightning takes from one pass."""
        limit = self._loop.trainer.limit_train_batches
        return float(limit if isinstance(limit, int) else self._loop.max_batches)

    @property
    def has_one_loader(self) -> bool:
        return len(self._loop._combined_loader.flattened) == 1

    @property
    def lets_loaders_run_out(self) -> bool:
        return self._loop._combined_loader._mode == "max_size" and not self.has_one_loader

    @property
    def hands_over_iterator(self) -> bool:
        """Whether the module has `training_step(dataloader_iter)`, and takes batches itself."""
        return type(self._loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"

    @property
    def reloads(self) -> bool:
        """Whether Lightning asks for new training loaders during the run."""
        return bool(self._loop.trainer.reload_dataloaders_every_n_epochs)

    @property
    def overfits(self) -> bool:
        return bool(self._loop.trainer.overfit_batches)

    @property
    def accumulation(self) -> int:
        """The batches in one step of the optimizer."""
        return int(self._loop.trainer.accumulate_grad_batches)

    @property
    def accumulated(self) -> int:
        """The batches since the optimizer's last step. A checkpoint lacks their gradients."""
        epoch_loop = self._loop.epoch_loop
        batches = epoch_loop.batch_progress.current
        if batches.processed == batches.ready and epoch_loop._num_ready_batches_reached():
            return 0
        return self.trained_in_epoch % self.accumulation

    def skip_batch(self) -> None:
        """Make Lightning count the batch that is starting, but neither run nor log it."""
        loop = self._loop.epoch_loop
        is_automatic = loop.trainer.lightning_module.automatic_optimization
        optimization = loop.automatic_optimization if is_automatic else loop.manual_optimization

        def skip(*_: object) -> dict[str, object]:
            del optimization.run
            if is_automatic and not loop._should_accumulate():
                optimization.optim_progress.optimizer.step.increment_ready()
                optimization.optim_progress.optimizer.step.increment_completed()
            for metric in loop._results.values():
                metric._forward_cache = None  # or the last step's value would be logged again
            return {}

        optimization.run = skip

    def log_as(self, step: int) -> None:
        """Set the loggers' step, which Lightning restores one too high or too low at times."""
        self._loop.epoch_loop._batches_that_stepped = step

    def fetch_anew(self) -> None:
        """Make Lightning drop its current iterator, and the batch that it has prefetched."""
        iter(self._loop._data_fetcher)

    def shift_step(self, change: int) -> None:
        if self.trained_in_epoch:
            self._loop.epoch_loop.batch_progress.current.increment_by(change)

    def rewind_to(self, redo: int) -> None:
        """Put a restored loop back into its epoch, `redo` batches before the checkpoint.

        Lightning counts an epoch as finished when a run stops in the middle of it.
        """
        loop, batches = self._loop, self._loop.epoch_loop.batch_progress
        epochs = loop.epoch_progress.total
        is_counted = epochs.ready == epochs.started == epochs.processed
        was_stopped = is_counted and batches.current.processed and not batches.is_last_batch
        if redo:
            batches.increment_by(-redo, is_last_batch=False)
        if was_stopped:
            for counts in (epochs, loop.epoch_progress.current):
                counts.processed = counts.completed = counts.processed - 1
            loop.restarting = True

    def hand_over_states(self) -> None:
        self._loop._load_combined_loader_states()

    @property
    def saved_states(self) -> list[object]:
        """The states of a checkpoint's training loaders, until Lightning hands them over."""
        return self._loop._combined_loader_states_to_load if self._loop.is_resuming else []

    def set_up_again_when_restored(self, prepare: Callable[["FitLoop"], object]) -> None:
        """Make Lightning open its loaders again once the loop is restored, after `prepare(loop)`.

        Loaders that were opened early, as by `estimated_stepping_batches`, would get no state.
        """
        self._loop.load_state_dict = functools.partial(_restore_and_reset, self._loop, prepare)

    def mend_counters(self) -> None:
        """At the start of a resumed epoch, correct the counters that Lightning restores wrongly."""
        loop, epochs = self._loop, self._loop.epoch_progress
        batches = loop.epoch_loop.batch_progress
        # After a last-batch checkpoint Lightning begins an epoch without counting it, which spoils
        # the next checkpoint.
        if loop.restarted_mid_epoch and epochs.total.started == epochs.total.processed:
            epochs.increment_ready()
            epochs.increment_started()
        # A checkpoint from an epoch's very start still has the batch count of the epoch before.
        if loop.restarted_on_epoch_start and epochs.total.started == epochs.total.processed:
            batches.reset_on_run()
        # So does a checkpoint from the last batch of an unsized loader, which shifts accumulation.
        is_after_last = loop.epoch_loop.restarted_on_train_batch_end and batches.is_last_batch
        if is_after_last and loop.max_batches == float("inf"):
            batches.current.increment_by(-batches.current.processed)
            batches.is_last_batch = False

    def withheld_states(self) -> list[tuple[object, Any]]:
        """Loaders and their states from an epoch's end, which Lightning never loads into them."""
        loaders = self._loop._combined_loader.flattened
        stateful = [each for each in loaders if hasattr(each, "state_dict")]
        return list(zip(stateful, self.saved_states))


def _restore_and_reset(loop: Any, prepare: Callable[[FitLoop], object], state: State) -> None:
    del loop.load_state_dict
    loop.load_state_dict(state)
    prepare(FitLoop(loop))
    if loop.restarting and loop._combined_loader_states_to_load and loop._data_fetcher:
        loop._data_fetcher.teardown()
        loop._combined_loader = None


class SetUp(NamedTuple):
    """The loop that is opening its loaders."""

    fit: FitLoop | None = None
    is_early: bool = False  # the fit loop is not running yet, and may still be restored
    evaluation: Any = None


def find_set_up() -> SetUp:
    """Return the loop whose `setup_data` is on the call stack, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name != "setup_data":
            continue
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_TRAINERS) and module.endswith("evaluation_loop"):
            return SetUp(evaluation=frame.f_locals["self"])
        if module.startswith(_TRAINERS) and module.endswith("fit_loop"):
            is_early = frame.f_back is not None and frame.f_back.f_globals is not frame.f_globals
            return SetUp(FitLoop(frame.f_locals["self"]), is_early)
    return SetUp()


class Caller(NamedTuple):
    """The framework code that is on the call stack."""

    in_trainer: bool = False
    in_fabric: bool = False
    loop: FitLoop | None = None  # None also during validation
    is_fetching: bool = False  # for training, as opposed to a callback that peeks at a batch
    is_setting_up: bool = False  # in `setup_data`, so the counters may not be restored yet


def find_caller() -> Caller:
    """Return which Trainer reads a loader, and why. Only the call stack can tell."""
    frame: FrameType | None = sys._getframe(1)
    in_trainer = in_fabric = is_validating = is_fetching = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        in_fabric |= module.startswith(_FABRICS)
        if module.startswith(_TRAINERS):
            in_trainer = True
            is_validating |= module.endswith("evaluation_loop")
            is_fetching |= module.endswith("utilities.combined_loader")
            if module.endswith("loops.fit_loop") and not is_validating:
                _warn_if_untested(module.partition(".")[0])
                loop, is_setting_up = frame.f_locals["self"], frame.f_code.co_name == "setup_data"
                return Caller(True, in_fabric, FitLoop(loop), is_fetching, is_setting_up)
        frame = frame.f_back
    return Caller(in_trainer, in_fabric)


def trainer_is_fetching() -> bool:
    """Whether one of a Trainer's loops is reading, so that all ranks are doing the same."""
    return _is_called_from("utilities.combined_loader")


def trainer_is_asking_for_loaders() -> bool:
    return _is_called_from("connectors.data_connector")


def trainer_is_saving() -> bool:
    return _is_called_from("connectors.checkpoint_connector")


def is_emergency() -> bool:
    """Whether this save follows an exception or a signal, so other ranks may never reach it."""
    return sys.exception() is not None or _is_called_from("connectors.signal_connector")


def _is_called_from(module_end: str) -> bool:
    here = sys._getframe()
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(here))
    return any(name.startswith(_TRAINERS) and name.endswith(module_end) for name in modules)


def lets_loaders_be_sharded(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


@functools.cache
def _warn_if_untested(package: str) -> None:
    version = str(sys.modules[package].__version__)
    if ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        warnings.warn(
            f"datamod has not been tested with {package} {version}, so a resumed run may repeat "
            f'or lose rows.\nRun: pip install "{package}=={TESTED_VERSIONS[-1]}.*"',
            DataWarning,
            stacklevel=2,
        )


def batches_trained(trainer: Any) -> int:
    """Return the training batches of the whole run, before and since any resume."""
    return FitLoop(trainer.fit_loop).trained_in_all


def has_forked_a_fit(trainer: Any) -> bool:
    return bool(getattr(trainer.strategy.launcher, "_already_fit", False))


def requeue_signal(trainer: Any) -> int | None:
    """Return the signal at which the Trainer saves and has Slurm requeue the job, if any."""
    cluster = trainer._accelerator_connector.cluster_environment
    return cluster.requeue_signal if getattr(cluster, "auto_requeue", False) else None


def replace_sigterm_handler(trainer: Any, handler: Callable[..., object]) -> None:
    """Replace Lightning's handler, which starts a broadcast that the other ranks do not expect."""
    trainer._signal_connector._sigterm_notifier_fn = handler


def let_ranks_end(trainer: Any) -> None:
    """Stop rank 0 from killing itself when a rank that it started has a non-zero exit code."""
    getattr(trainer.strategy.launcher, "procs", []).clear()  # a thread watches this very list


def validation_is_due(trainer: Any) -> bool:
    """Whether a validation follows the batch that has just been trained on."""
    loop = trainer.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def resume_with_validation(trainer: Any) -> None:
    """Make a resumed fit first rerun the whole validation during which the checkpoint was saved."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop._restart_stage = "restarted_mid_evaluation"
    loop.batch_progress.reset_on_run()


def load_no_checkpoint(trainer: Any) -> None:
    """Make `ckpt_path=None` load nothing. Under Slurm it would load a requeue checkpoint."""
    connector = trainer._checkpoint_connector
    connector._ckpt_path, connector._user_managed = None, True


def unsharded_part(checkpoint: Path) -> Path:
    """Return the checkpoint file, or if sharded, the file with all but weights and optimizers."""
    return checkpoint / "meta.pt" if checkpoint.is_dir() else checkpoint


def only_seeds(worker_init_fn: object) -> bool:
    """Whether `worker_init_fn` is Lightning's own, which only seeds the generators."""
    function = getattr(worker_init_fn, "func", worker_init_fn)
    return getattr(function, "__name__", "") == "pl_worker_init_function"


class ConvertsHyperparameters:
    """A LightningDataModule mixin that converts what `save_hyperparameters` stores."""

    @staticmethod
    def _as_stored(value: Any) -> Any:
        raise NotImplementedError

    def _set_hparams(self, hp: object) -> None:
        super()._set_hparams(self._as_stored(hp))  # type: ignore[misc]


class _FloatMeans:
    def __init__(self, strategy: Any) -> None:
        self.reduce, self.was_own = strategy.reduce, "reduce" in vars(strategy)

    def __call__(
        self, tensor: torch.Tensor, group: object = None, reduce_op: object = "mean"
    ) -> object:
        is_count = torch.is_tensor(tensor) and tensor.dtype == torch.int64 and not tensor.ndim
        if is_count and reduce_op in ("mean", "avg"):
            tensor = tensor.float()
        return self.reduce(tensor, group=group, reduce_op=reduce_op)


def use_exact_means(strategy: Any) -> None:
    """Keep `self.log(..., sync_dist=True)` right when ranks evaluate unequal numbers of rows.

    Lightning averages each rank's row count as an integer, so 5 rows on 2 ranks count as 4 and the
    mean comes out too high. Padding would hide that by counting rows twice; we average in floats.
    """
    if not isinstance(strategy.reduce, _FloatMeans):
        strategy.reduce = patch = _FloatMeans(strategy)
        _update_logged(strategy, patch.reduce)


def restore_means(strategy: Any) -> None:
    """Undo `use_exact_means`."""
    if isinstance(patch := strategy.reduce, _FloatMeans):
        del strategy.reduce
        if patch.was_own:
            strategy.reduce = patch.reduce
        _update_logged(strategy, patch)


def _update_logged(strategy: Any, former_reduce: object) -> None:
    """Give logged metrics the new `reduce`: a Trainer refuses a metric whose `reduce` changed."""
    if (trainer := getattr(strategy.lightning_module, "_trainer", None)) is None:
        return
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        for result in loop._results.values():
            if (sync := result.meta.sync).fn == former_reduce:
                sync.fn = strategy.reduce
                sync._generate_sync_fn()
