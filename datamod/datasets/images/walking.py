"""Finding the images or clips under a folder, in the same order on every machine."""

import os
from collections import Counter
from pathlib import Path
from unicodedata import normalize

from datamod.datasets.images.formats import IMAGES, Medium, suffix
from datamod.errors import ConfigError, abbreviate

_STRAY = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"})
_MAX_VISITS = 100  # symlinks can make the number of paths to one folder grow exponentially

Folder = tuple[str, ...]  # a folder's path from the root, as its components


def walk(root: str, medium: Medium = IMAGES) -> tuple[dict[Folder, list[str]], list[str]]:
    """The medium's files in each folder that has any, and notes on what was left out."""
    found: dict[Folder, list[str]] = {}
    others: Counter[str] = Counter()
    visits: Counter[Path] = Counter()
    loops, empty = [], []
    stack: list[tuple[Folder, tuple[Path, ...]]] = [((), ())]
    while stack:
        folder, above = stack.pop()
        path = os.path.join(root, *folder)
        real = Path(os.path.realpath(path))
        if any(each.is_relative_to(real) for each in above):
            loops.append("/".join(folder))
            continue
        visits[real] += 1
        if visits[real] > _MAX_VISITS:
            raise ConfigError(
                f"Links under {root} lead to {real} in more than {_MAX_VISITS} ways.\n"
                f"Remove those links, or list the {medium.plural} in a manifest table."
            )
        files, inner = _contents(path, medium, others)
        if files:
            found[folder] = files
        elif folder and not inner:
            empty.append("/".join(folder))
        stack += [((*folder, name), (*above, real)) for name in reversed(inner)]
    return found, _notes(medium, others, loops, empty)


def spelling(name: str) -> str:
    """A name in Unicode NFC, because macOS may store accents as separate characters."""
    return normalize("NFC", name)


def entries_of(path: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(path))
    except OSError as error:
        raise ConfigError(
            f"Cannot list the folder {path}: {error.strerror}.\nMake it readable, or move it away."
        ) from None


def _contents(path: str, medium: Medium, others: Counter[str]) -> tuple[list[str], list[str]]:
    """A folder's files of the medium, and its subfolders. Others are counted by their suffix."""
    files, inner = [], []
    for entry in sorted(entries_of(path), key=lambda entry: (spelling(entry.name), entry.name)):
        name, is_link = entry.name, entry.is_symlink()
        is_wanted = suffix(name) in medium.suffixes
        if name.lower() in _STRAY or name.startswith("._") or (name[0] == "." and not is_wanted):
            continue
        if os.path.isdir(entry) if is_link else entry.is_dir():
            inner.append(name)
        elif is_wanted and (is_link or entry.is_file()):  # a broken link is named when it is read
            files.append(name)
        else:
            others[suffix(name)] += 1
    return files, inner


def _notes(medium: Medium, others: Counter[str], loops: list[str], empty: list[str]) -> list[str]:
    def counted(unreadable: bool) -> list[str]:
        return [
            f"{count:,} {kind or 'without an extension'}"
            for kind, count in others.most_common()
            if (kind in medium.unreadable) == unreadable
        ]

    left_out = {
        f"{medium.plural} that {medium.why_unreadable}": counted(True),
        f"files that are not {medium.plural}": counted(False),
        "links that lead back to a folder above them": loops,
        f"folders without {medium.plural}": empty,
    }
    return [f"Left out {what}: {abbreviate(names)}." for what, names in left_out.items() if names]
