"""Parses and checks `dataset.fields`, where users declare each field of a sample and its kind."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Any

from datamod.config.parse import fill, given_keys
from datamod.config.schema.base import ComposedOptions, FieldName, FieldOptions, Options
from datamod.config.schema.files import arrays, audio, chat, images, scenes, tables, texts
from datamod.errors import Faults, conflict, show, suggest

Declaration = dict[str, FieldOptions]  # by the fields' names

# The options class of each kind of field.
KINDS: dict[str, type[FieldOptions]] = {
    "image": images.ImageKeys,
    "mask": scenes.MaskKeys,
    "audio": audio.AudioKeys,
    "text": texts.TextKeys,
    "chat": chat.ChatKeys,
    "label": tables.LabelKeys,
    "features": tables.FeaturesKeys,
    "number": tables.NumberKeys,
    "array": arrays.ArrayKeys,
    "raw": tables.RawKeys,
}
# Each kind's class, in `datamod.datasets.fields`.
_CLASSES = {
    "image": "image:ImageField",
    "mask": "mask:MaskField",
    "audio": "audio:AudioField",
    "text": "text:TextField",
    "chat": "chat.field:ChatField",
    "label": "label:LabelField",
    "features": "features:FeaturesField",
    "number": "number:NumberField",
    "array": "array:ArrayField",
    "raw": "raw:RawField",
}


def field_class(options: FieldOptions) -> Any:
    """The `Field` class for these options, imported lazily so that config checks stay fast."""
    if getattr(options, "processor", None) is not None:
        return resolve_name("datamod.datasets.fields.chat.images.field:ImageChatField")
    has_tags = getattr(options, "tags", None) is not None
    name = "tokens.tags:TaggedField" if has_tags else _CLASSES[options.kind]
    return resolve_name(f"datamod.datasets.fields.{name}")


def declared_fields(given: Mapping[str, object] | None) -> Declaration:
    """Each field's options. An entry is a kind, or a mapping of `kind` and that kind's keys."""
    faults, declared = Faults(), {}
    for name, entry in (given or {}).items():
        key = f"dataset.fields.{name}"
        keys = dict(entry) if isinstance(entry, Mapping) else {"kind": entry}
        kind = keys.pop("kind", None)
        if (name, kind) == ("labels", "text"):
            keys.setdefault("target", True)
        if not isinstance(kind, str) or kind not in KINDS:
            faults.append(f"{key} has the kind {show(kind)}.\n{suggest(kind, KINDS)}")
        else:
            declared[str(name)] = options = fill(KINDS[kind], key, keys, faults, kind)
            faults.extend(options.faults(key))
    faults.raise_if_any()
    return declared


def label_columns(declared: Declaration) -> list[FieldName]:
    """The columns that the label fields read, as the user has named them."""
    labels = (keys.wanted(name) for name, keys in declared.items() if keys.kind == "label")
    return [column for columns in labels for column in columns]


def as_keys(options: FieldOptions) -> dict[str, Any]:
    """What a user would write for this field, as JSON values."""
    unset = asdict(type(options)())
    keys = {key: value for key, value in asdict(options).items() if value != unset[key]}
    return {"kind": options.kind} | json.loads(json.dumps(keys, default=os.fspath))


def field_faults(option: Options) -> Faults:
    """What is wrong with dataset.fields, or with the dataset's keys beside it."""
    faults = Faults()
    if not isinstance(option, ComposedOptions) or option.fields is None:
        return faults
    with faults.collect():
        declared = declared_fields(option.fields)
        if all(each.is_target for each in declared.values()):
            faults.append("dataset.fields has no input.\nAdd one, such as {photo:image}.")
        for name, each in declared.items():
            faults.extend(_idle_keys(name, as_keys(each)))
    for name in (name for name in option.fields if "." in str(name)):
        faults.append(f"dataset.fields has {name}, with a dot.\nRename it, and set its column.")
    unset = given_keys(type(option)())
    for key in ("label", "num_classes", *option.proposing):
        if (value := getattr(option, key)) != unset[key]:
            clash = f"dataset.{key}={show(value)} has no effect beside dataset.fields"
            faults.append(conflict(clash, f"Remove dataset.{key}, and give that in a field"))
    return faults


def _idle_keys(name: str, keys: Mapping[str, object]) -> Iterator[str]:
    """Error messages for keys that have no effect. Fields from a checkpoint skip this check."""
    key = f"dataset.fields.{name}"
    if keys.get("stretch") and keys.get("size") == "own":
        yield f"{key}.stretch has no effect with size=own.\nRemove one of them."
    if "model_inputs" in keys and name != "input_ids":
        yield f"{key}.model_inputs has no effect, as the field is not named input_ids.\nRemove it."
