"""Fine-tuning: `init_from` starts from another run's weights, and `freeze` fixes some of them."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from lightning import LightningModule
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from omegaconf import OmegaConf
from torch import nn

from datamod.aliases import Config
from datamod.config.info import Info
from datamod.config.parse import to_plain
from datamod.datasets.column_names import listed
from datamod.errors import ConfigError, suggest
from datamod.integrations.lightning.datamodule import DataModule
from datamod.pipeline.data.inherited import label_of, warn_of_run, with_inputs_of
from datamod.training.checkpoints.paths import default_checkpoint
from datamod.training.checkpoints.saving import read_checkpoint
from datamod.training.checkpoints.seen_rows import require_unseen_rows
from datamod.training.supervised import INFO_KEY
from datamod.training.tasks.base import TaskModule
from datamod.training.tasks.building import build_network

log = logging.getLogger("datamod")
_LABEL_SCALE = {"label_mean", "label_std"}  # buffers that belong to a regression's head
_OUTPUT_COUNTS = ("num_classes", "out_features", "num_labels")  # models' output-size arguments


class WarmStart:
    """The `init_from` run, whose weights a new run starts from.

    Creating it makes `data` read its inputs as that run did, so create it before the model.
    """

    def __init__(self, config: Config, data: DataModule) -> None:
        self._config, self._data = config, data
        self._file, trained = _find(Path(config["init_from"]).expanduser())
        self._saved = read_checkpoint(self._file)
        state, record = self._saved[DataModule.__name__], data.pipeline.factory().data.record
        _compare_transforms(trained.get("transform") or state.get("transform") or {}, config)
        then, now = state.get("dataset", {}), record.content if record else {}
        data.pipeline.load_fitted(state | {"train": {}, "dataset": with_inputs_of(then, now)})
        self._has_same_label = label_of(then) == label_of(now)
        self._classes = then.get("classes")
        require_unseen_rows(data.pipeline, state, trained)
        for file, before in _earlier_runs(trained):
            require_unseen_rows(data.pipeline, read_checkpoint(file)[DataModule.__name__], before)

    def load_into(self, model: LightningModule, sizes: dict[str, int]) -> set[str]:
        """Loads the weights, and returns the names of any that are skipped for a new head."""
        weights, own = self._saved["state_dict"], model.state_dict()
        head: set[str] = set()
        if not self._has_same_outputs():
            head = self._head(model, sizes) | _LABEL_SCALE
        for name in sorted((weights.keys() | own.keys()) - head):
            then, now = (_shape(each.get(name)) for each in (weights, own))
            if then != now:
                raise ConfigError(
                    f"init_from={self._file} does not fit the model: {name} is {then} there, and "
                    f"{now} here.\nUse that run's model keys, and inputs of the same size."
                )
        model.load_state_dict({k: v for k, v in weights.items() if k not in head}, strict=False)
        new = f", with a new head: {', '.join(sorted(head & own.keys()))}" if head else ""
        rank_zero_only(log.info)("weights: from %s%s", self._file, new)
        return head

    def _has_same_outputs(self) -> bool:
        if INFO_KEY not in self._saved:
            return self._has_same_label and self._classes == self._data.info.classes
        then, now = Info(**self._saved[INFO_KEY]), self._data.info
        return self._has_same_label and _outputs(then) == _outputs(now)

    def _head(self, model: LightningModule, sizes: dict[str, int]) -> set[str]:
        """Returns the names of the head's weights, whose shapes change with one more output."""
        info, spec = self._data.info, sizes | self._config["model"]
        spec |= {key: spec[key] + 1 for key in _OUTPUT_COUNTS if spec.get(key)}
        if info.classes:
            info = replace(info, classes=[*info.classes, "one more"])
        elif (shape := info.shapes.get(info.label or "")) is not None and None not in shape:
            wider = (*shape[:-1], (shape or (1,))[-1] + 1)  # type: ignore[operator]
            info = replace(info, shapes=info.shapes | {str(info.label): wider})
        network, own = build_network(spec, info), model.state_dict()
        prefix = "" if isinstance(network, LightningModule) else "network."
        wide = network.state_dict(prefix=prefix)
        if head := {
            name for name in own if name in wide and _shape(own[name]) != _shape(wide[name])
        }:
            return head
        raise ConfigError(
            f"init_from={self._file} learnt other labels, but no weight of the model depends on "
            "their number, so its head cannot be found.\nLet the model take num_classes."
        )


