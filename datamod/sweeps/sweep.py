"""Runs a planned sweep for `datamod train`, and writes its tables however it ends."""

import signal
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from datamod.sweeps.job import SweepJob, TrialFailed
from datamod.sweeps.job_process import registering_script
from datamod.sweeps.plan import SweepPlan
from datamod.sweeps.reach import keys_without_effect
from datamod.sweeps.records import Records, Run
from datamod.sweeps.repeats import configurations
from datamod.sweeps.table import as_csv, means_as_csv, ranked, show_means, show_table
from datamod.system.atomic_write import write_atomically

_INTERRUPTED = 130  # the exit code after SIGINT or SIGTERM


def run_sweep(plan: SweepPlan, folder: Path, launch: Callable[[SweepJob], None]) -> int:
    """Runs the sweep and reports on it, and returns the exit status. `launch` starts Hydra."""
    # Named at random, so that an earlier sweep's jobs in the same folder are never counted.
    records = Records(folder.resolve() / ".jobs" / uuid.uuid4().hex[:12])
    job = SweepJob(plan, records, list(sys.path), registering_script())
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        launch(job)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except TrialFailed:  # more failures than hydra.sweeper.max_failure_rate allows
        pass
    except ValueError as error:
        if "No trials are completed" not in str(error):  # Optuna found no best trial
            raise
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        runs = _report(plan, records, folder / "results.csv")
    return 0 if runs and all(run.status == "done" for run in runs) else 1


def _report(plan: SweepPlan, records: Records, file: Path) -> list[Run]:
    planned = {n: Run(n, plan.settings_in(point)) for n, point in enumerate(plan.grid)}
    begun = {run.number: run for run in records.runs()}
    runs = ranked(list((planned | begun).values()), plan.goal)
    # A log file has no width to fold the table into.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    order, summary = f"best {plan.goal.metric} first", file.with_name("summary.csv")
    if means := configurations(runs, plan.goal):
        runs = [run for configuration in means for run in configuration.runs]
        order = f"best mean {plan.goal.metric} first"
        write_atomically(summary, means_as_csv(means, plan.goal))
    write_atomically(file, as_csv(runs, plan.goal))
    show_table(runs, plan.goal, console)
    if means:
        show_means(means, plan.goal, console)
    done, saved = [run.status for run in runs].count("done"), f"{file} and {summary.name}"
    print(f"{done} of {len(runs)} jobs done, {order}. Saved: {saved if means else file}")
    for key in keys_without_effect(runs):
        print(f"{key} changed no metric, so the model may ignore it.")
    if means and plan.is_search:
        print("A search draws folds and seeds like settings, and so favours the easy ones.")
    return runs
