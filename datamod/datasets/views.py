"""One split's view of the dataset that all splits share."""

from array import array
from collections.abc import Callable
from typing import Any

from torch.utils import data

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
