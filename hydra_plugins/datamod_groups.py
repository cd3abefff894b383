"""Gives datamod's groups to a Hydra app whose defaults list has `datamod` or `KEY/datamod`.

Hydra imports this module in every app. A SearchPathPlugin cannot tell which app it serves, and
its entry would show in the help, config and errors of all of them. So this waits until Hydra fails
to find a config named datamod, and only then imports the package and tries again. Any config that
is composed later may ask, so the patch stays for as long as the process does.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

import hydra
from hydra.errors import MissingConfigException

if TYPE_CHECKING:
    from hydra._internal.config_loader_impl import ConfigLoaderImpl

    from datamod.config.hydra.embed import Mounts

# The loader's methods that all composing goes through, in each version whose internals we know.
_COMPOSING_METHODS = {
    "1.3": ("load_configuration", "compute_defaults_list"),
    "1.4": ("_load_configuration", "_compute_defaults_list"),
}


def _with_our_groups(compose: Callable[..., object]) -> Callable[..., object]:
    """The loader's method `compose`, tried again with the groups in each folder that asks."""

    @functools.wraps(compose)
    def wrapper(loader: "ConfigLoaderImpl", *args: object, **kwargs: object) -> object:
        # The groups stay after composing, as --help and glob(*) go on to list them.
        if any(each.path.startswith("datamod://") for each in loader.get_search_path().get_path()):
            _mounts_of(loader).remove()  # this config need not ask for them
        mounts: Mounts | None = None
        while True:
            try:
                if mounts is None:
                    return compose(loader, *args, **kwargs)
                call = inspect.signature(compose).bind(loader, *args, **kwargs)
                call.arguments["overrides"] = mounts.respell(call.arguments["overrides"])
                if parsed := call.arguments.get("parsed_overrides"):
                    call.arguments["parsed_overrides"] = mounts.respell_parsed(parsed)
                return mounts.checked(compose(*call.args, **call.kwargs))
            except Exception as error:
                folder = _folder_that_asks(error)
                if folder is None or (mounts and folder in mounts.folders):
                    if error.__traceback__ and not mounts:  # as it would be without this frame
                        error.__traceback__ = error.__traceback__.tb_next
                    raise
            mounts = mounts or _mounts_of(loader)
            mounts.add(folder)

    wrapper.serves_datamod = True  # type: ignore[attr-defined]
    return wrapper


def _mounts_of(loader: "ConfigLoaderImpl") -> "Mounts":
    from datamod.config.hydra.embed import Mounts

    return Mounts(loader)


def _folder_that_asks(error: Exception) -> str | None:
    """The folder in which Hydra found no config named datamod, or None for any other error."""
    missing = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
    folder, _, name = (missing or "").rpartition("/")
    return folder if name in ("datamod", "datamod.yaml") else None


def _patch_the_loader(names: tuple[str, ...]) -> None:
    from hydra._internal.config_loader_impl import ConfigLoaderImpl

    for name in names:
        method = getattr(ConfigLoaderImpl, name)
        if not hasattr(method, "serves_datamod"):  # Hydra may run this module again
            setattr(ConfigLoaderImpl, name, _with_our_groups(method))


# The apps of any other Hydra are left alone.
if _names := _COMPOSING_METHODS.get(".".join(hydra.__version__.split(".")[:2])):
    _patch_the_loader(_names)
