"""Rebuilds the batches of one training step from a run's steps.jsonl, for `datamod trace`."""

from datamod.aliases import Config
from datamod.epoch.position import Bookmark, Task
from datamod.errors import ConfigError, StateError
from datamod.inspection.inspected import Inspected
from datamod.inspection.render.batch import batch_examples
from datamod.inspection.render.html import as_table, samples_page
from datamod.pipeline.pipeline import DataPipeline
from datamod.pipeline.tracing import Tracer
from datamod.training.step_record import EpochSteps, Leg


class TracedStep:
    """The rows that one step was trained on, for one `rank`, or for all ranks if it is None.

    Attributes:
        table: a line for each row, with its rank, its batch and its place in the data.
        summary: the epoch, the world size, the number of rows and any caveats.
    """

    def __init__(
        self, leg: Leg, steps: EpochSteps, config: Config, step: int, rank: int | None
    ) -> None:
        if rank is not None and rank not in range(leg.world_size):
            raise ConfigError(
                f"There was no rank {rank} at step {step}.\nSet --rank from 0 to "
                f"{leg.world_size - 1}, or remove it."
            )
        self._step, self._pipeline = step, _pipeline_of(leg, config)
        self._batches: dict[str, tuple[Tracer, Task]] = {}
        known, began = (
            Bookmark(*steps.known),
            Bookmark(steps.epoch, steps.batch, steps.position),
        )
        lines = []
        for each in range(leg.world_size) if rank is None else [rank]:
            tracer = Tracer(self._pipeline.factory(), each, leg.world_size, known, began)
            for batch in steps.batches_of(step):
                position = steps.position + (batch - steps.batch) * tracer.plan.width
                task = tracer.task(Bookmark(steps.epoch, batch, position))
                self._batches[f"Rank {each}, batch {batch}"] = tracer, task
                rows = tracer.rows(task)
                for row, place in zip(rows.tolist(), self._pipeline.places(rows)):
                    line = {"rank": each, "batch": batch, "row": row} | place
                    lines.append({name: str(cell) for name, cell in line.items()})
                if task[1].over:
                    break
        self.table = as_table(lines)
        self.summary = f"epoch {steps.epoch}, world size {leg.world_size}, {len(lines):,} rows"
        if self._pipeline.settings.loader.on_error == "skip":
            self.summary += ", read again to see which on_error=skip leaves"
        if not steps.has_ended:
            self.summary += "; the run has not ended this epoch, and may not have come so far"
        if any(first <= step <= last for first, last in leg.skip_steps):
            self.summary += "; skip_steps left the step out"

    def page(self, run: str) -> str:
        """Returns an HTML page with the step's samples and the table."""
        inspected = Inspected(self._pipeline.factory())
        shown = {
            title: batch_examples(inspected, tracer.batch(task), tracer.drawn(task))
            for title, (tracer, task) in self._batches.items()
        }
        subtitle = f"{run}: {self.summary}"
        return samples_page(f"Step {self._step}", subtitle, shown, {"Rows": [self.table]})


def _pipeline_of(leg: Leg, config: Config) -> DataPipeline:
    """Returns the pipeline as it was at the leg's start or resume, and refuses changed data."""
    assert leg.state is not None
    pipeline, ranks = DataPipeline.from_config(config), {"rank": 0, "world_size": leg.world_size}
    try:
        pipeline.resume(leg.state, **ranks)
        then, now = (s["train"]["fingerprint"] for s in (leg.state, pipeline.state_dict(**ranks)))
        causes = [
            f"its {key} was {then[key]}, and is {now[key]}" for key in then if then[key] != now[key]
        ]
    except StateError as error:
        causes = str(error).splitlines()[:-1] or [str(error)]
    if causes:
        raise ConfigError(
            "The data has changed since the run, so the step's rows cannot be told.\n"
            + "".join(f"  {cause.strip()}\n" for cause in causes)
            + "Restore it, or set dataset.path to a copy of it as it was."
        )
    return pipeline
