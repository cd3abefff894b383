"""Reading the parts so that a class number, a word's id or a scale means the same in all."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from datamod.config.mixtures import naming_the_part
from datamod.config.parse import Settings
from datamod.errors import ConfigError
from datamod.pipeline.checkpoint_record import record_in
from datamod.pipeline.dataset import Data
from datamod.pipeline.mixture.data import Mixture, all_classes, require_comparable_classes
from datamod.pipeline.mixture.fields import require_one_input, require_one_meaning
from datamod.pipeline.mixture.fitting import fit_to_all, read_alike
from datamod.pipeline.mixture.record import MixtureRecord, record_of_part
from datamod.pipeline.mixture.splits import JointSplit


def read_mixture(
    settings: Settings, saved: Mapping[str, Any] | None, open_data: Callable[..., Data]
) -> Mixture:
    """`open_data(settings, saved, classes, split)` opens one dataset."""
    if saved is None and settings.dataset.fitted is not None:
        saved = record_in(settings.dataset.fitted)
    parts: dict[str, Data] = {}
    splits = JointSplit(settings, parts)

    def open_part(name: str, record: Any, classes: list[Any] | None = None) -> None:
        with naming_the_part(name):
            parts[name] = open_data(settings.parts[name], record, classes, partial(splits.of, name))
            if parts[name].is_stream:
                raise ConfigError("A stream has no rows to count.\nMix map-style datasets.")

    for name in settings.parts:
        open_part(name, saved and record_of_part(saved, name))
    if settings.reads_files and saved is None:
        _fit_together(parts, open_part)
    else:
        _take_step(Data.fit, parts)
    _take_step(Data.build, parts)
    require_one_input({name: part.fields for name, part in parts.items()})
    require_one_meaning(parts)
    record = MixtureRecord(settings.dataset, saved, parts) if settings.reads_files else None
    return Mixture(settings, parts, splits, record, *next(iter(parts.values())).conditions)


def _fit_together(parts: dict[str, Data], reopen: Callable[..., None]) -> None:
    """Each part gets the classes of all, and what is fitted to the training rows of all."""
    listed = {n: p.reader.labels.classes for n, p in parts.items() if p.reader.labels}
    own = {name: classes for name, classes in listed.items() if classes}
    require_comparable_classes(own)
    for name in own:
        if own[name] != (classes := all_classes(list(own.values()))):
            reopen(name, None, classes)
    _take_step(Data.fit, parts)
    require_one_input({name: part.reader.fields(part.fitted) for name, part in parts.items()})
    for name, changes in read_alike(parts).items():
        if changes and (record := parts[name].record):
            notes = parts[name].reader.notes
            reopen(name, record.draft(changes))
            if "columns" in changes:  # the new notes compare it with another part's scaling
                parts[name].reader.notes = notes
            parts[name].fit()
    shared = fit_to_all(parts)
    for part in parts.values():
        part.fitted.update(shared)


def _take_step(step: Callable[[Data], Data], parts: Mapping[str, Data]) -> None:
    for name, part in parts.items():
        with naming_the_part(name):
            step(part)
