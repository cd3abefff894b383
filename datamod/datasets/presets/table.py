"""dataset=table: the label's column, and all others as features."""

from contextlib import suppress
from dataclasses import replace

from datamod.aliases import State
from datamod.config.fields import Declaration, declared_fields, label_columns
from datamod.config.schema.files.tables import FeaturesKeys, TableOptions, is_frame
from datamod.datasets.cache import Entry
from datamod.datasets.column_names import listed
from datamod.datasets.composed import ComposedReader
from datamod.datasets.presets.labels import proposed_label
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows.table import FrameRows, TableRows
from datamod.datasets.tables.io.page import UNNAMED
from datamod.datasets.tables.io.sheet import DECLARING, Sheet
from datamod.datasets.tables.io.stray_words import StrayWords
from datamod.datasets.tables.select import ID_NAME, is_id, is_index
from datamod.errors import ConfigError, suggest


class TablePreset(ComposedReader):
    option: TableOptions
    rows: TableRows | FrameRows
    settled = ("columns", "drop", *DECLARING)

    def __init__(self, option: TableOptions, context: ReadContext) -> None:
        try:
            super().__init__(option, context)
        except StrayWords as error:
            raise self._with_those_of_the_label(error) from None
        if option.fields is not None and context.fitted is None:
            self._refuse_unread_columns()

    def _refuse_unread_columns(self) -> None:
        """Refuses a key such as dataset.categorical that names a column which nothing reads."""
        read = [column for field in self.opened.values() for column in field.columns]
        found = set(
            map(self.rows.names.get, (*read, *self.context.reserved, *self.context.consulted))
        )
        for key in DECLARING:
            for name in listed(getattr(self.option, key)):
                if self.rows.names.get(name) not in found:
                    raise ConfigError(
                        f"dataset.{key} has no effect on {name}, which no field or setting reads."
                        "\nRemove it there, or add it to a field."
                    )

    def open_rows(self, saved: State | None) -> TableRows | FrameRows:
        declared = declared_fields(self.option.fields)
        # A column named split does not assign rows to train, val and test if it is a label.
        context = replace(self.context, reserved=(*self.context.reserved, *label_columns(declared)))
        has_chat = any(keys.kind == "chat" for keys in declared.values())
        kind = FrameRows if is_frame(self.option.path) else TableRows
        return kind(self.option, context, saved, keeps_json=has_chat)

    def propose(self) -> Declaration:
        option, names = self.option, self.rows.names
        label = proposed_label(names, option)
        if not label and option.label is None:
            raise ConfigError(
                f"dataset.label is not set, and {self.rows.source} has no column label, target, "
                f"class or y.\nSet it to the column to predict. {suggest('', names.names)}"
            )
        left_out: set[str | int | None] = {
            names.find("dataset.drop", name) for name in listed(option.drop)
        }
        left_out.update(label_columns(label))
        if option.columns is None:
            left_out |= {self.rows.part_column, *map(names.get, self.context.reserved)}
            left_out |= self._ids([name for name in names.names if name not in left_out])
        given = names.names if option.columns is None else listed(option.columns)
        found = dict.fromkeys(names.find("dataset.columns", name) for name in given)
        if not (columns := [name for name in found if name not in left_out]):
            raise ConfigError(
                f"dataset.path={self.rows.source} has no column left to learn from, of "
                f"{names.names[:10]}.\nCheck dataset.columns, dataset.drop and dataset.delimiter."
            )
        keys = FeaturesKeys(columns=list(columns))
        for key in DECLARING:
            declared = map(names.get, listed(getattr(option, key)))
            setattr(keys, key, [name for name in declared if name in columns] or None)
        return {"features": keys, **label}

    def _ids(self, columns: list[str]) -> set[str]:
        """Those of the columns that only identify the rows, and so are no features."""

        def look(sheet: Sheet) -> Entry:
            ids = []
            for name in named:
                with suppress(StrayWords):  # they are reported with those of the other columns
                    if is_index(name, sheet.values(name)):
                        sheet.notes.append(
                            f"The column {name} numbers the rows, and is not a feature."
                        )
                        ids.append(name)
                    elif name not in sheet.declared and is_id(name, sheet.values(name)):
                        sheet.notes.append(
                            f"The column {name} is an id, and a feature only in dataset.columns."
                        )
                        ids.append(name)
            return Entry({}, {"ids": ids})

        named = [name for name in columns if name.startswith(UNNAMED) or ID_NAME.search(name)]
        return set(self.rows.from_sheet(["ids", named], look).meta["ids"] if named else ())

    def _with_those_of_the_label(self, error: StrayWords) -> StrayWords:
        """Adds the label's stray words (text among numbers) to the error, so one fix covers all."""
        strays = {stray.column: stray for stray in error.strays}
        for name in filter(None, map(self.rows.names.get, label_columns(self.declared))):
            try:
                self.rows.sheet.values(name)
            except StrayWords as further:
                strays = {name: further.strays[0]} | strays
        return self.rows.sheet.stray_words(list(strays.values()))
