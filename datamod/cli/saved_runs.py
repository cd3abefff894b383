"""A run's folder, as `datamod test`, `predict` and `resume` read it. It must not import torch."""

import argparse
import glob
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datamod.aliases import Config
from datamod.cli.outputs import is_among, is_data
from datamod.config import registry
from datamod.config.parse import given_keys, to_plain, with_defaults
from datamod.config.rules import check_data_config, check_run_config
from datamod.errors import ConfigError
from datamod.training.checkpoints.paths import default_checkpoint

_LAYOUT_KEYS = ("skip_rows", "skip_footer", "encoding", "quoted")  # specific to one data file
_RUN_FILES = (
    "config.yaml",
    "split.npz",
    "metrics.json",
    "steps.jsonl",
    "*.log",
    "checkpoints/*",
    "logs*/*",
)
# Matches the config keys whose values are paths.
_NAMES_FILES = re.compile("path|root|fitted|tokenizer|pretrained|indices|init_from|exclude")


def parser_for(command: str, description: str | None, example: str) -> argparse.ArgumentParser:
    """Returns the parser of a command that takes a run's folder and overrides."""
    summary = (description or "").partition(": ")[2]
    parser = argparse.ArgumentParser(f"datamod {command}", description=summary)
    parser.add_argument("run", type=Path, help="the run's folder; its config.yaml can run any code")
    parser.add_argument("overrides", nargs="*", help=f"such as {example}")
    return parser


def add_choices(parser: argparse.ArgumentParser, default_rows: str) -> None:
    """Adds --checkpoint and --split."""
    parser.add_argument(
        "--checkpoint",
        help="best, last or a file; default: best if the run has early_stopping, otherwise last",
    )
    parser.add_argument(
        "--split", choices=("train", "val", "test", "all"), help=f"default: {default_rows}"
    )


