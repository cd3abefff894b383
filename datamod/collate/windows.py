"""Padding a ragged column straight from its buffer."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from datamod.collate.sequences import Pad, Padded
from datamod.collate.structure import Path
from datamod.orders import Indices
from datamod.ragged import Flat, spans

Locate = Callable[[Indices], tuple[Indices, Indices]]  # rows -> their starts and lengths


def window_padder(pad: Pad, path: Path, values: np.ndarray, locate: Locate) -> Callable[..., Any]:
    """Gives what `pad` gives, with one copy for each row in place of one for each item.

    A row is read as a window of the batch's width, and its neighbours' items are filled over.
    """
    fill = np.full(1, pad._fill(path, values), values.dtype)
    is_left, limit, wraps = pad.side == "left", pad.max_length, pad.mask or pad.lengths

    @lru_cache(maxsize=1024)
    def views(width: int) -> tuple[np.ndarray, np.ndarray]:
        """The window at each start, and where the padding is at each length."""
        padding = sliding_window_view(np.arange(2 * width) >= width, width)[::-1]
        return sliding_window_view(values, width), padding[:, ::-1] if is_left else padding

    def read(rows: Indices) -> Any:
        starts, lengths = locate(rows)
        if limit:
            lengths = np.minimum(lengths, limit)
        width = pad._width(longest := lengths.item(lengths.argmax()))
        firsts = starts + (lengths - width) if is_left else starts
        lowest = firsts.item(firsts.argmin()) if is_left else 0
        if not width or lowest < 0 or firsts.item(firsts.argmax()) + width > len(values):
            return pad._pad(path, Flat(values[spans(starts, lengths)], lengths), longest)
        windows, paddings = views(width)
        batch, padding = windows[firsts], paddings[lengths]
        np.putmask(batch, padding, fill)
        if not wraps:
            return torch.from_numpy(batch)
        return Padded(
            torch.from_numpy(batch),
            torch.from_numpy(~padding) if pad.mask else None,
            torch.from_numpy(lengths) if pad.lengths else None,
        )

    return read
