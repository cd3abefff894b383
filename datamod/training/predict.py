"""`datamod predict`: a finished run's model on other rows, as a CSV file."""

import argparse
import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from datamod.config.settings import to_plain
from datamod.errors import ConfigError
from datamod.files import write_atomically


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("datamod predict", description=__doc__.partition(": ")[2])
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", help="such as dataset.path=new.csv")
    parser.add_argument("--out", type=Path, help="default: predictions.csv in the run's folder")
    given = parser.parse_intermixed_args(arguments)
    out = given.out or given.run / "predictions.csv"
    config = _config_of(given.run, given.overrides)
    if (source := config["dataset"].get("path")) and Path(str(source)).resolve() == out.resolve():
        raise ConfigError(f"--out {out} is the file to be predicted.\nChoose another name.")
    text = io.StringIO()
    rows = list(_predict(config, given.run / "checkpoints" / "last.ckpt"))
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_atomically(out, text.getvalue().encode(errors="surrogateescape"))
    print(f"saved:   {len(rows) - 1:,} predictions in {out}")


def _config_of(run: Path, overrides: list[str]) -> dict[str, Any]:
    for name in ("config.yaml", "checkpoints/last.ckpt"):
        if not (run / name).is_file():
            raise ConfigError(f"{run} has no {name}.\nGive the folder that a run was saved in.")
    config = to_plain(OmegaConf.load(run / "config.yaml"))
    for override in overrides:
        if "." not in override.partition("=")[0] or "=" not in override:
            raise ConfigError(
                f"Cannot read the override {override}.\nThe run's options stay as they are; set "
                "their keys, as in dataset.path=new.csv."
            )
    config = to_plain(OmegaConf.merge(config, OmegaConf.from_dotlist(overrides)))
    # A skipped or reordered row would give the rows after it their neighbours' predictions.
    config["loader"] |= {"on_error": "raise", "rank": None, "world_size": None}
    return config  # type: ignore[no-any-return]


def _predict(config: dict[str, Any], checkpoint: Path) -> Iterator[list[Any]]:
    """The header, and then each row's number and prediction."""
    import torch

    from datamod.config.info import Info
    from datamod.datamodule import DataModule
    from datamod.training.task import INFO_KEY, Supervised, build_network

    saved = torch.load(checkpoint, "cpu", weights_only=True)
    if INFO_KEY not in saved:
        raise ConfigError(
            f"{checkpoint} does not say what its outputs mean, as for a LightningModule of your "
            "own.\nUse trainer.predict(model, data, ckpt_path=...) in Python."
        )
    info = Info(**saved[INFO_KEY])
    if info.kind == "windows":
        raise ConfigError(
            "A language model has no single prediction for a row.\nUse trainer.predict in Python."
        )
    model = Supervised(build_network(config["model"], info), info, config["lr"]).eval()
    model.load_state_dict(saved["state_dict"])
    data = DataModule.from_config(config)
    if "dataset" in (state := saved["DataModule"]):
        data.load_state_dict(state)
    with torch.inference_mode(), data.predict_dataloader() as loader:
        outputs = torch.cat([model.predict_step(batch, 0).flatten(1) for batch in loader])

    columns: dict[str, Any] = {"row": range(len(outputs))}
    if (files := data._factory.files) and config["dataset"]["name"] == "image_folder":
        columns["path"] = files.source.column("dataset.path", "path").tolist()
    if info.classes:
        chances, codes = outputs.softmax(1).max(1)
        columns["prediction"] = [info.classes[code] for code in codes.tolist()]
        columns["probability"] = [f"{chance:.4f}" for chance in chances.tolist()]
    else:
        for number, values in enumerate(outputs.T.tolist()):
            name = "prediction" if outputs.shape[1] == 1 else f"prediction_{number}"
            columns[name] = [f"{value:.7g}" for value in values]
    yield list(columns)
    yield from map(list, zip(*columns.values()))
