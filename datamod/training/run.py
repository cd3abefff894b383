"""One training run: build, fit, and write down what happened."""

import json
import logging
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from omegaconf import DictConfig, OmegaConf

from datamod.config.settings import to_plain
from datamod.config.targets import build
from datamod.datamodule import DataModule
from datamod.errors import ConfigError
from datamod.files import write_atomically
from datamod.seeding import derive, seed_globals
from datamod.training.task import build_model

log = logging.getLogger("datamod")


class SeedEachStep(lightning.Callback):
    """Makes dropout a function of the step, so that a resumed run needs no generator state."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        step = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        key = derive(self.seed, "model", trainer.global_rank, step)
        seed_globals(key)
        if module.device.type != "cpu":
            torch.manual_seed(key)


class LastValidation(lightning.Callback):
    """Tells whether the logged validation metrics are those of the final weights."""

    step: int | None = None

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self.step = trainer.global_step


def fit(config: DictConfig, folder: Path) -> dict[str, float]:
    """Train as `config` says, and return the last metrics."""
    plain = to_plain(config)
    checkpoint, validation = plain["ckpt_path"], LastValidation()
    if checkpoint is not None and "://" not in checkpoint and not Path(checkpoint).is_file():
        raise ConfigError(
            f"ckpt_path={checkpoint} is not a file.\nA run keeps its own in checkpoints/last.ckpt."
        )
    with warnings.catch_warnings():
        _quiet_lightning()
        trainer = _build_trainer(plain, folder, validation)
        data = DataModule.from_config(plain)
        seed_globals(derive(plain["seed"], "weights"))
        model = build_model(plain["model"], data.info, plain["lr"])
        _record_setup(plain, data, folder)
        trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
        metrics: dict[str, Any] = dict(trainer.callback_metrics)
        if data.info.sizes["val"] != 0 and validation.step != trainer.global_step:
            metrics |= _evaluate(trainer.validate, model, "validation_step", data)
        if data.info.sizes["test"] != 0:
            metrics |= _evaluate(trainer.test, model, "test_step", data)
    results = {name: float(value) for name, value in metrics.items()}
    _record_results(results, trainer.global_step, folder)
    return results


def _build_trainer(
    config: dict[str, Any], folder: Path, watcher: lightning.Callback
) -> lightning.Trainer:
    given = {key: _built(f"trainer.{key}", value) for key, value in config["trainer"].items()}
    listed = given.pop("callbacks", None) or []
    callbacks = [
        SeedEachStep(config["seed"]),
        watcher,
        *(listed if isinstance(listed, list) else [listed]),
    ]
    has_own = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    if given.get("enable_checkpointing", True) and not has_own:
        save = partial(
            ModelCheckpoint, folder / "checkpoints", "last", enable_version_counter=False
        )
        callbacks.append(save())
        if config["checkpoint_every"]:
            callbacks.append(save(every_n_train_steps=config["checkpoint_every"]))
    defaults: dict[str, Any] = {
        "default_root_dir": folder,
        "logger": CSVLogger(folder, name="", version="logs"),
        "enable_model_summary": False,
        "log_every_n_steps": 10,
    }
    try:
        return lightning.Trainer(**(defaults | given), callbacks=callbacks)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise ConfigError(f"Lightning refuses trainer={config['trainer']}:\n{error}") from error


def _built(key: str, value: Any) -> Any:
    return [build(key, item) for item in value] if isinstance(value, list) else build(key, value)


def _evaluate(run: Any, model: Any, step: str, data: DataModule) -> dict[str, float]:
    if getattr(type(model), step) is getattr(lightning.LightningModule, step):
        return {}
    return next(iter(run(model, data, verbose=False)), {})


def _quiet_lightning() -> None:
    """Drop advice that does not apply to our loader, or that the user cannot act on."""
    for message in (
        ".*does not have many workers",
        ".*smaller than the logging interval",
        r".*isinstance\(treespec, LeafSpec\)",
    ):
        warnings.filterwarnings("ignore", message)
    logging.getLogger("lightning").handlers.clear()  # Hydra's handlers print its lines already
    logging.getLogger("lightning").propagate = True
    banner = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    banner.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    return not ("Tip:" in text or "available: False" in text or "`Trainer.fit` stopped" in text)


@rank_zero_only
def _record_setup(config: dict[str, Any], data: DataModule, folder: Path) -> None:
    write_atomically(folder / "config.yaml", OmegaConf.to_yaml(config).encode())
    if not data._factory.is_stream:
        data.save_split(folder / "split.npz")
    info = data.info
    sizes = ", ".join(f"{size:,} {part}" for part, size in info.sizes.items() if size)
    classes = f"; {info.num_classes} classes" if info.classes else ""
    log.info("data:    %s; input %s%s", sizes or "a stream", info.input_shape, classes)
    for line in data.train_dataloader().explain().splitlines():
        log.info("%s", line)


@rank_zero_only
def _record_results(metrics: dict[str, float], steps: int, folder: Path) -> None:
    # JSON has no NaN, and a diverged run must not leave a file that strict readers refuse.
    finite = {name: value if abs(value) < float("inf") else None for name, value in metrics.items()}
    write_atomically(folder / "metrics.json", json.dumps(finite, indent=2).encode() + b"\n")
    shown = ", ".join(
        f"{name} {value:.4f}" for name, value in metrics.items() if name != "train/loss"
    )
    log.info("result:  %s after %d steps", shown or "no metrics", steps)
    log.info("saved:   %s", folder)
