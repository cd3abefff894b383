"""Calling a function in a fresh Python, so that no measurement inherits another's state."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any


def in_fresh_process(target: str, **arguments: Any) -> Any:
    """Calls "folder.module.function" of this package. Arguments and result travel as JSON."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "suite.jobs", target, json.dumps(arguments), str(result)]
        subprocess.run(command, env=environment | {"DATAMOD_CACHE": folder}, check=True)
        return json.loads(result.read_text())


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital' is deprecated")
    logging.getLogger("datamod").setLevel(logging.ERROR)
    module, function = sys.argv[1].rsplit(".", 1)
    found = getattr(import_module(f"suite.{module}"), function)(**json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(found, default=asdict))
