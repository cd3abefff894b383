"""Telling the files that hold a table's rows from those that were replaced or never committed."""

import json
import os
import re
from functools import cache
from pathlib import Path

from datamod.datasets.tables.io.lakes import delta
from datamod.errors import ConfigError

# Tables whose records of their files we cannot read, by what lies in their top folder.
_UNREADABLE = {
    "metadata/*.metadata.json*": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "snapshot/snapshot-[0-9]*": "a Paimon table",
    "_spark_metadata": "the output of a Spark stream",
}
_JOB_NAME = re.compile(
    r"_(SUCCESS|(common_)?metadata|(started|committed)_\w+|(task_)?tmp\..*|temporary.*|SCRATCH.*"
    r"|impala_insert_staging)"
)
_HIVE_TRANSACTION = re.compile(r"(base|(delete_)?delta_\d{7,})_\d{7,}(_\w+)?")
_DATABRICKS_JOB = re.compile(r"-tid-(\d+)-")
_EXPORT = "Read it with the tool that wrote it, and save the rows as Parquet in a new folder."


def is_private(name: str, file: Path) -> bool:
    """Whether `name`, the file's own or one of its folders', marks it as no part of the table.

    For Parquet any leading _ does, as in pyarrow. Other files are often named after ids.
    """
    if _JOB_NAME.fullmatch(name):
        return True
    return file.suffix == ".parquet" and name.startswith("_") and "=" not in name


def live_files(files: list[Path], root: Path) -> list[Path]:
    """Of files that were found in `root` or below it."""
    top = _highest_folder(Path(os.path.abspath(root)))

    @cache
    def delta_files(folder: Path) -> set[Path] | None:
        """Those of the Delta table that the folder is part of, if there is one."""
        if (folder / delta.LOG).is_dir():
            return delta.current_files(folder)
        _refuse_unreadable(folder)
        return None if folder in (top, folder.parent) else delta_files(folder.parent)

    removed_from = cache(_removed_by_databricks)

    def is_live(file: Path) -> bool:
        current = delta_files(file.parent)
        if current is not None and file.suffix == ".parquet":
            return file in current
        if job := _DATABRICKS_JOB.search(file.name):
            return _is_committed(file.parent, job[1]) and file.name not in removed_from(file.parent)
        return True

    return [file for file in files if is_live(Path(os.path.abspath(file)))]


def _highest_folder(folder: Path) -> Path:
    """A table's records lie above its partitions, and above Iceberg's folder `data`."""
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
    return folder


def _refuse_unreadable(folder: Path) -> None:
    kinds = [kind for mark, kind in _UNREADABLE.items() if any(folder.glob(mark))]
    if _HIVE_TRANSACTION.fullmatch(folder.name):
        kinds.append("part of a transactional Hive table")
    if kinds:
        raise ConfigError(
            f"{folder} is {kinds[0]}, whose files may hold deleted or unfinished rows.\n{_EXPORT}"
        )


def _is_committed(folder: Path, job: str) -> bool:
    return (folder / f"_committed_{job}").exists() or not (folder / f"_started_{job}").exists()


def _removed_by_databricks(folder: Path) -> set[str]:
    removed = set()
    for record in folder.glob("_committed_*"):
        try:
            removed.update(json.loads(record.read_bytes())["removed"])
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise ConfigError(
                f"{record} should list the files that a job removed, but is damaged.\n{_EXPORT}"
            ) from None
    return removed
