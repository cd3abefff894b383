"""`datamod predict`: a finished run's model on other rows, as a CSV file."""

import re

from datamod.aliases import Config
from datamod.cli.outputs import has_header, is_among, save_output
from datamod.cli.saved_runs import SavedRun, add_choices, parser_for, taken
from datamod.config.hydra.overrides import output_file
from datamod.system.spreadsheets import as_line

_HEADER = re.compile(rb"row[,\t](\w+[,\t])*prediction")  # recognises an earlier output file


def main(arguments: list[str]) -> None:
    parser = parser_for("predict", __doc__, "dataset.path=new.csv")
    add_choices(parser, "all")
    parser.add_argument("--probabilities", action="store_true", help="a column for each class")
    parser.add_argument("--out", help="default: predictions.csv in the run's folder")
    given = parser.parse_intermixed_args(arguments)
    out = given.run / "predictions.csv"
    if given.out is not None:
        out = output_file("--out", given.out, (".csv", ".tsv", ".txt")).expanduser()
    run, split = SavedRun(given.run), given.split or "all"
    checkpoint = run.checkpoint(given.checkpoint)
    config = config_to_predict(run, given.overrides)
    run.protect(out, config, has_header(out, _HEADER))

    from datamod.training.applying.predictions import as_written
    from datamod.training.applying.restored import RestoredRun

    restored = RestoredRun(config, run.trained, checkpoint)
    factory = restored.choose_predicted(split)
    if is_among(out, factory.data.reader.files):
        raise taken(out, "a file to be predicted")
    rows = None if factory.data.is_stream else factory.rows("predict")
    columns, score = restored.columns(restored.predict(), factory.data, rows, given.probabilities)
    columns = as_written(columns, restored.info)
    if score:
        record = factory.data.record
        is_mixed = split == "all" and (record.is_training_data if record else not given.overrides)
        print(f"result:  {score}{', the training rows among them' if is_mixed else ''}")
    delimiter = "\t" if out.suffix.lower() == ".tsv" else ","
    text = "".join(as_line(row, delimiter) for row in [list(columns), *zip(*columns.values())])
    save_output("--out", out, text.encode(errors="surrogateescape"))
    print(f"saved:   {len(columns['row']):,} predictions of {checkpoint.name} in {out}")


def config_to_predict(run: SavedRun, overrides: list[str]) -> Config:
    """Returns the config to predict with: by default at full precision, on the CPU."""
    run.trained["trainer"] = {}
    config, _ = run.config_to_apply(overrides)
    config["trainer"].setdefault("accelerator", "cpu")
    return config
