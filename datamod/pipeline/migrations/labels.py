"""The label in a record of version 1."""

from collections.abc import Mapping
from typing import Any


def label_field(record: Mapping[str, Any]) -> dict[str, Any]:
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
