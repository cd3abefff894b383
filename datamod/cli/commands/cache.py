"""`datamod cache`: list the entries, or clear them."""

import argparse
import sys
from contextlib import suppress
from datetime import datetime

from datamod.datasets.cache.entries import MANIFEST, read_manifest
from datamod.datasets.cache.places import CachePlace, cache_folder, places, show_size
from datamod.errors import suggest

_SHOWN_ID = 10  # the characters of an entry's id that are shown


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "datamod cache",
        description="List what dataset.cache=true has stored. DATAMOD_CACHE sets the folder.",
    )
    clear = parser.add_subparsers(dest="action").add_parser("clear", help="remove entries")
    clear.add_argument("ids", nargs="*", metavar="ID", help="as listed; all entries if left out")
    parsed = parser.parse_args(arguments)
    if parsed.action is None:
        _list(places())
    else:
        _clear([_named(id, clear) for id in parsed.ids] or places())


def _list(found: list[CachePlace]) -> None:
    if not found:
        print(f"The cache in {cache_folder()} is empty.")
        return
    rows = sorted(map(_describe, found), key=lambda row: row[3], reverse=True)
    rows.insert(0, ["ID", "KIND", "SIZE", "LAST USE", "SOURCE"])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"{_amount([place.size() for place in found])} in {cache_folder()}")


def _describe(place: CachePlace) -> list[str]:
    kind, used, source = "-", "-", "(damaged, or from another release)"
    if content := read_manifest(place.entry):
        kind, source = content["kind"], content["source"]
        with suppress(OSError):
            used = f"{datetime.fromtimestamp((place.entry / MANIFEST).stat().st_mtime):%F %H:%M}"
    elif place.draft.exists():
        source = "(unfinished)"
        with suppress(OSError), place.if_idle() as idle:
            if not idle:
                source = "(being built)"
    source = source if source.isprintable() else ascii(source)
    return [place.id[:_SHOWN_ID], kind, show_size(place.size()), used, source]


def _named(id: str, parser: argparse.ArgumentParser) -> CachePlace:
    matches = [place for place in places() if id and place.id.startswith(id)]
    if len(matches) != 1:
        known = [place.id[:_SHOWN_ID] for place in places()]
        parser.error(f"{id!r} is not the ID of one entry. {suggest(id, known)}")
    return matches[0]


def _clear(chosen: list[CachePlace]) -> None:
    freed, failures = [], []
    for place in {place.id: place for place in chosen}.values():
        try:
            with place.if_idle() as idle:
                if idle:
                    size = place.size()
                    place.empty()
                    freed.append(size)
                else:
                    print(f"Left {place.id[:_SHOWN_ID]}, which is being built.")
        except OSError as error:
            failures.append(f"Cannot remove {place.entry}: {error.strerror}.")
    print(f"Removed {_amount(freed)} from {cache_folder()}")
    if failures:
        sys.exit("\n".join(failures))


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'} ({show_size(sum(sizes))})"
