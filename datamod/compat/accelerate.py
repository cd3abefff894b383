"""What datamod changes in Accelerate, and the private parts that it uses there and in transformers.

Accelerate has no protocol for other loaders: it builds a stock one from their attributes. So three
of its functions are patched to call our code for a datamod loader, and run as before for any other.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class NotPrepared:
    """A descriptor for `_is_accelerate_prepared`, so that `prepare` first triggers `connect`."""

    def __get__(self, loader: object, owner: type) -> bool:
        connect()
        return False


def connect() -> None:
    """Patch the three functions, once. Does nothing until the program has imported Accelerate."""
    accelerator = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    if accelerator is None or "_datamod" in (accelerator.gather_for_metrics.__kwdefaults__ or ()):
        return
    loaders = sys.modules["accelerate.data_loader"]
    _divert(loaders.prepare_data_loader, "prepare", lambda given: given["dataloader"])
    _divert(loaders.skip_first_batches, "skip", lambda given: given["dataloader"])
    _divert(accelerator.gather_for_metrics, "gather", _loader_of_gathering)


def _loader_of_gathering(given: dict[str, Any]) -> object:
    """Return the active loader, or None on one process, where Accelerate's own way is right."""
    accelerator = given["self"]
    return accelerator.gradient_state.active_dataloader if accelerator.num_processes > 1 else None


def _divert(function: Any, method: str, loader_among: Callable[[dict[str, Any]], object]) -> None:
    """For a datamod loader, redirect calls of `function` to `method` of the loader's `Handover`.

    The arguments are passed by name. The function object is changed in place, because programs may
    already have imported it by name.
    """
    original = types.FunctionType(function.__code__, function.__globals__)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    signature = inspect.signature(function)

    def choose(*args: object, **kwargs: object) -> object:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        if (handover := getattr(loader_among(given.arguments), "_datamod_handover", None)) is None:
            return original(*args, **kwargs)
        return getattr(handover(), method)(types.SimpleNamespace(**given.arguments))

    def relay(*args: object, _datamod: Callable[..., object], **kwargs: object) -> object:
        return _datamod(*args, **kwargs)

    function.__signature__, function.__kwdefaults__ = signature, {"_datamod": choose}
    function.__code__, function.__defaults__ = relay.__code__, None


@contextmanager
def as_active_loader(loader: object) -> Iterator[None]:
    """Make `loader` the active loader for `accumulate` and `gather_for_metrics` in the block."""
    from accelerate.state import GradientState

    GradientState()._add_dataloader(loader)
    try:
        yield
    finally:
        if GradientState._shared_state:  # a Trainer may have reset that state meanwhile
            GradientState()._remove_dataloader(loader)


def device_mesh(accelerator: Any) -> Any:
    """Return the accelerator's device mesh, or DeepSpeed's mesh under DeepSpeed."""
    return accelerator._prepare_device_mesh()


@contextmanager
def trainer_building_with(
    make_loader: Callable[..., object], **arguments: object
) -> Iterator[None]:
    """Make transformers' Trainer build its loaders with `make_loader`, inside the block."""
    module: Any = sys.modules["transformers.trainer"]
    stock, module.DataLoader = module.DataLoader, functools.partial(make_loader, **arguments)
    try:
        yield
    finally:
        module.DataLoader = stock


def train_batch_size(trainer: Any) -> int:
    """Return the Trainer's current batch size, which `auto_find_batch_size` may have lowered."""
    return int(trainer._train_batch_size)


class ChoosesTrainersPlace:
    """A mixin that tells transformers' Trainer where to resume, in place of its own count."""

    _own_place: tuple[int, int] | None = None  # the epoch to resume, and its batches already done

    def _init_training_state(self, *more: object, **keys: object) -> object:
        counted = super()._init_training_state(*more, **keys)  # type: ignore[misc]
        return self._own_place or counted
