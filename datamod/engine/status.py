"""The results of `DataLoader.route()` and `DataLoader.stats()`."""

from typing import NamedTuple


class Route(NamedTuple):
    """How a loader reads, orders and delivers its batches."""

    backend: str  # "inline", "thread" or "process"
    workers: int  # 0 if it is inline
    why: str  # the reason for that backend
    is_tuned: bool  # num_workers="auto" chooses the backend by timing batches
    obstacle: str | None  # why batches cannot be gathered from arrays; None if they are
    order: str  # where the order comes from, and how it resumes
    device: str | None  # how batches reach the device, if there is one
    ranks: str | None  # how the ranks share the data, if they do
    undeclared: str | None  # the object whose missing `worker_safe` keeps "auto" inline
    has_doubts: bool  # "auto" fell back to inline because workers failed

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
    """A loader's statistics on this rank, over all its passes.

    Attributes:
        waited: the seconds that the consumer has spent waiting for batches.
        workers: the number in use now.
        is_tuning: whether `num_workers="auto"` has yet to decide on that number.
        skipped: the samples that `on_error="skip"` has left out.
        replaced: the rows delivered in place of batches whose samples were all skipped.
    """

    waited: float
    workers: int
    is_tuning: bool
    skipped: int
    replaced: int
