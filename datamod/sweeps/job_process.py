"""The processes that train one sweep job. Lightning runs this module to start the other ranks."""

import logging
import multiprocessing
import multiprocessing.spawn
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from datamod.aliases import Config
from datamod.compat.exiting import run_exit_functions
from datamod.config import registry
from datamod.config.hydra.jobs import enter_hydra
from datamod.errors import ConfigError, StateError
from datamod.sweeps.plan import SweepPlan
from datamod.sweeps.records import Records
from datamod.system.atomic_write import write_atomically

PROCESS_NAME = "datamod job"
log = logging.getLogger("datamod")


def registering_script() -> dict[str, str]:
    """Returns how multiprocessing can import the user's script, if it may register options.

    A launcher's processes and a job's other ranks would not import the script by themselves.
    """
    if multiprocessing.current_process().name == PROCESS_NAME:
        raise ConfigError(
            "The job imports your script for the options that it registers, and that starts the "
            'sweep again.\nPut the call of train under: if __name__ == "__main__":'
        )
    main = sys.modules["__main__"]
    if all(registry.options_of(g) == registry.built_in_options(g) for g in registry.GROUPS):
        return {}
    if main.__spec__ is not None:
        return {"init_main_from_name": main.__spec__.name}
    file = getattr(main, "__file__", None)
    return {"init_main_from_path": os.path.abspath(file)} if file else {}


def save_job(file: Path, config: Config, plan: SweepPlan, script: dict[str, str]) -> None:
    """Saves the job that Hydra has just begun, so that all its ranks get the same settings."""
    job = {"config": config, "hydra": HydraConfig.get(), "cwd": os.getcwd(), "script": script}
    job |= {"jobs": plan.jobs_at_once, "swept": list(plan.optimizer_keys)}
    write_atomically(file, OmegaConf.to_yaml(job).encode())


def run_job(file: Path, environment: dict[str, str]) -> None:
    """Runs a job's first process, in a new process group so that all its children can be ended."""
    if sys.platform != "win32":
        os.setpgid(0, 0)
        threading.Thread(target=_end_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # workers start as in a single run
    os.environ.clear()
    os.environ.update(environment, PYTHONPATH=os.pathsep.join(_own_import_path()))
    status = _train(file)
    run_exit_functions()
    sys.exit(status)


@contextmanager
def _as_the_command(file: Path) -> Iterator[None]:
    """Makes Lightning start the other ranks with this module, and not with the sweep's command."""
    main = sys.modules["__main__"]
    before = main.__spec__, sys.argv
    main.__spec__, sys.argv = __spec__, [__file__, str(file)]
    try:
        yield
    finally:
        main.__spec__, sys.argv = before


def _own_import_path() -> list[str]:
    """Returns the folders in sys.path that a new Python would not find by itself."""
    known = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders = [Path(each).absolute() for each in sys.path if Path(each).is_dir()]
    return [str(folder) for folder in folders if not any(map(folder.is_relative_to, known))]


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.killpg(0, signal.SIGKILL)


def _train(file: Path) -> int:
    try:
        job: Any = OmegaConf.to_container(OmegaConf.load(file))
        os.chdir(job["cwd"])
        multiprocessing.spawn.prepare(job["script"])
        hydra = enter_hydra(job["config"], job["hydra"])
        from lightning.pytorch.utilities import rank_zero_only

        from datamod.training.run import fit

        with _as_the_command(file):
            metrics = fit(job["config"], Path(hydra.runtime.output_dir), job["jobs"], job["swept"])
        rank_zero_only(Records(file.parent).report)(int(file.stem), metrics)
    except BaseException as error:
        is_ours = isinstance(error, ConfigError | StateError)
        cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
        Records(file.parent).blame(int(file.stem), cause)
        if isinstance(error, Exception):
            log.error("%s", cause, exc_info=not is_ours)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_train(Path(sys.argv[1])))
