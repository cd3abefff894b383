"""The data side of PyTorch training, declared in config.

Public names load on first use, so that `import datamod` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datamod import batch_samplers, collate, errors, models, samplers, sources, transforms
    from datamod.config.hydra.compose import compose
    from datamod.engine.loader import DataLoader
    from datamod.integrations.lightning.datamodule import DataModule

__all__ = [
    "DataLoader",
    "DataModule",
    "batch_samplers",
    "collate",
    "compose",
    "errors",
    "models",
    "samplers",
    "sources",
    "transforms",
]

_HOMES = {
    "DataLoader": "datamod.engine.loader",
    "DataModule": "datamod.integrations.lightning.datamodule",
    "compose": "datamod.config.hydra.compose",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"datamod.{name}")
    raise AttributeError(f"module 'datamod' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
