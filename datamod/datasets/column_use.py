"""Which of the files' columns a run learns from, and which it leaves out."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self, runtime_checkable

from datamod.datasets.reader import Fitted
from datamod.errors import abbreviate

_MOST_NAMED = 40  # column names in each list of a message


class ColumnUse(NamedTuple):
    """Every column of the files, by the name that it has there, in one of three lists."""

    inputs: list[str]
    targets: list[str]
    left_out: list[str]

    @classmethod
    def of(
        cls, columns: Iterable[str], inputs: Iterable[str | None], targets: Iterable[str | None]
    ) -> Self:
        """Sorts the `columns`. Those that are neither inputs nor targets count as left out."""
        given, learnt = (
            [name for name in names if name is not None] for names in (inputs, targets)
        )
        used = {*given, *learnt}
        return cls(given, learnt, [name for name in columns if name not in used])

    def in_words(self) -> str:
        """A summary such as "inputs age, sex; target outcome; left out id"."""
        lists = {"input": self.inputs, "target": self.targets}
        used = [
            f"{role}{'s' * (len(names) > 1)} {abbreviate(names, _MOST_NAMED)}"
            for role, names in lists.items()
            if names
        ]
        return "; ".join([*used, f"left out {abbreviate(self.left_out, _MOST_NAMED) or 'none'}"])


@runtime_checkable
class HasColumns(Protocol):
    """A reader of files whose columns, members or arrays have names."""

    def column_use(self, fitted: Fitted) -> ColumnUse: ...
