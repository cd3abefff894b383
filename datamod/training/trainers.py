"""Builds Lightning's Trainer from the config's `trainer` group."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from datamod.aliases import Config
from datamod.config.schema.run import DEFAULT_EPOCHS
from datamod.config.targets import build
from datamod.errors import ConfigError
from datamod.system.logs import hiding_log_lines
from datamod.training.checkpoints.best import FollowMetric, follow_metric
from datamod.training.checkpoints.between_steps import TERMINATED, SaveBetweenSteps
from datamod.training.checkpoints.restarts import RequireOneStart
from datamod.training.checkpoints.saving import SafeTrainer
from datamod.training.data_wait import DataWait
from datamod.training.logged import EpochLoss, LogSettings
from datamod.training.row_losses.keeping import KeepRowLosses
from datamod.training.steps import FinalStep, RequireSteps, SeedEachStep

_HIDDEN_LINES = (
    "Tip:",
    "available: False",
    "`Trainer.fit` stopped",
    "Loading `train_dataloader`",
    "Restoring states from",  # another line says when that is done
)


@contextmanager
def as_config_errors(config: Config) -> Iterator[None]:
    """Turns Lightning's errors about settings and checkpoints into ConfigErrors.

    Errors in users' code keep their tracebacks.
    """
    try:
        yield
    except SIGTERMException:
        raise SystemExit(TERMINATED) from None
    except IsADirectoryError as error:
        if config["ckpt_path"] is None or Path(config["ckpt_path"]).name not in str(error):
            raise
        raise ConfigError(
            f"ckpt_path={config['ckpt_path']} is a folder of shards, which this strategy cannot "
            "read.\nSet trainer.strategy as in the run that saved it."
        ) from None
    except RuntimeError as error:
        if "in loading state_dict" not in str(error):
            raise
        raise ConfigError(
            f"ckpt_path={config['ckpt_path']} does not fit the model: {error}\nUse that run's "
            "settings: the dataset and the split, too, shape a model."
        ) from None
    except (MisconfigurationException, ValueError, TypeError) as error:
        if not _is_refusal(error):
            raise
        raise ConfigError(f"Lightning refuses trainer={config['trainer']}:\n{error}") from error


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, MisconfigurationException):
        return True
    # Some settings, such as val_check_interval, are refused with a plain ValueError during the fit.
    # Only the module that raised it tells it from an error in the user's model.
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals["__name__"].startswith("lightning"))


def build_trainer(
    config: Config, folder: Path, *ours: Callback
) -> tuple[Trainer, FollowMetric | None]:
    """Returns the Trainer, and its callback that follows `metric`, if any.

    `ours` are added to datamod's standard callbacks, ahead of the user's.
    """
    given = {key: _built(f"trainer.{key}", value) for key, value in config["trainer"].items()}
    if given["max_epochs"] is None:
        given["max_epochs"] = DEFAULT_EPOCHS if given["max_steps"] < 0 else -1
    listed = given.pop("callbacks", None) or []
    if isinstance(listed, dict):  # by name, as in many Hydra projects
        listed = [build(f"trainer.callbacks.{name}", spec) for name, spec in listed.items()]
    listed = listed if isinstance(listed, list) else [listed]
    has_own = any(isinstance(callback, ModelCheckpoint) for callback in listed)
    may_save = given.get("enable_checkpointing", True) and not given.get("fast_dev_run")
    saves = may_save and not has_own
    follower = follow_metric(config, folder, saves)
    callbacks = [
        RequireOneStart(),
        SeedEachStep(config["seed"]),
        FinalStep(),
        RequireSteps(),
        DataWait(),
        LogSettings(config),
        EpochLoss(),
        *ours,  # these may refuse a resume, so they run before row_losses.npz is rewritten
        *([KeepRowLosses(folder)] if config["row_losses"] else []),
        *listed,
        *([follower] if follower else []),
        SaveBetweenSteps(  # last, so that it saves the other callbacks' state after the step
            folder / "checkpoints" / "last.ckpt" if may_save else None,
            every=config["checkpoint_every"] if saves else None,
            after_validation=saves and "val_check_interval" in given,  # an epoch may never end
        ),
    ]
    if saves:
        # By default ModelCheckpoint saves only after validating, and might miss the final weights.
        options: Config = {"enable_version_counter": False, "save_on_train_epoch_end": True}
        callbacks.append(ModelCheckpoint(folder / "checkpoints", "last", **options))
    defaults: Config = {
        "default_root_dir": folder,
        "logger": CSVLogger(
            folder, name="", version=_log_folder(folder, is_resumed=config["ckpt_path"] is not None)
        ),
        "enable_model_summary": False,
        "log_every_n_steps": 10,
    }
    with as_config_errors(config):
        return SafeTrainer(**(defaults | given), callbacks=callbacks), follower


def _log_folder(folder: Path, is_resumed: bool) -> str:
    """Returns the name of the CSV logger's folder.

    A resume takes an unused folder, because the logger would erase the earlier metrics.
    """
    names = chain(["logs"], (f"logs_{number}" for number in count(2)))
    return next(
        name for name in names if not (is_resumed and (folder / name / "metrics.csv").exists())
    )


def _built(key: str, value: object) -> Any:
    return [build(key, item) for item in value] if isinstance(value, list) else build(key, value)


def quiet_lightning() -> ExitStack:
    """Returns a context that hides Lightning's messages that do not apply or cannot be acted on."""
    undo = ExitStack()
    undo.enter_context(warnings.catch_warnings())
    for message in (
        ".*does not have many workers",
        ".*smaller than the logging interval",
        "You passed in a `val_dataloader` but have no",  # passed by the DataModule
        "Checkpoint directory .* exists and is not empty",  # earlier checkpoints are kept
        "The dirpath has changed",  # concerns ModelCheckpoint's best checkpoint, not ours
        "Be aware that when using `ckpt_path`.*ModelCheckpoint",  # nothing needs its state
        "You have overridden `transfer_batch_to_device` in `LightningModule`",
        "You defined a `validation_step` but have no",
        r".*isinstance\(treespec, LeafSpec\)",
    ):
        warnings.filterwarnings("ignore", message)
    # Leave Lightning's log lines to Hydra's handlers, which print and save them. The last two
    # loggers have handlers of their own if Lightning was imported before Hydra set up logging.
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logger = logging.getLogger(name)
        undo.callback(setattr, logger, "handlers", logger.handlers)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        logger.handlers, logger.propagate = [], True
    undo.enter_context(hiding_log_lines("lightning.pytorch.utilities.rank_zero", *_HIDDEN_LINES))
    return undo
