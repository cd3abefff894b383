"""Opens and fits a mixture's datasets ("parts") together, so that class and token ids agree."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

from datamod.aliases import Cell, State
from datamod.config.mixtures import naming_the_part
from datamod.config.parse import Settings
from datamod.datasets.composed import ComposedReader
from datamod.datasets.reader import DatasetReader, Fitted
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.pipeline.data import steps
from datamod.pipeline.data.checkpoint_record import record_in
from datamod.pipeline.data.steps import Opened, Opener
from datamod.pipeline.mixture.data import Mixture, all_classes, of_each, require_comparable_classes
from datamod.pipeline.mixture.fields import require_one_input, require_one_meaning
from datamod.pipeline.mixture.record import MixtureRecord, record_of_part
from datamod.pipeline.mixture.splits import JointSplit


def read_mixture(settings: Settings, saved: State | None, open_data: Opener) -> Mixture:
    """Takes a mixture's parts through the steps of `data.steps`, and joins them."""
    if saved is None and settings.dataset.fitted is not None:
        saved = record_in(settings.dataset.fitted)
    opened = _open_parts(settings, saved, open_data)
    splits = JointSplit(settings, opened)
    if settings.reads_files and saved is None:
        _fit_parts(opened, splits)
    else:
        of_each(opened, lambda part: steps.fit(part, dict))
    parts = {}
    for name, part in opened.items():
        with naming_the_part(name):
            parts[name] = steps.build(part, partial(splits.of, name))
    require_one_input({name: part.fields for name, part in parts.items()})
    require_one_meaning(parts)
    record = MixtureRecord(settings.dataset, saved, parts) if settings.reads_files else None
    return Mixture(settings, parts, splits, record)


def _open_parts(settings: Settings, saved: State | None, open_data: Opener) -> dict[str, Opened]:
    """Opens the parts, and reopens any whose classes differ from the union of all classes."""

    def open_part(name: str, classes: list[Cell] | None = None) -> Opened:
        with naming_the_part(name):
            part = open_data(settings.parts[name], saved and record_of_part(saved, name), classes)
            if part.source.is_stream:
                raise ConfigError("A stream has no rows to count.\nMix map-style datasets.")
            return part

    opened = {name: open_part(name) for name in settings.parts}
    own = {name: found for name, part in opened.items() if (found := _classes(part.source.reader))}
    if saved is None and own:
        require_comparable_classes(own)
        classes = all_classes(list(own.values()))
        if any(part.source.reader.target_classes for part in opened.values()):
            classes = list(dict.fromkeys(chain(*own.values())))  # unsorted: background stays 0
        opened |= {name: open_part(name, classes) for name in own if own[name] != classes}
    return opened


def _classes(reader: DatasetReader) -> list[Cell] | None:
    """The class names of the reader's labels, or else of its tags, masks or boxes."""
    return reader.target_classes if reader.labels is None else reader.labels.names


def _fit_parts(opened: Mapping[str, Opened], splits: JointSplit) -> None:
    """Fits preprocessing to all parts' training rows, and stores it in each part's record."""
    alike: dict[Callable[..., list[Fitted]], dict[str, tuple[DatasetReader, Indices]]] = (
        defaultdict(dict)
    )
    for name, (source, _) in opened.items():
        reader = source.reader
        together = reader.fit_together if isinstance(reader, ComposedReader) else _fit_in_turn
        alike[together][name] = reader, splits.of(name)["train"]
    for together, parts in alike.items():
        for name, fitted in zip(parts, together(list(parts.values()))):
            source, record = opened[name]
            assert record is not None
            record.keep(source.reader, fitted)


def _fit_in_turn(parts: Sequence[tuple[DatasetReader, Indices]]) -> list[Fitted]:
    """Fits readers one by one. Those that learn from inputs share the first fit of their type."""
    firsts: dict[type, Fitted] = {}
    fitted = []
    for reader, train in parts:
        own = reader.fit(train)
        fitted.append(firsts.setdefault(type(reader), own) if reader.learns_inputs else own)
    return fitted
