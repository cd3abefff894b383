"""`datamod predict`: a finished run's model on other rows, as a CSV file."""

import argparse
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf import DictConfig, OmegaConf

from datamod.cli.outputs import is_among, is_data, save_output
from datamod.config.hydra.overrides import output_file
from datamod.config.parse import given_keys, to_plain
from datamod.config.rules import check_data_config, check_run_config
from datamod.errors import ConfigError
from datamod.system.spreadsheets import as_line

if TYPE_CHECKING:
    from datamod.pipeline.dataset import Data

_LAYOUT_KEYS = ("skip_rows", "skip_footer", "encoding", "quoted")  # they describe one file
_RUN_FILES = ("config.yaml", "split.npz", "metrics.json", "*.log", "checkpoints/*", "logs*/*")
_HEADER = re.compile(rb"row[,\t](\w+[,\t])*prediction")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("datamod predict", description=__doc__.partition(": ")[2])
    parser.add_argument("run", type=Path, help="the run's folder; its config.yaml can run any code")
    parser.add_argument("overrides", nargs="*", help="such as dataset.path=new.csv")
    parser.add_argument("--out", help="default: predictions.csv in the run's folder")
    given = parser.parse_intermixed_args(arguments)
    out = given.run / "predictions.csv"
    if given.out is not None:
        out = output_file("--out", given.out, (".csv", ".tsv", ".txt")).expanduser()
    if out.is_dir():
        raise ConfigError(f"--out {out} is a folder.\nName a file, such as predictions.csv.")
    config = _config_of(given.run, given.overrides)
    _protect_inputs(out, given.run, config)
    columns = _predict(config, given.run / "checkpoints" / "last.ckpt", out)
    delimiter = "\t" if out.suffix.lower() == ".tsv" else ","
    text = "".join(as_line(row, delimiter) for row in [list(columns), *zip(*columns.values())])
    save_output("--out", out, text.encode(errors="surrogateescape"))
    print(f"saved:   {len(columns['row']):,} predictions in {out}")


def _protect_inputs(out: Path, run: Path, config: dict[str, Any]) -> None:
    if not out.is_file():
        return
    with out.open("rb") as file:
        is_output = bool(_HEADER.match(file.readline(200)))
    if is_data(out, config, is_output):
        raise _taken(out, "a file to be predicted")
    starts = [Path()]
    with suppress(ConfigError, AttributeError):  # the run's paths start where it was started
        starts.append(Path(_read(run / ".hydra" / "hydra.yaml").hydra.runtime.cwd))
    trained = to_plain(_read(run / "config.yaml"))
    if any(is_data(out, trained, is_output, start) for start in starts):
        raise _taken(out, "a file that the run was trained on")
    if is_among(out, (file for pattern in _RUN_FILES for file in run.glob(pattern))):
        raise _taken(out, "one of the run's own files")


def _taken(out: Path, role: str) -> ConfigError:
    return ConfigError(f"--out {out} is {role}.\nChoose another name.")


def _read(file: Path) -> DictConfig:
    try:
        if isinstance(content := OmegaConf.load(file), DictConfig):
            return content
        cause = "it holds no settings"
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = str(error)
    raise ConfigError(f"Cannot read {file}: {cause}\nGive the folder as the run left it.")


def _config_of(run: Path, overrides: list[str]) -> dict[str, Any]:
    _require_a_run(run)
    config = to_plain(_read(run / "config.yaml"))
    for override in overrides:
        if "." not in override.partition("=")[0] or "=" not in override:
            raise ConfigError(
                f"Cannot read the override {override}.\nThe run's options stay as they are; set "
                "their keys, as in dataset.path=new.csv."
            )
    changes = OmegaConf.from_dotlist(overrides)
    path = OmegaConf.select(changes, "dataset.path")
    if path is not None and config["dataset"]["name"] == "mixture":  # read it as the first part
        first, *_ = check_data_config(config).parts.values()
        config |= {"dataset": given_keys(first.dataset), "sampler": None}
        if "sampler" in config["batch_sampler"]:
            config["batch_sampler"]["sampler"] = None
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
    if (last := run / "checkpoints" / "last.ckpt").is_dir():
        raise ConfigError(
            f"{last} is a folder of shards.\nUse trainer.predict(model, data, ckpt_path=...) in "
            "Python, with the run's strategy."
        )
    for name in ("config.yaml", "checkpoints/last.ckpt"):
        if not (run / name).is_file():
            way_out = "Give the folder that a run was saved in."
            if inner := min(run.glob("*/checkpoints/last.ckpt"), default=None):
                way_out = f"Give one of the runs inside it, such as {inner.parents[1]}."
                if (run / "results.csv").is_file():
                    way_out += " Its results.csv compares them."
            raise ConfigError(f"{run} has no {name}.\n{way_out}")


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


def _predict(config: dict[str, Any], checkpoint: Path, out: Path) -> dict[str, Any]:
    """The columns to write."""
    import torch

    from datamod.config.info import Info
    from datamod.pipeline.pipeline import DataPipeline
    from datamod.training.resuming import run_record
    from datamod.training.supervised import INFO_KEY, Supervised, build_network

    try:
        saved = dict(torch.load(checkpoint, "cpu", weights_only=True))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:300]
        raise ConfigError(
            f"Cannot read {checkpoint} ({cause}).\nCopy it again, or train the run anew."
        ) from None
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
    if info.kind == "segmentation":
        raise ConfigError(
            "A predicted mask does not fit in a table.\nUse trainer.predict in Python."
        )
    network = build_network(run_record(saved)["sizes"] | config["model"], info)
    model = Supervised(network, info, config["lr"]).eval()
    try:
        model.load_state_dict(saved["state_dict"])
    except RuntimeError as error:
        raise ConfigError(
            f"{checkpoint} does not fit the model: {error}\nLeave the model's keys as they were."
        ) from None
    pipeline = DataPipeline.from_config(config)
    pipeline.load_fitted(saved["DataModule"])
    data = pipeline.factory("predict").data
    if is_among(out, data.reader.files):
        raise _taken(out, "a file to be predicted")
    with torch.inference_mode(), pipeline.loader("predict") as loader:
        outputs = torch.cat([model.predict_step(batch, 0).flatten(1) for batch in loader])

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
