"""Decoding every image once, into the cache."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import PIL

from datamod.datasets.cache import Draft, cached
from datamod.datasets.images.decoding import BadImage, decode
from datamod.engine.fetch.skipping import ALLOWED_COUNT, ALLOWED_SHARE
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources import PackedList
from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar
from datamod.transforms.edit import Size

_LAYOUT, _TIFF_LAYOUT = 1, 2  # raise them whenever `decode` would give other pixels
_CHUNK = 32
_MAX_THREADS = 16  # each holds a whole image, and the GIL leaves little for more


def cached_pixels(
    label: str, paths: PackedList, channels: int, size: Size, may_skip: bool
) -> tuple[np.ndarray, Indices]:
    """uint8 [N, C, H, W], and the rows whose files are bad, which only `may_skip` allows."""
    shape = (len(paths), channels, *size)

    def build(draft: Draft) -> dict[str, Any]:
        pixels = draft.array("pixels", shape, np.uint8)
        is_bad = draft.array("is_bad", shape[:1], np.bool_)

        def fill(start: int) -> int:
            rows = range(start, min(start + _CHUNK, len(paths)))
            for row in rows:
                try:
                    pixels[row] = decode(paths[row], channels, size)
                except BadImage:
                    if not may_skip:
                        raise
                    is_bad[row] = True
            return len(rows)

        pool = ThreadPoolExecutor(min(usable_cpus(), _MAX_THREADS))
        try:
            with progress_bar(f"Caching {label}", len(paths)) as advance:
                for count in pool.map(fill, range(0, len(paths), _CHUNK)):
                    advance(count)
        finally:
            pool.shutdown(cancel_futures=True)
        return {}

    has_tiffs = any(path.lower().endswith((".tif", ".tiff")) for path in paths)
    layout = _TIFF_LAYOUT if has_tiffs else _LAYOUT
    settings = {"layout": layout, "shape": shape, "pillow": PIL.__version__}
    arrays = cached("images", label, paths, settings, build, nbytes=math.prod(shape)).arrays
    bad = np.flatnonzero(arrays["is_bad"])
    if len(bad) and not may_skip:  # a run that did skip has built the entry
        decode(paths[bad[0]], channels, size)
    if len(bad) > max(ALLOWED_COUNT, ALLOWED_SHARE * len(paths)):
        raise ConfigError(
            f"{len(bad):,} of {len(paths):,} images cannot be read, which is more than both "
            f"{ALLOWED_COUNT} and {ALLOWED_SHARE:.0%}. The first is {paths[bad[0]]}.\n"
            "Mend the data, or use loader.on_error=raise to see the cause."
        )
    return arrays["pixels"], bad
