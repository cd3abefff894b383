"""Gives datamod's groups to a Hydra app whose defaults list has `datamod` or `KEY/datamod`.

Hydra imports this module in every app. A SearchPathPlugin cannot tell which app it serves, and
its entry would show in the help, config and errors of all of them. So this waits until Hydra fails
to find a config named datamod, and only then imports the package and tries again.
"""

import functools
from collections.abc import Callable
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.errors import MissingConfigException


def _with_our_groups(compose: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compose)
    def wrapper(loader: Any, config_name: Any, overrides: Any, *args: Any, **kwargs: Any) -> Any:
        if mounts := vars(loader).pop("_datamod_mounts", None):
            mounts.remove()  # the next config need not ask for them
        mounts = None
        while True:
            try:
                given = mounts.respell(overrides) if mounts else overrides
                composed = compose(loader, config_name, given, *args, **kwargs)
                return mounts.checked(composed) if mounts else composed
            except Exception as error:
                folder = _folder_that_asks(error)
                if folder is None or (mounts and folder in mounts.folders):
                    if error.__traceback__ and not mounts:  # as it would be without this frame
                        error.__traceback__ = error.__traceback__.tb_next
                    raise
            from datamod.config.hydra.embed import Mounts

            # Kept after composing, as --help and glob(*) go on to list the groups.
            mounts = loader._datamod_mounts = mounts or Mounts(loader)
            mounts.add(folder)

    vars(wrapper)["serves_datamod"] = True
    return wrapper


def _folder_that_asks(error: Exception) -> str | None:
    missing = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
    folder, _, name = (missing or "").rpartition("/")
    return folder if name in ("datamod", "datamod.yaml") else None


for _name in ("load_configuration", "compute_defaults_list"):
    _method = getattr(ConfigLoaderImpl, _name, None)
    if _method and not hasattr(_method, "serves_datamod"):  # Hydra may run this module again
        setattr(ConfigLoaderImpl, _name, _with_our_groups(_method))
