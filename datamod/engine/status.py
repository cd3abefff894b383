"""What a loader tells others about itself."""

from typing import NamedTuple


class Route(NamedTuple):
    """The path that a loader's batches take."""

    backend: str  # "inline", "thread" or "process"
    workers: int  # 0 if it is inline
    why: str  # it has that backend
    is_tuned: bool  # num_workers="auto" chooses the backend by timing batches
    obstacle: str | None  # to gathering whole batches from arrays; None if it does that
    order: str
    device: str | None
    ranks: str | None
    undeclared: str | None  # the part that keeps "auto" inline for want of `worker_safe`
    has_doubts: bool  # "auto" is inline because workers went wrong

    def in_words(self) -> dict[str, str]:
        """The lines of `DataLoader.explain()`, by their headings."""
        reading = "gather: whole batches are taken from the arrays, with no Python for each row"
        if self.obstacle is not None:
            reading = f"sample by sample, because {self.obstacle}"
        count = "" if self.backend == "inline" else f", {self.workers} workers"
        lines = {
            "reading": reading,
            "backend": f"{self.backend}{count} ({self.why})",
            "order": self.order,
            "device": self.device,
            "ranks": self.ranks,
        }
        return {heading: text for heading, text in lines.items() if text is not None}


class Stats(NamedTuple):
    """A loader's figures on this rank, over all its passes."""

    waited: float  # seconds that the consumer has spent in next()
    workers: int  # in use now
    is_tuning: bool  # num_workers="auto" has yet to settle on that number
    skipped: int  # samples that on_error="skip" has left out
    replaced: int  # rows that were delivered in place of batches that it had emptied
