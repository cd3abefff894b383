"""Running a planned sweep to its table, however it ends."""

import signal
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from datamod.sweeps.job import SweepJob, TrialFailed
from datamod.sweeps.job_process import registering_script
from datamod.sweeps.plan import SweepPlan
from datamod.sweeps.records import Records, Run
from datamod.sweeps.table import as_csv, ranked, show_table
from datamod.system.atomic_write import write_atomically

_INTERRUPTED = 130


def run_sweep(plan: SweepPlan, folder: Path, launch: Callable[[SweepJob], None]) -> int:
    """`launch` hands the job to Hydra. Returns the exit status."""
    # Named at random, so that an earlier sweep's jobs in the same folder are never counted.
    records = Records(folder.resolve() / ".jobs" / uuid.uuid4().hex[:12])
    job = SweepJob(plan, records, list(sys.path), registering_script())
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        launch(job)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except TrialFailed:  # more than hydra.sweeper.max_failure_rate allows
        pass
    except ValueError as error:
        if "No trials are completed" not in str(error):  # Optuna's, in search of the best
            raise
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        runs = _report(plan, records, folder / "results.csv")
    return 0 if runs and all(run.status == "done" for run in runs) else 1


def _report(plan: SweepPlan, records: Records, file: Path) -> list[Run]:
    planned = {n: Run(n, plan.settings_in(point)) for n, point in enumerate(plan.grid)}
    begun = {run.number: run for run in records.runs()}
    runs = ranked(list((planned | begun).values()), plan.goal)
    write_atomically(file, as_csv(runs, plan.goal))
    # A log file has no width to fold the table into.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    show_table(runs, plan.goal, console)
    done = [run.status for run in runs].count("done")
    print(f"{done} of {len(runs)} jobs done, best {plan.goal.metric} first. Saved: {file}")
    return runs
