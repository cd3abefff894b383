"""Writing shards, running a measurement in a process of its own, and printing a result."""

import multiprocessing
import tarfile
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

_UNIT = 512


def write_tar(path: Path, samples: Iterable[tuple[int, Mapping[str, bytes]]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for key, members in samples:
            for extension, content in members.items():
                (header := tarfile.TarInfo(f"{key:07}.{extension}")).size = len(content)
                file.write(
                    header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % _UNIT)
                )
        file.write(bytes(2 * _UNIT))


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def started(
    function: Callable[..., Any], *arguments: Any, method: str = "fork"
) -> Callable[[], Any]:
    """Gives a function that waits for the result."""
    context: Any = multiprocessing.get_context(method)
    ours, theirs = context.Pipe(duplex=False)
    (process := context.Process(target=_answer, args=(theirs, function, arguments))).start()
    theirs.close()

    def result() -> Any:
        failure, value = ours.recv()
        process.join(20)
        process.kill()
        if failure:
            raise RuntimeError(failure)
        return value

    return result


def _answer(pipe: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        pipe.send((None, function(*arguments)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def peak_memory() -> int:
    """Of this process, resident, in bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def show(row: str, result: str, goal: str = "", is_met: bool | None = None) -> None:
    verdict = "" if is_met is None else f"  [{goal}: {'met' if is_met else 'MISSED'}]"
    print(f"{row:<12}{result}{verdict}", flush=True)
