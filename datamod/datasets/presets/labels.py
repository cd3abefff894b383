"""Which columns the presets take for the label."""

from datamod.config.fields import Declaration
from datamod.config.schema.base import DatasetOptions
from datamod.config.schema.files.tables import LabelKeys
from datamod.datasets.column_names import Names, choose_label, listed
from datamod.datasets.reader import ReadContext


def proposed_label(names: Names, option: DatasetOptions, unless: str | None = None) -> Declaration:
    """The field `label`, from dataset.label or a usual name other than `unless`; or nothing."""
    wishes = listed(option.label)
    if len(wishes) > 1:
        found = list(dict.fromkeys(names.find("dataset.label", name) for name in wishes))
    else:
        found = listed(choose_label(names, next(iter(wishes), None), ReadContext(), unless))
    if not found:
        return {}
    separator = getattr(option, "label_separator", None)
    keys = LabelKeys(num_classes=option.num_classes, separator=separator)
    if len(found) > 1:
        keys.columns = list(found)
    else:
        keys.column = found[0]
    return {"label": keys}
