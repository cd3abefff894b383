"""Deciding which code `num_workers="auto"` may run in workers.

`worker_safe = True` on a dataset, collate or transform declares that a sample depends only on its
index, the seeded generators and `set_epoch`, and that each process opens its own files. It covers
everything that the object holds. A known class needs no declaration, but each of its parts is
checked in turn.
"""

from array import array
from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import data

from datamod.compat.lightning import only_seeds
from datamod.engine.messages import FetchSpec
from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.held_parts import CONTAINERS, is_constant, parts_of

# Prefixes of the full names of known classes and functions; using names avoids importing the
# libraries. A user's subclass is defined in the user's module, and so matches no prefix.
_OURS = "datamod."
_HUGGING_FACE = "datasets.arrow_dataset.Dataset."
_KNOWN_NAMES = (
    _OURS,
    _HUGGING_FACE,
    "albucore.",
    "albumentations.",
    "PIL.Image.Image.",
    "PIL.Image.open.",
    "pycocotools.coco.COCO.",
    "timm.data.auto_augment.",
    "timm.data.mixup.",
    "timm.data.random_erasing.",
    "timm.data.transforms.",
    "torchvision.datasets.",
    "torchvision.io.image.",
    "torchvision.transforms.",
    "torchvision.tv_tensors.",
)
_KNOWN = (
    *(list, tuple, set, frozenset, dict, OrderedDict, defaultdict, array, bytearray, partial),
    *(np.ndarray, np.memmap, torch.Tensor, torch.Size, nn.Parameter),
    *(data.Subset, data.ConcatDataset, data.StackDataset, data.TensorDataset),
    *(nn.Sequential, nn.ModuleList, nn.Identity, data.default_collate, data.default_convert),
    *(torch.distributions.Beta, torch.distributions.Dirichlet),  # in MixUp and CutMix
    *(object, len, int, float, str),
    *(np.array, np.asarray, torch.tensor, torch.as_tensor, torch.from_numpy),
)
_KNOWN_IDS = frozenset(map(id, _KNOWN))


class Undeclared(NamedTuple):
    """An object that is not known or declared to be safe in workers, and its attribute path."""

    path: str
    part: object

    @property
    def name(self) -> str:
        part = self.part
        return (part if isinstance(part, type | FunctionType | MethodType) else type(part)).__name__

    def __str__(self) -> str:
        return f"{self.path} ({self.name})"


def find_undeclared(spec: FetchSpec, init: object) -> Undeclared | None:
    """The outermost object that is not safe for workers, or None if all are.

    `init`, the worker_init_fn, is checked too, since it affects only batches made in workers.
    """
    roots = {
        "dataset": spec.dataset,
        "collate_fn": spec.collate,
        "batch_transform": spec.transform,
    }
    # A generator that the loader seeds for each batch is safe. Any other is an unknown object.
    generators = HeldGenerators(**roots).by_path.values()
    passed: dict[int, object] = {id(each): each for each in generators}
    if init is not None and not only_seeds(init):
        roots["worker_init_fn"] = init
    queue = deque(roots.items())
    while queue:
        path, value = queue.popleft()
        if is_constant(value) or id(value) in passed:
            continue
        passed[id(value)] = value  # kept, so that its id is not given to another object
        declared = _declaration(value)
        if declared is True:
            continue
        if declared is not None or not _is_known(value):
            return Undeclared(path, value)
        step = "{}[{!r}]" if isinstance(value, CONTAINERS) else "{}.{}"
        is_arrow = _full_name(type(value)) == _HUGGING_FACE  # only its format can hold code
        parts = value.format["format_kwargs"].items() if is_arrow else parts_of(value)
        queue.extend((step.format(path, key), part) for key, part in parts if not is_constant(part))
    return None


def _declaration(value: Any) -> object:
    """The `worker_safe` of `value`, unless it comes from `__getattr__` or from our base classes."""
    if "worker_safe" in getattr(value, "__dict__", ()):
        return value.worker_safe
    for base in type(value).__mro__:
        if "worker_safe" in vars(base):
            return None if _full_name(base).startswith(_OURS) else value.worker_safe
    return None


def _is_known(value: object) -> bool:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return False  # a forked process cannot use its parent's device
    if id(value) in _KNOWN_IDS or id(type(value)) in _KNOWN_IDS or isinstance(value, MethodType):
        return True
    code = value if isinstance(value, type | FunctionType) else type(value)
    return _full_name(code).startswith(_KNOWN_NAMES)


def _full_name(code: type | FunctionType) -> str:
    # functools.wraps gives a user's function the `__module__` of the one that it wraps.
    module = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
    return f"{module}.{code.__qualname__}."
