"""What version 1 fitted for dataset=huggingface."""

from collections.abc import Mapping
from typing import Any

from datamod.datasets.reader import Fitted
from datamod.pipeline.migrations.labels import label_field


def migrated(record: Mapping[str, Any]) -> Fitted:
    """Only what has a state. The preset finds the other columns anew, as version 1 did."""
    old = record["fitted"]
    fields: dict[str, Any] = {
        name: {"keys": {"kind": "image"}, "state": {"size": None, "channels": channels}}
        for name, channels in old["channels"].items()
    }
    if "vocab_size" in old:
        state = {key: old[key] for key in ("vocab_size", "pad_id")}
        fields[old["input"]] = {"keys": {"kind": "text"}, "state": state}
    if label := label_field(record):
        fields[old["label"]] = label["label"]
    return {"rows": {"input": old["input"], "label": old["label"]}, "fields": fields}
