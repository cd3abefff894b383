"""Converts the fitted preprocessing in checkpoints of release 0.1 to today's per-field layout."""

from collections.abc import Callable
from functools import partial

from datamod.aliases import State
from datamod.config.fields import as_keys
from datamod.config.schema.files.texts import TextKeys
from datamod.datasets.presets.shards import stored_keys, terse
from datamod.datasets.reader import Fitted

_OF_TEXT = ("vocab_size", "pad_id", "unknown_id", "vocabulary", "fingerprint", "tokenizer")
_OF_CHAT = ("tokenizer", "template", "template_args", "train_on", "max_length")
_OF_TOKENS = ("vocab_size", "pad_id", "unknown_id", "fingerprint", "tokenizer", "end_id")


def _label_field(record: State) -> State:
    """The field `label` in today's form, or nothing if there was no label."""
    fitted = record["fitted"]
    if (column := fitted.get("label")) is None:
        return {}
    keys = {"kind": "label", "columns" if isinstance(column, list) else "column": column}
    several = fitted.get("several_labels")
    if several and several.get("separator"):
        keys["separator"] = several["separator"]
    if (count := record["settings"].get("num_classes")) is not None:
        keys["num_classes"] = count
    return {"label": {"keys": keys, "state": {"classes": record["classes"], "several": several}}}


def _table(record: State) -> Fitted:
    fits = record["fitted"]["columns"]
    keys = {"kind": "features", "columns": [fit["name"] for fit in fits]}
    return {
        "rows": {"styles": record["fitted"]["styles"]},
        "fields": {"features": {"keys": keys, "state": {"columns": fits}}, **_label_field(record)},
    }


def _text(record: State) -> Fitted:
    fitted, settings = record["fitted"], record["settings"]
    if fitted["form"] not in ("words", "pretrained", "ids"):
        return dict(fitted)  # documents and token files have no fields
    keys = TextKeys(
        column=fitted["text"],
        tokenizer=fitted["tokenizer"],
        max_length=fitted["max_length"],
        vocab_size=settings["vocab_size"],
        min_count=settings["min_count"],
        lowercase=fitted["lowercase"],
    )
    state = {key: fitted[key] for key in _OF_TEXT if key in fitted}
    if fitted["tokenizer"] is None:
        del state["tokenizer"]
    tokens = {"keys": as_keys(keys), "state": state}
    return {
        "rows": {"styles": fitted["styles"]},
        "fields": {"tokens": tokens, **_label_field(record)},
    }


def _chat(record: State) -> Fitted:
    old = record["fitted"]
    keys = {key: old[key] for key in _OF_CHAT if old[key] not in (None, "answers")}
    state = {key: old[key] for key in ("vocab_size", "pad_id")}
    if old["tokenizer"]:
        state |= {key: old[key] for key in ("tokenizer", "template")}
        state["templates"] = [old["fingerprint"]]
    return {"rows": {}, "fields": {"chat": {"keys": {"kind": "chat", **keys}, "state": state}}}


def _listed_files(record: State, kind: str = "image", key: str = "size") -> Fitted:
    """Converts a folder of images or clips. `key` names the value fitted for its field `kind`."""
    fitted = record["fitted"]
    state = {key: fitted[key], "channels": fitted["channels"]}
    fields = {kind: {"keys": {"kind": kind}, "state": state}} | _label_field(record)
    return {"rows": {"styles": fitted.get("styles", {})}, "fields": fields}


def _segmentation(record: State) -> Fitted:
    fitted = _listed_files(record)
    fitted["fields"]["image"]["keys"]["stretch"] = True
    fitted["fields"]["mask"] = {"keys": {"kind": "mask"}, "state": record["fitted"]["masks"]}
    return fitted


def _coco(record: State) -> Fitted:
    fitted = _listed_files(record)
    sizing = {"stretch": True} if record["fitted"]["size"] else {"size": "own"}
    fitted["fields"]["image"]["keys"] |= sizing
    return fitted


def _arrays(record: State) -> Fitted:
    fitted = record["fitted"]
    fields = {fitted["input"]: {"keys": {"kind": "array"}, "state": {}}}
    for label in _label_field(record).values():
        label["keys"]["as_written"] = True
        fields[label["keys"].pop("column")] = label
    form = {key: fitted[key] for key in ("dtype", "shape")}
    return {"rows": {"forms": {fitted["input"]: form}}, "fields": fields}


def _huggingface(record: State) -> Fitted:
    """Converts the fields that have a state. The preset finds the other columns anew."""
    old = record["fitted"]
    fields: State = {
        name: {"keys": {"kind": "image"}, "state": {"size": None, "channels": channels}}
        for name, channels in old["channels"].items()
    }
    if "vocab_size" in old:
        state = {key: old[key] for key in ("vocab_size", "pad_id")}
        fields[old["input"]] = {"keys": {"kind": "text"}, "state": state}
    if label := _label_field(record):
        fields[old["label"]] = label["label"]
    return {"rows": {"input": old["input"], "label": old["label"]}, "fields": fields}


def _shards(record: State) -> Fitted:
    """Version 1's `chosen` is a list of the data's form, the input's name, and the fields."""
    fitted = record["fitted"]
    form, input, chosen = fitted["chosen"]
    keys: State
    if form == "table":
        keys = {"kind": "features", "columns": list(chosen)}
        fields = {input: {"keys": keys, "state": {"columns": fitted["columns"]}}}
    elif form == "tokens":
        keys = {"kind": "text", "column": chosen[input][0], "model_inputs": False}
        keys |= {key: fitted[key] for key in ("tokenizer", "max_length")}
        state = {key: fitted[key] for key in _OF_TOKENS if fitted.get(key) is not None}
        fields = {input: {"keys": terse(keys), "state": {"pad_id": None} | state}}
    else:
        fields = {name: _as_stored(name, chosen[name][1], fitted) for name in (input, *chosen)}
    # A resumed run still reads a compressed file as one block, and holds out rows, not blocks.
    order = fitted["order"] | {"whole_up_to": None, "holds_out_blocks": None}
    return {"rows": {"order": order}, "fields": fields | _label_field(record)}


def _as_stored(name: str, kind: str, fitted: Fitted) -> State:
    keys = stored_keys("integer" if kind == "code" else kind, {})
    state = {key: fitted[key] for key in ("size", "channels") if kind == "image"}
    return {"keys": terse(keys), "state": state}


# The records of other datasets have not changed.
MIGRATIONS: dict[str, Callable[[State], Fitted]] = {
    "table": _table,
    "text": _text,
    "chat": _chat,
    "image_folder": _listed_files,
    "audio_folder": partial(_listed_files, kind="audio", key="sample_rate"),
    "segmentation": _segmentation,
    "coco": _coco,
    "arrays": _arrays,
    "huggingface": _huggingface,
    "shards": _shards,
}
