"""Sizes and calls a user's network, such as one of timm or transformers, for the task modules."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from datamod.aliases import Batch, Config
from datamod.collate import Packed, Padded
from datamod.config.info import Info, Shape
from datamod.config.targets import locate
from datamod.errors import ConfigError, annotate
from datamod.nested import keys_of, part_of

MAX_GENERATED_TOKENS = 256  # unless the model's generation_config has a limit
# Arguments that give a model its output size.
_FACTS_OF_OUTPUTS = {"num_classes", "out_features", "info"}
_ONE_INPUT = ("segmentation", "detection", "windows")  # never called as network(**batch)


class Arguments(dict[str, Batch]):
    """A batch's fields, to be passed to a network as keyword arguments."""


def factory_sizes(spec: Config, info: Info) -> dict[str, int]:
    """Returns the size arguments, such as num_classes, to pass in a model factory's `**kwargs`.

    This serves functions such as timm.create_model, whose signature does not name those arguments.
    """
    label_shape = info.shapes.get(info.label or "", (None,))
    outputs = info.num_classes or element_count(label_shape)
    if info.label == "labels" and info.kind == "text" and not info.classes and label_shape:
        outputs = len(info.targets or ()) or None  # the labels' length is not the number of outputs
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


def element_count(shape: Shape | None) -> int | None:
    """Returns how many values a shape holds, or None if it is unknown or an axis varies."""
    return None if shape is None or None in shape else math.prod(size or 0 for size in shape)


def has_tags(info: Info) -> bool:
    """Returns whether the label has a class for each token."""
    target = (info.fields or {}).get(info.label or "")
    return bool(info.classes) and target is not None and target.kind == "token_labels"


def has_target_text(info: Info) -> bool:
    """Returns whether the label is a separate text, such as a translation."""
    target = (info.fields or {}).get("labels")
    return target is not None and (target.role, target.kind) == ("target", "tokens")


def field_of(batch: Batch, name: str | None) -> Batch:
    """Returns the batch's field with this dotted name, or the whole batch for None."""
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
    """Returns the `logits` key or attribute of a model's outputs, or else the outputs."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    return getattr(outputs, "logits", outputs)


def widened(outputs: torch.Tensor) -> torch.Tensor:
    """Converts 16-bit floats to float32, in which losses and metrics are computed."""
    return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs


def takes_batch(network: nn.Module, info: Info, *names: str) -> bool:
    """Returns whether the network is called as `network(**batch)`.

    Its `forward` must name the input field and `names`. Unless it is a transformers model, it must
    also name `labels`.
    """
    parameters = _parameters(network)
    is_library = hasattr(network, "main_input_name")
    wanted = {info.input, *names, *([] if is_library else ["labels"])}
    return info.kind not in _ONE_INPUT and wanted <= parameters.keys()


def ignored_inputs(network: nn.Module, info: Info, inputs: list[str]) -> list[str]:
    """Returns the names among the declared `inputs` that the network would not use."""
    if not takes_batch(network, info):
        return inputs[1:]
    return [name for name in inputs if name not in _parameters(network)]


def model_arguments(network: nn.Module, batch: Mapping[str, Batch], info: Info) -> Arguments:
    """Returns the network's keyword arguments for a batch, as plain tensors.

    Extra fields, such as kept columns, are left out unless `forward` names them. An attention mask
    is added where one is needed.
    """
    parameters, fields = _parameters(network), info.fields or {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    arguments = Arguments()
    for name, value in batch.items():
        is_extra = name in fields and fields[name].kind in ("number", "raw", "label")
        is_extra |= name == "token_type_ids"  # tokenizers may add it for any model
        if name in parameters or (takes_any and not is_extra):
            if isinstance(value, Packed):
                raise ConfigError(
                    f"{type(network).__name__} cannot be given the batches of collate=pack.\n"
                    "Remove collate, or use model=causal_lm."
                )
            value = value.values if isinstance(value, Padded) else value
            is_narrow = getattr(value, "dtype", None) == torch.int32 and name in info.shapes
            arguments[name] = value.long() if is_narrow else value
    lacks_mask = "attention_mask" in parameters and "attention_mask" not in batch
    if lacks_mask and info.input == "input_ids" and "cu_seq_lens_q" not in batch:
        # A causal model needs no mask for right padding, and its padding id may be a real token.
        has_own = getattr(batch["input_ids"], "mask", None) is not None
        if has_own or not is_causal(network):
            arguments["attention_mask"] = real_tokens(batch, info)
    if "input_ids" in arguments and "position_ids" not in arguments:
        _require_positions(network, arguments["input_ids"])
    return arguments


def _require_positions(network: nn.Module, ids: torch.Tensor) -> None:
    """Refuses rows longer than a BERT-like model's position table.

    RoBERTa's positions begin after its padding id.
    """
    embeddings = getattr(getattr(network, "base_model", None), "embeddings", None)
    if isinstance(table := getattr(embeddings, "position_embeddings", None), nn.Embedding):
        limit = table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
        if ids.shape[-1] > limit:
            raise ConfigError(
                f"A row has {ids.shape[-1]:,} tokens, but {type(network).__name__} takes at most "
                f"{limit:,}.\nCut the texts with max_length={limit}, on their field or the dataset."
            )


def _parameters(network: Any) -> Mapping[str, inspect.Parameter]:
    base = network.get_base_model() if hasattr(network, "peft_config") else network
    return inspect.signature(base.forward).parameters


def real_tokens(batch: Batch, info: Info) -> torch.Tensor:
    """Returns a mask of the input's tokens that are not padding."""
    ids = field_of(batch, info.input)
    if isinstance(batch, Mapping) and "attention_mask" in batch:
        mask = batch["attention_mask"]
        return mask.values if isinstance(mask, Padded) else mask
    values, mask = ids[:2] if isinstance(ids, Padded) else (ids, None)
    if mask is not None:
        return mask
    return torch.ones_like(values) if info.pad_id is None else values != info.pad_id


def is_causal(network: Any) -> bool:
    """Returns whether the network predicts each token from those before it."""
    generates = hasattr(network, "can_generate") and network.can_generate()
    return generates and not network.config.is_encoder_decoder


def call_network(network: nn.Module, inputs: Batch, info: Info) -> torch.Tensor:
    """Calls the network on `Arguments` or on a single input, and returns its logits."""
    if isinstance(inputs, Arguments):
        return logits_of(network(**inputs))
    if getattr(network, "main_input_name", None) == "input_ids":  # a text model of transformers
        ids, mask = inputs[:2] if isinstance(inputs, Padded) else (inputs, None)
        if mask is None and info.pad_id is not None:
            mask = ids != info.pad_id
        _require_positions(network, ids)
        return logits_of(network(ids.long(), attention_mask=mask))
    try:
        return logits_of(network(inputs))
    except RuntimeError as error:
        if getattr(inputs, "dtype", None) == torch.uint8:
            annotate(error, "The input is uint8. For floats, add a transform: transform=imagenet.")
        raise
