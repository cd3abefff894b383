"""Loading a Hugging Face dataset, and joining its splits into one sequence of rows."""

import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from datamod.config.schema.files.arrays import HuggingFaceOptions
from datamod.datasets.column_names import PART_NAMES, is_hub_name, part_named, rows_by_part
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables.io.files import left_out_tables
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, abbreviate
from datamod.indices import spread
from datamod.sources.mapped import WatchedFile

if TYPE_CHECKING:
    from datasets import Dataset, Features

_WATCHED = 8  # files that are checked for changes


def load_splits(library: ModuleType, option: HuggingFaceOptions) -> dict[str, "Dataset"]:
    """The dataset's splits that have rows, by name. `library` is the module `datasets`."""
    path = stored_path(option.path or "")
    is_name = is_hub_name(option.path) and not path.exists()
    is_saved = any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))
    if not is_name and not path.is_dir():
        raise ConfigError(
            f"dataset.path={option.path} is not a folder.\nGive one that save_to_disk wrote, or a "
            "name such as org/dataset. For one file, use dataset=table or dataset=text."
        )
    if is_saved and (option.subset or option.revision):
        raise ConfigError(
            f"{path} was written by save_to_disk, and has no subsets or revisions.\n"
            "Remove dataset.subset and dataset.revision."
        )
    if path.is_dir() and not is_saved:
        _refuse_job_folder(path)
    files: dict[str, list[str]] = {}
    try:
        if is_saved:
            found = library.load_from_disk(str(path))
        else:
            where = option.path if is_name else str(path)
            found = library.load_dataset(where, option.subset, revision=option.revision)
            if not is_name:
                files = library.load_dataset_builder(where, option.subset).config.data_files or {}
    except Exception as error:  # the library raises all kinds
        way_out = (
            "No folder has that name either. Check the name, dataset.subset and the network."
            if is_name
            else "Check that the folder is whole, or save it again."
        )
        raise ConfigError(f"Cannot load dataset.path={option.path}: {error}\n{way_out}") from None
    _refuse_misread_files(library, path, files)
    splits = found if isinstance(found, dict) else {"train": found}
    if not (filled := {str(name): rows for name, rows in splits.items() if len(rows)}):
        raise ConfigError(f"dataset.path={option.path} has no rows.\nCheck how it was made.")
    return filled


def _refuse_job_folder(folder: Path) -> None:
    """Refuses a folder with unfinished or deleted files, which load_dataset would read too."""
    if needless := [file for file in left_out_tables(folder) if file.suffix == ".parquet"]:
        raise ConfigError(
            f"{folder} has files that are private, unfinished or deleted, such as {needless[0]}.\n"
            "Use dataset=table or dataset=text, which leave them out, or move them away."
        )


def _refuse_misread_files(library: ModuleType, folder: Path, files: dict[str, list[str]]) -> None:
    """Refuses files if load_dataset would ignore their split=test folder or their class names."""
    way_out = "Use dataset=shards, which obeys what each file says."
    features = {}
    for split, file in ((split, Path(file)) for split, own in files.items() for file in own):
        name = Path(os.path.relpath(file, folder.resolve()))
        named = {part_named(piece) for piece in name.parts if "=" in piece} - {""}
        if named - {part_named(str(split))}:
            raise ConfigError(f"load_dataset puts {name} in the split {split}.\n{way_out}")
        if file.suffix == ".parquet":
            features[str(name)] = library.Features.from_arrow_schema(pq.read_schema(file))
    if features:
        _require_same_classes(features, "files", way_out)


def watched_shards(rows: "Dataset") -> list[WatchedFile]:
    """A few of the dataset's files, to notice if it is saved anew, which rewrites them all."""
    paths = [shard["filename"] for shard in rows.cache_files]
    return [WatchedFile(paths[place]) for place in spread(len(paths), _WATCHED)]


def join_splits(
    library: ModuleType, splits: dict[str, "Dataset"], notes: list[str]
) -> tuple["Dataset", Parts | None]:
    """Train, val and test concatenated, still memory-mapped, and the rows of each part."""
    if len(splits) == 1:
        return next(iter(splits.values())).with_format(None), None
    names = {PART_NAMES.get(name.lower()): name for name in reversed(splits)}
    if "train" not in names:
        raise ConfigError(
            f"The dataset has the splits {', '.join(splits)}, and none is called train.\n"
            "Rename them, or give the folder of one of them."
        )
    chosen = {part: names[part] for part in PARTS if part in names}
    if others := [name for name in splits if name not in chosen.values()]:
        notes.append(f"Left out, as they are not train, val or test: {', '.join(others)}.")
    features = {name: splits[name].features for name in chosen.values()}
    _require_same_classes(
        features, "splits", "Number them alike, as with align_labels_with_mapping()."
    )
    try:
        rows = library.concatenate_datasets([splits[n].with_format(None) for n in chosen.values()])
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"The splits differ in their columns: {error}\nGive them the same features, as with "
            "cast()."
        ) from None
    return rows, rows_by_part(list(chosen), [len(splits[name]) for name in chosen.values()])


def _require_same_classes(features: dict[str, "Features"], what: str, way_out: str) -> None:
    """Refuses columns whose classes differ, because concatenation keeps only the class ids."""
    (first, expected), *others = features.items()
    for split, own in others:
        for column in (name for name in expected if name in own):
            kinds = (getattr(each[column], "feature", each[column]) for each in (expected, own))
            ours, theirs = (getattr(kind, "names", None) for kind in kinds)
            if ours and theirs and ours != theirs:
                raise ConfigError(
                    f"The {what} differ in the classes of {column}: {first} has "
                    f"{abbreviate(ours)}, and {split} has {abbreviate(theirs)}.\n{way_out}"
                )
