"""`Groups`, the reader of the packs or windows that are made once the rows are split."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from datamod.datasets.column_names import rows_by_part
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.regrouped import Regrouped


class Groups(DatasetReader):
    """A reader of packs or windows. Its rows are ordered by split: train, val, test.

    Args:
        what: "packs" or "windows".
        tokens: the number of tokens in each row, without padding. It is also the column `length`.
        counts: statistics for each split that has rows, with its number of new rows under `what`.
        parts: each split's new rows, if they are too many for arrays.
    """

    size: int
    source_size: int  # the number of rows that they are made from; the pipeline sets it
    uses_cache = True
    learns_inputs = False

    def __init__(
        self,
        what: str,
        rows: Regrouped,
        fields: dict[str, FieldSpec],
        tokens: Indices,
        counts: Mapping[str, dict[str, Any]],
        notes: list[str],
        parts: Parts | None = None,
    ) -> None:
        self.what, self.tokens, self.counts, self.notes = what, tokens, dict(counts), notes
        self._rows, self._fields = rows, fields
        self.size, self.columns = len(tokens), {"length": tokens}
        self.parts = parts or rows_by_part(list(counts), [each[what] for each in counts.values()])

    def dataset(self, fitted: Fitted) -> Regrouped:
        return self._rows

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return self._fields

    def column(self, key: str, name: str) -> np.ndarray:
        if name not in self.columns:
            raise ConfigError(
                f"{key}={name} is not a column of the {self.what}, which each hold several of the "
                f"dataset's rows.\nRemove {key}; the only such column is length."
            )
        return self.tokens

    def rows_in(self, row: int) -> Indices:
        """The dataset's row numbers that went into this pack or window."""
        return self._rows.members(row)

    def readable(self, row: int) -> dict[str, str]:
        return {"rows": ", ".join(map(str, self.rows_in(row).tolist()))}
