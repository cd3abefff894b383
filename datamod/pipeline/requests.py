"""From the records of a request to batches, as a checkpoint's run made them for evaluation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import fields, replace
from typing import Any

from datamod.config.parse import Settings
from datamod.config.schema.datasets import CustomDatasetOptions
from datamod.config.schema.files.tables import TableOptions
from datamod.datasets.presets.records import RecordsReader, with_fields
from datamod.datasets.reader import DatasetReader
from datamod.datasets.ready.custom import CustomReader
from datamod.datasets.rows.records import as_cell
from datamod.errors import ConfigError
from datamod.pipeline.collate import CollateContext
from datamod.pipeline.data.checkpoint_record import CheckpointRecord
from datamod.pipeline.data.dataset import FileData, ReadyData, SplitData
from datamod.pipeline.data.source import ReadySource, Source, open_reader
from datamod.pipeline.factory import aspects_of
from datamod.pipeline.mixture.record import record_of_part
from datamod.pipeline.transforms import Transforming
from datamod.sources.views import split_view

_NOT_FOR_RECORDS = ("cache", "where", "train_where", "exclude", "pack")


class Requests:
    """Reads no file of the training. `saved` is its record, and `input` is as in `Info`."""

    def __init__(self, settings: Settings, saved: Any, input: str | None) -> None:
        first, *others = [*settings.parts.items()] or [("", settings)]
        self._others = [  # a mixture's parts that take other columns than the first
            Requests(replace(settings, dataset=part.dataset, parts={}), own, input)
            for name, part in others
            if saved and _columns(own := record_of_part(saved, name)) != _columns(saved)
        ]
        self._settings = settings = replace(settings, dataset=first[1].dataset, parts={})
        self._input, self._record = input or "0", None
        self._transforming = Transforming(settings.transform, bool(saved), aspects_of(settings))
        self._context = self._transforming.context(predicts=True)
        self._kept: dict[str, Any] = {}
        self._steps: dict[Any, tuple[Any, Any, Any]] = {}
        if saved:
            self._record = record = CheckpointRecord(settings.dataset, saved)
            record.content = with_fields(record.saved or {})
            fitted, classes = record.content["fitted"], record.content["classes"]
            self._context = replace(self._context, fitted=fitted, classes=classes)
            keys = {key.name for key in fields(TableOptions)}.difference(_NOT_FOR_RECORDS)
            self._option = TableOptions(
                **{k: v for k, v in vars(record.option).items() if k in keys}
            )

    @property
    def input_kind(self) -> str | None:
        """That of the first field, if the samples are made of fields."""
        saved = (self._context.fitted or {}).get("fields", {})
        return next((each["keys"]["kind"] for each in saved.values()), None)

    def read(self, records: Sequence[Any]) -> SplitData:
        """They are not split, and nothing is fitted to them."""
        try:
            return self._read(records)
        except ConfigError:
            for other in self._others:
                with suppress(ConfigError):
                    return other.read(records)
            raise

    def _read(self, records: Sequence[Any]) -> SplitData:
        context, record = self._context, self._record
        if record is None:
            option = CustomDatasetOptions(source=list(map(self._as_sample, records)))
            return ReadyData(ReadySource(CustomReader(option, context), option, context, {}), dict)
        reader: DatasetReader
        if self.input_kind:
            reader = RecordsReader(records, self._option, record.option, context, self._kept)
        elif record.option.name == "series" and all(isinstance(r, Mapping) for r in records):
            series = copy(record.option)
            series.path = list(map(as_cell, records))
            reader = open_reader(series, context)
        else:
            what = "dicts of its rows, or " * (record.option.name == "series")
            raise ConfigError(
                f"dataset={record.option.name} cannot read these records.\nGive {what}one path."
            )
        reader.require_every_row()
        return FileData(Source(reader, self._option, context, {}), dict, record)

    def batches(self, data: SplitData, size: int) -> Iterator[Any]:
        transform, collate, finish = self._steps_for(data)
        view = split_view(data.dataset, None, transform)
        for start in range(0, data.size, size):
            batch = collate([view[row] for row in range(start, min(start + size, data.size))])
            yield finish(batch) if finish else batch

    def _steps_for(self, data: SplitData) -> tuple[Any, Callable[[Any], Any], Any]:
        """What is done to each sample, the collate, and what is done to the batch."""
        key = tuple((name, spec.shape) for name, spec in data.fields.items())
        if steps := self._steps.get(key):
            return steps
        shape = data.input.shape
        has_one_size = (shape is not None and None not in shape) or data.has_arrays
        stages = self._transforming.stages("eval", True, has_one_size, data.fields)
        collating = CollateContext(self._settings, data, stages.sample).steps(stages.batch, True)
        steps = stages.sample, collating["collate_fn"], collating["batch_transform"]
        if data.fields:  # otherwise they depend on what the samples look like
            self._steps[key] = steps
        return steps

    def _as_sample(self, given: Any) -> Any:
        """A sample of a user's own dataset. The input alone gets the place that it has there."""
        if isinstance(given, Mapping | tuple):
            return given
        name = self._input.partition(".")[0]
        return (*[0] * int(name), given) if name.isdecimal() else {name: given}


def _columns(record: Mapping[str, Any]) -> list[Any]:
    saved = record["fitted"].get("fields", {}).values()
    return [record["dataset"], *(each["keys"] for each in saved)]
