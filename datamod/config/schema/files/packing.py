"""The keys of datasets whose samples can be packed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from datamod.config.schema.base import Options
from datamod.config.value_types import Rule

PackSize = Annotated[int, Rule(lambda n: 2 <= n <= 1 << 24, "from 2 to 16,777,216")]


@dataclass
class PackingOptions(Options):
    """The keys with which the pipeline packs a reader's samples. List it first among the bases.

    The reader must give an `ArrayDataset` with a `Ragged` column `input_ids`, and any `labels`.
    """

    pack: PackSize | None = None
    """Fit whole samples into rows of so many tokens, from 2 to 16,777,216. The loader then counts
    packs."""
    overlong: Literal["auto", "split", "truncate", "refuse"] = "auto"
    """For a sample longer than `pack`: `split`, `truncate` or `refuse`. `auto` splits documents and
    truncates conversations."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.pack is None and self.overlong not in ("auto", "split"):
            yield (
                f"{key}.overlong={self.overlong} has no effect without {key}.pack.\n"
                f"Remove it, or set {key}.pack to the tokens in a row."
            )
