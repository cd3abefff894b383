"""Implements `--from`, which starts from the settings of a YAML file or a run. Imports no torch."""

import argparse
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from datamod.aliases import Config
from datamod.cli.saved_runs import SavedRun, read_yaml
from datamod.config import registry
from datamod.config.hydra.compose import Composer
from datamod.config.parse import defaults_of, infer_option
from datamod.config.schema.base import keys_of
from datamod.errors import Faults


def add_from_flag(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds --from, and returns the parser."""
    words = "start from the settings of a YAML file, or of a run"
    parser.add_argument("--from", dest="experiment", type=Path, metavar="FILE", help=words)
    return parser


def with_experiment(path: Path | None, typed: list[str], composer: Composer) -> list[str]:
    """Returns overrides that apply the settings at `path`, followed by the `typed` overrides."""
    if path is None:
        return typed
    settings = _settings(path.expanduser())
    chosen = {each.key_or_group for each in composer.parse(typed) if composer.is_group(each)}
    store, overrides = ConfigStore.instance().store, ["+settings_from=file"]
    choices = settings.setdefault("defaults", [])
    for group in [name for name in (*registry.GROUPS, "sweep") if settings.get(name) is not None]:
        if not isinstance(keys := settings[group], dict):
            choices.append({f"override /{group}": settings.pop(group)})
        elif group in chosen and group in registry.GROUPS:  # keys for each option
            for option in composer.options(group):
                kept = _kept(group, keys, option)
                store(option, kept, group=f"settings_for_{group}", package=f"_global_.{group}")
            overrides.append(f"+settings_for_{group}=${{{group}}}")
            del settings[group]
        elif group in registry.DATA_GROUPS:
            choices.append({f"override /{group}": _option(group, keys)})
    store("file", settings, group="settings_from", package="_global_")
    return [*overrides, *typed]


def _settings(path: Path) -> Config:
    if path.name == "config.yaml" and (path.parent / "checkpoints").is_dir():
        path = path.parent
    settings: Any = (
        SavedRun(path).trained if path.is_dir() else OmegaConf.to_container(read_yaml(path))
    )
    # A run's config, where a resume leaves ckpt_path.
    if settings.keys() >= {*registry.DATA_GROUPS}:
        settings.pop("ckpt_path", None)
    return dict(settings)


def _option(group: str, keys: Config) -> str:
    """Returns the group's option that these keys belong to; for a non-data group, its first."""
    if group not in registry.DATA_GROUPS:
        return next(iter(registry.options_of(group)))
    return str(keys.get("name") or infer_option(group, group, keys, Faults()))


def _kept(group: str, keys: Config, option: str) -> Config:
    """Returns the keys that the file has changed from their defaults, and that `option` takes."""
    options, own = registry.options_of(group), _option(group, keys)
    if not {own, option} <= options.keys():  # an option from the user's own config files
        return {}
    usual = defaults_of(group, own)
    targets = {str((usual | keys).get("_target_")), str(defaults_of(group, option).get("_target_"))}
    are_alike = len(targets) == 1 or all(each.startswith("datamod.models.") for each in targets)
    takes_all = option == own if group in registry.DATA_GROUPS else are_alike
    return {
        key: value
        for key, value in keys.items()
        if key not in ("name", "_target_")
        and value != usual.get(key)
        and (takes_all or key in keys_of(options[option]))
    }
