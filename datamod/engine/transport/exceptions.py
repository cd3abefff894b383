"""Carrying an exception from a worker to its parent, with its type and traceback."""

import pickle
import traceback
from contextlib import suppress
from typing import Any

from datamod.engine.messages import Fetched


class WorkerTraceback(Exception):
    """Shown as the cause of an exception that was raised in a worker."""


class Failure:
    """A worker's exception in a form that always pickles, even if the exception does not."""

    def __init__(self, error: BaseException, worker: int) -> None:
        lines = "".join(traceback.format_exception(error)).rstrip()
        self.trace = f"in worker {worker}\n{lines}"
        self.text, self.notes = _text(error), list(getattr(error, "__notes__", []))
        self.name = type(error).__name__
        self.whole = _pickled(error)
        # For classes that cannot be rebuilt from their args, and classes that cannot be imported.
        self.kinds = [
            _pickled(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)
        ]
        self.args = _pickled(error.args)
        self.attributes = {name: _pickled(value) for name, value in vars(error).items()}

    def rebuild(self) -> BaseException:
        """The exception, with the worker's traceback as its cause."""
        error = _unpickled(self.whole)
        if not isinstance(error, BaseException) or _text(error) != self.text:
            error = self._from_parts()
        vars(error)["__notes__"] = self.notes
        BaseException.__setattr__(error, "__cause__", WorkerTraceback(self.trace))
        return error

    def _from_parts(self) -> BaseException:
        for kind in filter(None, map(_unpickled, self.kinds)):
            with suppress(Exception):
                error = kind.__new__(kind)
                exact = kind.__name__ == self.name
                arguments = _unpickled(self.args) if exact else None
                BaseException.__init__(error, *(arguments or [self.text]))
                vars(error).update({name: _unpickled(raw) for name, raw in self.attributes.items()})
                if not exact:
                    self.notes.append(f"It was a {self.name}, which cannot leave the worker.")
                return error
        return RuntimeError(self.text)


Answer = Fetched | Failure  # what a worker sends for a task


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""


def _unpickled(raw: bytes) -> Any:
    try:
        return pickle.loads(raw)
    except Exception:
        return None
