"""Maps the values in mask files to class numbers, and infers that map where it is not given."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from datamod.aliases import Cell, State
from datamod.config.schema.files.scenes import MaskKeys
from datamod.datasets.rows.base import Media
from datamod.datasets.segmentation.masks import (
    count_levels,
    is_colour,
    read_mask,
    spelled,
    stored_value,
)
from datamod.errors import ConfigError, abbreviate

_WHITE = 255
_TORCHS_IGNORE = -100
_TWO_TONES = ["background", "foreground"]
_MANY_LEVELS = 16  # more grey levels than this suggest blended edges
_THIN = 0.2  # a value is an edge if under this share of its pixels have only it around them


class MaskCoding(NamedTuple):
    """The map from stored values to classes. It holds JSON values, as checkpoints keep it."""

    names: list[Cell]
    values: list[Any]  # what the files store for each class; None for one that they lack
    ignored: list[int]  # the stored values of pixels that have no class
    ignore: int  # the ignore index that such pixels get in the samples
    by_colour: bool = False  # a palette image is read by its colours, not its indices
    is_soft: bool = False  # two classes with soft edges; a grey goes to the nearer class

    def stored(self) -> State:
        return {key: v for key, v in self._asdict().items() if key != "is_soft" or v}

    def renumbered(self, classes: list[Cell]) -> "MaskCoding":
        """The coding of the same files, renumbered for the joint `classes` of a mixture."""
        stored = dict(zip(self.names, self.values))
        coding = self._replace(names=classes, values=list(map(stored.get, classes)))
        is_ignore_a_class = len(self.names) <= self.ignore < len(classes)
        if classes[: len(self.names)] == self.names and not is_ignore_a_class:
            return coding
        return coding._replace(ignore=_WHITE if len(classes) <= _WHITE else _TORCHS_IGNORE)

    @property
    def dtype(self) -> np.dtype:
        """The narrowest dtype that holds a sample's mask."""
        return np.result_type(*map(np.min_scalar_type, (len(self.names) - 1, self.ignore)))

    def read(self, path: Media) -> np.ndarray:
        """A mask's file as class numbers, [H, W]. An unknown value is refused."""
        meanings = {value: number for number, value in enumerate(self.values) if value is not None}
        meanings |= dict.fromkeys(self.ignored, self.ignore)  # wins over a class, such as 0
        if self.is_soft:
            meanings = {
                level: meanings[_WHITE if level > _WHITE // 2 else 0] for level in range(_WHITE + 1)
            }
        mask = read_mask(path, self.by_colour)
        known, meant = np.array(sorted(meanings.items())).T
        # Looking up each of 256 values once is many times faster than looking up each pixel.
        wanted = np.arange(256) if mask.dtype == np.uint8 else mask
        places = known.searchsorted(wanted).clip(max=len(known) - 1)
        classes, is_known = meant.astype(self.dtype)[places], known[places] == wanted
        if wanted is not mask:
            classes, is_known = classes.take(mask), is_known.take(mask)
        if not is_known.all():
            unknown = np.unique(mask[~is_known]).tolist()
            own = [value for value in self.values if value is not None]
            raise ConfigError(
                f"The mask {path} holds {abbreviate(map(spelled, unknown))}, "
                f"but the {len(own):,} classes are {abbreviate(map(spelled, own))}.\n"
                "Mend the mask, add the value to the key classes or ignore, or raise num_classes."
            )
        return classes


def choose_coding(
    option: MaskKeys,
    count_values: Callable[[], dict[int, int]],
    sample: Iterable[np.ndarray],
    notes: list[str],
    key: Callable[[str], str],
) -> MaskCoding:
    """The coding that the settings give, or else the one that the masks suggest.

    `count_values` and the `sample` of masks are used only for what the settings leave open. `key`
    gives a setting's full name, for messages.
    """
    classes = option.classes
    names: list[Cell] | None = None if classes is None else list(map(str, classes))
    if names is None and option.num_classes:
        names = list(range(option.num_classes))
    ignored = None
    if option.ignore is not None:
        listed = option.ignore if isinstance(option.ignore, list | tuple) else [option.ignore]
        ignored = [stored_value(each) for each in listed if each != "none"]
    if isinstance(classes, Mapping):
        values = list(map(stored_value, classes.values()))
        by_colour = any(isinstance(each, list | tuple) for each in classes.values())
        return _coding(names or [], values, ignored)._replace(by_colour=by_colour)
    if names is not None and ignored is not None:
        return _coding(names, None, ignored)

    counts = count_values()
    if counts.keys() == {0, _WHITE} and not ignored and len(names or "ab") == 2:
        notes.append("The masks are black and white, so 0 is read as class 0, and 255 as class 1.")
        return _coding(names or _TWO_TONES, [0, _WHITE], [])
    if not ignored and (coding := _of_greys(names, counts, sample, notes)):
        return coding
    if ignored is None:
        count = len(names) if names else max(counts.keys() - {_WHITE, 65535}, default=0) + 1
        ignored = [_WHITE] if count <= _WHITE else []
        ignored += [value for value in (-1, 65535) if value in counts]
    present = [value for value in counts if value not in ignored]
    if names is None:
        if max(present, default=0) < 1:
            raise ConfigError(
                f"The masks hold only {abbreviate(map(str, counts)) or 'unreadable files'}, "
                f"which gives fewer than two classes.\nCheck them and {key('ignore')}, or set "
                f"{key('num_classes')}."
            )
        names = list(range(max(present) + 1))
        if len(present) <= len(names) // 2:
            notes.append(
                f"The masks hold only {abbreviate(map(str, present))}, which count as "
                f"{len(names):,} classes. A mapping such as '{key('classes')}={{road:0,car:128}}' "
                "renumbers them."
            )
    if pixels := sum(counts.get(value, 0) for value in ignored if option.ignore is None):
        notes.append(
            f"{pixels / sum(counts.values()):.1%} of the masks' pixels hold "
            f"{abbreviate(str(value) for value in ignored if value in counts)}, and are ignored. "
            f"{key('ignore')} changes that."
        )
    return _coding(names, None, ignored)


def _of_greys(
    names: list[Cell] | None, counts: dict[int, int], sample: Iterable[np.ndarray], notes: list[str]
) -> MaskCoding | None:
    """The coding of masks that are drawn in greys up to white; None for other masks."""
    levels = list(counts)
    if len(levels) < 3 or levels[0] < 0 or levels[-1] != _WHITE or levels[-2] < _WHITE // 2:
        return None
    is_even = np.abs(np.linspace(0, _WHITE, len(levels)) - levels).max() <= 2
    if is_even and len(levels) <= _MANY_LEVELS and len(names or levels) == len(levels):
        notes.append(
            f"The masks' greys {abbreviate(map(str, levels))} are read as classes in that order."
        )
        return _coding(names or list(range(len(levels))), levels, [])
    pixels, inner = count_levels(sample)
    blended = np.count_nonzero(inner < _THIN * pixels)
    are_greys_thin = inner[1:_WHITE].sum() < _THIN * pixels[1:_WHITE].sum()
    is_two_tone = inner[0] and (inner[_WHITE] or blended > _MANY_LEVELS)
    if are_greys_thin and is_two_tone and len(names or "ab") == 2:
        notes.append("The masks are black and white with soft edges, so 128 and up is class 1.")
        return _coding(names or _TWO_TONES, [0, _WHITE], [])._replace(is_soft=True)
    areas = np.flatnonzero(inner > _THIN * pixels)
    if names is None and len(areas) and blended > max(_MANY_LEVELS, 4 * len(areas)):
        raise ConfigError(
            f"The masks have areas of {abbreviate(map(str, areas))}, and {blended} other values "
            "at their edges, so their classes were blended.\nExport them again, and resize them "
            "only by the nearest pixel. If all are classes, set num_classes."
        )
    return None


def _coding(names: list[Cell], values: list[int] | None, ignored: list[int] | None) -> MaskCoding:
    """A coding. Without `values`, the files hold class numbers, and an ignored number is kept."""
    ignore = _WHITE if len(names) <= _WHITE else _TORCHS_IGNORE
    if values is None:
        values = list(range(len(names)))
        ignore = ignored[0] if ignored and not is_colour(ignored[0]) else ignore
    if ignored is None:
        ignored = [] if _WHITE in values else [_WHITE]
    return MaskCoding(names, values, ignored, ignore)
