"""The registry of each config group's options and their builders. It must not import torch."""

import dataclasses
import functools
import logging
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from datamod.config.descriptions import class_description
from datamod.config.schema import (
    collate,
    datasets,
    loader,
    prepare,
    run,
    samplers,
    splits,
    transform,
)
from datamod.config.schema.base import DatasetOptions, Options
from datamod.config.schema.files import arrays, audio, chat, images, scenes, shards, tables, texts
from datamod.errors import ConfigError, suggest

ENTRY_POINTS = "datamod.options"
DATA_GROUPS = ("dataset", "split", "sampler", "batch_sampler", "collate", "transform", "loader")
GROUPS = (*DATA_GROUPS, "model", "loss", "optimizer", "scheduler", "trainer", "prepare")
# The class that a registered option's keys must extend.
_BASES: dict[str, type[Options]] = {
    "dataset": DatasetOptions,
    "split": Options,
    "sampler": Options,
    "batch_sampler": samplers.BatchingOptions,
    "collate": Options,
    "transform": transform.TransformOptions,
}
log = logging.getLogger("datamod")


class Registration(NamedTuple):
    """One option of a group."""

    options: type[Options]
    builder: str | Callable[..., object] = ""  # "module:name", which is imported when it is needed
    preset: Mapping[str, object] = {}  # defaults that differ from those of `options`
    description: str = ""  # by default, the docstring of `options`


def _reader(options: type[Options], path: str) -> Registration:
    return Registration(options, f"datamod.datasets.{path}")


def _stage(module: str, **options: type[Options]) -> dict[str, Registration]:
    """Registers each option NAME with the builder `build_NAME` of `datamod.pipeline.<module>`."""
    prefix = f"datamod.pipeline.{module}:build_"
    return {name: Registration(kind, prefix + name) for name, kind in options.items()}


def _model(target: str, description: str, **preset: object) -> Registration:
    preset = {"_target_": f"datamod.{target}", **preset}
    return Registration(run.ModelOptions, preset=preset, description=description)


def _loader(description: str, **preset: object) -> Registration:
    return Registration(loader.LoaderOptions, preset=preset, description=description)


# The first option of each group is its default.
_BUILT_IN: dict[str, dict[str, Registration]] = {
    "dataset": {
        "digits": _reader(datasets.DigitsOptions, "ready.custom:DigitsReader"),
        "mnist": _reader(arrays.MnistOptions, "mnist.reader:MnistReader"),
        "fashion_mnist": _reader(arrays.FashionMnistOptions, "mnist.reader:MnistReader"),
        "image_folder": _reader(
            images.ImageFolderOptions, "presets.image_folder:ImageFolderPreset"
        ),
        "segmentation": _reader(
            scenes.SegmentationOptions, "presets.segmentation:SegmentationPreset"
        ),
        "coco": _reader(scenes.CocoOptions, "presets.coco:CocoPreset"),
        "audio_folder": _reader(audio.AudioFolderOptions, "presets.audio_folder:AudioFolderPreset"),
        "table": _reader(tables.TableOptions, "presets.table:TablePreset"),
        "series": _reader(tables.SeriesOptions, "series.reader:SeriesReader"),
        "text": _reader(texts.TextOptions, "presets.text:TextPreset"),
        "chat": _reader(chat.ChatOptions, "presets.chat:ChatPreset"),
        "arrays": _reader(arrays.ArraysOptions, "presets.arrays:ArraysPreset"),
        "huggingface": _reader(arrays.HuggingFaceOptions, "presets.huggingface:HuggingFacePreset"),
        "shards": _reader(shards.ShardsOptions, "presets.shards:ShardsPreset"),
        "mixture": Registration(
            datasets.MixedDatasetOptions, "datamod.pipeline.mixture.reading:read_mixture"
        ),
        "custom": _reader(datasets.CustomDatasetOptions, "ready.custom:CustomReader"),
    },
    "split": _stage(
        "split",
        holdout=splits.HoldoutOptions,
        group=splits.GroupOptions,
        time=splits.TimeOptions,
        kfold=splits.KFoldOptions,
        given=splits.GivenOptions,
        hash=splits.HashOptions,
    ),
    "sampler": _stage(
        "samplers",
        auto=samplers.AutoSamplerOptions,
        sequential=samplers.SequentialOptions,
        random=samplers.RandomOptions,
        weighted=samplers.WeightedOptions,
        subset=samplers.SubsetOptions,
        mixture=samplers.MixtureOptions,
        blocks=samplers.BlocksOptions,
    )
    | {
        "custom": Registration(
            samplers.CustomSamplerOptions, "datamod.pipeline.custom_samplers:build_sampler"
        )
    },
    "batch_sampler": {"none": Registration(samplers.NoBatchSamplerOptions)}
    | _stage(
        "batch_samplers",
        fixed=samplers.FixedOptions,
        bucket=samplers.BucketOptions,
        token_budget=samplers.TokenBudgetOptions,
        per_class=samplers.PerClassOptions,
        grouped=samplers.GroupedOptions,
    )
    | {
        "custom": Registration(
            samplers.CustomBatchingOptions, "datamod.pipeline.custom_samplers:build_batch_sampler"
        )
    },
    "collate": _stage(
        "collate",
        auto=collate.AutoCollateOptions,
        default=collate.DefaultCollateOptions,
        pad=collate.PadOptions,
        pack=collate.PackOptions,
        list=collate.AsListOptions,
        custom=collate.CustomCollateOptions,
    ),
    "transform": _stage(
        "transforms",
        none=transform.TransformOptions,
        imagenet=transform.ImageNetOptions,
        cifar=transform.CifarOptions,
    ),
    "loader": {
        "default": Registration(loader.LoaderOptions),
        "debug": _loader(
            "In order and in this process, so that breakpoints work.",
            backend="inline",
            shuffle=False,
        ),
        "workers": _loader("Four workers, for datasets that decode or augment.", num_workers=4),
        "gpu": _loader("Delivers batches on the Trainer's device.", device="auto"),
    },
    "model": {
        "auto": _model(
            "models.auto",
            "`cnn` for images, `unet` for masks, `audio` for clips, `text` for texts, and "
            "otherwise `mlp`. These small models take `hidden` and `dropout`.",
        ),
        "mlp": _model("models.MLP", "One hidden layer, and an embedding for each category."),
        "cnn": _model("models.CNN", "Two convolutions and a hidden layer."),
        "unet": _model("models.UNet", "A small U-Net, with a class for each pixel."),
        "text": _model("models.BagOfTokens", "The mean of the token vectors, and a hidden layer."),
        "audio": _model("models.AudioCNN", "A convolution over a spectrogram, and a hidden layer."),
        "causal_lm": _model(
            "training.causal_lm.CausalLM",
            "A language model from transformers. `pretrained` is its name, its folder or a "
            "`_target_`, and `lr` is the root key, which this option lowers to 2e-5. A batch of "
            "over `tokens_at_once` (2048, or `null` for no limit) goes through it in slices. "
            "Other keys go to `from_pretrained`; `dtype` is float32 unless set.",
            pretrained=None,
            lr="${lr}",
        ),
    },
    "loss": {"default": Registration(run.LossOptions)},
    "optimizer": {
        "adamw": Registration(run.OptimizerOptions, description="torch's AdamW."),
        "sgd": Registration(
            run.OptimizerOptions,
            preset={"_target_": "torch.optim.SGD", "momentum": 0.9},
            description="torch's SGD, with `momentum`.",
        ),
    },
    "scheduler": {
        "none": Registration(run.SchedulerOptions),
        "cosine": Registration(run.CosineOptions),
    },
    "trainer": {"default": Registration(run.TrainerOptions)},
    "prepare": {"default": Registration(prepare.PrepareOptions)},
}
_added: dict[str, dict[str, Registration]] = {group: {} for group in GROUPS}


