"""What all plots share: colours, axes and stacked bars."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from inspect import signature
from typing import ParamSpec

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator

from ..common.display import printable
from ..common.formatting import figure
from ..common.provenance import EXAMPLE, MEASURED, Provenance, in_words, provenance_of
from ..errors import WorkbenchError

COLOURS = {
    "CPU": "#3B78B8",
    "GPU": "#4F9D3A",
    "transfer": "#E58A1F",
    "overhead": "#9A9A9A",
    "mixed": "#35939A",
}
WIDTH, _PHONE_WIDTH = 8.0, 4.2  # inches
P = ParamSpec("P")
_OWN_FIGURE = "workbench-plot"  # the id of a figure that holds one plot
_CAPTION_CHARACTERS_PER_INCH = 14


def drawn_from(source: str, *columns: str) -> Callable[[Callable[P, Axes]], Callable[P, Axes]]:
    """Make a plot refuse a table that lacks these columns, and say which table it takes."""

    def decorate(plot: Callable[P, Axes]) -> Callable[P, Axes]:
        @wraps(plot)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> Axes:
            table = next(iter(signature(plot).bind(*arguments, **keywords).arguments.values()))
            if not isinstance(table, pd.DataFrame):
                raise WorkbenchError(f"{plot.__name__} draws the DataFrame {source}, not a {type(table).__name__}")
            if missing := [name for name in columns if name not in table]:
                raise WorkbenchError(f"{plot.__name__} draws {source}; this table has no column {missing[0]}")
            return plot(*arguments, **keywords)

        return checked

    return decorate


def plain(text: object, limit: int = 60) -> str:
    """Text that matplotlib will not read as mathematics."""
    shown = printable(str(text))
    return (shown if len(shown) <= limit else shown[: limit - 1] + "…").replace("$", r"\$")


def wrapped(text: object, width: int = 40, most_lines: int = 4) -> str:
    """Return plain text in lines. Of too many, those in the middle are left out: names differ at their ends."""
    lines = textwrap.wrap(printable(str(text)), width, break_on_hyphens=False)
    if len(lines) > most_lines:
        lines = [lines[0] + "…", *lines[1 - most_lines :]]
    return "\n".join(lines).replace("$", r"\$")


def axes_for(ax: Axes | None, height: float, width: float = WIDTH) -> Axes:
    if ax is None:
        page, ax = plt.subplots(figsize=(width, height + 0.3), layout="constrained")  # with room for the caption
        page.set_gid(_OWN_FIGURE)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def bar_axes(ax: Axes | None, labels: Iterable[object], row_height: float = 0.36) -> Axes:
    """Axes with a named row per label, the first on top."""
    names = [wrapped(label) for label in labels]
    row_height = max([row_height, *(0.08 + 0.17 * len(name.splitlines()) for name in names)])
    ax = axes_for(ax, 1.3 + row_height * max(len(names), 2))
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.grid(axis="x", color="#E6E6E6")
    return ax


def one_phase(frame: pd.DataFrame, phase: str | None) -> tuple[pd.DataFrame, str]:
    phases = list(frame["phase"].unique())
    phase = phase or ("decode" if "decode" in phases or not phases else phases[0])
    if phase not in phases:
        raise WorkbenchError(f"there is no measured {phase} run to plot")
    return frame[frame["phase"] == phase], phase


def one_run(frame: pd.DataFrame) -> pd.DataFrame:
    if "run_id" in frame and (count := frame["run_id"].nunique()) != 1:
        raise WorkbenchError(f"this plot shows one run, not {count}; choose one with results.select(...)")
    return frame


def stack(ax: Axes, parts: Mapping[str, tuple[pd.Series, str]], labels: list[str] | None = None) -> None:
    """Horizontal bars of `parts`, each a name, its lengths and its colour, ending in `labels` or the totals."""
    left = np.zeros(len(next(iter(parts.values()))[0]))
    for name, (series, colour) in parts.items():
        lengths = series.astype(float).fillna(0).to_numpy()
        if lengths.any():
            ax.barh(range(len(lengths)), lengths, 0.68, left, color=colour, label=name)
            left = left + lengths
    label_ends(ax, left, labels or [figure(total) for total in left])
    legend(ax)


def label_ends(ax: Axes, ends: Iterable[float], labels: Iterable[str], room: float = 0.18) -> None:
    ends = list(ends)
    for row, (end, label) in enumerate(zip(ends, labels, strict=True)):
        ax.annotate(label, (end, row), (4, 0), textcoords="offset points", va="center", fontsize=9)
    ax.set_xlim(0, (max(ends, default=0) or 1) * (1 + room))


def legend(ax: Axes) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, borderaxespad=0)


def source_of(table: pd.DataFrame, basis: str = MEASURED, *, one_pass: bool = False) -> str:
    """Return a table's caption. Times of `one_pass` have no spread of their own, so it gives that of the run."""
    sources = provenance_of(table, basis)
    noises = [source.noise_pct for source in sources if source.noise_pct > 0]
    if one_pass and noises:
        return f"{in_words(sources)}\nOne profiled pass; timed repeats differed by up to {max(noises):.2g}%"
    return in_words(sources)


