"""Running a task for each file: on threads, or on the engine that `datamod prepare` has chosen."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from datamod.datasets.remote.storage import in_parallel
from datamod.errors import ConfigError
from datamod.system.progress import progress_bar

_MOST_NAMED = 20  # failures in one message


class FileTask(Protocol):
    """One file's work. It is small when pickled, and running it twice does no harm."""

    @property
    def name(self) -> str:
        """The file that it reads."""

    @property
    def size(self) -> int:
        """The size of that file, in bytes."""

    @property
    def output(self) -> str:
        """The absolute path or the URL of its result: one file, which it writes atomically.

        Its last component is unique to the input file and the settings.
        """

    def __call__(self) -> object: ...


class Work(NamedTuple):
    """The tasks that an engine is given, with the title of their progress bar."""

    title: str
    tasks: Sequence[FileTask]
    threads: int  # if the tasks run in this process


TaskOutcome = tuple[FileTask, ConfigError | None]  # a task, and its error if it failed
Engine = Callable[[Work], Generator[TaskOutcome, None, None]]  # yields outcomes in any order


def on_threads(work: Work) -> Generator[TaskOutcome, None, None]:
    yield from in_parallel(lambda task: (task, attempt(task)), work.tasks, work.threads)


_engine: ContextVar[Engine] = ContextVar("engine", default=on_threads)


def engine_in_force() -> Engine:
    return _engine.get()


@contextmanager
def using(engine: Engine) -> Iterator[None]:
    """Makes `run_tasks` use this engine inside the block."""
    token = _engine.set(engine)
    try:
        yield
    finally:
        _engine.reset(token)


def run_tasks(title: str, tasks: Sequence[FileTask], threads: int = 4) -> None:
    """Runs all the tasks, and then raises one error for those that have failed.

    Unless `using` has set an engine, they run on `threads` threads of this process.
    """
    if not tasks:
        return
    outcomes, failures = engine_in_force()(Work(title, tasks, threads)), {}
    with closing(outcomes), progress_bar(title, sum(task.size for task in tasks)) as advance:
        for task, failure in outcomes:
            advance(task.size)
            if failure is not None:
                failures[task.name] = failure
    if failures:
        raise _one_error(title, failures, len(tasks))


def attempt(task: FileTask) -> ConfigError | None:
    """Runs a task. Returns the reason if it fails, in a form that any process can unpickle."""
    try:
        task()
    except ConfigError as error:
        return error
    except Exception as error:
        failure = ConfigError(f"{type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure
    return None


def _one_error(title: str, failures: dict[str, ConfigError], total: int) -> ConfigError:
    names = sorted(failures)
    lines = [f"{title} failed for {len(names):,} of {total:,} files."]
    for name in names[:_MOST_NAMED]:
        reason = str(failures[name])
        lines.append(reason if name in reason else f"{name}: {reason}")
    if len(names) > _MOST_NAMED:
        lines.append(f"{len(names) - _MOST_NAMED:,} more files failed.")
    if len(names) < total:
        lines.append("The work on the other files is kept, and the next run does only the rest.")
    first = failures[names[0]]
    error = type(first)("\n".join(lines))
    error.__cause__ = first.__cause__
    return error
