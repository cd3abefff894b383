"""What version 1 fitted to dataset=arrays."""

from collections.abc import Mapping
from typing import Any

from datamod.datasets.reader import Fitted
from datamod.pipeline.migrations.labels import label_field


def migrated(record: Mapping[str, Any]) -> Fitted:
    fitted = record["fitted"]
    fields = {fitted["input"]: {"keys": {"kind": "array"}, "state": {}}}
    for label in label_field(record).values():
        label["keys"]["as_written"] = True
        fields[label["keys"].pop("column")] = label
    form = {key: fitted[key] for key in ("dtype", "shape")}
    return {"rows": {"forms": {fitted["input"]: form}}, "fields": fields}
