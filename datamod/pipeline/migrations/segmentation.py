"""What version 1 fitted to images with masks."""

from collections.abc import Mapping
from typing import Any

from datamod.datasets.reader import Fitted
from datamod.pipeline.migrations import image_folder


def migrated(record: Mapping[str, Any]) -> Fitted:
    fitted = image_folder.migrated(record)
    fitted["fields"]["mask"] = {"keys": {"kind": "mask"}, "state": record["fitted"]["masks"]}
    return fitted
