"""Progress bars and notices: on standard error in a terminal, as HTML in a notebook.

A bar is drawn only when it is advanced: a refresh thread would take a core from the code being timed.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from html import escape

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from .display import printable, printable_lines

Advance = Callable[[str, float], None]


def in_notebook() -> bool:
    """Whether this runs in a Jupyter kernel, in a cell or in a widget's callback."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def notice(text: str) -> None:
    print(printable_lines(text), file=sys.stderr, flush=True)


def shorten_traceback(interrupt: KeyboardInterrupt, message: str = "Interrupted.") -> None:
    """Have a notebook show `message` in place of the interrupt's traceback."""
    vars(interrupt)["_render_traceback_"] = lambda: [printable_lines(message)]


def progress_bar(total: float, enabled: bool = True) -> AbstractContextManager[Advance]:
    """Yields `advance(description, amount)`."""
    if not enabled:
        return nullcontext(lambda description, amount: None)
    if in_notebook():
        return _notebook_bar(total)
    console = Console(stderr=True)
    return _terminal_bar(total, console) if console.is_terminal else _log()


@contextmanager
def _terminal_bar(total: float, console: Console) -> Iterator[Advance]:
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda text, amount: bar.update(task, description=printable(text), advance=amount, refresh=True)


@contextmanager
def _notebook_bar(total: float) -> Iterator[Advance]:
    from IPython.display import display

    nothing = {"text/plain": "", "text/html": ""}
    handle, done = display(nothing, raw=True, display_id=True), 0.0

    def advance(description: str, amount: float) -> None:
        nonlocal done
        done += amount
        handle.update(
            {"text/html": f'<progress value="{done}" max="{total}"></progress> {escape(description)}'}, raw=True
        )

    try:
        yield advance
    except KeyboardInterrupt as interrupt:
        shorten_traceback(interrupt)
        raise
    finally:
        handle.update(nothing, raw=True)


@contextmanager
def _log() -> Iterator[Advance]:
    last = ""

    def advance(description: str, amount: float) -> None:
        nonlocal last
        if description != last:
            notice(description)
        last = description

    yield advance