class SavedRun:
    """A run's folder. `trained` is its config, with paths that work from the current folder."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "config.yaml").is_file():
            way_out = "Give the folder that a run was saved in."
            if inner := min(folder.glob("*/checkpoints/last.ckpt"), default=None):
                way_out = f"Give one of the runs inside it, such as {inner.parents[1]}."
                if (folder / "results.csv").is_file():
                    way_out += " Its results.csv compares them."
            raise ConfigError(f"{folder} has no config.yaml.\n{way_out}")
        self.folder, self._start = folder, Path()
        with suppress(ConfigError, AttributeError):
            self._start = Path(read_yaml(folder / ".hydra" / "hydra.yaml").hydra.runtime.cwd)
            sys.path.append(str(self._start))  # so that users' own modules can be imported
        self._recorded = with_defaults(to_plain(read_yaml(folder / "config.yaml")))
        self.trained = {
            key: self._with_working_paths(value) for key, value in self._recorded.items()
        }

    def checkpoint(self, choice: str | None) -> Path:
        """Returns the file for --checkpoint: "best", "last", a path, or None for the default."""
        last, best = (self.folder / "checkpoints" / f"{name}.ckpt" for name in ("last", "best"))
        usual = default_checkpoint(self.trained, self.folder)
        path = {None: usual, "last": last, "best": best}.get(choice) or Path(str(choice))
        if path.is_dir():
            raise ConfigError(
                f"{path} is a folder of shards.\nUse trainer.test or trainer.predict with "
                "ckpt_path in Python, with the run's strategy."
            )
        if path == best and not path.is_file():
            raise ConfigError(
                f"{self.folder} has no checkpoints/best.ckpt, as it has not validated, or an "
                "earlier datamod trained it.\nUse --checkpoint last."
            )
        if not path.is_file():
            lack = f"{self.folder} has no checkpoints/last.ckpt" if path == last else f"No {path}"
            raise ConfigError(f"{lack}.\nSet --checkpoint to best, last or a checkpoint's file.")
        return path

    def config_with(self, overrides: list[str]) -> Config:
        """Returns the run's config with these overrides."""
        return _merged(self.trained, _changes(overrides))

    def earlier_config(self, text: str, overrides: list[str]) -> Config:
        """Returns the config in the YAML `text`. Overrides may only give moved files' paths."""
        for override in overrides:
            if not _NAMES_FILES.search(override.partition("=")[0]):
                raise ConfigError(
                    f"{override} is not what the run had.\nSet only the places of files that have "
                    "moved, as in dataset.path=moved.csv."
                )
        return _merged(
            self._with_working_paths(to_plain(OmegaConf.create(text))), _changes(overrides)
        )

    def config_to_apply(self, overrides: list[str]) -> tuple[Config, bool]:
        """Returns a config to evaluate in one process, and whether it reads other data files."""
        config, changes = _merged(self.trained, {}), _changes(overrides)
        path = OmegaConf.select(changes, "dataset.path")
        is_mixture = config.get("dataset", {}).get("name") == "mixture"
        if path is not None and is_mixture:  # with the first dataset's keys
            first, *_ = check_data_config(config).parts.values()
            config |= {"dataset": given_keys(first.dataset), "sampler": None}
            if "sampler" in config["batch_sampler"]:
                config["batch_sampler"]["sampler"] = None
        is_other = path is not None and (_switch_file(config["dataset"], path) or is_mixture)
        config["trainer"] = {"precision": (config.get("trainer") or {}).get("precision")}
        config = _merged(config, changes)
        config["loader"] |= {"rank": None, "world_size": None, "device": None, "resident": False}
        # Check the keys, because after a misspelt one the run's own data would be predicted.
        check_run_config(config | {"trainer": None, "ckpt_path": None}, imports=False)
        if is_other and (name := config["dataset"]["name"]).endswith("mnist"):
            from datamod.datasets.mnist.reader import require_files

            require_files(name, path)  # a download would be read in place of the user's files
        return config, is_other

    def protect(self, out: Path, config: Config, is_output: bool) -> None:
        """Refuses an `out` that is an input. `is_output` means it looks like earlier output."""
        if out.is_dir():
            raise ConfigError(f"--out {out} is a folder.\nName a file.")
        if is_data(out, config, is_output):
            raise taken(out, "a file to be predicted")
        if any(is_data(out, self._recorded, is_output, start) for start in (Path(), self._start)):
            raise taken(out, "a file that the run was trained on")
        if is_among(out, (file for pattern in _RUN_FILES for file in self.folder.glob(pattern))):
            raise taken(out, "one of the run's own files")

    def _with_working_paths(self, value: Any, names_files: bool = False) -> Any:
        """Resolves relative paths that do not exist here against the run's working directory."""
        if isinstance(value, dict):
            return {
                key: self._with_working_paths(
                    item, names_files or bool(_NAMES_FILES.search(str(key)))
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._with_working_paths(item, names_files) for item in value]
        if names_files and isinstance(value, str) and not _leads_somewhere(value, Path()):
            return str(self._start / value) if _leads_somewhere(value, self._start) else value
        return value


def taken(out: Path, role: str) -> ConfigError:
    """Returns the error for an --out that would overwrite an input."""
    return ConfigError(f"--out {out} is {role}.\nChoose another name.")


def _leads_somewhere(path: str, start: Path) -> bool:
    pattern = re.sub("{.*?}", "*", path)
    return os.path.exists(start / path) or any(glob.iglob(pattern, root_dir=start, recursive=True))


def read_yaml(file: Path) -> DictConfig:
    """Returns the settings in a YAML file."""
    try:
        if isinstance(content := OmegaConf.load(file), DictConfig):
            return content
        cause = "it holds no settings"
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = str(error)
    raise ConfigError(f"Cannot read {file}: {cause}\nGive YAML, as a run writes it.")


def _changes(overrides: list[str]) -> DictConfig:
    changes = OmegaConf.create()
    for override in overrides:
        try:
            if "=" not in override or override.lstrip("+").partition("=")[0] in registry.GROUPS:
                raise ValueError
            changes.merge_with_dotlist([override.lstrip("+")])
        except (ValueError, yaml.YAMLError, OmegaConfBaseException):
            raise ConfigError(
                f"Cannot read the override {override}.\nThe run's options stay as they are; set "
                "their keys, as in dataset.path=new.csv."
            ) from None
    return changes


def _merged(config: Config, changes: Config | DictConfig) -> Config:
    try:
        return to_plain(OmegaConf.merge(config, changes))  # type: ignore[no-any-return]
    except (OmegaConfBaseException, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"The overrides do not fit the run's config.yaml: {cause}") from None


def _switch_file(dataset: Config, path: object) -> bool:
    """Returns whether `path` is another file, and if so unsets the keys specific to the old one."""
    old, new = (Path(str(each)).expanduser().resolve() for each in (dataset.get("path"), path))
    if old != new:
        keys = ["path", *_LAYOUT_KEYS]
        if old.suffix != new.suffix:
            keys.append("delimiter")
        dataset.update({key: None for key in keys if key in dataset})
        if "cache" in dataset:
            dataset["cache"] = False  # the rows are read once, and a cache entry would stay
    return old != new
