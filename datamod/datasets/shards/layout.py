"""The schema of a sharded dataset: its columns and their kinds, merged over all files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self, cast

from datamod.aliases import Cell
from datamod.datasets.column_names import Names
from datamod.datasets.shards.files import SHARD, ShardFiles
from datamod.datasets.shards.formats import lines, tar
from datamod.datasets.shards.formats.base import SCALARS, CellKind, Schema


class ShardLayout(NamedTuple):
    """The columns of the dataset, and the kind of cell that each holds."""

    kinds: dict[str, CellKind]  # of the columns that any training file has
    partitions: list[str]  # the columns that a file's path gives: name=value folders, and `SHARD`
    schemas: list[Schema | None]  # each file's own columns; None if it has no rows

    @classmethod
    def of(cls, shards: ShardFiles, schemas: list[Schema | None]) -> Self:
        training = [s for s, part in zip(schemas, shards.part_names) if s and part == "train"]
        every = joined(filter(None, schemas))
        found = {name: every[name] for name in joined(training) or every}
        if shards.format == "tar":
            found = tar.with_one_image(found)
            found.pop(tar.PAIRED, None)
            found |= {name: found.pop(name) for name in tar.NAMING}
        folders = {
            n: sorted(k) for n, k in lines.kinds(shards.partitions).items() if n not in found
        }
        folders |= {} if SHARD in found | folders else {SHARD: ["text"]}
        kinds = {name: _common_kind(each) for name, each in (found | folders).items()}
        return cls(kinds, list(folders), schemas)

    def first_without(self, name: str) -> int | None:
        """The number of the first file whose rows all lack the column."""
        lacking = (n for n, each in enumerate(self.schemas) if each and not each.get(name))
        return None if name in self.partitions else next(lacking, None)

    def kinds_by_file(self, name: str) -> dict[str, int]:
        """Each kind that the column's values have, with the first file that has it."""
        numbered = reversed(list(enumerate(self.schemas)))
        return {kind: n for n, each in numbered if each for kind in each.get(name, ())}


class ShardNames(Names):
    """Finds columns by name. In a tar, json.label is also `label`, and the only image `image`."""

    def __init__(self, kinds: Mapping[str, CellKind], format: str) -> None:
        inner = [name for name in kinds if format == "tar" and name.startswith("json.")]
        self._short = {name: name[5:] for name in inner if name[5:] not in kinds}
        self._stored = {short: name for name, short in self._short.items()}
        super().__init__(self._short.get(name, name) for name in kinds)
        images = [name for name, kind in kinds.items() if kind == "image"]
        self.image_members = images if format == "tar" else ()
        self._others = self._short | (
            {"image": images[0]} if format == "tar" and len(images) == 1 else {}
        )

    def get(self, name: Cell) -> str | None:
        return self._others.get(name) or super().get(name)

    def stored(self, name: str) -> str:
        """A column's name in the index."""
        return self._stored.get(name, name)


def joined(schemas: Iterable[Schema]) -> Schema:
    """The union of some schemas, with the columns in the order in which they first appear."""
    found: dict[str, set[str]] = {}
    for schema in {id(each): each for each in schemas}.values():  # most files share a schema
        for name, kinds in schema.items():
            found.setdefault(name, set()).update(kinds)
    return {name: sorted(kinds) for name, kinds in found.items()}


def _common_kind(found: Sequence[str]) -> CellKind:
    """The kind that can hold values of all these kinds; mixed if there is none."""
    kinds = set(found)
    if "list" in kinds:  # an empty list fits any kind of list
        kinds.remove("list")
        kinds |= set() if kinds & {"floats", "array", "other"} else {"integers"}
    if len(kinds) == 1:
        return cast(CellKind, kinds.pop())
    if kinds in ({"integer", "float"}, {"integers", "floats"}):
        return "float" if "float" in kinds else "floats"
    return "text" if kinds <= set(SCALARS) else "mixed"
