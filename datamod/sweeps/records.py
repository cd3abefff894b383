"""What has become of each job. It is kept in files, which outlast any launcher's failure."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from datamod.system.atomic_write import write_atomically


@dataclass
class Run:
    number: int
    settings: dict[str, str]  # the swept ones
    status: Literal["done", "failed", "unfinished", "not run"] = "not run"
    metrics: dict[str, float | None] = field(default_factory=dict)
    seconds: float | None = None
    cause: str = ""
    folder: str = ""


@dataclass(frozen=True)
class Records:
    """One sweep's own files. No other sweep or release reads them."""

    folder: Path

    def save(self, run: Run) -> None:
        write_atomically(self.folder / f"{run.number}.json", json.dumps(asdict(run)).encode())

    def runs(self) -> list[Run]:
        return [Run(**json.loads(path.read_bytes())) for path in self.folder.glob("[0-9]*.json")]

    def config_file(self, number: int) -> Path:
        return self.folder / f"{number}.yaml"

    def report(self, number: int, metrics: dict[str, float | None]) -> None:
        """Not through the run's folder, which a user's hydra.sweep.subdir may give to several."""
        write_atomically(self.folder / f"{number}.metrics", json.dumps(metrics).encode())

    def metrics(self, number: int) -> dict[str, float | None]:
        return dict(json.loads((self.folder / f"{number}.metrics").read_bytes()))

    def blame(self, number: int, cause: str) -> None:
        """The first cause stands: the other ranks only fail because that one has gone."""
        with suppress(FileExistsError), self._cause_file(number).open("xb") as file:
            file.write(cause.encode(errors="backslashreplace"))

    def cause(self, number: int) -> str:
        file = self._cause_file(number)
        return file.read_text("utf-8", "replace") if file.exists() else ""

    def _cause_file(self, number: int) -> Path:
        return self.folder / f"{number}.cause"
