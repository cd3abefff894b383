"""What version 1 fitted to dataset=table."""

from collections.abc import Mapping
from typing import Any

from datamod.datasets.reader import Fitted
from datamod.pipeline.migrations.labels import label_field


def migrated(record: Mapping[str, Any]) -> Fitted:
    fits = record["fitted"]["columns"]
    keys = {"kind": "features", "columns": [fit["name"] for fit in fits]}
    return {
        "rows": {"styles": record["fitted"]["styles"]},
        "fields": {"features": {"keys": keys, "state": {"columns": fits}}, **label_field(record)},
    }
