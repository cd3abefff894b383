"""One split's view of the dataset that all splits share."""

from array import array
from collections.abc import Callable
from typing import Any

from torch.utils import data

from datamod.collate.structure import keys_of, part_of, rebuild
from datamod.errors import ConfigError, suggest
from datamod.orders import Indices
from datamod.sources import Transformed, TransformedStream


def split_view(dataset: Any, rows: Indices | None, transform: Callable[[Any], Any] | None) -> Any:
    """A view, not a subset sampler, so even a sampler that Lightning swaps in stays inside."""
    if rows is None:
        kind = TransformedStream if isinstance(dataset, data.IterableDataset) else Transformed
        return dataset if transform is None else kind(dataset, transform)
    # Packed like an ndarray, but its items are Python ints, which is what datasets expect.
    numbers = array("q", rows.astype("q").tobytes())
    return data.Subset(split_view(dataset, None, transform), numbers)


class OnField:
    """Applies `transform` to one field of a sample."""

    def __init__(self, field: str | int, transform: Callable[[Any], Any]) -> None:
        self.field, self.transform = str(field), transform

    def __call__(self, sample: Any) -> Any:
        keys = keys_of(sample) or []
        names = [str(key) for key in keys]
        if self.field not in names:
            raise ConfigError(
                f"transform.field={self.field} is not a field.\n{suggest(self.field, names)}"
            )
        parts, at = [part_of(sample, key) for key in keys], names.index(self.field)
        parts[at] = self.transform(parts[at])
        return rebuild(sample, keys, parts)
