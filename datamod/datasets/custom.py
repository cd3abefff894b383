"""Datasets that come ready-made. They declare no fields, so their samples are looked at."""

from typing import Any

from torch.utils import data

from datamod.config.schema.datasets import CustomDatasetOptions, DigitsOptions
from datamod.config.targets import build
from datamod.datasets.column_names import rows_by_part
from datamod.datasets.digits import load_digits
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.errors import ConfigError
from datamod.indices import length_of

_KEYS = {"train": "source", "val": "val_source", "test": "test_source"}


class CustomReader(DatasetReader):
    def __init__(self, options: CustomDatasetOptions, context: ReadContext) -> None:
        self._datasets = {
            part: build(f"dataset.{key}", getattr(options, key))
            for part, key in _KEYS.items()
            if getattr(options, key) is not None
        }
        is_stream = isinstance(self._datasets["train"], data.IterableDataset)
        for part, dataset in self._datasets.items():
            _check(part, dataset, is_stream)
        self.size = None
        if not is_stream:
            sizes = [len(dataset) for dataset in self._datasets.values()]
            self.size, self.parts = sum(sizes), rows_by_part(list(self._datasets), sizes)

    def dataset(self, fitted: Fitted) -> dict[str, Any]:
        return self._datasets

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return {}


class DigitsReader(CustomReader):
    def __init__(self, options: DigitsOptions, context: ReadContext) -> None:
        super().__init__(CustomDatasetOptions(source=load_digits()), context)


def _check(part: str, dataset: Any, is_stream: bool) -> None:
    what = f"dataset.{_KEYS[part]} is a {type(dataset).__name__}"
    if isinstance(dataset, tuple) and len(dataset) == 2 and getattr(dataset[0], "shape", None):
        raise ConfigError(
            f"{what} of arrays, which would each be one sample.\nIf they are columns, use "
            "datamod.sources.ArrayDataset(x, y)."
        )
    if isinstance(dataset, data.IterableDataset) != is_stream:
        raise ConfigError(f"{what}, unlike dataset.source.\nMake all parts streams, or none.")
    if is_stream:
        return
    if not hasattr(dataset, "__getitem__") or length_of(dataset) is None:
        raise ConfigError(
            f"{what}, not a dataset.\nIt needs __len__ and __getitem__, or must be an "
            "IterableDataset."
        )
    if not len(dataset):
        raise ConfigError(
            f"{what} with no rows, so the {part} split is empty.\nCheck its arguments."
        )
