"""Finds the local files of a table, without those that a job left unfinished or a log deleted."""

import glob
import re
from itertools import takewhile
from pathlib import Path
from unicodedata import normalize

from datamod.config.schema.base import Location
from datamod.datasets.remote.lakes import live_files
from datamod.datasets.remote.listing import natural
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
BINARY_SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES, *BINARY_SUFFIXES, *WORKBOOK_SUFFIXES)
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_JOB_NAME = re.compile(
    r"_(SUCCESS|(common_)?metadata|(started|committed)_\w+|(task_)?tmp\..*|temporary.*|SCRATCH.*"
    r"|impala_insert_staging)"
)


def suffix(path: Location | None) -> str:
    """The extension that tells the format: .csv for a.CSV.gz."""
    path = Path(str(path).lower())
    return Path(path.stem).suffix if path.suffix in _PACKED else path.suffix


def is_table(path: Location | None) -> bool:
    return suffix(path) in SUFFIXES


def is_workbook(path: Location | None) -> bool:
    return suffix(path) in WORKBOOK_SUFFIXES


def table_files(path: Location | None) -> list[Path]:
    """One file, the files that a glob matches, or the tables in a folder and below it."""
    given = stored_path(path)
    found, left_out = _search(given)
    if found:
        return found
    if left_out:
        raise ConfigError(
            f"dataset.path={path} has only files that are private, unfinished or deleted, such as "
            f"{left_out[0]}.\nIf you want their rows, name those files or their folder."
        )
    if given.is_dir():
        raise ConfigError(
            f"dataset.path={path} is a folder with no table in it.\n"
            f"Name a file, or a folder of {', '.join(SUFFIXES)} files."
        )
    raise ConfigError(
        f"dataset.path={path} matches no file.\nRelative paths start at {Path.cwd()}."
    )


def left_out_tables(path: Location | None) -> list[Path]:
    """The files that `table_files` passes over as private, unfinished or deleted."""
    return list(filter(is_table, _search(stored_path(path))[1]))


def left_out_notes(path: Location | None) -> list[str]:
    left_out = left_out_tables(path)
    kinds = {
        "files that are private (marked by a leading _), unfinished or deleted": [
            file for file in left_out if not is_workbook(file)
        ],
        "workbooks that lie beside other tables": list(filter(is_workbook, left_out)),
    }
    return [
        f"Left out {what}: {len(files):,}, such as {files[0]}."
        for what, files in kinds.items()
        if files
    ]


def search_root(path: Location | None) -> Path:
    """The folder that a search starts from: of a glob, the one before its first wildcard."""
    given = stored_path(path)
    if given.is_dir():
        return given
    if given.is_file():
        return given.parent
    return Path(*takewhile(lambda part: glob.escape(part) == part, given.parent.parts))


def _search(given: Path) -> tuple[list[Path], list[Path]]:
    """The files that hold rows, and the matching files that are left out."""
    if given.is_file():
        return [given], []
    root = search_root(given)
    if given.is_dir():
        matches = [
            f for f in given.rglob("*") if is_table(f) and not is_hidden(f.relative_to(root))
        ]
        named: tuple[str, ...] = ()
    else:
        patterns = {str(given), normalize("NFC", str(given)), normalize("NFD", str(given))}
        names = {name for pattern in patterns for name in glob.glob(pattern, recursive=True)}
        matches = [file for file in map(Path, names) if file.is_relative_to(root)]
        named = given.parts[len(root.parts) :]
    matches = [file for file in matches if file.is_file() and not file.name.startswith("~$")]

    def in_private_folder(file: Path) -> bool:
        folders = file.relative_to(root).parent.parts
        return any(is_private(folder, file) and folder not in named for folder in folders)

    found = [file for file in matches if not in_private_folder(file)]
    if given.is_dir():  # beside other tables, a workbook or a .json file counts as metadata
        found = [file for file in found if not is_workbook(file)] or found
        found = [file for file in found if suffix(file) != ".json"] or found
    found = live_files([file for file in found if not is_private(file.name, file)] or found, root)
    left_out = set(matches).difference(found)
    if given.is_dir() and any(suffix(file) != ".json" for file in found):
        left_out = {file for file in left_out if suffix(file) != ".json"}
    return sorted(found, key=natural), sorted(left_out, key=natural)


def is_private(name: str, file: Path) -> bool:
    """Whether `name`, of the file or of a folder above it, marks it as no part of the table.

    For Parquet any leading _ does, as in pyarrow. Not so for other formats, whose files are often
    named after ids.
    """
    if _JOB_NAME.fullmatch(name):
        return True
    return file.suffix == ".parquet" and name.startswith("_") and "=" not in name


def is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX", "_delta_log")) for part in path.parts)
