"""`datamod predict`: a finished run's model on other rows, as a CSV file."""

import argparse
import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from datamod.config.hydra.overrides import output_file
from datamod.config.parse import to_plain
from datamod.config.rules import check_run_config
from datamod.errors import ConfigError
from datamod.system.atomic_write import write_atomically

if TYPE_CHECKING:
    from datamod.pipeline.dataset import Data

_LAYOUT_KEYS = ("skip_rows", "skip_footer", "encoding", "quoted")  # they describe one file


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("datamod predict", description=__doc__.partition(": ")[2])
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", help="such as dataset.path=new.csv")
    parser.add_argument("--out", help="default: predictions.csv in the run's folder")
    given = parser.parse_intermixed_args(arguments)
    out = given.run / "predictions.csv"
    if given.out is not None:
        out = output_file("--out", given.out, (".csv", ".tsv", ".txt"))
    config = _config_of(given.run, given.overrides)
    if out.resolve() in _places(config["dataset"].get("path")):
        raise ConfigError(f"--out {out} is the file to be predicted.\nChoose another name.")
    columns, text = _predict(config, given.run / "checkpoints" / "last.ckpt"), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([list(columns), *zip(*columns.values())])
    write_atomically(out, text.getvalue().encode(errors="surrogateescape"))
    print(f"saved:   {len(columns['row']):,} predictions in {out}")


def _config_of(run: Path, overrides: list[str]) -> dict[str, Any]:
    _require_a_run(run)
    config = to_plain(OmegaConf.load(run / "config.yaml"))
    for override in overrides:
        if "." not in override.partition("=")[0] or "=" not in override:
            raise ConfigError(
                f"Cannot read the override {override}.\nThe run's options stay as they are; set "
                "their keys, as in dataset.path=new.csv."
            )
    changes = OmegaConf.from_dotlist(overrides)
    path = OmegaConf.select(changes, "dataset.path")
    is_other = path is not None and _leave_the_file(config["dataset"], path)
    config = to_plain(OmegaConf.merge(config, changes))
    # The file has only row numbers, so no dataset may skip a row. The model is on the CPU.
    config["loader"] |= {"on_error": "raise", "rank": None, "world_size": None}
    config["loader"] |= {"device": None, "resident": False}
    check_run_config(config | {"trainer": None})  # a misspelt key would predict the run's own file
    if is_other and (name := config["dataset"]["name"]).endswith("mnist"):
        from datamod.datasets.mnist.reader import require_files

        require_files(name, path)  # a download would be predicted in place of the user's files
    return config  # type: ignore[no-any-return]


def _require_a_run(run: Path) -> None:
    for name in ("config.yaml", "checkpoints/last.ckpt"):
        if not (run / name).is_file():
            way_out = "Give the folder that a run was saved in."
            if inner := min(run.glob("*/checkpoints/last.ckpt"), default=None):
                way_out = f"Give one of the runs inside it, such as {inner.parents[1]}."
                if (run / "results.csv").is_file():
                    way_out += " Its results.csv compares them."
            raise ConfigError(f"{run} has no {name}.\n{way_out}")


def _places(path: Any) -> list[Path]:
    """Where dataset.path points: it is a path, or a list or mapping of them."""
    if isinstance(path, dict | list):
        parts = path.values() if isinstance(path, dict) else path
        return [place for part in parts for place in _places(part)]
    return [] if path is None else [Path(str(path)).expanduser().resolve()]


def _leave_the_file(dataset: dict[str, Any], path: Any) -> bool:
    """Whether `path` is not the run's own file. What was said about that file is then unset."""
    old, new = (Path(str(each)).expanduser().resolve() for each in (dataset.get("path"), path))
    if old != new:
        keys = ["path", *_LAYOUT_KEYS]
        if old.suffix != new.suffix:
            keys.append("delimiter")
        dataset.update({key: None for key in keys if key in dataset})
        if "cache" in dataset:
            dataset["cache"] = False  # the rows are read once, and an entry would stay for ever
    return old != new


def _predict(config: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """The columns to write."""
    import torch

    from datamod.config.info import Info
    from datamod.pipeline.pipeline import DataPipeline
    from datamod.training.supervised import INFO_KEY, Supervised, build_network

    saved = torch.load(checkpoint, "cpu", weights_only=True)
    if INFO_KEY not in saved:
        raise ConfigError(
            f"{checkpoint} does not say what its outputs mean: its model is a LightningModule of "
            "your own, or an earlier datamod saved it.\nUse trainer.predict(model, data, "
            "ckpt_path=...) in Python; or, for an earlier run, resume it for one more step."
        )
    info = Info(**saved[INFO_KEY])
    if info.kind == "windows":
        raise ConfigError(
            "A language model has no single prediction for a row.\nUse trainer.predict in Python."
        )
    model = Supervised(build_network(config["model"], info), info, config["lr"]).eval()
    model.load_state_dict(saved["state_dict"])
    pipeline = DataPipeline.from_config(config)
    pipeline.load_fitted(saved["DataModule"])
    with torch.inference_mode(), pipeline.loader("predict") as loader:
        outputs = torch.cat([model.predict_step(batch, 0).flatten(1) for batch in loader])

    data = pipeline.factory("predict").data
    columns: dict[str, Any] = {"row": range(len(outputs)), **data.reader.places()}
    if len(wild := (~outputs.isfinite().all(1)).nonzero()):
        place = ", ".join(f"{name} {values[int(wild[0])]}" for name, values in columns.items())
        raise ConfigError(
            f"The model's output is not a number for {len(wild):,} of {len(outputs):,} rows, first "
            f"for {place}.\nLook for NaN or infinity in the input; if it has none, training has "
            "diverged."
        )
    if info.classes:
        chances, codes = outputs.softmax(1).max(1)
        columns["prediction"] = [info.classes[code] for code in codes.tolist()]
        columns["probability"] = [f"{chance:.4f}" for chance in chances.tolist()]
    else:
        columns |= _quantities("prediction", outputs.numpy())
    return columns | _compare(outputs.numpy(), data)


def _quantities(name: str, values: Any) -> dict[str, list[str]]:
    return {
        name if values.shape[1] == 1 else f"{name}_{number}": [f"{value:.7g}" for value in column]
        for number, column in enumerate(values.T.tolist())
    }


def _compare(outputs: Any, data: "Data") -> dict[str, list[Any]]:
    """Prints the score on the rows that have a label, and returns the labels' columns."""
    import numpy as np

    if (labels := data.reader.labels) is None or len(labels.missing) == len(outputs):
        return {}
    has = np.isin(np.arange(len(outputs)), labels.missing, invert=True)
    if labels.classes:
        score = f"acc {np.mean(outputs.argmax(1)[has] == labels.values[has]):.4f}"
        columns = {"label": [labels.classes[code] for code in labels.values.tolist()]}
    else:
        values = labels.values.reshape(len(outputs), -1)
        if values.shape != outputs.shape:
            return {}
        score = f"rmse {np.sqrt(np.mean((outputs[has].astype(float) - values[has]) ** 2)):.4f}"
        columns = _quantities("label", values)
    caveat = (
        ", the training rows among them" if data.record and data.record.is_training_data else ""
    )
    print(f"result:  {score} on {has.sum():,} labelled rows{caveat}")
    return {name: [v if h else "" for v, h in zip(cells, has)] for name, cells in columns.items()}
