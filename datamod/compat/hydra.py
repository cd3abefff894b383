"""The private parts of Hydra 1.3 that we use. It must not import torch.

hydra_plugins/datamod_groups.py is the one other place, as it may not import this package.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import _locate, create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin


def import_object(path: str) -> Any:
    """As `hydra.utils.get_object`, which would also log each failure."""
    return _locate(path)


def expand_grid(overrides: list[Override]) -> list[list[str]]:
    (points,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    return points


def new_loader(folder: str) -> ConfigLoader:
    """One that is not Hydra's global instance."""
    return ConfigLoaderImpl(create_config_search_path(folder))


def group_options(loader: Any, group: str) -> list[str]:
    # The loader's own method copies all of its sources on every call.
    return list(loader.repository.get_group_options(group))


def add_search_path(loader: Any, provider: str, path: str) -> None:
    """It is searched after the folders that the loader has."""
    search_path = loader.get_search_path()
    search_path.prepend(provider, path, anchor=SearchPathQuery(provider="schema"))
    loader.repository.initialize_sources(search_path)


def remove_search_paths(loader: Any, scheme: str) -> None:
    search_path = loader.get_search_path()
    entries = search_path.get_path()
    entries[:] = [each for each in entries if not each.path.startswith(f"{scheme}://")]
    loader.repository.initialize_sources(search_path)


@contextmanager
def searching_last(path: str) -> Iterator[None]:
    """Loaders that are made within it, as by `hydra.main`, also look in `path`."""

    class LastPath(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            search_path.append("schema", path)  # --config-dir goes before this provider

    plugins = Plugins.instance()
    plugins.register(LastPath)
    try:
        yield
    finally:  # Hydra has no call that takes a plugin back
        plugins.plugin_type_to_subclass_list[SearchPathPlugin].remove(LastPath)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Hydra's flags, and the overrides before, between and after them."""
    with unchecked_help():
        return get_args_parser().parse_intermixed_args(arguments)


@contextmanager
def unchecked_help() -> Iterator[None]:
    """From Python 3.14 on, argparse checks help texts, and refuses one of Hydra's."""
    if sys.version_info < (3, 14):
        yield
        return
    check = argparse.ArgumentParser._check_help
    argparse.ArgumentParser._check_help = lambda *_: None
    try:
        yield
    finally:
        argparse.ArgumentParser._check_help = check
