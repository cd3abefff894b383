"""Clear errors for two command-line mistakes: missing quotes, and an override taken as a path."""

import re
import shlex
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from datamod.config import registry
from datamod.config.parse import keys_of
from datamod.config.schema.run import RootOptions
from datamod.errors import ConfigError

_ASSIGNMENT = re.compile(r"\+{0,2}(?P<key>\w+(\.\w+)*)=(?P<value>.*)", re.ASCII)


def parse_override(parser: OverridesParser, line: str) -> Override:
    """One override, parsed. The error for a bad one shows how to quote it."""
    try:
        return parser.parse_overrides([line])[0]
    except HydraException as error:
        way_out = "Write it as key=value, and quote values with spaces, commas or brackets."
        if quoted := _quoted(line):
            way_out = f"Hydra needs quotes of its own around such text: {shlex.quote(quoted)}"
        raise ConfigError(
            f"Cannot read the override {line}: {str(error).splitlines()[0]}\n{way_out}"
        ) from None


def _quoted(line: str) -> str | None:
    """The override with its value quoted; None unless that is clearly a string or strings."""
    if not (match := _ASSIGNMENT.fullmatch(line)):
        return None
    value = match["value"]
    is_list = value.startswith("[") and value.endswith("]")
    items = [item.strip() for item in value[1:-1].split(",")] if is_list else [value]
    if any(
        item.startswith(("[", "{", "'", '"')) or item.count("(") > item.count(")") for item in items
    ):
        return None
    text = ",".join(QuotedString(item, Quote.double).with_quotes() for item in items)
    return line.removesuffix(value) + (f"[{text}]" if is_list else text)


def output_file(flag: str, typed: str, suffixes: tuple[str, ...]) -> Path:
    """The path that was `typed` after `flag`, which writes files with these suffixes.

    An override is refused, because a flag whose file name was forgotten takes the next argument.
    """
    path, match = Path(typed), _ASSIGNMENT.fullmatch(typed)
    known = (*registry.GROUPS, *keys_of(RootOptions))
    if not match or match["key"].split(".")[0] not in known:
        return path
    # Files and folders may be named after a setting, as lr=0.1.csv is.
    is_input = "path" in match["key"] and Path(match["value"]).expanduser().exists()
    in_folder = len(path.parts) > 1 and path.parent.is_dir()
    if in_folder or (path.suffix.lower() in suffixes and not is_input):
        return path
    raise ConfigError(
        f"{flag} needs a file's name, but {typed} is an override.\nPut a name such as "
        f"out{suffixes[0]} before it; or if that is the name, write ./{typed}."
    )
