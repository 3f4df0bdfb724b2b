"""Progress bars and notices: on standard error in a terminal, as a widget in a notebook."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

Advance = Callable[[str, float], None]


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(total: float, enabled: bool = True) -> Iterator[Advance]:
    """Yield `advance(description, amount)`.

    The bar is drawn only when advanced: a refresh thread would take a core from the code being timed.
    """
    console = Console(stderr=True)
    drawable = importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    if not (enabled and drawable):
        last = ""

        def log(description: str, amount: float) -> None:
            nonlocal last
            if enabled and description != last:
                notice(description)
            last = description

        yield log
        return
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    label = TextColumn("{task.description}", markup=False)
    with Progress(*columns, label, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda description, amount: bar.update(task, description=description, advance=amount, refresh=True)
