"""Each job's status and metrics, in files that outlast a launcher's failure."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from datamod.system.atomic_write import write_atomically


@dataclass
class Run:
    """One job of a sweep, with its outcome."""

    number: int
    settings: dict[str, str]  # the swept keys and their values
    status: Literal["done", "failed", "unfinished", "not run"] = "not run"
    metrics: dict[str, float | None] = field(default_factory=dict)
    seconds: float | None = None
    cause: str = ""
    folder: str = ""


@dataclass(frozen=True)
class Records:
    """The files through which a sweep's jobs report. No other sweep or release reads them."""

    folder: Path

    def save(self, run: Run) -> None:
        """Saves a job's status."""
        write_atomically(self.folder / f"{run.number}.json", json.dumps(asdict(run)).encode())

    def runs(self) -> list[Run]:
        """Returns the jobs that have begun."""
        return [Run(**json.loads(path.read_bytes())) for path in self.folder.glob("[0-9]*.json")]

    def config_file(self, number: int) -> Path:
        """Returns the file from which a job's ranks read their settings."""
        return self.folder / f"{number}.yaml"

    def report(self, number: int, metrics: dict[str, float | None]) -> None:
        """Saves a job's metrics outside its folder, which jobs may share (hydra.sweep.subdir)."""
        write_atomically(self.folder / f"{number}.metrics", json.dumps(metrics).encode())

    def metrics(self, number: int) -> dict[str, float | None]:
        """Returns what `report` has saved."""
        return dict(json.loads((self.folder / f"{number}.metrics").read_bytes()))

    def blame(self, number: int, cause: str) -> None:
        """Saves why a job failed. Only the first cause is kept: other ranks fail from it."""
        with suppress(FileExistsError), self._cause_file(number).open("xb") as file:
            file.write(cause.encode(errors="backslashreplace"))

    def cause(self, number: int) -> str:
        """Returns what `blame` has saved, or ""."""
        file = self._cause_file(number)
        return file.read_text("utf-8", "replace") if file.exists() else ""

    def _cause_file(self, number: int) -> Path:
        return self.folder / f"{number}.cause"
