"""One training run: build, fit, and write down what happened."""

import json
import logging
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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

from datamod.config.schema import DEFAULT_EPOCHS
from datamod.config.settings import to_plain
from datamod.config.targets import build
from datamod.datamodule import DataModule
from datamod.errors import ConfigError
from datamod.files import write_atomically
from datamod.machine import cpus_per_rank
from datamod.seeding import derive, seed_globals
from datamod.training.task import build_model
from datamod.training.waiting import DataWait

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


class FinalStep(lightning.Callback):
    """Leaves the step count, and whether validation has seen the final weights, among the metrics.

    Only those come back from spawned processes.
    """

    validated_at: int | None = None

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    def on_train_end(self, trainer: Any, module: Any) -> None:
        step = trainer.global_step
        trainer.callback_metrics.update(
            _steps=torch.tensor(step), _validated=torch.tensor(self.validated_at == step)
        )


def fit(config: DictConfig | dict[str, Any], folder: Path, jobs: int = 1) -> dict[str, float]:
    """Train as `config` says, and return the last metrics. `jobs` runs share the machine."""
    plain = to_plain(config)
    if (checkpoint := plain["ckpt_path"]) is not None and "://" not in checkpoint:
        _check_checkpoint(checkpoint)
    with warnings.catch_warnings():
        _quiet_lightning()
        trainer = _build_trainer(plain, folder)
        if jobs > 1:
            _share_cpus(jobs * trainer.num_devices)
        data = DataModule.from_config(plain)
        seed_globals(derive(plain["seed"], "weights"))
        model = build_model(plain["model"], data, plain["lr"])
        _record_setup(plain, data, folder)
        with _as_config_errors(plain):
            trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
        metrics: dict[str, Any] = dict(trainer.callback_metrics)
        steps, validated = (
            metrics.pop("_steps", trainer.global_step),
            metrics.pop("_validated", False),
        )
        if data.info.sizes["val"] != 0 and not validated:
            metrics |= _evaluate(trainer.validate, model, "validation_step", data)
        if data.info.sizes["test"] != 0:
            metrics |= _evaluate(trainer.test, model, "test_step", data)
    results = {name: float(value) for name, value in metrics.items() if not name.startswith("_")}
    _record_results(results, int(steps), folder)
    return results


def _share_cpus(processes: int) -> None:
    """For `num_workers=auto` and torch's threads, here and in the ranks that this starts."""
    os.environ["LOCAL_WORLD_SIZE"] = str(processes)
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(cpus_per_rank())
        torch.set_num_threads(cpus_per_rank())


def _check_checkpoint(path: str) -> None:
    way_out = "A run keeps its own in checkpoints/last.ckpt."
    if not Path(path).is_file():
        raise ConfigError(f"ckpt_path={path} is not a file.\n{way_out}")
    try:
        torch.load(path, "cpu", weights_only=True, mmap=True)["optimizer_states"]
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:600]
        raise ConfigError(
            f"ckpt_path={path} is not a checkpoint to resume ({cause}).\n{way_out}"
        ) from None


@contextmanager
def _as_config_errors(config: dict[str, Any]) -> Iterator[None]:
    """Lightning's own refusals are about the settings. Users' errors keep their tracebacks."""
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if "in loading state_dict" in str(error):
            raise ConfigError(
                f"ckpt_path={config['ckpt_path']} does not fit the model: {error}\nUse that run's "
                "model settings."
            ) from None
        if frame.f_globals["__name__"].startswith("lightning") and not isinstance(
            error, RuntimeError
        ):
            raise ConfigError(f"Lightning refuses trainer={config['trainer']}:\n{error}") from error
        raise


def _build_trainer(config: dict[str, Any], folder: Path) -> lightning.Trainer:
    given = {key: _built(f"trainer.{key}", value) for key, value in config["trainer"].items()}
    if given["max_epochs"] is None:
        given["max_epochs"] = DEFAULT_EPOCHS if given["max_steps"] < 0 else -1
    listed = given.pop("callbacks", None) or []
    if isinstance(listed, dict):  # by name, as in many Hydra projects
        listed = [build(f"trainer.callbacks.{name}", spec) for name, spec in listed.items()]
    callbacks = [
        SeedEachStep(config["seed"]),
        FinalStep(),
        DataWait(),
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
    with _as_config_errors(config):
        return lightning.Trainer(**(defaults | given), callbacks=callbacks)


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
    if not data._factory.data.is_stream:
        data.save_split(folder / "split.npz")
    info = data.info
    sizes = ", ".join(f"{size:,} {part}" for part, size in info.sizes.items() if size)
    classes = f"{info.num_classes} classes" if info.classes else "no classes"
    shape = f" {info.input_shape}" if info.input_shape else ""
    fields = f"input {info.input!r}{shape}; label {info.label!r}, {classes}"
    log.info("data:    %s; %s", sizes or "a stream", fields)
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
