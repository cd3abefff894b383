"""Filters out the files of a data lake table that were replaced or never committed.

Every search of a folder or a glob for rows passes through here, on a disk or at a URL.
"""

import fnmatch
import json
import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path, PurePath

from datamod.datasets.remote import delta
from datamod.datasets.remote.trees import FileTree, LocalTree
from datamod.errors import ConfigError, StorageError

# Table formats whose logs we cannot read, by a glob for the marker in their folders.
_UNREADABLE = {
    "metadata/*.metadata.json*": "an Iceberg table",
    ".hoodie*": "a Hudi table",
    "snapshot/snapshot-[0-9]*": "a Paimon table",
    "_spark_metadata": "the output of a Spark stream",
}
_HIVE_TRANSACTION = re.compile(r"(base|(delete_)?delta_\d{7,})_\d{7,}(_\w+)?")
_DATABRICKS_JOB = re.compile(r"-tid-(\d+)-")
_EXPORT = "Read it with the tool that wrote it, and save the rows as Parquet in a new folder."


def live_files(files: list[Path], root: Path) -> list[Path]:
    """The local `files`, found in `root` or below it, that hold current rows."""
    is_live = live_check(LocalTree(), Path(os.path.abspath(root)))
    return [file for file in files if is_live(Path(os.path.abspath(file)))]


def live_check(tree: FileTree, root: PurePath) -> Callable[[PurePath], bool]:
    """A function that says whether a file in `root` or below it holds current rows."""
    top = _highest_folder(root)

    @cache
    def delta_files(folder: PurePath) -> set[PurePath] | None:
        """The current files of the Delta table that contains the folder; None if there is none."""
        if delta.LOG in tree.names(folder):
            return delta.current_files(tree, folder)
        _refuse_unreadable(tree, folder)
        return None if folder in (top, folder.parent) else delta_files(folder.parent)

    removed_from = cache(partial(_removed_by_databricks, tree))

    def is_live(file: PurePath) -> bool:
        current = delta_files(file.parent)
        if current is not None and (file.suffix == ".parquet" or delta.LOG in file.parts):
            return file in current
        if job := _DATABRICKS_JOB.search(file.name):
            marks = tree.names(file.parent)
            is_committed = f"_committed_{job[1]}" in marks or f"_started_{job[1]}" not in marks
            return is_committed and file.name not in removed_from(file.parent)
        return True

    return is_live


def _highest_folder(folder: PurePath) -> PurePath:
    """The highest folder that may hold the log: above partitions, and Iceberg's `data`."""
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
    return folder


def _refuse_unreadable(tree: FileTree, folder: PurePath) -> None:
    def has(mark: str) -> bool:
        inner, _, pattern = mark.rpartition("/")
        if inner and inner not in tree.names(folder):
            return False
        return bool(fnmatch.filter(tree.names(folder / inner), pattern))

    kinds = [kind for mark, kind in _UNREADABLE.items() if has(mark)]
    if _HIVE_TRANSACTION.fullmatch(folder.name):
        kinds.append("part of a transactional Hive table")
    if kinds:
        raise ConfigError(
            f"{tree.address(folder)} is {kinds[0]}, whose files may hold deleted or unfinished "
            f"rows.\n{_EXPORT}"
        )


def _removed_by_databricks(tree: FileTree, folder: PurePath) -> set[str]:
    removed = set()
    for name in fnmatch.filter(tree.names(folder), "_committed_*"):
        try:
            removed.update(json.loads(tree.read(folder / name))["removed"])
        except StorageError:
            raise
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise ConfigError(
                f"{tree.address(folder / name)} should list the files that a job removed, but is "
                f"damaged.\n{_EXPORT}"
            ) from None
    return removed
