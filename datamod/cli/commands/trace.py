"""`datamod trace`: the rows that one of a run's steps was trained on, as CSV."""

import sys
from typing import Any

from datamod.cli.outputs import save_output
from datamod.cli.saved_runs import SavedRun, parser_for
from datamod.config.hydra.overrides import output_file
from datamod.errors import ConfigError
from datamod.system.spreadsheets import as_line


def main(arguments: list[str]) -> None:
    parser = parser_for("trace", __doc__, "dataset.path=moved.csv")
    parser.add_argument("--step", type=int, required=True, help="the optimizer's, as in the logs")
    parser.add_argument("--rank", type=int, help="default: all")
    parser.add_argument("--html", metavar="FILE", help="also write a page with the batches")
    given = parser.parse_intermixed_args(arguments)
    run, step = SavedRun(given.run), given.step
    page = given.html and output_file("--html", given.html, (".html", ".htm")).expanduser()
    if page and page.suffix not in (".html", ".htm") and page.exists():
        raise ConfigError(f"--html {page} would replace a file that is no page.\nChoose another.")
    if step < 0:
        raise ConfigError(f"--step {step} is negative.\nSteps count from 0.")

    from datamod.inspection.render.html import as_table
    from datamod.inspection.render.tables import printable
    from datamod.training.applying.traced import pipeline_of, tasks_of
    from datamod.training.step_record import find_step

    leg, stretch = find_step(run.folder, step)
    if given.rank is not None and given.rank not in range(leg.world_size):
        raise ConfigError(
            f"There was no rank {given.rank} at step {step}.\nSet --rank from 0 to "
            f"{leg.world_size - 1}, or remove it."
        )
    pipeline = pipeline_of(leg, run.earlier_config(leg.config, given.overrides))
    ranks = range(leg.world_size) if given.rank is None else [given.rank]
    lines: list[dict[str, Any]] = []
    batches = {}
    for rank in ranks:
        for batch, tracer, task in tasks_of(pipeline, leg, stretch, step, rank):
            rows = tracer.rows(task)
            lines += [
                {"rank": rank, "batch": batch, "row": row} | place
                for row, place in zip(rows.tolist(), pipeline.places(rows))
            ]
            batches[f"Rank {rank}, batch {batch}"] = tracer, task
    table = as_table([{name: str(cell) for name, cell in line.items()} for line in lines])
    print(*(as_line(map(printable, row), ",") for row in [table.head, *table.rows]), sep="", end="")

    summary = f"epoch {stretch.epoch}, world size {leg.world_size}, {len(lines):,} rows"
    if any(first <= step <= last for first, last in leg.skip_steps):
        summary += "; skip_steps left it out"
    if pipeline.settings.loader.on_error == "skip":
        summary += ", with any that on_error=skip left out"
    print(f"step:    {step}, {summary}", file=sys.stderr)
    if page:
        from datamod.inspection.inspected import Inspected
        from datamod.inspection.render.batch import batch_examples
        from datamod.inspection.render.html import samples_page

        inspected = Inspected(pipeline.factory())
        shown = {
            title: batch_examples(inspected, tracer.batch(task), tracer.drawn(task))
            for title, (tracer, task) in batches.items()
        }
        text = samples_page(f"Step {step}", f"{run.folder}: {summary}", shown, {"Rows": [table]})
        save_output("--html", page, text.encode())
        print(f"saved:   {page}", file=sys.stderr)
