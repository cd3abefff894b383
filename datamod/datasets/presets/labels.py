"""Which columns the presets take for the label."""

from collections.abc import Iterable
from typing import Any

from datamod.config.fields import Declaration
from datamod.config.schema.files.tables import LabelKeys
from datamod.datasets.column_names import Names, choose_label, listed
from datamod.datasets.reader import ReadContext


def proposed_label(
    names: Names, option: Any, unless: Any = None, also: Iterable[str] = ()
) -> Declaration:
    """The field `label` from dataset.label or a usual name, or nothing. See `choose_label`."""
    wishes = listed(option.label)
    if len(wishes) > 1:
        found = list(dict.fromkeys(names.find("dataset.label", name) for name in wishes))
    else:
        found = listed(choose_label(names, next(iter(wishes), None), ReadContext(), unless, also))
    if not found:
        return {}
    separator = getattr(option, "label_separator", None)
    keys = LabelKeys(num_classes=option.num_classes, separator=separator)
    if len(found) > 1:
        keys.columns = list(found)
    else:
        keys.column = found[0]
    return {"label": keys}
