"""The batches of one of a run's steps, found again from its record."""

from collections.abc import Iterator
from typing import Any

from datamod.epoch.position import Mark, Task
from datamod.errors import ConfigError, StateError
from datamod.pipeline.pipeline import DataPipeline
from datamod.pipeline.tracing import Tracer
from datamod.training.step_record import Leg, Stretch


def pipeline_of(leg: Leg, config: dict[str, Any]) -> DataPipeline:
    """As the leg had it at its start. Data that would now give other rows is refused."""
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


def tasks_of(
    pipeline: DataPipeline, leg: Leg, stretch: Stretch, step: int, rank: int
) -> Iterator[tuple[int, Tracer, Task]]:
    """The rank's batches in the step, each with the Trainer's number for it."""
    tracer = Tracer(pipeline.factory(), rank, leg.world_size, Mark(*stretch.known))
    for batch in stretch.batches_of(step):
        position = stretch.position + (batch - stretch.batch) * tracer.plan.width
        yield batch, tracer, (task := tracer.task(Mark(stretch.epoch, batch, position)))
        if task[1].over:
            return
