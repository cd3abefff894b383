"""Composing the config with Hydra, from the files in conf/ and the schema's defaults.

Our commands and `datamod.compose` use this. Users' own Hydra apps go through embed.py.
"""

from collections.abc import Iterable
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from datamod.compat.hydra import add_search_path, expand_grid, group_options, new_loader
from datamod.config import registry
from datamod.config.hints import unknown_option
from datamod.config.hydra.overrides import parse_override
from datamod.config.hydra.sources import offering_options
from datamod.config.parse import to_plain
from datamod.config.rules import check_run_config
from datamod.config.schema.base import keys_of
from datamod.config.schema.run import RootOptions
from datamod.config.urls import require_no_secrets, require_no_typed_secrets
from datamod.errors import ConfigError, Faults, conflict

_ABSENT = object()
_PLUGIN_PACKAGES = {
    "hydra/launcher/joblib": "hydra-joblib-launcher",
    "hydra/launcher/submitit_local": "hydra-submitit-launcher",
    "hydra/launcher/submitit_slurm": "hydra-submitit-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
}


def conf_dir() -> Path:
    """The folder conf/, which is inside an installed package, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def compose(overrides: Iterable[str] = ()) -> DictConfig:
    """The config that `train.py` would run with these command-line overrides.

    An unknown key or option is refused here. `DataModule.from_config` checks the rest.

    Args:
        overrides: as they would be typed, such as `["sampler=weighted", "split.val=0.1"]`.
    """
    composer, faults = Composer(), Faults()
    given = [overrides] if isinstance(overrides, str) else list(overrides)
    accepted = composer.accept(given, faults)
    config = composer.compose(accepted)
    # Check against the schema if a key was force-added with `+`, or a root key is unknown.
    is_forced = any(
        new.startswith("+") and not old.startswith("+") for old, new in zip(given, accepted)
    )
    if faults or is_forced or set(config) - {*registry.GROUPS, *keys_of(RootOptions)}:
        check_run_config(to_plain(config), faults)
    return config


def _require_the_chosen_options(config: DictConfig, overrides: list[str]) -> None:
    """Refuse a file that sets a group's `name`, and so overrules the option that was typed."""
    typed = [line.lstrip("+").partition("=")[0] for line in overrides]
    for group in registry.DATA_GROUPS:
        options = registry.options_of(group)
        chosen = config.hydra.runtime.choices.get(group)
        named = OmegaConf.select(config, f"{group}.name", throw_on_resolution_failure=False)
        is_overruled = group in typed and f"{group}.name" not in typed and chosen in options
        if is_overruled and named in options and named != chosen:
            clash = f"{group}={chosen} is chosen, but a config file sets {group}.name={named}"
            raise ConfigError(conflict(clash, f"In that file, use: - override /{group}: {named}"))


def _explain(error: HydraException) -> str:
    """Hydra's message without its search path, or how to install the plugin that it lacks."""
    for option, package in _PLUGIN_PACKAGES.items():
        if f"Could not find '{option}'" in str(error):
            group, _, name = option.rpartition("/")
            return f"{group}={name} needs the package {package}.\nRun: pip install {package}"
    problem = str(error).partition("Config search path")[0].strip()
    return f"{problem}\n{error.__cause__}" if error.__cause__ else problem


