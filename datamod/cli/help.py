"""`datamod train --help`: the chosen options' keys, with their values and what they mean."""

import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

from datamod.config import registry
from datamod.config.descriptions import as_override, class_description, key_descriptions
from datamod.config.fields import KINDS
from datamod.config.hydra.compose import Composer
from datamod.config.hydra.jobs import shared_config
from datamod.config.parse import defaults_of, infer_option
from datamod.config.schema.base import Options
from datamod.config.schema.run import RootOptions
from datamod.errors import Faults

_USAGE = """\
usage: datamod train [--from FILE_OR_RUN] [-m] [GROUP=OPTION] [KEY=VALUE] ...

Train a model on the data that the config describes, as `python train.py` does.

  datamod train sampler=weighted loader.batch_size=64
  datamod train -m sampler=random,weighted loader.batch_size=32,64
  datamod train sweep=optuna metric=val/acc "lr=tag(log,interval(1e-4,1e-1))"
"""
_HINT = (
    "A key without a value is unset. Choose an option before --help to see its keys, which then "
    "come last. --cfg job prints the config, and --hydra-help lists Hydra's own flags."
)
_KEY_COLUMNS = 32
_WIDEST = 110


def help_text(composer: Composer, overrides: list[str]) -> str:
    """Returns the help. Groups that the overrides name come last, where a terminal shows them."""
    composed = shared_config(composer, overrides)
    config: Any = OmegaConf.to_container(composed)
    choices = config.pop("hydra")["runtime"]["choices"]
    named = {each.key_or_group.partition(".")[0] for each in composer.parse(overrides)}

    lines = [_USAGE, "Groups and their options"]
    for group in (*registry.GROUPS, "sweep"):
        options = ", ".join(sorted(set(composer.options(group))))
        lines.append(_wrap(f"{group}: {options}", first="  ", rest="    "))
    root = {key: value for key, value in config.items() if key not in registry.GROUPS}
    lines += ["", "Root keys", *_keys("", RootOptions, root)]
    for group in sorted(registry.GROUPS, key=named.__contains__):
        if isinstance(values := config.get(group), Mapping):
            lines += _group(group, choices.get(group), dict(values))
    return "\n".join([*lines, "", _wrap(_HINT)])


def _group(group: str, choice: str | None, values: dict[str, Any]) -> Iterator[str]:
    """Yields a group's help. If `choice` is a user's config file, its keys identify the option."""
    name = values.pop("name", None) if group in registry.DATA_GROUPS else choice
    if name not in registry.options_of(group):
        name = infer_option(group, group, values, Faults())
    inner = values.get("sampler") if group == "batch_sampler" else None
    if isinstance(inner, Mapping):
        inner = dict(inner)
        values["sampler"] = inner.pop("name", None)

    yield from ("", _wrap(f"{group}={name}: {registry.description_of(group, name)}", rest="  "))
    yield from _keys(f"{group}.", registry.options_of(group)[name], values)
    if isinstance(inner, dict) and values["sampler"] in (
        samplers := registry.options_of("sampler")
    ):
        inner = defaults_of("sampler", values["sampler"]) | inner
        yield from _keys(f"{group}.sampler.", samplers[inner.pop("name")], inner)
    if group == "dataset" and isinstance(values.get("fields"), Mapping):
        yield from _fields(values["fields"])


def _fields(declared: Mapping[str, Any]) -> Iterator[str]:
    for name, entry in declared.items():
        values = dict(entry) if isinstance(entry, Mapping) else {"kind": entry}
        if options := KINDS.get(kind := str(values.pop("kind", None))):
            key = f"dataset.fields.{name}"
            yield from ("", _wrap(f"{key}.kind={kind}: {class_description(options)}", rest="  "))
            yield from _keys(f"{key}.", options, vars(options()) | values)


def _keys(prefix: str, options: type[Options], values: Mapping[str, object]) -> Iterator[str]:
    described, margin = key_descriptions(options), " " * _KEY_COLUMNS
    for key, value in values.items():
        setting = f"  {as_override(prefix + key, value)}"
        if key not in described:
            yield setting
        elif len(setting) < _KEY_COLUMNS - 1:
            yield _wrap(described[key].text, setting.ljust(_KEY_COLUMNS), margin)
        else:
            yield from (setting, _wrap(described[key].text, margin, margin))


def _wrap(text: str, first: str = "", rest: str = "") -> str:
    width = min(max(shutil.get_terminal_size().columns, 2 * _KEY_COLUMNS), _WIDEST)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False
    )
