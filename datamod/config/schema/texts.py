"""The keys of the text dataset."""

from dataclasses import dataclass

from datamod.config.schema.tables import Tabular


@dataclass
class Text(Tabular):
    """Texts or token ids, from a table, a file of lines or a flat token file."""
