"""The readers of dataset=custom and dataset=digits, which wrap dataset objects."""

from collections.abc import Mapping
from typing import Any

from torch.utils import data

from datamod.config.schema.datasets import CustomDatasetOptions, DigitsOptions
from datamod.config.targets import build, is_spec
from datamod.datasets.column_names import rows_by_part
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.ready.digits import load_digits
from datamod.errors import ConfigError
from datamod.indices import end_to_end, length_of


class CustomReader(DatasetReader):
    """Builds the user's datasets for train, val and test. It declares no fields."""

    def __init__(self, options: CustomDatasetOptions, context: ReadContext) -> None:
        train = build("dataset.source", options.source)
        is_stream = isinstance(train, data.IterableDataset)
        _check("dataset.source", "train", train, is_stream)
        self._datasets, pieces = {"train": train}, {"train": train}
        for part in ("val", "test"):
            key, given = f"dataset.{part}_source", getattr(options, f"{part}_source")
            if (sets := _named_sets(given, train)) is None and given is not None:
                self._datasets[part] = pieces[part] = build(key, given)
                _check(key, part, pieces[part], is_stream)
            elif sets:
                for name, each in sets.items():
                    pieces[f"{part}/{name}"] = sets[name] = build(f"{key}.{name}", each)
                    _check(f"{key}.{name}", f"{part}/{name}", sets[name], is_stream)
                join = data.ChainDataset if is_stream else data.ConcatDataset
                self._datasets[part] = join(list(sets.values()))
        self.size = None
        if is_stream:
            self._datasets |= pieces
        else:
            sizes = [len(dataset) for dataset in self._datasets.values()]
            self.size, self.parts = sum(sizes), rows_by_part(list(self._datasets), sizes)
            spans = end_to_end({name: len(dataset) for name, dataset in pieces.items()})
            self.sets = {name: rows for name, rows in spans.items() if "/" in name}

    def dataset(self, fitted: Fitted) -> dict[str, Any]:
        return self._datasets

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return {}


class DigitsReader(CustomReader):
    def __init__(self, options: DigitsOptions, context: ReadContext) -> None:
        super().__init__(CustomDatasetOptions(source=load_digits()), context)


def _named_sets(given: Any, train: object) -> dict[str, Any] | None:
    """The datasets of a val or test source by name, or None if it is one dataset."""
    if isinstance(given, Mapping):
        return None if is_spec(given) else {str(name): each for name, each in given.items()}
    if _lists_datasets(given) and not _lists_datasets(train):
        return {str(number): each for number, each in enumerate(given)}
    return None


def _lists_datasets(given: object) -> bool:
    def is_dataset(item: object) -> bool:
        is_from_hugging_face = type(item).__module__.startswith("datasets.")
        return isinstance(item, data.Dataset) or is_spec(item) or is_from_hugging_face

    return isinstance(given, list | tuple) and len(given) > 0 and all(map(is_dataset, given))


def _check(key: str, part: str, dataset: Any, is_stream: bool) -> None:
    what = f"{key} is a {type(dataset).__name__}"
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
