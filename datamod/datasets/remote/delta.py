"""Finds a Delta Lake table's current files by replaying its log, so deleted rows are not read."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from datamod.datasets.remote.trees import FileTree
from datamod.errors import ConfigError, StorageError

LOG = "_delta_log"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint\.parquet")
# Features that a table may allow. Those that change its rows are refused where they are used.
_KNOWN_FEATURES = {
    "columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck",
}  # fmt: skip
_DAMAGE = (OSError, LookupError, TypeError, AttributeError, RecursionError, pa.ArrowException)

Action = dict[str, Any]  # a line of the log, or the details under its one key, such as "add"


def current_files(tree: FileTree, table: PurePath) -> set[PurePath]:
    """The files of a table's latest version. Refuses features that change their rows."""
    try:
        added: dict[str, Action] = {}
        for actions in _versions(tree, table / LOG):
            for action in actions:
                _require_support(action)
            for gone in _details(actions, "remove"):
                added.pop(unquote(gone["path"]), None)
            added |= {unquote(new["path"]): new for new in _details(actions, "add")}
        for name, details in added.items():
            _require_plain_file(tree, table, name, details)
        return {table / name for name in added}
    except StorageError:
        raise
    except (json.JSONDecodeError, UnicodeError, *_DAMAGE) as error:
        cause = f"its log is damaged ({error!r})"
    except ValueError as error:
        cause = str(error)
    raise ConfigError(
        f"{tree.address(table)} is a Delta table that cannot be read here: {cause}.\nRead it with "
        "Spark or the deltalake package, and save the rows as Parquet in a new folder."
    )


def _versions(tree: FileTree, log: PurePath) -> Iterator[list[Action]]:
    """The latest checkpoint, if there is one, and each commit after it."""
    from pyarrow import parquet

    files = [log / name for name in tree.names(log)]
    commits, checkpoints = (
        {int(match[1]): file for file in files if (match := form.fullmatch(file.name))}
        for form in (_COMMIT, _CHECKPOINT)
    )
    first = 0
    if checkpoints:
        first = max(checkpoints) + 1
        content = pa.BufferReader(tree.read(checkpoints[first - 1]))
        yield parquet.ParquetFile(content).read().to_pylist()
    numbered = (int(file.name[:20]) for file in files if re.match(r"\d{20}\.", file.name))
    for version in range(first, max(numbered, default=0) + 1):
        if version not in commits:
            raise ValueError(f"its log lacks version {version}")
        lines = tree.read(commits[version]).splitlines()
        yield [json.loads(line) for line in lines if line.strip()]


def _details(actions: list[Action], kind: str) -> list[Action]:
    return [action[kind] for action in actions if action.get(kind)]


def _require_support(action: Action) -> None:
    protocol = action.get("protocol") or {}
    if unknown := set(protocol.get("readerFeatures") or ()) - _KNOWN_FEATURES:
        raise ValueError(f"it uses {', '.join(sorted(unknown))}")
    settings = dict((action.get("metaData") or {}).get("configuration") or {})
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise ValueError("its files know the columns by other names")
    if action.get("sidecar"):
        raise ValueError("its checkpoint is in several files")


def _require_plain_file(tree: FileTree, table: PurePath, name: str, details: Action) -> None:
    if details.get("deletionVector"):
        raise ValueError(f"a deletion vector removes some rows of {name}")
    path = PurePath(name)
    if path.anchor or ".." in path.parts or path.name not in tree.names(table / path.parent):
        raise ValueError(f"its file {name} is not in the folder")
    in_path = {unquote(folder.partition("=")[0]) for folder in path.parent.parts}
    if lost := set(dict(details.get("partitionValues") or {})) - in_path:
        raise ValueError(f"only its log has the values of {', '.join(sorted(lost))}")
