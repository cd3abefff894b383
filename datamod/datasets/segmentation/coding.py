"""Which stored value stands for which class, and which for none."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from datamod.datasets.images.listing import some
from datamod.datasets.segmentation.masks import is_colour, read_mask, spelled, stored_value
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.images import SegmentationOptions

_WHITE = 255
_TORCHS_IGNORE = -100


class MaskCoding(NamedTuple):
    """JSON values, for checkpoints."""

    names: list[Any]
    values: list[int]  # what the files store for each class
    ignored: list[int]  # what they store for pixels without one
    ignore: int  # what such pixels are in the samples
    by_colour: bool = False  # a palette's colours count, and not its numbers

    @property
    def dtype(self) -> np.dtype:
        """The narrowest that holds a sample's mask."""
        return np.result_type(*map(np.min_scalar_type, (len(self.names) - 1, self.ignore)))

    def read(self, path: str) -> np.ndarray:
        meanings = {value: number for number, value in enumerate(self.values)}
        meanings |= dict.fromkeys(self.ignored, self.ignore)  # it may be a class's, as 0 often is
        mask = read_mask(path, self.by_colour)
        known, meant = np.array(sorted(meanings.items())).T
        # Looking up each of 256 values once is many times faster than looking up each pixel.
        wanted = np.arange(256) if mask.dtype == np.uint8 else mask
        places = known.searchsorted(wanted).clip(max=len(known) - 1)
        classes, is_known = meant.astype(self.dtype)[places], known[places] == wanted
        if wanted is not mask:
            classes, is_known = classes.take(mask), is_known.take(mask)
        if not is_known.all():
            raise ConfigError(
                f"The mask {path} holds {some(map(spelled, np.unique(mask[~is_known]).tolist()))}, "
                f"but the {len(self.names):,} classes are {some(map(spelled, self.values))}.\n"
                "Mend the mask, add the value to dataset.classes or dataset.ignore, or raise "
                "dataset.num_classes."
            )
        return classes  # type: ignore[no-any-return]


def choose_coding(
    option: "SegmentationOptions", count_values: Callable[[], dict[int, int]], notes: list[str]
) -> MaskCoding:
    """The masks are read only for what the keys leave open."""
    names: list[Any] | None = None if option.classes is None else list(map(str, option.classes))
    if names is None and option.num_classes:
        names = list(range(option.num_classes))
    ignored = None
    if option.ignore is not None:
        listed = option.ignore if isinstance(option.ignore, list | tuple) else [option.ignore]
        ignored = [stored_value(each) for each in listed if each != "none"]
    if isinstance(option.classes, Mapping):
        values = list(map(stored_value, option.classes.values()))
        by_colour = any(isinstance(each, list | tuple) for each in option.classes.values())
        return _coding(names or [], values, ignored)._replace(by_colour=by_colour)
    if names is not None and ignored is not None:
        return _coding(names, None, ignored)

    counts = count_values()
    if counts.keys() == {0, _WHITE} and not ignored and len(names or "ab") == 2:
        notes.append("The masks are black and white, so 0 is read as class 0, and 255 as class 1.")
        return _coding(names or ["background", "foreground"], [0, _WHITE], [])
    if ignored is None:
        count = len(names) if names else max(counts.keys() - {_WHITE, 65535}, default=0) + 1
        ignored = [_WHITE] if count <= _WHITE else []
        ignored += [value for value in (-1, 65535) if value in counts]
    present = [value for value in counts if value not in ignored]
    if names is None:
        if max(present, default=0) < 1:
            raise ConfigError(
                f"The masks hold only {some(map(str, counts)) or 'unreadable files'}, which gives "
                "fewer than two classes.\nCheck them and dataset.ignore, or set "
                "dataset.num_classes."
            )
        names = list(range(max(present) + 1))
        if len(present) <= len(names) // 2:
            notes.append(
                f"The masks hold only {some(map(str, present))}, which count as {len(names):,} "
                "classes. A mapping such as 'dataset.classes={road:0,car:128}' renumbers them."
            )
    if pixels := sum(counts.get(value, 0) for value in ignored if option.ignore is None):
        notes.append(
            f"{pixels / sum(counts.values()):.1%} of the masks' pixels hold "
            f"{some(str(value) for value in ignored if value in counts)}, and are ignored. "
            "dataset.ignore changes that."
        )
    return _coding(names, None, ignored)


def _coding(names: list[Any], values: list[int] | None, ignored: list[int] | None) -> MaskCoding:
    """Without `values` the files hold the classes' numbers, and an ignored number stays too."""
    ignore = _WHITE if len(names) <= _WHITE else _TORCHS_IGNORE
    if values is None:
        values = list(range(len(names)))
        ignore = ignored[0] if ignored and not is_colour(ignored[0]) else ignore
    if ignored is None:
        ignored = [] if _WHITE in values else [_WHITE]
    return MaskCoding(names, values, ignored, ignore)
