"""`datamod inspect`. Nothing here imports torch before the config has passed its checks."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from datamod.aliases import Config
from datamod.cli.arguments import add_config_flags, composer_for
from datamod.cli.outputs import is_data, save_output
from datamod.config.hydra.jobs import check_job
from datamod.config.hydra.overrides import output_file
from datamod.config.parse import Settings, data_groups
from datamod.config.rules import check_data_config
from datamod.errors import ConfigError, Faults, require_count

if TYPE_CHECKING:
    from datamod.inspection.report import Report

FINDINGS_STATUS = 3  # the exit code under --strict; 1 is a crash, and 2 a config error


def main(arguments: list[str]) -> None:
    parsed = _parser().parse_intermixed_args(arguments)
    if parsed.world_size is not None:
        require_count("--world-size", parsed.world_size)
    page = None if parsed.html is None else output_file("--html", parsed.html, (".html", ".htm"))
    if page is not None and page.is_dir():
        raise ConfigError(f"--html {page} is a folder.\nName a file, such as report.html.")
    with _stdout_to_stderr():
        report = _inspect(*_settings(parsed), parsed)
        gc.collect()  # a dataset may also print in its finalizer
    if page is not None:
        save_output("--html", page.expanduser(), report.to_html().encode())
        print(f"Wrote {page}", file=sys.stderr)
    if parsed.json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        text = report.to_text(sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
        encoding = sys.stdout.encoding or "utf-8"
        if not encoding.lower().startswith("utf"):
            text = text.translate(str.maketrans({"─": "-", "⟦": "[[", "⟧": "]]"}))
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    if parsed.strict and report.findings:
        sys.exit(FINDINGS_STATUS)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "datamod inspect",
        description="Show what a config will feed the model, and check it, without training.",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as for datamod train")
    add("--world-size", type=int, metavar="N", help="ranks to plan for; by default the trainer's")
    add("--group", metavar="COLUMN", help="no group of this column may be in two splits")
    add("--time", metavar="COLUMN", help="held-out rows must be the latest by this column")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--html", metavar="FILE", help="also write a page with plots and samples")
    add("--strict", action="store_true", help=f"end with status {FINDINGS_STATUS} on a finding")
    add_config_flags(parser)
    return parser


def _settings(parsed: argparse.Namespace) -> tuple[Settings, int]:
    """Returns the data's settings, and the number of ranks to plan for."""
    composer, faults = composer_for("inspect", parsed), Faults()
    overrides = composer.accept(parsed.overrides, faults)
    config = check_job(composer, overrides, faults) or {}
    faults.raise_if_any()
    page = Path(parsed.html or "").expanduser()
    if parsed.html and is_data(page, config, is_output=page.suffix in (".html", ".htm")):
        raise ConfigError(f"--html {page} is a file of the data.\nChoose another name.")
    settings = check_data_config(data_groups(config))
    return settings, parsed.world_size or _ranks_of(config.get("trainer") or {})


def _ranks_of(trainer: Config) -> int:
    """Returns the world size. `auto` and -1 devices depend on the machine, and count as one."""

    def count(value: object) -> int:
        value = len(value) if isinstance(value, list) else value
        return max(value, 1) if isinstance(value, int) else 1

    return count(trainer.get("devices")) * count(trainer.get("num_nodes"))


def _inspect(settings: Settings, world_size: int, parsed: argparse.Namespace) -> "Report":
    from datamod.inspection.report import inspect_data
    from datamod.pipeline.factory import Factory
    from datamod.randomness.seeding import derive, seed_globals

    seed_globals(derive(settings.seed, "weights"))  # as in training, for a random dataset
    factory = Factory(settings)
    factory.check_first_epoch()
    columns = {"group": parsed.group, "time": parsed.time}
    return inspect_data(factory, world_size, **columns, examples=parsed.html is not None)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects stdout, including file descriptor 1, which workers and C libraries write to."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
