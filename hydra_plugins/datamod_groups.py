"""Gives datamod's groups to a Hydra app whose defaults list has `datamod` or `KEY/datamod`.

Hydra imports this module in every app. A SearchPathPlugin cannot tell which app it serves, and
its entry would show in the help, config and errors of all of them. So this waits until Hydra fails
to find a config named datamod, and only then imports the package and tries again. Any config that
is composed later may ask, so the patch stays for as long as the process does.
"""

import functools
from collections.abc import Callable
from typing import Any

import hydra
from hydra.errors import MissingConfigException


def _with_our_groups(compose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compose)
    def wrapper(loader: Any, config_name: Any, overrides: Any, *args: Any, **kwargs: Any) -> Any:
        # The groups stay after composing, as --help and glob(*) go on to list them.
        if any(each.path.startswith("datamod://") for each in loader.get_search_path().get_path()):
            _mounts_of(loader).remove()  # this config need not ask for them
        mounts = None
        while True:
            try:
                if mounts is None:
                    return compose(loader, config_name, overrides, *args, **kwargs)
                respelt = mounts.respell(overrides)
                return mounts.checked(compose(loader, config_name, respelt, *args, **kwargs))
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


def _mounts_of(loader: Any) -> Any:
    from datamod.config.hydra.embed import Mounts

    return Mounts(loader)


def _folder_that_asks(error: Exception) -> str | None:
    missing = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
    folder, _, name = (missing or "").rpartition("/")
    return folder if name in ("datamod", "datamod.yaml") else None


def _patch_the_loader() -> None:
    from hydra._internal.config_loader_impl import ConfigLoaderImpl

    for name in ("load_configuration", "compute_defaults_list"):
        method = getattr(ConfigLoaderImpl, name)
        if not hasattr(method, "serves_datamod"):  # Hydra may run this module again
            setattr(ConfigLoaderImpl, name, _with_our_groups(method))


# The apps of another Hydra, whose internals we do not know, are left alone.
if hydra.__version__.startswith("1.3."):
    _patch_the_loader()
