"""The private parts of Hydra that we use, and what differs between its versions 1.3 and 1.4.

The config layer and the commands call this, so it must not import torch. The one other file that
touches Hydra's private parts is hydra_plugins/datamod_groups.py, which loads without this package.
"""

import argparse
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import _locate, create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import InstantiationException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig

_Built = TypeVar("_Built")


def import_object(path: str) -> Any:
    """The object at a dotted path. `hydra.utils.get_object` would also log each failure."""
    return _locate(path)


def instantiate_partial(spec: Mapping[str, object]) -> Callable[..., object]:
    """A spec's `_target_` with its arguments built and bound, but not yet called.

    Hydra 1.4 warns of every target unless the app has an allowlist, which only the user can write.
    So that warning is hidden for this call alone. Hydra still refuses the targets that it considers
    dangerous, and those that are missing from an app's list.
    """
    warnings.filterwarnings("ignore", r"(?s).* with no\s+_execution_whitelist_", module=__name__)
    try:
        return hydra.utils.instantiate({**spec, "_partial_": True}, _convert_="all")
    except InstantiationException:
        raise
    except Exception as error:  # Hydra 1.4 does not wrap the error of a nested target
        raise InstantiationException(
            "\n".join([repr(error), *getattr(error, "__notes__", [])])
        ) from error


def picklable(built: _Built) -> _Built | functools.partial[object]:
    """`built`, or a plain partial if it is Hydra's partial, which 1.4 cannot send to a worker."""
    if isinstance(built, functools.partial) and type(built).__module__.startswith("hydra."):
        return functools.partial(built.func, *built.args, **built.keywords)
    return built


def run_app(folder: str, name: str, task: Callable[[DictConfig], object]) -> None:
    """Run `task` under `hydra.main`, with the config `name` and the arguments in `sys.argv`."""
    with _unchecked_help():
        # 1.3 warns without version_base, 1.4 warns with it.
        if hydra.__version__.startswith("1.3."):
            hydra.main(folder, name, version_base="1.3")(task)()
        else:
            hydra.main(folder, name)(task)()


def expand_grid(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each job of a grid sweep."""
    (points,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    return points


def new_loader(folder: str) -> ConfigLoaderImpl:
    """A loader of the configs in `folder`, independent of Hydra's global instance."""
    return ConfigLoaderImpl(create_config_search_path(folder))


def group_options(loader: ConfigLoaderImpl, group: str) -> list[str]:
    """The names of a group's options. The loader's own method copies all sources on each call."""
    return list(loader.repository.get_group_options(group))


def add_search_path(loader: ConfigLoaderImpl, provider: str, path: str) -> None:
    """Have the loader also search `path`, after the folders that it has."""
    search_path = loader.get_search_path()
    search_path.prepend(provider, path, anchor=SearchPathQuery(provider="schema"))
    loader.repository.initialize_sources(search_path)


def remove_search_paths(loader: ConfigLoaderImpl, scheme: str) -> None:
    """Have the loader forget its paths that start with `scheme://`."""
    search_path = loader.get_search_path()
    entries = search_path.get_path()
    entries[:] = [each for each in entries if not each.path.startswith(f"{scheme}://")]
    loader.repository.initialize_sources(search_path)


@contextmanager
def searching_last(path: str) -> Iterator[None]:
    """A context in which new loaders, such as that of `hydra.main`, search `path` last."""

    class LastPath(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            search_path.append("schema", path)  # --config-dir goes before this provider

    plugins = Plugins.instance()
    plugins.register(LastPath)
    try:
        yield
    finally:  # Hydra has no call that unregisters a plugin
        plugins.plugin_type_to_subclass_list[SearchPathPlugin].remove(LastPath)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Hydra's flags, and the overrides before, between and after them."""
    with _unchecked_help():
        return get_args_parser().parse_intermixed_args(arguments)


@contextmanager
def _unchecked_help() -> Iterator[None]:
    """From Python 3.14 on, argparse checks help texts, and refuses a help text of Hydra 1.3."""
    if sys.version_info < (3, 14):
        yield
        return
    check = argparse.ArgumentParser._check_help
    argparse.ArgumentParser._check_help = lambda *_: None
    try:
        yield
    finally:
        argparse.ArgumentParser._check_help = check
