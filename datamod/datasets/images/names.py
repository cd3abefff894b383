"""Finds the files that a manifest or a list names, even if its folders are stale or missing."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable

from datamod.datasets.column_names import part_in_path
from datamod.datasets.images.formats import Medium
from datamod.datasets.images.walking import spelling, walk
from datamod.errors import ConfigError, abbreviate
from datamod.indices import spread

_LOOKED_AT = 100  # names


class FileNames:
    """Looks up `paths`, which have forward slashes, by their trailing components."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_end: dict[tuple[str, ...], list[str]] = {}
        self._folders: set[str] = set()
        for path in dict.fromkeys(paths):
            *folders, name = spelling(path).split("/")
            self._folders.update(folders[-1:])
            for last in {name, posixpath.splitext(name)[0]}:
                for start in range(len(folders) + 1):
                    self._by_end.setdefault((*folders[start:], last), []).append(path)

    def find(self, name: str, source: object) -> str | None:
        """The path that shares the longest suffix with `name`, which may lack its extension.

        `source` is the file that gives the name, for the error if several paths match.
        """
        pieces = tuple(spelling(name).replace("\\", "/").split("/"))
        # If its folder is here, the file is missing: cat/1.jpg must not become dog/1.jpg.
        shortest = 2 if len(pieces) > 1 and pieces[-2] in self._folders else 1
        for start in range(len(pieces) - shortest + 1):
            found = self._by_end.get(pieces[start:], [])
            if len(found) > 1:  # ambiguous, unless exactly one path equals the name
                end = "/".join(pieces[start:])
                whole = [path for path in found if end in (path, posixpath.splitext(path)[0])]
                if start or len(whole) != 1:
                    raise ConfigError(
                        f"{source} names {name}, which could be any of: {abbreviate(found)}.\n"
                        "Write the names with their folders."
                    )
                return whole[0]
            if found:
                return found[0]
        return None


def relocated(
    names: list[str], root: str, medium: Medium, source: object, notes: list[str]
) -> list[str] | None:
    """Paths from `root`, also for names whose folders are stale. None if no file is there.

    A name that is found nowhere stays, and is reported when its file is read.
    """

    def is_there(name: str) -> bool:
        return os.path.isfile(os.path.join(root, name))

    if all(is_there(names[row]) for row in spread(len(names), _LOOKED_AT)):
        return names
    places = {name: name for name in names if is_there(name)}
    missing = [name for name in dict.fromkeys(names) if name not in places]
    found = walk(root, medium)[0] if os.path.isdir(root) else {}
    files = FileNames("/".join((*folder, file)) for folder in found for file in found[folder])
    moved = {name: path for name in missing if (path := files.find(name, source))}
    # A file that one name matches exactly cannot also stand for another name.
    moved = {name: path for name, path in moved.items() if path not in places}
    for path, count in Counter(moved.values()).items():
        if count > 1:
            raise ConfigError(
                f"{source} names {abbreviate(name for name in moved if moved[name] == path)}, "
                f"but the only such file is {path}.\nRestore the others, or remove their entries."
            )
    for name, path in moved.items():
        if len({part_in_path(posixpath.dirname(each)) for each in (name, path)} - {""}) > 1:
            raise ConfigError(
                f"{source} names {name}, but the only such file is {path}, of another part.\n"
                "Restore the missing files, or mend the names."
            )
    if moved:
        name, path = next(iter(moved.items()))
        notes.append(
            f"{len(moved):,} files are found by their names alone: {name} is read as {path}."
        )
    places |= moved
    return [places.get(name, name) for name in names] if places else None
