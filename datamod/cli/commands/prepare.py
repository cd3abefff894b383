"""`datamod prepare`. Nothing here imports torch before the config has passed its checks."""

import argparse
import gc
import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from datamod.aliases import Config
from datamod.cli.arguments import add_config_flags, composer_for
from datamod.config.hydra.jobs import check_without_lightning
from datamod.config.parse import Settings, data_groups, read_option
from datamod.config.rules import check_data_config
from datamod.config.schema.prepare import PrepareOptions
from datamod.config.urls import is_url
from datamod.datasets.cache.entries import MANIFEST
from datamod.datasets.cache.places import CachePlace, cache_folder, places, show_size
from datamod.errors import ConfigError, Faults
from datamod.system.cpus import cpus_per_rank, ranks_on_node

if TYPE_CHECKING:
    from datamod.datasets.tasks import Engine, TaskOutcome, Work

_LINE_EVERY = 30.0  # seconds between log lines, where there is no terminal for a progress bar
_LONGEST_LAG = 70.0  # seconds to wait for a file to appear on a network file system
log = logging.getLogger("datamod")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "datamod prepare",
        description="Index shards and fill the cache, so that training starts at once.",
        epilog="Its own keys are prepare.engine=local|slurm|ray, prepare.workers, prepare.address "
        "for Ray, and prepare.slurm.partition and the like.",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for datamod train")
    add_config_flags(parser)
    parsed, faults = parser.parse_intermixed_args(arguments), Faults()
    composer = composer_for("prepare", parsed)
    config = check_without_lightning(composer, composer.accept(parsed.overrides, faults), faults)
    faults.raise_if_any()
    assert config is not None
    option = read_option("prepare", config.get("prepare"), faults)
    if not _has_shards(check_data_config(data_groups(config))):
        _require_no_engine(option)
    with ExitStack() as stack:
        log.addHandler(handler := logging.StreamHandler())
        stack.callback(log.removeHandler, handler)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        _prepare(config, option, stack)


def _has_shards(settings: Settings) -> bool:
    return any(each.dataset.name == "shards" for each in (settings, *settings.parts.values()))


def _require_no_engine(option: PrepareOptions) -> None:
    if option != PrepareOptions():
        raise ConfigError(
            "The keys of prepare have no effect, as only dataset=shards has tasks for an engine."
            "\nRemove them. Any other dataset's cache is filled on this machine's cores."
        )


def _prepare(config: Config, option: PrepareOptions, stack: ExitStack) -> None:
    began, used_before = time.monotonic(), _last_uses()
    gc.disable()  # scanning the imports' objects would take a second, here and at exit
    from datamod.datasets.engines.ranks import meet_ranks
    from datamod.datasets.tasks import using
    from datamod.pipeline.pipeline import DataPipeline
    from datamod.system.ranks import is_first_process

    gc.freeze()
    gc.enable()
    ranks = meet_ranks()
    if ranks > 1 and option.engine != "local":
        raise ConfigError(
            f"Each of the {ranks} ranks would start prepare.engine={option.engine} by itself.\n"
            "Remove that key, and the ranks share the work. Or run without torchrun and srun."
        )
    engine = _Metered(_engine(option, ranks, stack))
    pipeline = stack.enter_context(closing(DataPipeline.from_config(config)))
    with using(engine):
        info = pipeline.info  # reading it does all the indexing and caching that a run needs
    if ranks > 1 and not is_first_process():
        return
    sizes = ", ".join(f"{size:,} {part}" for part, size in info.sizes.items() if size)
    print(f"data:    {sizes or 'a stream'}")
    if _has_shards(pipeline.settings):
        for line in engine.summary():
            print(f"tasks:   {line}{f', on the first of {ranks} ranks' * (ranks > 1)}")
    for each in (pipeline.settings, *pipeline.settings.parts.values()):
        if index := getattr(each.dataset, "index", None):
            print(f"index:   {index}")
    used = [CachePlace(id) for id, at in _last_uses().items() if at != used_before.get(id)]
    new = sum(place.id not in used_before for place in used)
    if used:
        size = show_size(sum(place.size() for place in used))
        print(f"cache:   {size} in {cache_folder()}; new entries: {new} of {len(used)}")
    elif not _has_shards(pipeline.settings):
        print("cache:   no entry. To keep decoded data, set dataset.cache=true here and to train.")
    print(f"took:    {timedelta(seconds=round(time.monotonic() - began))}")


def _engine(option: PrepareOptions, ranks: int, stack: ExitStack) -> "Engine":
    from datamod.datasets.engines import local, ray, slurm

    if option.engine == "ray":
        return stack.enter_context(ray.OnRay(option))
    if option.engine == "slurm":
        return partial(slurm.on_slurm, option=option)
    return partial(local.on_cores, cores=option.workers or cpus_per_rank(ranks_on_node(ranks)))


def _last_uses() -> dict[str, int]:
    """Returns when each entry of the cache was last opened, by its ID."""
    uses = {}
    for place in places():
        with suppress(OSError):
            uses[place.id] = (place.entry / MANIFEST).stat().st_mtime_ns
    return uses


def _appears(path: str) -> bool:
    """Waits for a file, because a network file system may take a minute to show it."""
    deadline = time.monotonic() + _LONGEST_LAG
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.5)
    return os.path.exists(path)


class _Metered:
    """Wraps an engine (local, Slurm or Ray) to count its finished tasks and log the progress."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._sizes: dict[str, list[int]] = defaultdict(list)  # by the work's title
        self._seconds: dict[str, float] = defaultdict(float)

    def __call__(self, work: "Work") -> Generator["TaskOutcome", None, None]:
        began = said = time.monotonic()
        with closing(self._engine(work)) as outcomes:
            for count, (task, failure) in enumerate(outcomes, 1):
                if failure is None and not (is_url(task.output) or _appears(task.output)):
                    raise ConfigError(
                        f"A worker has prepared {task.name}, but this machine cannot see "
                        f"{task.output}.\nSet dataset.index to a URL, or to a folder that all "
                        "machines share."
                    )
                self._sizes[work.title].append(task.size)
                if time.monotonic() - said > _LINE_EVERY and not sys.stderr.isatty():
                    log.info("%s: %s of %s files", work.title, f"{count:,}", f"{len(work.tasks):,}")
                    said = time.monotonic()
                yield task, failure
        self._seconds[work.title] += time.monotonic() - began

    def summary(self) -> list[str]:
        """Returns a line for each kind of work that was done."""
        lines = []
        for title, sizes in self._sizes.items():
            files = f"{len(sizes):,} {'file' if len(sizes) == 1 else 'files'}"
            seconds = self._seconds[title]
            lines.append(f"{title}: {files} of {show_size(sum(sizes))} in {seconds:.1f} s")
        return lines or ["none, as every file was prepared"]
