"""Gives each run and sweep a folder of its own, even if several start in one second."""

import itertools
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from datamod.errors import ConfigError
from datamod.system.torchrun import from_first_attempt


def claim_folder(config: DictConfig, key: str) -> tuple[Path, list[str]]:
    """Returns the folder for `key`, such as hydra.run.dir, and overrides that make Hydra use it.

    A folder that is not named after the time is the user's choice, and may be used again. Under
    torchrun, a node's ranks and their restarts share one folder.
    """
    section, _, name = key.rpartition(".")
    written = OmegaConf.to_container(OmegaConf.select(config, section))[name]  # type: ignore
    wish = str(OmegaConf.select(config, key))
    if "${now:" not in str(written):
        return Path(wish), []
    try:
        folder = Path(from_first_attempt(key, lambda: str(_first_free(Path(wish)))))
    except OSError as error:
        raise ConfigError(
            f"Cannot make {key}={wish}: {error}\nSet it to a folder that you may write to."
        ) from None
    return folder, [f"{key}={QuotedString(str(folder), Quote.single).with_quotes()}"]


def _first_free(wish: Path) -> Path:
    wish.parent.mkdir(parents=True, exist_ok=True)
    folder, numbers = wish, itertools.count(2)
    while True:
        try:
            folder.mkdir()  # succeeds for one process only
        except FileExistsError:
            folder = wish.with_name(f"{wish.name}_{next(numbers)}")
        else:
            return folder
