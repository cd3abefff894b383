"""What a checkpoint stores about the datasets ("parts") of a mixture."""

from collections.abc import Mapping

from datamod.aliases import State
from datamod.config.mixtures import in_part
from datamod.config.schema.base import Options
from datamod.datasets.reader import DatasetReader
from datamod.errors import StateError
from datamod.pipeline.data.checkpoint_record import CheckpointRecord
from datamod.pipeline.data.dataset import SplitData


def record_of_part(saved: State, name: str) -> State:
    """A part's record within a mixture's record. An unknown part gets the first part's record."""
    return saved.get("parts", {}).get(name, saved)  # type: ignore[no-any-return]


class MixtureRecord(CheckpointRecord):
    """The records of all parts, under "parts".

    The first part's record is repeated at the top level, so that the checkpoint can also be used
    with a single dataset.
    """

    def __init__(
        self, option: Options, saved: State | None, parts: Mapping[str, SplitData]
    ) -> None:
        self.option, self.saved, self.is_restored = option, saved, saved is not None
        self._parts = {
            name: (part.record, part.reader) for name, part in parts.items() if part.record
        }
        contents = {
            name: {key: value for key, value in record.content.items() if key != "parts"}
            for name, (record, _) in self._parts.items()
        }
        self.content = next(iter(contents.values())) | {"parts": contents}
        records = [record for record, _ in self._parts.values()]
        self.is_training_data = self._has_its_parts and all(r.is_training_data for r in records)

    def equals(self, saved: State) -> bool:
        then = saved.get("parts", {})
        is_alike = list(then) == list(self._parts)
        return is_alike and all(own.equals(then[name]) for name, (own, _) in self._parts.items())

    def confirm(self) -> None:
        self.saved = self.content
        self.is_restored = self.is_training_data = True
        for record, _ in self._parts.values():
            record.confirm()

    def accept_corrections(self) -> None:
        for record, reader in self._parts.values():
            if reader.corrected:  # the other parts can still be compared
                record.accept_corrections()

    def require_training_data(self) -> None:
        if not self._has_its_parts:
            then = ", ".join((self.saved or {}).get("parts", ())) or "none"
            raise StateError(
                f"The checkpoint was trained on other parts ({then}) than the mixture has now "
                f"({', '.join(self._parts)}).\nKeep them, in that order; a share of 0 leaves one "
                "out. Or start a new run from its weights, with init_from."
            )
        for name, (record, _) in self._parts.items():
            try:
                record.require_training_data()
            except StateError as error:
                raise StateError(in_part(name, str(error))) from None

    def doubt(self, split: str, reader: DatasetReader) -> str | None:
        doubts = ((name, record.doubt(split, own)) for name, (record, own) in self._parts.items())
        return next((in_part(name, doubt) for name, doubt in doubts if doubt), None)

    @property
    def _has_its_parts(self) -> bool:
        return self.saved is None or list(self.saved.get("parts", ())) == list(self._parts)
