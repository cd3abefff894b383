"""Gives the DataModule a signature from which LightningCLI can build its command-line options."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from torch.utils.data import Dataset

from datamod.config import registry
from datamod.config.schema.base import keys_of
from datamod.config.schema.loader import LoaderOptions

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class OptionName(str):
    """The name of a group's option, such as "weighted"."""


def spelt_out(constructor: Constructor) -> Constructor:
    """Lists the loader's keys in place of `**kwargs`, and types the groups so their keys nest."""
    signature = inspect.signature(constructor)
    named = {
        name: each.replace(annotation=_kind_of(name)) if name in registry.DATA_GROUPS else each
        for name, each in signature.parameters.items()
        if each.kind is not each.VAR_KEYWORD
    }
    loader_keys = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Any)
        for key in keys_of(LoaderOptions)
        if key not in named
    ]
    vars(constructor)["__signature__"] = signature.replace(
        parameters=[*named.values(), *loader_keys]
    )
    return constructor


def _kind_of(group: str) -> object:
    kind = OptionName | dict[str, Any] | None
    return Dataset | kind if group == "dataset" else kind


def _as_mapping(name: object) -> dict[str, str]:
    """Returns a name as a mapping, to which a later `--data.split.test=0.1` can add."""
    if not isinstance(name, str):
        raise ValueError("Expected an option's name")
    return {"name": name}


with suppress(ImportError):  # only LightningCLI needs it
    from jsonargparse.typing import register_type

    register_type(OptionName, serializer=lambda given: given, deserializer=_as_mapping)
