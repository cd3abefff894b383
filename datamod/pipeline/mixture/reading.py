"""Reading the parts so that a class number or a word's id means the same in all of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from datamod.config.parse import Settings
from datamod.datasets.index_files import load_split
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.pipeline.checkpoint_record import record_in
from datamod.pipeline.dataset import Data
from datamod.pipeline.mixture.data import Mixture, all_classes, naming_the_part
from datamod.pipeline.mixture.fields import require_one_meaning, shared_fields
from datamod.pipeline.mixture.record import MixtureRecord, record_of_part


def read_mixture(
    settings: Settings, saved: Mapping[str, Any] | None, read: Callable[..., Data]
) -> Mixture:
    """`read(settings, saved, classes, split)` reads one dataset."""
    if saved is None and settings.dataset.fitted is not None:
        saved = record_in(settings.dataset.fitted)
    split_file = getattr(settings.split, "path", None) if settings.split.name == "given" else None
    parts: dict[str, Data] = {}
    splits: dict[str, Any] = {}

    def read_part(name: str, record: Any, classes: list[Any] | None = None) -> None:
        with naming_the_part(name):
            parts[name] = read(settings.parts[name], record, classes, splits.get(name))
            if parts[name].is_stream:
                raise ConfigError("A stream has no rows to count.\nMix map-style datasets.")

    for name, own in settings.parts.items():
        if split_file is not None and own.split is settings.split:
            first_row = sum(part.size for part in parts.values())
            splits[name] = partial(_share_of_split, split_file, first_row)
        read_part(name, saved and record_of_part(saved, name))
    if split_file is not None:
        load_split(split_file, sum(part.size for part in parts.values()))
    shared_fields(parts)
    require_one_meaning(parts)
    if settings.reads_files and saved is None:
        _bring_into_line(parts, read_part)
    record = MixtureRecord(settings.dataset, saved, parts) if settings.reads_files else None
    return Mixture(settings, parts, record, *next(iter(parts.values())).conditions)


def _bring_into_line(parts: dict[str, Data], read_again: Callable[..., None]) -> None:
    """With the classes of all, and with what was fitted to the first, if its inputs need that."""
    listed = {n: p.reader.labels.classes for n, p in parts.items() if p.reader.labels}
    own = {name: classes for name, classes in listed.items() if classes}
    classes = all_classes(list(own.values())) if own else None
    first, *others = parts
    follow = others if any(part.reader.learns_inputs for part in parts.values()) else []
    for name in own:
        if own[name] != classes and name not in follow:
            read_again(name, None, classes)
    record = parts[first].record
    for name in follow if record else ():
        # Without "data", the record takes the part's own rows for those it was made for.
        read_again(name, record and {k: v for k, v in record.content.items() if k != "data"})


def _share_of_split(path: Any, first_row: int, part: Data) -> Parts:
    """A run's split.npz numbers the rows of all parts."""
    own = {split: rows - first_row for split, rows in load_split(path, None).items()}
    return {split: rows[(rows >= 0) & (rows < part.size)] for split, rows in own.items()}
