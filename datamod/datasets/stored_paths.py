"""Finding files whose accents are stored in another Unicode form than the one that was typed.

macOS may store é as two characters, and they stay two when the files are copied elsewhere.
"""

import os
from pathlib import Path
from typing import Any
from unicodedata import normalize


class StoredNames:
    """Finds the stored spelling of many paths, and lists each folder only once."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, list[str]]] = {}

    def path(self, root: str, path: str) -> str:
        """`path` as the disk spells it. It is relative to `root`, and has forward slashes."""
        if path.isascii():
            return path
        folder, slash, name = path.rpartition("/")
        folder = self.path(root, folder) + slash
        if name.isascii():
            return folder + name
        alike = self._listing(os.path.join(root, folder)).get(normalize("NFC", name), [])
        return folder + (alike[0] if len(alike) == 1 else name)

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            try:
                names = os.listdir(folder)
            except (OSError, ValueError):  # whoever opens the path reports it
                names = []
            listing = self._listings[folder] = {}
            for name in names:
                listing.setdefault(normalize("NFC", name), []).append(name)
        return self._listings[folder]


def stored_path(typed: Any) -> Path:
    """A path from the settings, as the disk spells it. It may start with ~."""
    return Path(StoredNames().path(".", Path(os.path.expanduser(typed)).as_posix()))
