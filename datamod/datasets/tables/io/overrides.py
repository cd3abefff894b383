"""Formats the overrides that error messages suggest, so that they can be pasted into a shell."""

import re
import shlex
from collections.abc import Iterable

# Hydra parses these words unless they are quoted.
_NOT_TEXT = ("true", "false", "null", "nan", "inf")


def list_override(key: str, items: Iterable[object]) -> str:
    """The argument `key=[items]`, quoted for a shell."""
    return shlex.quote(f"{key}=[{','.join(dict.fromkeys(map(hydra_value, items)))}]")


def hydra_value(value: object) -> str:
    """A value as Hydra's override grammar must be given it."""
    if not isinstance(value, str):
        return str(value)
    if re.fullmatch(r"[A-Za-z]\w*", value, re.ASCII) and value.lower() not in _NOT_TEXT:
        return value
    if value == "???":  # OmegaConf's mark for a required value; spaces around a word do not count
        value += " "
    # Backslashes escape only before ${, before a quote and at the end.
    value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    value = re.sub(r'(\\*)"', r'\1\1\\"', value)
    return '"' + re.sub(r"(\\+)\Z", r"\1\1", value) + '"'