def caption(ax: Axes, model: str, machine: str, basis: str = MEASURED) -> Axes:
    """Say above a plot whose figures it shows, where its table does not know: a Profile's or a decoder's."""
    return _write_caption(ax, in_words([Provenance(basis, model, machine)]))


def _write_caption(ax: Axes, source: str) -> Axes:
    page, is_example = ax.get_figure(root=True), EXAMPLE in source
    assert page is not None
    is_own = page.get_gid() == _OWN_FIGURE
    inches = page.get_figwidth() * (1 if is_own else ax.get_position().width)
    width = max(int(inches * _CAPTION_CHARACTERS_PER_INCH), 20)
    text = "\n".join(wrapped(line, width) for line in source.splitlines())
    colour, weight = ("#A8430F", "bold") if is_example else ("#555555", "normal")
    if is_own:
        page.suptitle(text, x=0.008, ha="left", fontsize=8.5, color=colour, fontweight=weight)
    else:
        for earlier in [note for note in ax.texts if note.get_gid() == "caption"]:
            earlier.remove()
        note = ax.annotate(text, (0, 1), (0, 4), "axes fraction", "offset points", va="bottom", gid="caption")
        note.set(fontsize=8, color=colour, fontweight=weight)
        ax.set_title(ax.get_title("left"), loc="left", fontsize=11, pad=9 + 10 * len(text.splitlines()))
    return ax


def finish(ax: Axes, title: str, xlabel: str, ylabel: str = "", *, source: str) -> Axes:
    ax.set_title(wrapped(title, 60), loc="left", fontsize=11)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return _write_caption(ax, source)


def fit_to_phone(ax: Axes) -> None:
    """Lay a finished plot out again at the width of a phone, with its legend below and its texts in shorter lines."""
    page = ax.get_figure(root=True)
    assert page is not None

    def narrowed(text: str, width: int) -> str:
        return textwrap.fill(text, width, break_on_hyphens=False)

    height = page.get_figheight() + 0.5
    if isinstance(ax.yaxis.get_major_locator(), FixedLocator):  # a row for each name
        names = [narrowed(label.get_text(), 16) for label in ax.get_yticklabels()]
        ax.set_yticks(ax.get_yticks(), names, fontsize=9)
        height = max(height, 2 + 0.17 * len(names) * max((name.count("\n") + 1 for name in names), default=1))
        ax.set_xlim(0, 1.12 * ax.get_xlim()[1])
    if beside := ax.get_legend():
        height += 0.11 * sum(text.get_text().count("\n") + 1 for text in beside.texts)
        beside.remove()
        page.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    ax.tick_params(axis="x", labelsize=8)
    ax.set_title(narrowed(ax.get_title("left"), 30), loc="left", fontsize=10)
    for heading in page.texts:
        heading.set_text(narrowed(heading.get_text().replace("\nOne", ". One"), 56))
    page.set_size_inches(_PHONE_WIDTH, height)
