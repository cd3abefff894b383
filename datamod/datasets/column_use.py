"""Which of the files' columns a run learns from, and which it leaves out."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self, runtime_checkable

from datamod.datasets.reader import Fitted


class ColumnUse(NamedTuple):
    """Every column of the files, by the name that it has there, in one of three lists."""

    inputs: list[str]
    targets: list[str]
    left_out: list[str]

    @classmethod
    def of(
        cls, columns: Iterable[str], inputs: Iterable[str | None], targets: Iterable[str | None]
    ) -> Self:
        """Those of the `columns` that are neither inputs nor targets are left out."""
        given, learnt = (
            [name for name in names if name is not None] for names in (inputs, targets)
        )
        used = {*given, *learnt}
        return cls(given, learnt, [name for name in columns if name not in used])


@runtime_checkable
class HasColumns(Protocol):
    """A reader of files whose columns, members or arrays have names."""

    def column_use(self, fitted: Fitted) -> ColumnUse: ...
