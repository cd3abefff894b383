"""Preprocesses and batches the records given to a loaded model, as its run did for evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import fields, replace
from typing import Any

from datamod.aliases import Batch, Sample, State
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
from datamod.pipeline.transforms import TransformPlan
from datamod.sources.views import split_view
from datamod.transforms.base import Step

_NOT_FOR_RECORDS = ("cache", "where", "train_where", "exclude", "pack")


_BatchSteps = tuple[Step | None, Step, Step | None]


class Requests:
    """Reads and batches records for `datamod.load`, without the training files.

    `saved` is the checkpoint's record of the dataset, and `input` is `Info.input`.
    """

    def __init__(self, settings: Settings, saved: State | None, input: str | None) -> None:
        first, *others = [*settings.parts.items()] or [("", settings)]
        self._others = [  # a mixture's parts that take other columns than the first
            Requests(replace(settings, dataset=part.dataset, parts={}), own, input)
            for name, part in others
            if saved and _columns(own := record_of_part(saved, name)) != _columns(saved)
        ]
        self._settings = settings = replace(settings, dataset=first[1].dataset, parts={})
        self._input, self._record = input or "0", None
        self._transforms = TransformPlan(settings.transform, bool(saved), aspects_of(settings))
        self._context = self._transforms.context(predicts=True)
        self._kept: dict[str, Any] = {}
        self._steps: dict[object, _BatchSteps] = {}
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
        """The kind of the first field, such as "image". None if the run had no fields."""
        saved = (self._context.fitted or {}).get("fields", {})
        return next((each["keys"]["kind"] for each in saved.values()), None)

    def read(self, records: Sequence[Sample]) -> SplitData:
        """The records as `SplitData`. In a mixture, the first part that can read them is used."""
        try:
            return self._read(records)
        except ConfigError:
            for other in self._others:
                with suppress(ConfigError):
                    return other.read(records)
            raise

    def _read(self, records: Sequence[Sample]) -> SplitData:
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

    def batches(self, data: SplitData, size: int) -> Iterator[Batch]:
        transform, collate, finish = self._steps_for(data)
        view = split_view(data.dataset, None, transform)
        for start in range(0, data.size, size):
            batch = collate([view[row] for row in range(start, min(start + size, data.size))])
            yield finish(batch) if finish else batch

    def _steps_for(self, data: SplitData) -> _BatchSteps:
        """The per-sample transform, the collate function and the batch transform."""
        key = tuple((name, spec.shape) for name, spec in data.fields.items())
        if steps := self._steps.get(key):
            return steps
        stages = self._transforms.stages("eval", True, data.has_one_size, data.fields)
        collating = CollateContext(self._settings, data, stages.sample).steps(stages.batch, True)
        steps = stages.sample, collating["collate_fn"], collating["batch_transform"]
        if data.fields:  # without declared fields, the steps depend on the samples
            self._steps[key] = steps
        return steps

    def _as_sample(self, given: Sample) -> Sample:
        """The record as a sample of the user's dataset. A bare input is put in a tuple or dict."""
        if isinstance(given, Mapping | tuple):
            return given
        name = self._input.partition(".")[0]
        return (*[0] * int(name), given) if name.isdecimal() else {name: given}


def _columns(record: State) -> list[object]:
    saved = record["fitted"].get("fields", {}).values()
    return [record["dataset"], *(each["keys"] for each in saved)]
