"""`datamod trace`: the rows that one of a run's steps was trained on, as CSV."""

import sys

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

    from datamod.inspection.render.tables import printable
    from datamod.training.applying.traced import TracedStep
    from datamod.training.step_record import find_step

    leg, stretch = find_step(run.folder, step)
    config = run.earlier_config(leg.config, given.overrides)
    traced = TracedStep(leg, stretch, config, step, given.rank)
    for cells in [traced.table.head, *traced.table.rows]:
        print(as_line(map(printable, cells), ","), end="")
    print(f"step:    {step}, {traced.summary}", file=sys.stderr)
    if page:
        save_output("--html", page, traced.page(str(run.folder)).encode())
        print(f"saved:   {page}", file=sys.stderr)
