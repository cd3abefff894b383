"""Error messages, with suggested fixes, for unknown options, unknown keys and wrong values."""

import difflib
import json
from collections.abc import Iterable

from datamod.config import registry
from datamod.config.schema.base import keys_of
from datamod.config.schema.run import RootOptions, TrainerOptions
from datamod.config.urls import shown
from datamod.config.value_types import Annotation, expected
from datamod.errors import suggest

# Keys that users know from other libraries, each with a hint at datamod's equivalent.
_ELSEWHERE = {
    **dict.fromkeys(("epochs", "n_epochs", "num_epochs"), "Did you mean trainer.max_epochs?"),
    **dict.fromkeys(
        ("loader.val_split", "loader.validation_split", "loader.val_size", "loader.test_size"),
        'Use the split group, as in split.val=0.1, or in Python split={"val": 0.1, "test": 0.1}.',
    ),
    **dict.fromkeys(("patience", "trainer.patience"), "Did you mean early_stopping?"),
    "weight_decay": "Did you mean optimizer.weight_decay?",
    "loader.dataset": "Use the dataset group.",
    "loader.sampler": "Use the sampler group, as in sampler=weighted.",
    "loader.batch_sampler": "Use the batch_sampler group, as in batch_sampler=fixed.",
    "loader.collate_fn": "Use the collate group, as in collate=pad.",
    "loader.generator": "The root key seed decides the order.",
    "loader.training": "Each split's loader sets it.",
    "loader._target_": "The loader is always datamod's. Give only its keys, such as batch_size.",
    "split._target_": "Give your own rows with split=given.",
    "transform._target_": "Put it under transform.train, transform.eval or both.",
}
# The dataset option to suggest, by suffix, when a user writes dataset=FILE.
_READERS = {
    "table": (".csv", ".tsv", ".parquet", ".arrow", ".jsonl"),
    "text": (".txt",),
    "arrays": (".npy", ".npz", ".safetensors", ".pt"),
}


def unknown_option(key: str, name: object, options: Iterable[str]) -> str:
    """The message for an unknown option `name` of the group at `key`, which has `options`."""
    way_out = suggest(name, options, f"{key}=")
    for reader, suffixes in _READERS.items():
        if key == "dataset" and str(name).lower().endswith(suffixes):
            keys = json.dumps({"name": reader, "path": shown(str(name))}, ensure_ascii=False)
            way_out = f"For a file, use dataset={reader} with dataset.path, or in Python {keys}."
    return f"{key}={shown(name)} is not an option.\n{way_out}"


def wrong_value(key: str, value: object, kind: Annotation) -> str:
    return f"Wrong value: {key}={shown(value)}.\nSet it to {expected(kind)}."


def where_it_belongs(key: str, name: str, field: str, known: list[str]) -> str:
    """What was probably meant by `field`, which the option `key=name` does not have.

    Args:
        key: The option's place in the config; empty for the root.
        name: The option.
        field: The unknown key.
        known: The option's keys.
    """
    group, prefix = key.rpartition(".")[2], f"{key}." if key else ""
    if prefix + field in _ELSEWHERE:
        return _ELSEWHERE[prefix + field]
    siblings = registry.options_of(group) if group in registry.GROUPS else {}
    if owners := [f"{key}={other}" for other, kind in siblings.items() if field in keys_of(kind)]:
        return f"{key}={name} does not have it. Use {' or '.join(owners)}."
    if not key:
        known = [*known, *registry.GROUPS]
    is_in_field = key.startswith("dataset.fields.")  # no other group is suggested for these
    if not is_in_field and not difflib.get_close_matches(field, known, cutoff=0.75):
        for other in reversed(registry.DATA_GROUPS):
            if any(field in keys_of(kind) for kind in registry.options_of(other).values()):
                return f"Did you mean {other}.{field}?"
        if field in keys_of(TrainerOptions):
            return f"Did you mean trainer.{field}?"
        if field in keys_of(RootOptions):
            return f"Did you mean {field}?"
        # DataModule treats unknown keywords as loader keys, so this may be a misspelt group.
        if key == "loader" and difflib.get_close_matches(field, registry.DATA_GROUPS, cutoff=0.75):
            return suggest(field, registry.DATA_GROUPS, "the group ")
    return suggest(field, known, prefix) if known else f"{key}={name} has no keys."
