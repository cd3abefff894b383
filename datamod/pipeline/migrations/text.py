"""What version 1 fitted to dataset=text."""

from collections.abc import Mapping
from typing import Any

from datamod.config.fields import as_keys
from datamod.config.schema.texts import TextKeys
from datamod.datasets.reader import Fitted
from datamod.pipeline.migrations.labels import label_field

_STATE = ("vocab_size", "pad_id", "unknown_id", "vocabulary", "fingerprint", "tokenizer")


def migrated(record: Mapping[str, Any]) -> Fitted:
    fitted, settings = record["fitted"], record["settings"]
    if fitted["form"] not in (
        "words",
        "pretrained",
        "ids",
    ):  # documents and token files keep theirs
        return dict(fitted)
    keys = TextKeys(
        column=fitted["text"],
        tokenizer=fitted["tokenizer"],
        max_length=fitted["max_length"],
        vocab_size=settings["vocab_size"],
        min_count=settings["min_count"],
        lowercase=fitted["lowercase"],
    )
    state = {key: fitted[key] for key in _STATE if key in fitted}
    if fitted["tokenizer"] is None:
        del state["tokenizer"]
    tokens = {"keys": as_keys(keys), "state": state}
    return {
        "rows": {"styles": fitted["styles"]},
        "fields": {"tokens": tokens, **label_field(record)},
    }