def register(
    group: str, name: str, options: type[Options], builder: str | Callable[..., object]
) -> None:
    """Add the option `group=name`, for config and for Python. It needs no YAML file.

    An installed package names the module that calls this in the entry points "datamod.options".

    Args:
        group: dataset, split, sampler, batch_sampler, collate or transform.
        name: the option's name, of letters, digits and underscores.
        options: a dataclass of its keys, each with a type and a default. `--help` shows its
            docstring, and for each key the string on the line below it.
        builder: a callable that takes an instance of `options`; for a dataset, a `DatasetReader`.
            Given as "module:name", it is not imported for the checks, which keeps them quick.
    """
    if group not in _BASES:
        raise ConfigError(f"Options cannot be added to {group!r}.\n{suggest(group, _BASES)}")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ConfigError(f"{name!r} cannot name an option.\nUse letters, digits and underscores.")
    _check_options(f"{group}={name}", options, _BASES[group])
    taken = _BUILT_IN[group].get(name) or _added[group].get(name)
    # The same class may come again, as when a notebook's cell is run twice.
    if taken and (name in _BUILT_IN[group] or _path_of(taken.options) != _path_of(options)):
        raise ConfigError(
            f"{group}={name} is taken by {_path_of(taken.options)}.\n"
            f"Register {_path_of(options)} under another name."
        )
    _added[group][name] = Registration(options, builder)


def built_in_options(group: str) -> dict[str, type[Options]]:
    """The group's built-in options by name, the default first."""
    return {name: each.options for name, each in _BUILT_IN[group].items()}


def options_of(group: str) -> dict[str, type[Options]]:
    """The built-in options, the default first, and then those that were registered."""
    return {name: each.options for name, each in _registrations(group).items()}


def preset_of(group: str, name: str) -> dict[str, object]:
    """The option's defaults that differ from those of its class."""
    return dict(_registrations(group)[name].preset)


def description_of(group: str, name: str) -> str:
    """What the option is, on one line."""
    registration = _registrations(group)[name]
    return registration.description or class_description(registration.options)


def builder_of(group: str, name: str) -> Any:
    """The function or class that builds the option, imported if it was given by its path."""
    builder = _registrations(group)[name].builder
    if callable(builder):
        return builder
    try:
        return pkgutil.resolve_name(builder)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{group}={name} is built by {builder}, which cannot be imported: {error}\n"
            "Install what it needs, or mend that path where it is registered."
        ) from error


def _registrations(group: str) -> dict[str, Registration]:
    _load_installed()
    return _BUILT_IN[group] | _added[group]


@functools.cache
def _load_installed() -> None:
    """Imports the packages that add options through the entry points "datamod.options"."""
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            if callable(loaded := entry.load()):
                loaded()
        except Exception as error:  # one broken package must not stop runs that do not use it
            log.warning("The options of %s are left out, as it raised %r.", entry.value, error)


def _check_options(choice: str, options: type[Options], base: type[Options]) -> None:
    is_subclass = isinstance(options, type) and issubclass(options, base)
    if not is_subclass or "__dataclass_fields__" not in vars(options):
        raise ConfigError(
            f"The options of {choice} must be a dataclass that extends datamod.{base.__name__}.\n"
            f"Write @dataclass above class MyOptions(datamod.{base.__name__})."
        )
    for key in dataclasses.fields(options):
        if key.name == "name":
            raise ConfigError(f"The key name holds the choice, {choice}.\nRename that field.")
        if key.default is key.default_factory is dataclasses.MISSING:
            raise ConfigError(
                f"The key {key.name} of {choice} has no default.\nGive it one, or give it None and "
                "ask for it in faults()."
            )


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
