"""dataset=shards, as version 1 stored it: `chosen` is a form, the input's name, and the fields."""

from collections.abc import Mapping
from typing import Any

from datamod.datasets.presets.shards import stored_keys, terse
from datamod.datasets.reader import Fitted
from datamod.pipeline.migrations.labels import label_field

_OF_TOKENS = ("vocab_size", "pad_id", "unknown_id", "fingerprint", "tokenizer", "end_id")


def migrated(record: Mapping[str, Any]) -> Fitted:
    fitted = record["fitted"]
    form, input, chosen = fitted["chosen"]
    keys: dict[str, Any]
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
    return {"rows": {"order": fitted["order"]}, "fields": fields | label_field(record)}


def _as_stored(name: str, kind: str, fitted: Fitted) -> dict[str, Any]:
    keys = stored_keys("integer" if kind == "code" else kind, {})
    state = {key: fitted[key] for key in ("size", "channels") if kind == "image"}
    return {"keys": terse(keys), "state": state}
