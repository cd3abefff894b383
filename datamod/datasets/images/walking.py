"""Finding the images under a folder, in the same order on every machine."""

import os
from collections import Counter
from pathlib import Path
from unicodedata import normalize

from datamod.datasets.images.formats import SUFFIXES, UNREADABLE, suffix
from datamod.datasets.images.listing import some
from datamod.errors import ConfigError

_STRAY = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"})
_MAX_VISITS = 100  # links between folders can make the ways to one of them grow exponentially

Folder = tuple[str, ...]  # the names on the way from the root


def walk(root: str) -> tuple[dict[Folder, list[str]], list[str]]:
    """The image files in each folder that has any, and notes on what was left out."""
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
                "Remove those links, or list the images in a manifest table."
            )
        images, inner = _contents(path, others)
        if images:
            found[folder] = images
        elif folder and not inner:
            empty.append("/".join(folder))
        stack += [((*folder, name), (*above, real)) for name in reversed(inner)]
    return found, _notes(others, loops, empty)


def spelling(name: str) -> str:
    """macOS may store an accented letter as two characters."""
    return normalize("NFC", name)


def _contents(path: str, others: Counter[str]) -> tuple[list[str], list[str]]:
    """A folder's images and subfolders. Other files are counted by their suffix."""
    images, inner = [], []
    try:
        entries = sorted(os.scandir(path), key=lambda entry: (spelling(entry.name), entry.name))
    except OSError as error:
        raise ConfigError(
            f"Cannot list the folder {path}: {error.strerror}.\nMake it readable, or move it away."
        ) from None
    for entry in entries:
        name, is_link = entry.name, entry.is_symlink()
        is_image = suffix(name) in SUFFIXES
        if name.lower() in _STRAY or name.startswith("._") or (name[0] == "." and not is_image):
            continue
        if os.path.isdir(entry) if is_link else entry.is_dir():
            inner.append(name)
        elif is_image and (is_link or entry.is_file()):  # a broken link is named when it is read
            images.append(name)
        else:
            others[suffix(name)] += 1
    return images, inner


def _notes(others: Counter[str], loops: list[str], empty: list[str]) -> list[str]:
    def counted(unreadable: bool) -> list[str]:
        return [
            f"{count:,} {kind or 'without an extension'}"
            for kind, count in others.most_common()
            if (kind in UNREADABLE) == unreadable
        ]

    left_out = {
        "images that Pillow cannot read here (convert them to JPEG or PNG)": counted(True),
        "files that are not images": counted(False),
        "links that lead back to a folder above them": loops,
        "folders without images": empty,
    }
    return [f"Left out {what}: {some(names)}." for what, names in left_out.items() if names]
