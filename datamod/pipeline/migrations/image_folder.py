"""What version 1 fitted to a folder of images."""

from collections.abc import Mapping
from typing import Any

from datamod.datasets.reader import Fitted
from datamod.pipeline.migrations.labels import label_field


def migrated(record: Mapping[str, Any], kind: str = "image", key: str = "size") -> Fitted:
    """The file's field is of that `kind`, and has fitted that `key` and its channels."""
    fitted = record["fitted"]
    state = {key: fitted[key], "channels": fitted["channels"]}
    fields = {kind: {"keys": {"kind": kind}, "state": state}} | label_field(record)
    return {"rows": {"styles": fitted.get("styles", {})}, "fields": fields}
