"""Sizing and calling the networks of other libraries."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from datamod.collate import Padded
from datamod.config.info import Info
from datamod.config.targets import locate
from datamod.errors import ConfigError, annotate
from datamod.nested import keys_of, part_of

_FACTS_OF_OUTPUTS = {"num_classes", "out_features", "info"}


def factory_sizes(spec: Mapping[str, Any], info: Info) -> dict[str, int]:
    """What a function such as timm.create_model takes among its `**kwargs`, without naming it."""
    label_shape: Any = info.shapes.get(info.label or "", (None,))
    outputs = info.num_classes or (None if None in label_shape else math.prod(label_shape))
    target = locate("model._target_", spec["_target_"])
    is_function = inspect.isfunction(target) or inspect.ismethod(target)
    if not is_function or outputs is None or info.kind == "windows":
        return {}
    parameters = inspect.signature(target).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any or _FACTS_OF_OUTPUTS & parameters.keys():
        return {}
    library = target.__module__.partition(".")[0]
    sizes = {"num_labels" if library == "transformers" else "num_classes": outputs}
    if library == "timm" and len(shape := info.input_shape or ()) == 3 and shape[0]:
        sizes["in_chans"] = shape[0]
    return {name: size for name, size in sizes.items() if name not in spec}


def field_of(batch: Any, name: str | None) -> Any:
    for key in str(name).split(".") if name else ():
        keys = {str(each): each for each in keys_of(batch) or ()}
        if key not in keys:
            raise ConfigError(
                f"The model needs the field {name}, but the batch has {list(keys)}.\nGive it data "
                "with the fields that it was built for, and keep them in transforms and collates."
            )
        batch = part_of(batch, keys[key])
    return batch


def logits_of(outputs: Any) -> Any:
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    return getattr(outputs, "logits", outputs)


def widened(outputs: torch.Tensor) -> torch.Tensor:
    """16-bit floats as float32, in which losses and metrics are worked out."""
    return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs


def call_network(network: nn.Module, inputs: Any, info: Info) -> Any:
    if getattr(network, "main_input_name", None) == "input_ids":  # a text model of transformers
        ids, mask = inputs[:2] if isinstance(inputs, Padded) else (inputs, None)
        if mask is None and info.pad_id is not None:
            mask = ids != info.pad_id
        return logits_of(network(ids.long(), attention_mask=mask))
    try:
        return logits_of(network(inputs))
    except RuntimeError as error:
        if getattr(inputs, "dtype", None) == torch.uint8:
            annotate(error, "The input is uint8. For floats, add a transform: transform=imagenet.")
        raise
