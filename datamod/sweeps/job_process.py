"""The processes that train one job. Lightning starts the other ranks by running this module."""

import atexit
import logging
import multiprocessing
import os
import signal
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from omegaconf import DictConfig, OmegaConf, open_dict

from datamod.errors import ConfigError, StateError
from datamod.sweeps.records import Records
from datamod.system.atomic_write import write_atomically

log = logging.getLogger("datamod")


def describe_job(file: Path, config: dict[str, Any], jobs_at_once: int) -> None:
    """Write down the job that Hydra has just begun, so that all its ranks get the same settings."""
    job = {"config": config, "hydra": HydraConfig.get(), "cwd": os.getcwd(), "jobs": jobs_at_once}
    write_atomically(file, OmegaConf.to_yaml(job).encode())


def lead(file: Path, environment: dict[str, str]) -> None:
    """A job's first process. Its group holds the ranks and workers, so that all can be ended."""
    if sys.platform != "win32":
        os.setpgid(0, 0)
        threading.Thread(target=_end_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # workers start as in a single run
    os.environ.clear()
    os.environ.update(environment, PYTHONPATH=os.pathsep.join(_own_import_path()))
    # The command that Lightning repeats. The user's own would repeat the whole sweep.
    sys.modules["__main__"].__spec__, sys.argv = __spec__, [__file__, str(file)]
    status = _train(file)
    atexit._run_exitfuncs()  # a forked process would skip them, and loggers upload in them
    sys.exit(status)


def _own_import_path() -> list[str]:
    """What a new Python would not find by itself."""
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
        hydra = _enter_hydra(job)
        from lightning.pytorch.utilities import rank_zero_only

        from datamod.training.run import fit

        metrics = fit(job["config"], Path(hydra.runtime.output_dir), job["jobs"])
        rank_zero_only(Records(file.parent).report)(int(file.stem), metrics)
    except BaseException as error:
        is_ours = isinstance(error, ConfigError | StateError)
        cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
        Records(file.parent).blame(int(file.stem), cause)
        if isinstance(error, Exception):
            log.error("%s", cause, exc_info=not is_ours)
        return 1
    return 0


def _enter_hydra(job: dict[str, Any]) -> Any:
    """Logging and `HydraConfig.get()`, as in the launcher's own process."""
    setup_globals()
    hydra = OmegaConf.structured(HydraConf)
    with open_dict(hydra):
        hydra.merge_with(job["hydra"])
    config = DictConfig(job["config"] | {"hydra": hydra})
    HydraConfig.instance().set_config(config)
    configure_log(config.hydra.job_logging, config.hydra.verbose)
    return config.hydra


if __name__ == "__main__":
    sys.exit(_train(Path(sys.argv[1])))
