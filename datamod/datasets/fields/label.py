"""The field `label`: a class, several classes, or one or more quantities for each row."""

from collections.abc import Mapping, Sequence

import numpy as np

from datamod.aliases import Cell, State
from datamod.config.schema.files.tables import LabelKeys
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.fields.base import FieldContext, ParsedField
from datamod.datasets.fields.label_survey import survey
from datamod.datasets.file_labels import Labels, MultiLabelInfo
from datamod.datasets.reader import FieldSpec
from datamod.datasets.samples import SampleColumn
from datamod.datasets.tables.io.sheet import Sheet
from datamod.datasets.tables.labels import labels_in, state_of
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices

_OWN_KEYS = {"label": "column", "label_separator": "separator", "num_classes": "num_classes"}


class LabelField(ParsedField[LabelKeys]):
    """Reads all labels at once, because splits and samplers need them.

    Its state has the `classes`, or None for quantities, and under `several` any `MultiLabelInfo`.
    """

    guesses_classes = True

    def __init__(self, options: LabelKeys, context: FieldContext) -> None:
        self._styles: State = {}  # the label's number formats, for rows that are not in memory
        super().__init__(options, context)
        self.columns = self.targets = list(dict.fromkeys(self.columns))
        self._known = context.saved
        with self.context.own_keys(_OWN_KEYS):
            if not self.rows.is_held:
                self._known, self._styles = survey(self.rows, self.columns, options, self._known)
            self.labels = self._read()
        self._is_first = not any(isinstance(each, LabelField) for each in context.earlier.values())
        if self._is_first and context.saved is None:  # a mixture gives the classes of all parts
            self.labels = self._among(context.run.classes)

    @property
    def identity(self) -> object:
        keys = self.options
        return [1, keys.num_classes, keys.separator, keys.as_written, self._known, self._styles]

    def parse(self, cells: Sheet) -> Entry:
        cells.use_styles(self._styles)
        labels = labels_in(cells, self.columns, self.options, self._known, self.rows.is_held)
        return Entry({"values": labels.values, "missing": labels.missing}, state_of(labels))

    def _read(self) -> Labels:
        def join(draft: Draft) -> dict[str, object]:
            for block in self.rows.parsed(self):
                draft.append("values", block.parsed.arrays["values"])
                draft.append("missing", block.start + block.parsed.arrays["missing"])
            return block.parsed.meta

        if self.rows.is_held:
            (block,) = self.rows.parsed(self)
            entry, values = block.parsed, np.array(block.parsed.arrays["values"])
        else:
            entry = self.rows.remember("labels", {"of": [self.columns, self.identity]}, join)
            values = entry.arrays["values"]
        several = MultiLabelInfo(**entry.meta["several"]) if entry.meta["several"] else None
        missing = np.array(entry.arrays["missing"])
        if not self.rows.is_held and entry.meta["classes"] is None and values.ndim == 1:
            missing = _with_hidden_parts(values, missing, self.rows.parts or {})
        return Labels(values, entry.meta["classes"], missing, several)

    def _among(self, names: list[Cell] | None) -> Labels:
        """Its labels, numbered among these classes or tags."""
        own = self.labels.names
        is_settled = not (names and own) or names == own or len(self.columns) > 1
        return self.labels if is_settled else self.labels.renumbered(names or [])

    def observe(self, train: Indices) -> Labels:
        return self.labels

    def fit(self, observed: Sequence[Labels]) -> State:
        """The classes of all parts. A mixture unifies the first label's classes itself."""
        states = list(map(state_of, observed))
        if self._is_first or all(state == states[0] for state in states):
            return states[0]
        forms = {(bool(each.names), each.is_multilabel) for each in observed}
        if len(forms) > 1 or len(self.columns) > 1 or not self.labels.names:
            clash = f"the parts differ in what the label {self.name} is"
            raise ConfigError(conflict(clash, f"Set {self.context.key('num_classes')} for all"))
        names = {str(name): name for each in observed for name in each.names or ()}
        ordered = sorted(names.values(), key=lambda name: (isinstance(name, str), name))
        return state_of(self._among(ordered))

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        return {self.name: parsed.arrays["values"]}

    def values(self, state: State) -> Mapping[str, SampleColumn]:
        labels = self.labels if self._is_first else self._among(_names_in(state))
        return {self.name: labels.values}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        codes = (len(state["classes"]),) if state["classes"] else ()
        return {self.name: FieldSpec("target", "label", codes=codes)}


def _with_hidden_parts(values: np.ndarray, missing: Indices, parts: Parts) -> Indices:
    """`missing`, plus the rows of val or test if all their targets are the placeholder -1."""
    for part in ("val", "test"):
        if part not in parts or "train" not in parts:
            continue
        rows = np.setdiff1d(parts[part], missing, assume_unique=True)
        if (
            len(rows)
            and (values[rows] == -1).all()
            and -1 not in values[np.asarray(parts["train"])]
        ):
            missing = np.union1d(missing, rows)
    return missing


def _names_in(state: State) -> list[Cell] | None:
    return state["several"]["names"] if state["several"] else state["classes"]
