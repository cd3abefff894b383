"""The base of the presets that have a file for each row: images, clips, masks and COCO."""

import os
from typing import ClassVar

from datamod.aliases import State
from datamod.config.fields import Declaration, as_keys, declared_fields
from datamod.config.schema.base import FieldOptions
from datamod.config.schema.files.tables import LabelKeys
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.composed import ComposedReader
from datamod.datasets.images.folders import list_folder
from datamod.datasets.images.formats import IMAGES, suffix
from datamod.datasets.images.held_out import with_declared_parts
from datamod.datasets.images.listing import FileListing
from datamod.datasets.images.manifest import list_manifest
from datamod.datasets.presets.labels import proposed_label
from datamod.datasets.reader import Fitted
from datamod.datasets.rows.folder import FolderRows
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables import is_table
from datamod.datasets.tables.io.page import UNNAMED
from datamod.errors import ConfigError, abbreviate
from datamod.sources import PackedList

_OF_THE_FILES = ("column", "start", "end", "duration")  # keys that are proposed anew for each run


class ListedPreset(ComposedReader):
    """Lists a folder or a manifest. A subclass proposes the field that decodes each file."""

    rows: FolderRows
    medium = IMAGES
    voc_task: ClassVar[str] = "Main"  # the folder in ImageSets that lists Pascal VOC's splits

    def open_rows(self, saved: State | None) -> FolderRows:
        listing = self.list_rows()
        if not self.context.predicts:
            listing = with_declared_parts(listing, self.voc_task)
        return FolderRows(listing, saved)

    def list_rows(self) -> FileListing:
        option, medium = self.option, self.medium
        path = os.path.abspath(stored_path(option.path))
        if os.path.isdir(path):
            return self.list_folder(path)
        if is_table(path):
            return self.list_manifest(path)
        is_one_file = suffix(path) in medium.suffixes and os.path.isfile(path)
        if is_one_file and self.context.fitted is not None:
            root, name = os.path.split(path)
            return FileListing(root, PackedList([name]))
        fault = "is neither a folder nor a table" if os.path.exists(path) else "does not exist"
        raise ConfigError(
            f"dataset.path={option.path} {fault}.\nPoint it at an unpacked folder of "
            f"{medium.plural}, or at a manifest such as a .csv file."
        )

    def list_folder(self, root: str) -> FileListing:
        return list_folder(root, self.option, self.context, self.medium)

    def list_manifest(self, path: str) -> FileListing:
        fields = declared_fields(self.option.fields).items()
        named = (keys.wanted(name)[0] for name, keys in fields if keys.kind == self.medium.key)
        return list_manifest(path, self.option, self.context, self.medium, next(named, None))

    def propose_input(self) -> FieldOptions:
        raise NotImplementedError

    def propose(self) -> Declaration:
        return {self.medium.key: self.propose_input()} | self._propose_label()

    def revise(self, trained: Declaration) -> Declaration:
        """Finds the columns anew, because the new data may be a folder or a different manifest."""
        fields = {name: as_keys(keys) for name, keys in trained.items()}
        if (name := self.medium.key) in fields:
            kept = {key: value for key, value in fields[name].items() if key not in _OF_THE_FILES}
            fields[name] = kept | as_keys(self.propose_input())
        if self.rows.listing.classes is not None and "label" in fields:
            fields["label"]["column"] = "label"
        return declared_fields(fields)

    def _propose_label(self) -> Declaration:
        option, rows, listing = self.option, self.rows, self.rows.listing
        if listing.sheet is None:
            keys = LabelKeys("label", num_classes=option.num_classes)
            return {"label": keys} if listing.classes else {}
        label = proposed_label(rows.names, option, unless=listing.path_column)
        if label or option.label is not None:
            return label
        inputs = self.propose_input().wanted(self.medium.key)
        reserved = map(rows.names.get, [*self.context.reserved, *inputs])
        taken = {rows.part_column, *rows.partition_names, *rows.own_names, *reserved}
        if others := [n for n in rows.names.names if n not in taken and not n.startswith(UNNAMED)]:
            raise ConfigError(
                f"No column of dataset.path={option.path} is named like a label.\nSet "
                f"dataset.label=none, or name one with dataset.label, out of: {abbreviate(others)}."
            )
        self.own_notes.append("There is no label column.")
        return {}

    def column_use(self, fitted: Fitted) -> ColumnUse:
        """Does not report `path` and `folder` as left out, since the user's files lack them."""
        use = super().column_use(fitted)
        ours = {"path", "folder"} & {*self.rows.own_names}
        return use._replace(left_out=[name for name in use.left_out if name not in ours])
