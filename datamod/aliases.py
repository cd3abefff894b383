"""Names for the values whose types only the user knows. Everything else has a real type."""

from typing import Any, TypeAlias

Sample: TypeAlias = Any  # what a dataset returns for one row, or a part of that
Batch: TypeAlias = Any  # what a collate makes of several samples, or a part of that
Cell: TypeAlias = Any  # one row's value in one column, as the user's file or object holds it
State: TypeAlias = dict[str, Any]  # plain data that goes into a checkpoint
Config: TypeAlias = dict[str, Any]  # a run's settings or one group of them, as users write them
