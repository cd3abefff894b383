"""Finds the train, val and test files that a dataset declares, by folder names or in lists."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from datamod.datasets.column_names import PART_NAMES, part_named, rows_by_part, split_part
from datamod.datasets.images.listing import FileListing
from datamod.datasets.images.names import FileNames
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, abbreviate

_TRAINVAL = "trainval"  # counts as train, except for the files that a val list names
_ITEMS = "(?:list|files?|images?|clips|set|split|ids|names)"
_LIST = re.compile(
    rf"(?:{_ITEMS}[-_]?)?({'|'.join([_TRAINVAL, *PART_NAMES])})(?:[-_]?{_ITEMS})*"
    r"[-_]?(\d{0,4})\.(?:txt|lst|list|csv)",
    re.IGNORECASE | re.ASCII,
)
_WITH_EXTENSION = re.compile(r'(?:^|[,;\t"]) *([^,;\t"]+?)(\.[A-Za-z]\w{1,3})(?![^\s,;"])')
_LIST_FOLDERS = ("ImageSets", "meta", "splits", "split", "lists", "list", "annotations")
# If the dataset's folder has such a name, its split lists may be in the parent folder.
_INNER_FOLDERS = ("images", "image", "img", "imgs", "jpegimages", "audio", "clips", "wav", "wavs")


def folder_parts(names: Iterable[str]) -> dict[str, str]:
    """The split of each folder that names one: test, split=test, or test_set beside train_set."""
    tagged = {name: split_part(re.sub(r"(?<=[a-zA-Z])(?=\d+$)", "_", name)) for name in names}
    beside_train = {rest for part, rest in tagged.values() if part == "train"}
    paired = beside_train & {rest for part, rest in tagged.values() if part in ("val", "test")}
    parts = {
        name: part_named(name) or (part if rest in paired else "")
        for name, (part, rest) in tagged.items()
    }
    return {name: part for name, part in parts.items() if part}


def are_corrected(part_folders: Iterable[str]) -> bool:
    """Whether release 0.1 failed to recognise some of these folders as splits."""
    return any(name.lower() not in PART_NAMES for name in part_folders)


def ready_parts(part_names: list[str], counts: list[int] | None = None) -> Parts | None:
    """The rows of each split. A missing train split is omitted, so the others can be evaluated."""
    parts = rows_by_part(part_names, counts or [1] * len(part_names))
    if parts and "train" not in part_names:
        del parts["train"]
    return parts


def with_declared_parts(listing: FileListing, voc_task: str) -> FileListing:
    """Adds the parts that inner folders or lists declare. `voc_task` is a folder of ImageSets."""
    if listing.parts is None and (parts := _by_inner_folders(listing)):
        listing = replace(listing, parts=parts, corrected=True)
    known = {part for part, rows in (listing.parts or {}).items() if len(rows)}
    if listing.parts is not None and "train" not in known:
        return listing
    names: FileNames | None = None
    for folder in _list_folders(listing, voc_task):
        lists = {
            file: part
            for file, part in _lists_in(folder, listing).items()
            if PART_NAMES.get(part, "train") not in known
        }
        if lists:
            names = names or FileNames(_training_names(listing))
            named = {file: _files_in(file, names) for file in lists}
            if any(named.values()):
                return _with_lists(listing, lists, named)
    return listing


def _by_inner_folders(listing: FileListing) -> Parts | None:
    """The splits from folders such as cat/train and cat/test, if every file lies in one."""
    folders = list(map(posixpath.dirname, listing.names))
    ways = {folder: folder.split("/") for folder in set(folders)}
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*ways.values()))))
    part_of = folder_parts({name for way in ways.values() for name in way[shared:]})
    declared = {
        folder: next((part_of[name] for name in way[shared:] if name in part_of), "")
        for folder, way in ways.items()
    }
    found = set(declared.values())
    if "" in found or not found > {"train"}:
        return None
    return ready_parts([declared[folder] for folder in folders])


def _list_folders(listing: FileListing, voc_task: str) -> Iterator[Path]:
    root = Path(listing.root)
    above = [root.parent] if root.name.lower() in _INNER_FOLDERS else []
    for base in (root, *above):
        yield from (base / inner for inner in (f"ImageSets/{voc_task}", "", *_LIST_FOLDERS))


def _lists_in(folder: Path, listing: FileListing) -> dict[Path, str]:
    """A folder's split lists, each with its split or trainval. CSVs by a manifest are skipped."""
    lists, numbers = {}, {}
    for file in sorted(folder.glob("*.*")):
        if (match := _LIST.fullmatch(file.name)) and file.is_file():
            is_manifest = listing.sheet is not None and file.suffix.lower() == ".csv"
            if not (is_manifest or str(file) in listing.files):
                lists[file] = PART_NAMES.get(match[1].lower(), _TRAINVAL)
                numbers[file] = match[2]
    # Numbered lists such as trainlist01 and testlist01 are folds, of which the first is taken.
    of_train = {numbers[file] for file, part in lists.items() if part in ("train", _TRAINVAL)}
    held_out = {numbers[file] for file, part in lists.items() if part in ("val", "test")}
    if not (splits := (of_train & held_out) - {""}):
        return lists
    taken = "" if "" in of_train & held_out else min(splits, key=int)
    return {file: part for file, part in lists.items() if numbers[file] in ("", taken)}


