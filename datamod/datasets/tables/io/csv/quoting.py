"""Decides whether the quotation marks in a CSV or TSV file enclose cells, or are just text."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from datamod.errors import ConfigError


def is_quoted(data: bytes, delimiter: str, path: Path) -> bool:
    """Whether quotes enclose cells. In many TSV files they are just a part of the text."""
    if delimiter != "\t" or b'"' not in data:
        return True
    if not quotes_pair_up(data, delimiter, padded=True):
        return False
    tabs = {line.count(b"\t") for line in data.splitlines() if line}
    is_open = re.search(rb'(?m)(?:^|\t)"(?:[^"\n]|"")*+$', data)
    if is_open and len(tabs) == 1 and tabs != {0}:
        line = data.count(b"\n", 0, is_open.start()) + 1
        raise ConfigError(
            f"{path}, line {line} has a quote that may join it with the next lines, or be part of "
            "the text.\nSet dataset.quoted=true if quotes enclose cells, or else "
            "dataset.quoted=false."
        )
    return True


def quotes_pair_up(data: bytes, delimiter: str, padded: bool) -> bool:
    """Whether every quote that opens a cell also closes it. `padded` allows spaces around them."""
    mark, padding = f"\\x{ord(delimiter):02x}", " *" if padded else ""
    cell = rf'(?:{padding}"(?:[^"]|"")*"{padding}| *(?:[^" {mark}\r\n][^{mark}\r\n]*)?)'
    row = rf"{cell}(?:{mark}{cell})*"
    whole = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(whole, rf"\A(?:{row}[\r\n])*{row}\z")[0].as_py()
