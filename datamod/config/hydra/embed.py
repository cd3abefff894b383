"""Makes datamod's config groups available in a user's own Hydra app, at its root or under a key.

hydra_plugins/datamod_groups.py calls this module for apps that opt in. It must not import torch.
"""

import re
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf

from datamod.compat.hydra import ConfigLoaderImpl, add_search_path, remove_search_paths
from datamod.config import registry
from datamod.config.hydra.sources import MadeSource
from datamod.config.parse import defaults_of, infer_option
from datamod.config.schema.base import keys_of
from datamod.config.schema.loader import LoaderOptions
from datamod.errors import Faults

_NAME = "datamod"
_Composed = TypeVar("_Composed")


class Mounts:
    """The folders of an app's config tree where datamod's groups are mounted; "" is the root."""

    def __init__(self, loader: ConfigLoaderImpl) -> None:
        self.folders: list[str] = []
        self._loader = loader

    def add(self, folder: str) -> None:
        """Let the loader find the groups in `folder`."""
        Plugins.instance().register(GroupSource)
        self.folders.append(folder)
        add_search_path(self._loader, _NAME, f"{_NAME}://{folder}")

    def remove(self) -> None:
        """Take the groups out of the loader's search path, in every folder."""
        remove_search_paths(self._loader, _NAME)

    def respell(self, overrides: list[str]) -> list[str]:
        """The overrides with choices such as `data.split=kfold` written as `data/split=kfold`.

        Hydra would store `data.split=kfold` as a string, which a later `data.split.KEY=` erases.
        """
        spellings = {}
        for folder in self.folders:
            if folder:
                for group in registry.DATA_GROUPS:
                    spellings[_key(folder, group)] = _path(folder, group)
            inner = _key(folder, "batch_sampler.sampler")
            spellings[inner] = f"++{inner}.name"

        inner_keys = tuple(_key(folder, "batch_sampler.sampler.") for folder in self.folders)

        def respelt(override: str) -> str:
            found = re.fullmatch(r"\+*([^=]+)=(?!\s*\{)(.*)", override)
            if found and found[1].startswith(inner_keys):  # the option's config lacks these keys
                return f"++{override.lstrip('+')}"
            if found and found[1] in spellings:
                return f"{spellings[found[1]]}={found[2]}"
            return override

        return [respelt(each) for each in overrides]

    def respell_parsed(self, overrides: list[Override]) -> list[Override]:
        """As `respell`, for the overrides that Hydra 1.4 has parsed ahead in a sweep or a rerun."""
        lines = self.respell([str(each.input_line) for each in overrides])
        return OverridesParser.create().parse_overrides(lines)

    def checked(self, composed: _Composed) -> _Composed:
        """Returns `composed`. Raises if a config overrules a chosen option or an override."""
        if isinstance(composed, DictConfig):
            for folder in self.folders:
                for group in registry.DATA_GROUPS:
                    if fault := _fault_in(composed, folder, group):
                        raise ConfigCompositionException(fault)
                if fault := _hidden_loader_key(composed, folder):
                    raise ConfigCompositionException(fault)
        return composed


def _fault_in(config: DictConfig, folder: str, group: str) -> str | None:
    """Why the group does not hold the option that was chosen for it, or None if it does."""
    path, key, choices = _path(folder, group), _key(folder, group), config.hydra.runtime.choices
    if path not in choices:
        moved = [each for each in choices if re.fullmatch(rf"{re.escape(path)}@.*{group}", each)]
        if not moved:  # the user deleted the group
            return None
        return (
            f"{_path(folder, _NAME)} cannot be moved to another package, as in {moved[0]}.\n"
            f"Write KEY/{_NAME} in the defaults list to have it under KEY."
        )
    node, chosen = OmegaConf.select(config, key, throw_on_resolution_failure=False), choices[path]
    if isinstance(node, str):
        return (
            f"{key}={node} is set as a value, which would hide every choice of {path}.\n"
            f"Remove it, and end the defaults list with: - override /{path}: {node}"
        )
    options = registry.options_of(group)
    if isinstance(node, DictConfig) and chosen in options:
        keys = [str(name) for name in node]
        named = "custom" if {"_target_", "name"} <= set(keys) else node.get("name", chosen)
        if named != chosen and node.get("name") in options:
            how = f"{key}._target_" if "_target_" in keys else f"{key}.name={named}"
            return (
                f"{how} is set as a value, but the chosen option is {path}={chosen}.\n"
                f"Remove it, and end the defaults list with: - override /{path}: {named}"
            )
        read = infer_option(group, key, keys, Faults())
        if not {"name", "_target_"} & set(keys) and options[read] is not options[chosen]:
            return (
                f"Your {path}/{chosen}.yaml replaces datamod's, and its keys would be read as "
                f"{group}={read}.\nAdd name: {chosen} to it, or give the file another name."
            )
    return None


def _hidden_loader_key(config: DictConfig, folder: str) -> str | None:
    """The error for an override `loader.KEY` that the DataModule's own `KEY` hides, or None."""
    lines: Any = OmegaConf.to_container(config.hydra.overrides.task)  # unresolved
    typed = {key.lstrip("+"): value for key, _, value in (line.partition("=") for line in lines)}
    for name in keys_of(LoaderOptions):
        short, long = _key(folder or _NAME, name), _key(folder, f"loader.{name}")
        value = OmegaConf.select(config, short, throw_on_resolution_failure=False)
        if name != "seed" and long in typed and value is not None:
            return (
                f"{long}={typed[long]} has no effect, since {short}={value} is set too.\n"
                f"Set {short} instead, or move it under {_key(folder, 'loader')}."
            )
    return None


class GroupSource(MadeSource):
    """The source `datamod://FOLDER`, with the configs FOLDER/datamod and FOLDER/GROUP/OPTION."""

    @staticmethod
    def scheme() -> str:
        return _NAME

    def make_configs(self) -> dict[str, dict[str, Any]]:
        return {_path(self.path, _NAME): _entry(is_root=not self.path)} | {
            _path(self.path, f"{group}/{name}"): defaults_of(group, name)
            for group in registry.DATA_GROUPS
            for name in registry.options_of(group)
        }


def _entry(is_root: bool) -> dict[str, Any]:
    """The config `datamod`: each group's first option, and the `_target_` of the DataModule."""
    defaults = [{group: next(iter(registry.options_of(group)))} for group in registry.DATA_GROUPS]
    call = {
        "_target_": "datamod.DataModule",
        "_recursive_": False,  # a sampler's _target_ cannot be built before the split is known
        "_convert_": "all",
        "seed": "${oc.select:seed,0}",
    }
    if is_root:  # the root's other keys belong to the app, and must not reach the DataModule
        call = {_NAME: call | {group: f"${{{group}}}" for group in registry.DATA_GROUPS}}
    return {"defaults": ["_self_", *defaults], **call}


def _path(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _key(folder: str, name: str) -> str:
    return _path(folder, name).replace("/", ".")
