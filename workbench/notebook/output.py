"""Shows notes, tables and figures: as HTML in a notebook, and as text anywhere else."""

from dataclasses import dataclass
from html import escape
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from ..common.display import list_html, printable, verbatim_html
from ..common.formatting import table_html, table_text
from ..common.progress import in_notebook
from ..common.provenance import EXAMPLE, has_provenance, in_words, provenance_of


@dataclass(frozen=True, repr=False)
class Note:
    """A heading over some sentences. One about a recorded example stands out, in a light theme and a dark one."""

    heading: str
    lines: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n".join(map(printable, [self.heading, *(f"- {line}" for line in self.lines)]))

    def _repr_html_(self) -> str:
        colour = "#D9722E" if self.heading.startswith(EXAMPLE) else "#8A8A8A"
        style = f"border-left:4px solid {colour};padding:1px 12px;margin:6px 0"
        return verbatim_html(f'<div style="{style}"><p><b>{escape(self.heading)}</b></p>{list_html(self.lines)}</div>')


@dataclass(frozen=True, repr=False)
class _Table:
    """pandas would cut long cells short, and reasons are long."""

    rows: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join(filter(None, [printable(self._source), table_text(self.rows)]))

    def _repr_html_(self) -> str:
        return (Note(self._source)._repr_html_() if self._source else "") + table_html(self.rows)

    @property
    def _source(self) -> str:
        return in_words(provenance_of(self.rows)).replace("\n", ". ") if has_provenance(self.rows) else ""


def _displayable(thing: Any) -> Any:
    if isinstance(thing, Axes):
        figure = thing.get_figure(root=True)
        plt.close(figure)  # or the cell would show it again at its end
        return figure
    return _Table(thing) if isinstance(thing, pd.DataFrame) else thing


def show(*things: Any) -> None:
    """Show each of these now, in order: a plot's axes, a whole table, or anything else. None is left out."""
    for thing in things:
        if thing is not None:
            Slot().show(thing)


class Slot:
    """A place in a cell's output, whose content can be replaced later."""

    def __init__(self) -> None:
        self._handle: Any = None

    @property
    def is_placed(self) -> bool:
        return self._handle is not None

    def show(self, thing: Any) -> None:
        """Replace the content. None empties the place."""
        shown = _displayable(thing)
        if not in_notebook():
            if isinstance(thing, Axes):
                shown.canvas.draw()
            elif thing is not None:
                print(shown)
            return
        from IPython.display import display

        is_empty = thing is None
        shown = {"text/plain": "", "text/html": ""} if is_empty else shown
        if self._handle is None:
            self._handle = display(shown, raw=is_empty, display_id=True)
        else:
            self._handle.update(shown, raw=is_empty)
