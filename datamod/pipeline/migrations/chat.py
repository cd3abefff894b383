"""What version 1 fitted for dataset=chat."""

from collections.abc import Mapping
from typing import Any

from datamod.datasets.reader import Fitted

_KEYS = ("tokenizer", "template", "template_args", "train_on", "max_length")


def migrated(record: Mapping[str, Any]) -> Fitted:
    old = record["fitted"]
    keys = {key: old[key] for key in _KEYS if old[key] not in (None, "answers")}
    state = {key: old[key] for key in ("vocab_size", "pad_id")}
    if old["tokenizer"]:
        state |= {key: old[key] for key in ("tokenizer", "template")}
        state["templates"] = [old["fingerprint"]]
    return {"rows": {}, "fields": {"chat": {"keys": {"kind": "chat", **keys}, "state": state}}}
