"""Writes a command's output files, and tells whether one would replace an input."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from datamod.errors import ConfigError
from datamod.system.atomic_write import write_atomically

_SEARCHED = ("path", "root")  # these keys may name a folder or a glob pattern


def is_among(out: Path, files: Iterable[str | Path]) -> bool:
    """Returns whether `out` is one of the files, under any name, as through a link."""
    if out.exists():
        for file in files:
            with suppress(OSError, ValueError):
                if out.samefile(file):
                    return True
    return False


def is_data(out: Path, config: object, is_output: bool, start: Path = Path()) -> bool:
    """Returns whether the config names the file `out`, with paths relative to the folder `start`.

    A folder or glob pattern that contains `out` counts too, unless `is_output` says that `out` is
    an earlier command's output.
    """
    if not out.exists():
        return False
    for key, text in _texts(config):
        place = start / os.path.expanduser(text)
        if is_among(out, [place]):
            return True
        if key in _SEARCHED and not is_output:
            found = [str(place), *glob.glob(str(place), recursive=True)]
            holders = {out, *out.absolute().parents, *out.resolve().parents}
            if any(is_among(holder, found) for holder in holders):
                return True
    return False


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _texts(part, key if key in _SEARCHED else name)
    elif isinstance(value, list):
        for part in value:
            yield from _texts(part, key)
    elif isinstance(value, str) and value:
        yield key, value


def save_output(flag: str, out: Path, content: bytes) -> None:
    """Writes the file that `flag` names, atomically."""
    try:
        write_atomically(out, content)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {flag} {out}: {error.strerror}.\nChoose another place."
        ) from None


def has_header(path: Path, header: re.Pattern[bytes]) -> bool:
    """Returns whether the file's first line matches `header`, as an earlier output's does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(header.match(file.readline(200)))
