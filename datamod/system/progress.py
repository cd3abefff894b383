"""Progress bars, on stderr and only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(text: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Shows a bar, and yields a function that moves it on by an amount."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter
    # The caller's thread draws the bar: a refresh thread could hold a lock during a fork.
    with Progress(console=console, transient=True, auto_refresh=False, disable=not shown) as bar:
        task, drawn = bar.add_task(escape(text), total=total), 0.0

        def advance(amount: float) -> None:
            nonlocal drawn
            bar.advance(task, amount)
            if bar.get_time() - drawn > 0.1:
                drawn = bar.get_time()
                bar.refresh()

        yield advance
