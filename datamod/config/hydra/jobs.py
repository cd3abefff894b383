"""The config of a job of `datamod train`, composed and checked before Hydra starts it."""

from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from omegaconf import DictConfig, OmegaConf, open_dict

from datamod.config.hydra.compose import Composer
from datamod.config.parse import to_plain
from datamod.config.rules import check_run_config
from datamod.config.schema.base import keys_of
from datamod.config.schema.run import TrainerOptions
from datamod.errors import Faults

# The Trainer's arguments that conf/sweep/ sets. A sweep need not import Lightning to check these.
_SET_BY_SWEEPS = {"enable_progress_bar": bool, "num_nodes": int}


def shared_config(composer: Composer, overrides: list[str]) -> DictConfig:
    """The config that all jobs share: without the swept overrides, and with the `hydra` node."""
    parsed = composer.parse(overrides)
    fixed = [line for line, each in zip(overrides, parsed) if not each.is_sweep_override()]
    config = composer.compose(fixed, as_a_job=True)
    with open_dict(config):
        config.hydra = HydraConfig.get()
    return config


def enter_hydra(config: dict[str, Any], own: dict[str, Any]) -> Any:
    """Set up logging and `HydraConfig.get()` for a job that Hydra has not started.

    `own` is the content of the config's `hydra` node. Returns that node, with Hydra's defaults.
    """
    setup_globals()
    hydra = OmegaConf.structured(HydraConf)
    with open_dict(hydra):
        hydra.merge_with(own)
    whole = DictConfig(config | {"hydra": hydra})
    HydraConfig.instance().set_config(whole)
    configure_log(whole.hydra.job_logging, whole.hydra.verbose)
    return whole.hydra


def check_job(composer: Composer, overrides: list[str], faults: Faults) -> dict[str, Any] | None:
    """The job's config, or None if it cannot be composed. Its faults are added to `faults`."""
    config = check_without_lightning(composer, overrides, faults)
    if config is not None:
        check_with_lightning([config], faults)
    return config


def check_without_lightning(
    composer: Composer, overrides: list[str], faults: Faults
) -> dict[str, Any] | None:
    """As `check_job`, except that Trainer, optimizer and model arguments are left unchecked."""
    with faults.collect():
        config: dict[str, Any] = to_plain(composer.compose(overrides, as_a_job=True))
        quick, trainer, model = dict(config), config.get("trainer"), config.get("model")
        if isinstance(trainer, dict):
            quick["trainer"] = {k: v for k, v in trainer.items() if k in keys_of(TrainerOptions)}
        if isinstance(model, dict) and str(model.get("_target_")).startswith("datamod.models."):
            del quick["model"]
        check_run_config(quick, imports=False)
        return config
    return None


def check_with_lightning(configs: list[dict[str, Any]], faults: Faults) -> None:
    """Check the arguments of the Trainer, the optimizer and our models, and add to `faults`.

    That imports Lightning, which takes seconds, so it is skipped if there are faults already.
    """
    if faults:
        return
    for config in configs:
        trainer = config.get("trainer")
        if isinstance(trainer, dict):
            trainer = {k: v for k, v in trainer.items() if type(v) is not _SET_BY_SWEEPS.get(k)}
        with faults.collect():
            built = {name: config.get(name) for name in ("model", "loss", "optimizer", "scheduler")}
            check_run_config(built | {"trainer": trainer})