class Composer:
    """Checks overrides, and composes the config `name` of `folder` (conf/ by default) with them.

    `extra_folder` is the value of --config-dir. Hydra's global instance is not used, so this also
    works inside a user's Hydra app.
    """

    def __init__(
        self, name: str = "config", folder: Path | None = None, extra_folder: str | None = None
    ) -> None:
        setup_globals()
        self._name = name
        with offering_options():
            self._loader = new_loader(str(folder or conf_dir()))
        if extra_folder is not None:
            add_search_path(self._loader, "user", f"file://{Path(extra_folder).resolve()}")

    def compose(self, overrides: list[str], as_a_job: bool = False) -> DictConfig:
        """The config with these overrides, without its `hydra` node.

        `as_a_job` lets `${hydra:...}` resolve before there is a job, with stand-in values.
        """
        try:
            config = self._loader.load_configuration(self._name, overrides, RunMode.RUN)
        except HydraException as error:
            raise ConfigError(_explain(error)) from None
        _require_the_chosen_options(config, overrides)
        if as_a_job:
            require_no_secrets({"hydra": OmegaConf.to_container(config.hydra)})  # saved unresolved
            config.hydra.runtime.output_dir, config.hydra.job.id, config.hydra.job.num = ".", "0", 0
            HydraConfig.instance().set_config(config)
        with open_dict(config):
            del config["hydra"]
        return config

    def accept(self, overrides: list[str], faults: Faults) -> list[str]:
        """The overrides as Hydra will take them: any key may be set without a `+`."""
        parsed = self.parse(overrides)
        for each in parsed:
            if each.key_or_group == "hydra.searchpath" and isinstance(paths := each.value(), list):
                for path in paths:
                    add_search_path(self._loader, "user", str(path))
        unknown = [each.key_or_group for each in parsed if not self._is_known(each, faults)]
        # Skip the keys under a misspelt option, because they would only add spurious errors.
        parsed = [each for each in parsed if each.key_or_group.split(".")[0] not in unknown]
        choices = [str(each.input_line) for each in parsed if self.is_group(each)]
        bases = [self.compose(point) for point in self.points(choices)]
        return [self._forced(each, bases) for each in parsed]

    def points(self, overrides: list[str]) -> list[list[str]]:
        """The overrides of each job of a grid. Ranges for a sweeper to sample are left out."""
        parsed = self.parse(overrides)
        grid = [o for o in parsed if not o.is_sweep_override() or o.is_discrete_sweep()]
        return expand_grid(grid)

    def parse(self, overrides: list[str]) -> list[Override]:
        """The overrides as Hydra's objects. One error names all those that cannot be read."""
        require_no_typed_secrets(overrides)
        parser, parsed, faults = OverridesParser.create(self._loader), [], Faults()
        for line in overrides:
            with faults.collect():
                parsed.append(parse_override(parser, line))
        faults.raise_if_any()
        return parsed

    def options(self, group: str) -> list[str]:
        """The names of a group's options, also of those in users' own files."""
        return group_options(self._loader, group)

    def is_group(self, override: Override) -> bool:
        """Whether the override chooses a group's option, as opposed to setting a value."""
        is_mapping = isinstance(override.value(), dict)
        return not is_mapping and bool(self.options(override.key_or_group))

    def _is_known(self, override: Override, faults: Faults) -> bool:
        """Whether the override's option exists, if it names one. If not, `faults` gets an error."""
        group = override.key_or_group
        if group not in registry.GROUPS or override.is_delete() or not self.is_group(override):
            return True
        options = self.options(group)
        is_swept = override.is_discrete_sweep()
        names = override.sweep_string_iterator() if is_swept else [str(override.value())]
        unknown = [unknown_option(group, name, options) for name in names if name not in options]
        faults.extend(unknown)
        return not unknown

    def _forced(self, override: Override, bases: list[DictConfig]) -> str:
        """The override's text, with `++` unless the config of every job already has its key."""
        line, key = str(override.input_line), override.key_or_group
        if override.is_delete() or self.is_group(override) or key.split(".")[0] == "hydra":
            return line
        value = line.partition("=")[2]
        if key == "batch_sampler.sampler" and not value.startswith("{"):
            key += ".name"  # so that its other keys can be set beside it
        is_listed = all(
            OmegaConf.select(base, key, default=_ABSENT, throw_on_resolution_failure=False)
            is not _ABSENT
            for base in bases
        )
        if is_listed and override.type is OverrideType.CHANGE and not value.startswith("{"):
            return f"{key}={value}"
        return f"++{key}={value}"
