"""What datamod changes in Accelerate, and the private parts that it uses there and in transformers.

Accelerate has no protocol for other loaders: it builds a stock one from their attributes. So three
of its functions are diverted when they meet one of ours, and run as before for any other.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class NotPrepared:
    """A loader's `_is_accelerate_prepared`, which `prepare` reads before it does anything else."""

    def __get__(self, loader: Any, owner: type) -> bool:
        connect()
        return False


def connect() -> None:
    """Divert the functions, once. It does nothing until the program has imported Accelerate."""
    accelerator = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    if accelerator is None or "_datamod" in (accelerator.gather_for_metrics.__kwdefaults__ or ()):
        return
    loaders = sys.modules["accelerate.data_loader"]
    _divert(loaders.prepare_data_loader, "prepare", lambda given: given["dataloader"])
    _divert(loaders.skip_first_batches, "skip", lambda given: given["dataloader"])
    _divert(accelerator.gather_for_metrics, "gather", _loader_of_gathering)


def _loader_of_gathering(given: dict[str, Any]) -> Any:
    """On one process, the loader's `remainder` tells Accelerate all that it needs."""
    accelerator = given["self"]
    return accelerator.gradient_state.active_dataloader if accelerator.num_processes > 1 else None


def _divert(function: Any, method: str, loader_among: Callable[[dict[str, Any]], Any]) -> None:
    """Send its calls to that method of our loader's `Handover`, with the arguments by name.

    The function object itself is changed, since programs import it by name, and may have already.
    """
    original = types.FunctionType(function.__code__, function.__globals__)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    signature = inspect.signature(function)

    def choose(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        if (handover := getattr(loader_among(given.arguments), "_datamod_handover", None)) is None:
            return original(*args, **kwargs)
        return getattr(handover(), method)(types.SimpleNamespace(**given.arguments))

    def relay(*args: Any, _datamod: Any, **kwargs: Any) -> Any:
        return _datamod(*args, **kwargs)

    function.__signature__, function.__kwdefaults__ = signature, {"_datamod": choose}
    function.__code__, function.__defaults__ = relay.__code__, None


@contextmanager
def as_active_loader(loader: Any) -> Iterator[None]:
    """`accumulate` and `gather_for_metrics` ask the active loader whether it is at its end."""
    from accelerate.state import GradientState

    GradientState()._add_dataloader(loader)
    try:
        yield
    finally:
        if GradientState._shared_state:  # a Trainer may have reset it meanwhile
            GradientState()._remove_dataloader(loader)


def device_mesh(accelerator: Any) -> Any:
    """DeepSpeed has one of its own."""
    return accelerator._prepare_device_mesh()


@contextmanager
def trainer_building_with(make_loader: Callable[..., Any], **arguments: Any) -> Iterator[None]:
    """In the block, transformers' Trainer calls that with its own choice of sampler and collate."""
    module: Any = sys.modules["transformers.trainer"]
    stock, module.DataLoader = module.DataLoader, functools.partial(make_loader, **arguments)
    try:
        yield
    finally:
        module.DataLoader = stock


def train_batch_size(trainer: Any) -> int:
    """Unlike the one in its arguments, this follows `auto_find_batch_size`."""
    return int(trainer._train_batch_size)


class ChoosesTrainersPlace:
    """For transformers' Trainer, which otherwise works its place out from its count of steps."""

    _own_place: tuple[int, int] | None = None  # the epoch to go on with, and its batches behind

    def _init_training_state(self, *more: Any, **keys: Any) -> Any:
        counted = super()._init_training_state(*more, **keys)  # type: ignore[misc]
        return self._own_place or counted