def _training_names(listing: FileListing) -> Iterable[str]:
    if listing.parts is None:
        return listing.names
    return (listing.names[row] for row in listing.parts["train"])


def _files_in(file: Path, names: FileNames) -> set[str]:
    """The known files that a list names. A label or a mask's name may follow on a line."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot read the list {file}: {error}.\nSave it as UTF-8, or move it away."
        ) from None
    found = set()
    for line in filter(None, map(str.strip, lines)):
        if match := _WITH_EXTENSION.search(line):  # the files may have been converted since
            readings = [match[1] + match[2], match[1]]
        else:
            readings = [line, re.split(r"[\s,;]", line)[0]]
        found.add(next(filter(None, (names.find(each, file) for each in readings)), ""))
    return found - {""}


def _with_lists(
    listing: FileListing, lists: dict[Path, str], named: dict[Path, set[str]]
) -> FileListing:
    """The listing with its training rows divided by the `lists`, which name the files `named`."""
    lists = {file: part for file, part in lists.items() if named[file]}
    source: dict[str, Path] = {}  # each file's list
    for file in (file for file, part in lists.items() if part != _TRAINVAL):
        for name in sorted(named[file]):
            if lists[other := source.setdefault(name, file)] != lists[file]:
                raise ConfigError(
                    f"{name} is listed both in {other} and in {file}.\nList each file in one "
                    "part, or move the lists away to split the files anew."
                )
    declared = {name: lists[file] for name, file in source.items()}
    for file in (file for file, part in lists.items() if part == _TRAINVAL):
        declared = dict.fromkeys(named[file], "train") | declared
    rest = "" if {"train", _TRAINVAL} & set(lists.values()) else "train"
    parts = dict(listing.parts or {"train": np.arange(len(listing.names))})
    rows = parts.pop("train")
    found = np.array([declared.get(listing.names[row], rest) for row in rows])
    files = [*listing.files, *map(str, lists)]
    if (found == "train").all():
        return replace(listing, files=files)
    for part in PARTS:
        parts[part] = np.union1d(parts.get(part, rows[:0]), rows[found == part])
    if not len(parts["train"]):
        del parts["train"]
    shown = abbreviate(os.path.relpath(file, listing.root) for file in lists)
    listing.notes.append(f"The parts are those that the dataset lists, in {shown}.")
    if len(unlisted := rows[found == ""]):
        names = abbreviate(listing.names[row] for row in unlisted)
        listing.notes.append(f"Left out {len(unlisted):,} files that are in no list: {names}.")
    return replace(listing, parts=parts, files=files, corrected=True)
