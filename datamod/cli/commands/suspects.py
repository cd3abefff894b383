"""`datamod suspects`: a run's training rows with the highest mean loss, as a CSV file."""

import argparse
import re
from pathlib import Path

from datamod.cli.outputs import has_header, is_among, is_data, save_output
from datamod.cli.saved_runs import SavedRun, parser_for, taken
from datamod.config.hydra.overrides import output_file
from datamod.errors import ConfigError
from datamod.system.spreadsheets import as_line

_HEADER = re.compile(rb"row,(\w+,)*suggested,score(,checksum)?\n")  # recognises an earlier output


def main(arguments: list[str]) -> None:
    parser = parser_for("suspects", __doc__, "dataset.path=moved.csv")
    parser.add_argument("--out", help="default: suspects.csv in the run's folder")
    parser.add_argument("--html", metavar="FILE", help="also write a page that shows the worst")
    parser.add_argument("--top", type=_top, help="such as 200 or 5%%; default: 1%%, at most 1,000")
    given = parser.parse_intermixed_args(arguments)
    out = _file("--out", given.out, ".csv") or given.run / "suspects.csv"
    page = _file("--html", given.html, ".html")
    run = SavedRun(given.run)
    config = run.config_with(given.overrides)
    if not config["row_losses"]:
        raise ConfigError("The run has row_losses=false, so it kept none.\nTrain without that.")
    if is_data(out, config["dataset"].get("exclude"), is_output=True):
        raise taken(out, "the run's dataset.exclude, which its resumes and traces read again")
    run.protect(out, config, has_header(out, _HEADER))
    if page is not None:
        run.protect(page, config, is_output=True)

    from datamod.training.applying.suspects import Suspects

    suspects = Suspects(given.run, config, given.top)
    if is_among(out, suspects.files):
        raise taken(out, "a file that the run was trained on")
    columns = suspects.columns | {"checksum": [suspects.checksum] * len(suspects.columns["row"])}
    text = "".join(as_line(row, ",") for row in [list(columns), *zip(*columns.values())])
    save_output("--out", out, text.encode(errors="surrogateescape"))
    print(f"saved:   {suspects.summary} in {out}")
    if page is not None:
        save_output("--html", page, suspects.to_html().encode())
        print(f"page:    {page}")
    print(f"Delete the lines of the rows that are right, and train with dataset.exclude={out}")


def _top(text: str) -> int | float:
    """Parses --top as a number of rows, or as a float for a share of them."""
    if re.fullmatch(r"\d*\.?\d+%", text) and 0 < float(text[:-1]) <= 100:
        return float(text[:-1]) / 100
    if text.isdecimal() and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"{text} is no number of rows, such as 200, or share, as 5%")


def _file(flag: str, typed: str | None, suffix: str) -> Path | None:
    if typed is None:
        return None
    path = output_file(flag, typed, (suffix,)).expanduser()
    if path.suffix.lower() != suffix:
        raise ConfigError(f"{flag} {typed} does not end in {suffix}.\nName such a file.")
    return path