def freeze(model: LightningModule, patterns: str | list[str], new_head: set[str]) -> None:
    """Stops training the parameters that match. A layer's name matches all of its parameters."""
    prefix = "network." if isinstance(model, TaskModule) else ""
    named: dict[str, nn.Parameter] = {
        name.removeprefix(prefix): each
        for name, each in model.named_parameters(remove_duplicate=False)
    }
    for pattern in listed(patterns):
        found = [name for name in named if fnmatchcase(f"{name}.", f"{pattern}.*")]
        if not found:
            raise ConfigError(f"freeze={pattern} matches no parameter.\n{suggest(pattern, named)}")
        if untrained := [name for name in found if prefix + name in new_head]:
            raise ConfigError(
                f"freeze={pattern} matches {untrained[0]}, of the new head, which would stay "
                "random.\nLeave the head out of the pattern."
            )
        for name in found:
            named[name].requires_grad_(False)
    counts = [each.numel() for each in model.parameters() if each.requires_grad]
    if not counts:
        raise ConfigError(f"freeze={patterns} leaves nothing to train.\nNarrow it.")
    total = sum(each.numel() for each in model.parameters())
    rank_zero_only(log.info)(f"frozen:  {total - sum(counts):,} of {total:,} weights")


def _find(path: Path) -> tuple[Path, Config]:
    """Returns the checkpoint that `path` names, and its run's config if there is one.

    For a run's folder, it is the checkpoint that `datamod test` would take.
    """
    file = (path.absolute().parent.parent if path.is_file() else path) / "config.yaml"
    trained = to_plain(OmegaConf.load(file)) if file.is_file() else {}
    usual = default_checkpoint(trained, path)
    if not (path.is_file() or usual.is_file()):
        raise ConfigError(
            f"init_from={path} is no file, and has no file checkpoints/last.ckpt.\nGive a run's "
            "folder, or a checkpoint that is not sharded."
        )
    return path if path.is_file() else usual, trained


def _earlier_runs(trained: Config) -> Iterable[tuple[Path, Config]]:
    """Returns the checkpoint and config of each earlier init_from run that still exists."""
    found: dict[Path, Config] = {}
    with suppress(ConfigError):
        while trained.get("init_from"):
            file, trained = _find(Path(trained["init_from"]).expanduser())
            if file in found:
                break
            found[file] = trained
    return found.items()


def _outputs(info: Info) -> tuple[object, ...]:
    """Returns what a model's outputs mean, for comparing two runs."""
    is_sized = info.kind not in ("windows", "text", "segmentation") and not info.classes
    shape = info.shapes.get(info.label or "") if is_sized else None
    return info.classes, info.multilabel, info.targets, shape


def _compare_transforms(then: Config, config: Config) -> None:
    """Warns if the evaluation transform differs from the earlier run's, and refuses to drop it.

    A different transform may be intended, but a missing one is an oversight.
    """
    before, now = (_evaluation_keys(each) for each in (then, config["transform"]))
    if before and not now and config["transform"].get("eval") is None:
        keys = ", ".join(f"{key}={value}" for key, value in before.items())
        raise ConfigError(
            f"The run of init_from had a transform ({keys}), and this has none, so its weights "
            "would misread the inputs.\nSet the same transform, or for none 'transform.eval=[]'."
        )
    if before != now:
        warn_of_run("had another transform, so its weights may expect other values")


def _evaluation_keys(transform: Config) -> Config:
    keys = ("name", "eval", "mean", "std", "fields")
    return {key: transform[key] for key in keys if transform.get(key) not in (None, "none", [])}


def _shape(weight: object) -> list[int] | str:
    return "absent" if weight is None else list(getattr(weight, "shape", ()))
