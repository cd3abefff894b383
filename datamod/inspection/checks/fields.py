"""Reports the samples' fields as a `dataset.fields` override that can be pasted and edited."""

import re
import shlex
from collections.abc import Mapping

from datamod.config.fields import as_keys
from datamod.datasets.tables.io.overrides import hydra_value
from datamod.inspection.findings import Facts
from datamod.inspection.inspected import Inspected


def describe_fields(inspected: Inspected) -> Facts | None:
    """Returns the `declared` fields and their `override`; None without dataset.fields support."""
    if not (declared := inspected.data.declared):
        return None
    keys = {name: as_keys(options) for name, options in declared.items()}
    short = {name: own if len(own) > 1 else own["kind"] for name, own in keys.items()}
    return {"declared": short, "override": shlex.quote(f"dataset.fields={_written(short)}")}


def _written(value: object) -> str:
    if isinstance(value, Mapping):
        # Hydra takes no quotes around a key, but backslashes in it.
        names = (re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", str(name)) for name in value)
        return "{" + ",".join(map("{}:{}".format, names, map(_written, value.values()))) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return "null" if value is None else hydra_value(value)
