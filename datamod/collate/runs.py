"""Fast padding of a ragged column: the index arithmetic is done once for many batches."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from datamod.collate.sequences import Pad, Padded
from datamod.indices import Indices
from datamod.nested import Path

Locate = Callable[[Indices], tuple[Indices, Indices]]  # rows -> their starts and lengths
_ITEMS = 1 << 15  # items handled at a time, so that the index arrays stay in the CPU's cache


def padded_run(
    pad: Pad, path: Path, values: np.ndarray, locate: Locate, rows: Indices
) -> Iterator[Padded | torch.Tensor]:
    """What `pad` gives for each batch. `rows` is [batches, batch size]."""
    fill, (starts, lengths) = pad.fill_value(path, values), locate(rows)
    lengths = np.minimum(lengths, pad.max_length) if pad.max_length else lengths
    widths = list(map(pad.width_for, lengths.max(1).tolist()))
    # Where each row begins in its flattened batch.
    places = np.multiply.outer(widths, np.arange(rows.shape[1]))
    if pad.side == "left":
        places += np.array(widths)[:, None] - lengths
    masks = pad.masks(path)
    totals = lengths.sum(1).tolist()
    step = max(_ITEMS // (max(totals) or 1), 1)
    for first in range(0, len(rows), step):
        some = slice(first, first + step)
        counts = lengths[some].ravel()
        before = counts.cumsum() - counts
        ramp = np.arange(sum(totals[some]))
        sources, targets = ((at[some].ravel() - before).repeat(counts) for at in (starts, places))
        sources += ramp
        targets += ramp
        end = 0
        for own, width, total in zip(lengths[some], widths[some], totals[some]):
            span, end = slice(end, end + total), end + total
            shape, real = (len(own), width), targets[span]
            batch = np.full(shape, fill, values.dtype) if fill else np.zeros(shape, values.dtype)
            batch.ravel()[real] = values.take(sources[span])
            if masks or pad.lengths:
                yield Padded(
                    torch.from_numpy(batch),
                    _mask(shape, real) if masks else None,
                    torch.from_numpy(own.copy()) if pad.lengths else None,
                )
            else:
                yield torch.from_numpy(batch)


def _mask(shape: tuple[int, int], real: Indices) -> torch.Tensor:
    mask = np.zeros(shape, bool)
    mask.ravel()[real] = True
    return torch.from_numpy(mask)
