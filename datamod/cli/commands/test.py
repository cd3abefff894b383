"""`datamod test`: score a run's model on one of its splits, or on new files."""

from datamod.cli.outputs import save_output
from datamod.cli.saved_runs import SavedRun, add_choices, parser_for
from datamod.config.hydra.overrides import output_file


def main(arguments: list[str]) -> None:
    parser = parser_for("test", __doc__, "dataset.path=new.csv")
    add_choices(parser, "all of new files; otherwise test, or val if there is no test split")
    parser.add_argument("--out", help="also write the metrics to this JSON file")
    given = parser.parse_intermixed_args(arguments)
    run = SavedRun(given.run)
    checkpoint = run.checkpoint(given.checkpoint)
    config, is_other = run.config_to_apply(given.overrides)
    if out := given.out and output_file("--out", given.out, (".json",)).expanduser():
        run.protect(out, config, is_output=False)

    from datamod.training.applying.restored import RestoredRun
    from datamod.training.metrics import metrics_json

    restored = RestoredRun(config, run.trained, checkpoint)
    metrics, rows = restored.score(given.split or ("all" if is_other else None))
    print(f"model:   {restored.origin}")
    print(f"rows:    {rows}")
    shown = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    print(f"result:  {shown or 'no metrics'}")
    if out:
        save_output("--out", out, metrics_json(metrics))
