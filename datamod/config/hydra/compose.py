"""Composing the config with Hydra, from the files in conf/ and the schema's defaults."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from datamod.config import registry
from datamod.config.hydra.overrides import parse_override
from datamod.config.parse import defaults_of, keys_of, to_plain, unknown_option
from datamod.config.rules import check_run_config
from datamod.config.schema.run import RootOptions
from datamod.errors import ConfigError, Faults, conflict

_ABSENT = object()


def conf_dir() -> Path:
    """conf/ is inside an installed package, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def register_defaults() -> None:
    # As plain values, not typed nodes: Hydra would stop at the first fault, and we report all.
    store = ConfigStore.instance()
    store.store("datamod_root", dataclasses.asdict(RootOptions()))
    for group in registry.GROUPS:
        options = registry.options_of(group)
        for name in options:
            store.store(f"datamod_{group}_{name}", defaults_of(group, name))


def compose(overrides: Iterable[str] = ()) -> DictConfig:
    """The config that `train.py` would run with these command-line overrides.

    An unknown key or option is refused here. `DataModule.from_config` checks the rest.
    """
    composer, faults = Composer(), Faults()
    given = [overrides] if isinstance(overrides, str) else list(overrides)
    accepted = composer.accept(given, faults)
    config = composer.compose(accepted)
    # The schema decides on keys that Hydra alone would have refused, and on added root keys.
    forced = any(new.startswith("+") > old.startswith("+") for old, new in zip(given, accepted))
    if faults or forced or set(config) - {*registry.GROUPS, *keys_of(RootOptions)}:
        check_run_config(to_plain(config), faults)
    return config


def _require_the_chosen_options(config: DictConfig, overrides: list[str]) -> None:
    """A file that sets a group's `name` would overrule a choice in silence."""
    typed = [line.lstrip("+").partition("=")[0] for line in overrides]
    for group in registry.DATA_GROUPS:
        options = registry.options_of(group)
        chosen = config.hydra.runtime.choices.get(group)
        named = OmegaConf.select(config, f"{group}.name", throw_on_resolution_failure=False)
        is_overruled = group in typed and f"{group}.name" not in typed and chosen in options
        if is_overruled and named in options and named != chosen:
            clash = f"{group}={chosen} is chosen, but a config file sets {group}.name={named}"
            raise ConfigError(conflict(clash, f"In that file, use: - override /{group}: {named}"))


class Composer:
    """It leaves Hydra's global instance alone, so it also works inside a user's Hydra app."""

    def __init__(
        self, name: str = "config", folder: Path | None = None, extra_folder: str | None = None
    ) -> None:
        register_defaults()
        setup_globals()
        self._search_path = create_config_search_path(str(folder or conf_dir()))
        self._name, self._loader = name, ConfigLoaderImpl(self._search_path)
        if extra_folder is not None:
            self._search(f"file://{Path(extra_folder).resolve()}")

    def _search(self, path: str) -> None:
        self._search_path.prepend("user", path, anchor=SearchPathQuery(provider="schema"))
        self._loader = ConfigLoaderImpl(self._search_path)

    def compose(self, overrides: list[str], as_a_job: bool = False) -> DictConfig:
        """`as_a_job` lets `${hydra:...}` resolve before there is a job, with stand-in values."""
        try:
            config = self._loader.load_configuration(self._name, overrides, RunMode.RUN)
        except HydraException as error:
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            raise ConfigError(
                f"{str(error).split('Config search path')[0].strip()}{cause}"
            ) from None
        _require_the_chosen_options(config, overrides)
        if as_a_job:
            config.hydra.runtime.output_dir, config.hydra.job.id, config.hydra.job.num = ".", "0", 0
            HydraConfig.instance().set_config(config)
        with open_dict(config):
            del config["hydra"]
        return config

    def accept(self, overrides: list[str], faults: Faults) -> list[str]:
        """The overrides as Hydra will take them: any key may be set without a `+`."""
        parsed = self._parse(overrides)
        for each in parsed:
            if each.key_or_group == "hydra.searchpath" and isinstance(paths := each.value(), list):
                for path in paths:
                    self._search(str(path))
        unknown = [each.key_or_group for each in parsed if not self._is_known(each, faults)]
        # The keys of a misspelt option would only add faults that are none.
        parsed = [each for each in parsed if each.key_or_group.split(".")[0] not in unknown]
        choices = [str(each.input_line) for each in parsed if self._is_group(each)]
        bases = [self.compose(point) for point in self.points(choices)]
        return [self._forced(each, bases) for each in parsed]

    def points(self, overrides: list[str]) -> Iterator[list[str]]:
        """The overrides of each job of a grid. Ranges for a sweeper to sample are left out."""
        parsed = self._parse(overrides)
        grid = [o for o in parsed if not o.is_sweep_override() or o.is_discrete_sweep()]
        for batch in BasicSweeper.split_arguments(grid, None):
            yield from batch

    def _parse(self, overrides: list[str]) -> list[Override]:
        parser, parsed, faults = OverridesParser.create(self._loader), [], Faults()
        for line in overrides:
            with faults.collect():
                parsed.append(parse_override(parser, line))
        faults.raise_if_any()
        return parsed

    def _is_group(self, override: Override) -> bool:
        is_mapping = isinstance(override.value(), dict)
        return not is_mapping and bool(self._options(override.key_or_group))

    def _options(self, group: str) -> list[str]:
        # The loader's own method copies Hydra's whole config store on every call.
        return self._loader.repository.get_group_options(group)

    def _is_known(self, override: Override, faults: Faults) -> bool:
        group = override.key_or_group
        if group not in registry.GROUPS or override.is_delete() or not self._is_group(override):
            return True
        options = self._options(group)
        sweeps = override.is_discrete_sweep()
        names = override.sweep_string_iterator() if sweeps else [str(override.value())]
        unknown = [unknown_option(group, name, options) for name in names if name not in options]
        faults.extend(unknown)
        return not unknown

    def _forced(self, override: Override, bases: list[DictConfig]) -> str:
        line, key = str(override.input_line), override.key_or_group
        if override.is_delete() or self._is_group(override) or key.split(".")[0] == "hydra":
            return line
        value = line.partition("=")[2]
        if key == "batch_sampler.sampler" and not value.startswith("{"):
            key += ".name"  # so that its other keys can be set beside it
        known = all(
            OmegaConf.select(base, key, default=_ABSENT, throw_on_resolution_failure=False)
            is not _ABSENT
            for base in bases
        )
        plain = known and override.type is OverrideType.CHANGE and not value.startswith("{")
        return f"{'' if plain else '++'}{key}={value}"
