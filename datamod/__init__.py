"""The data side of PyTorch training, declared in config.

Public names load on first use, so that `import datamod` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from datamod.version import __version__ as __version__

if TYPE_CHECKING:
    from datamod import batch_samplers, collate, errors, models, samplers, sources, transforms
    from datamod.config.hydra.compose import compose
    from datamod.config.registry import register
    from datamod.config.schema.base import DatasetOptions, Options
    from datamod.config.schema.samplers import BatchingOptions
    from datamod.config.schema.transform import TransformOptions
    from datamod.datasets.reader import DatasetReader, FieldSpec, ReadContext
    from datamod.engine.hosts.base import Host, PassStart
    from datamod.engine.loader import DataLoader
    from datamod.integrations.lightning.datamodule import DataModule
    from datamod.pipeline.pipeline import DataPipeline
    from datamod.pipeline.rows import SplitRows
    from datamod.serving import load

__all__ = [
    "BatchingOptions",
    "DataLoader",
    "DataModule",
    "DataPipeline",
    "DatasetOptions",
    "DatasetReader",
    "FieldSpec",
    "Host",
    "Options",
    "PassStart",
    "ReadContext",
    "SplitRows",
    "TransformOptions",
    "batch_samplers",
    "collate",
    "compose",
    "errors",
    "load",
    "models",
    "register",
    "samplers",
    "sources",
    "transforms",
]

# The module that defines each public name. The other names in `__all__` are modules themselves.
_HOMES = {
    "BatchingOptions": "datamod.config.schema.samplers",
    "DataLoader": "datamod.engine.loader",
    "DataModule": "datamod.integrations.lightning.datamodule",
    "DataPipeline": "datamod.pipeline.pipeline",
    "DatasetOptions": "datamod.config.schema.base",
    "DatasetReader": "datamod.datasets.reader",
    "FieldSpec": "datamod.datasets.reader",
    "Host": "datamod.engine.hosts.base",
    "Options": "datamod.config.schema.base",
    "PassStart": "datamod.engine.hosts.base",
    "ReadContext": "datamod.datasets.reader",
    "SplitRows": "datamod.pipeline.rows",
    "TransformOptions": "datamod.config.schema.transform",
    "compose": "datamod.config.hydra.compose",
    "load": "datamod.serving",
    "register": "datamod.config.registry",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"datamod.{name}")
    raise AttributeError(f"module 'datamod' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
