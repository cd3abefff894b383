"""Tests and times everything that touches a GPU, in under 8 minutes, on data that it generates.

python benchmarks/gpu.py [--json FILE] [ROW ...]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BEGAN = time.monotonic()
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # so that it runs uninstalled

from suite.on_gpu import checks, table  # noqa: E402
from suite.on_gpu.forks import Fork  # noqa: E402
from suite.on_gpu.measuring import measure  # noqa: E402
from suite.on_gpu.setting import Setting, describe_machine, prepare  # noqa: E402

from datamod.system.atomic_write import write_atomically  # noqa: E402

_CHECK_SECONDS, _CONTENDER_SECONDS = 150, 45


class Session:
    """It saves after each result, so that a run which is cut off keeps what it has found."""

    def __init__(self, setting: Setting, machine: Any, path: Path, seconds: float) -> None:
        self.setting, self._path, self._deadline = setting, path, BEGAN + seconds
        self.found = {"version": 1, "machine": machine, "checks": {}, "rows": {}}
        self.has_failed = False

    def check(self, wanted: bool) -> None:
        """They run side by side, since none is timed."""
        jobs = {"data": lambda: prepare(self.setting)}
        jobs |= checks.jobs(self.setting) if wanted else {}
        forks = {name: Fork(job) for name, job in jobs.items()}
        print("checks")
        for name, fork in forks.items():
            self._note(self.found["checks"], name, fork.result(_CHECK_SECONDS, self._deadline))

    def time(self, name: str, row: table.GpuRow) -> None:
        cpus = self.setting.cpus[: row.cpus]
        print(f"{name}: {row.title}, {len(cpus)} CPUs")
        entries: dict[str, Any] = {}
        saved = self.found["rows"][name] = {"title": row.title, "cpus": cpus, "entries": entries}
        for entrant in row.entrants:
            result = {"status": "not reached"}
            if time.monotonic() < self._deadline:
                fork = Fork(lambda: measure(self.setting, row, entrant), cpus)  # noqa: B023
                result = fork.result(_CONTENDER_SECONDS, self._deadline)
            self._note(entries, entrant.label, result | {"side": entrant.side})
        saved["verdicts"] = list(table.verdicts(row, entries))
        print("".join(f"  -> {line}\n" for line in saved["verdicts"]), end="", flush=True)
        self._save()

    def _note(self, results: dict[str, Any], label: str, result: dict[str, Any]) -> None:
        results[label], text = result, result["status"]
        if "rate" in result:
            text = (
                f"{result['rate']:>11,.0f}/s  step {result['step_ms']:8.3f} ms  "
                f"in next() {result['next_ms']:8.3f} ms"
            )
        elif "why" in result:
            text += f": {result['why']}"
        self.has_failed |= result["status"] not in ("ok", "skipped")
        print(f"  {label:<58}{text}", flush=True)
        self._save()

    def _save(self) -> None:
        self.found["seconds"] = round(time.monotonic() - BEGAN)
        write_atomically(self._path, json.dumps(self.found, indent=1).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, names = parser.add_argument, ["checks", *table.ROWS]
    add("rows", nargs="*", metavar="ROW", help=f"only these of {', '.join(names)}")
    add("--json", type=Path, default=Path("gpu.json"), metavar="FILE", help="default: gpu.json")
    add("--seconds", type=float, default=465, help="stop after this long")
    add("--smoke", action="store_true", help="run small on the CPU, as a test of this command")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"{min(unknown)} is none of {', '.join(names)}")
    machine = Fork(describe_machine).result(_CHECK_SECONDS)
    if machine["status"] != "ok":
        raise SystemExit(machine.get("output"))
    if not (options.smoke or machine["gpu"]):
        print("Skipped: CUDA is not available. --smoke runs on the CPU.")
        return
    print(f"torch {machine['torch']}, {machine['gpu'] or 'no GPU'}, {machine['cpus']} CPUs")
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting.create(Path(folder), options.smoke)
        session = Session(setting, machine, options.json, options.seconds)
        wanted = options.rows or names
        session.check("checks" in wanted)
        for name in filter(table.ROWS.__contains__, wanted):
            session.time(name, table.ROWS[name](setting))
    print(f"{options.json} has these results, and the output of whatever failed.")
    raise SystemExit(int(session.has_failed))


if __name__ == "__main__":
    main()
