"""The registry's options as configs that Hydra can find, with no YAML file for them."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from datamod.compat.hydra import searching_last
from datamod.config import registry
from datamod.config.parse import defaults_of
from datamod.config.schema.run import RootOptions


class MadeSource(ConfigSource):
    """A source of Hydra configs that are made in memory.

    The configs are untyped, because Hydra stops at the first error in a structured config.
    """

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        # Built now, because a launcher sends this object to processes that may lack some options.
        self._configs = self.make_configs()
        self._groups = {str(up) for each in self._configs for up in PurePosixPath(each).parents}

    @abstractmethod
    def make_configs(self) -> dict[str, dict[str, Any]]:
        """Each config by its path, such as sampler/weighted."""

    def available(self) -> bool:
        return True

    def load_config(self, config_path: str) -> ConfigResult:
        config = OmegaConf.create(self._configs[config_path.removesuffix(".yaml")])
        return ConfigResult(self.provider, self.full_path(), config, {"package": None})

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") in self._configs

    def is_group(self, config_path: str) -> bool:
        return str(PurePosixPath(config_path)) in self._groups

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        groups = self._groups - {"."} if results_filter is not ObjectType.CONFIG else ()
        configs = self._configs if results_filter is not ObjectType.GROUP else ()
        paths = map(PurePosixPath, [*groups, *configs])
        return sorted(each.name for each in paths if each.parent == PurePosixPath(config_path))


class CommandSource(MadeSource):
    """The source for our commands: the defaults that conf/ includes, and the registered options."""

    @staticmethod
    def scheme() -> str:
        return "datamod-options"

    def make_configs(self) -> dict[str, dict[str, Any]]:
        configs = {"datamod_root": dataclasses.asdict(RootOptions())}
        for group in registry.GROUPS:
            for name in registry.options_of(group):
                configs[f"datamod_{group}_{name}"] = defaults = defaults_of(group, name)
                if name not in registry.built_in_options(group):
                    configs[f"{group}/{name}"] = defaults
        return configs


@contextmanager
def offering_options() -> Iterator[None]:
    """A context in which new Hydra config loaders search `CommandSource`. Other apps do not."""
    Plugins.instance().register(CommandSource)
    with searching_last(f"{CommandSource.scheme()}://"):
        yield
