"""Checks transformers' TrainingArguments against a pipeline's settings, for `TrainerMixin`."""

import inspect
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from datamod.errors import ConfigError, DataWarning, conflict
from datamod.pipeline.pipeline import DataPipeline

if TYPE_CHECKING:
    from transformers import TrainingArguments

# TRL's data arguments, each with what replaces it in a pipeline.
_OF_TRL = {
    "assistant_only_loss": "dataset.train_on chooses the tokens, by default the answers",
    "completion_only_loss": "dataset.train_on chooses the tokens, by default the answers",
    "chat_template_path": "dataset.template names a template",
    "eos_token": "the end token is that of dataset.tokenizer",
    "dataset_text_field": "the dataset's keys name the columns",
    "dataset_num_proc": "the pipeline tokenises on all CPUs",
    "shuffle_dataset": "the pipeline's sampler shuffles",
    "truncation_mode": "dataset.max_length keeps the start of a row",
    **dict.fromkeys(("packing", "packing_strategy", "eval_packing"), "dataset.pack makes packs"),
    "padding_free": "dataset.pack and batch_sampler=bucket save padding",
    "precompute_ref_log_probs": "the reference model scores each batch as it comes",
    "precompute_ref_batch_size": "the reference model scores each batch as it comes",
}


def positional_names(bases: Sequence[Any]) -> list[str]:
    """Returns the first base's constructor parameters, with the next base's for its `*args`."""
    names: list[str] = []
    for base in bases:
        spec = inspect.getfullargspec(inspect.unwrap(base.__init__))
        names += [name for name in spec.args[1:] if name not in names]
        if spec.varargs is None:
            break
    return names


def check_data_arguments(pipeline: DataPipeline, args: "TrainingArguments", is_trl: bool) -> None:
    """Reports the Trainer's data arguments that are set, but have no effect on a pipeline."""
    instead = {"train_sampling_strategy": "the pipeline's sampler and batch_sampler order the rows"}
    if args.data_seed != pipeline.factory().seed:
        instead["data_seed"] = "the pipeline's seed orders the rows"
    for key, value in vars(pipeline.settings.loader).items():
        if getattr(args, f"dataloader_{key}", value) != value:
            instead[f"dataloader_{key}"] = f"the pipeline has loader.{key}"
    if args.use_cpu:  # Trainer has then turned pin_memory off itself
        instead.pop("dataloader_pin_memory", None)
    faults = [
        f"{name}={getattr(args, name)!r} has no effect with a pipeline.\nRemove it; {what}."
        for name, what in (instead | _OF_TRL if is_trl else instead).items()
        if getattr(args, name, None) != getattr(type(args), name, None)
    ]
    if faults and is_trl:
        raise ConfigError("\n".join(faults))
    for fault in faults:  # a plain Trainer only warns: the pipeline's keys are documented to win
        warnings.warn(fault, DataWarning, stacklevel=4)


def take_batch_sizes(pipeline: DataPipeline, args: "TrainingArguments") -> bool:
    """Copies the pipeline's batch sizes to `args`; returns whether it sets the training batches."""
    settings, size = pipeline.settings, pipeline.batch_size
    is_named = settings.batch_sampler.name != "none" or settings.loader.batch_size is not None
    sizes = {"eval": settings.loader.eval_batch_size}
    if is_named and settings.batch_sampler.name != "token_budget":
        sizes["train"] = size
    for kind, wish in sizes.items():
        name = f"per_device_{kind}_batch_size"
        given, default = getattr(args, name), getattr(type(args), name)
        if wish and given not in (wish, default):
            clash = f"the pipeline's batch size is {wish}, but {name}={given}"
            raise ConfigError(conflict(clash, "Set only one of them"))
        if given == default:
            setattr(args, name, wish or sizes.get("train") or default)
    return is_named
