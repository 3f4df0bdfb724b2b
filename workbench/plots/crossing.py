"""Plots of a table from `wb.ops.sweep`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ..common.device_names import CPU
from ..common.formatting import figure
from ..errors import WorkbenchError
from ..ops.lab.crossing import CONTENDER, PROBLEM, crossovers, measured
from .style import COLOURS, axes_for, bar_axes, finish, legend, plain, source_of

_WAYS = {
    "none": ("GPU, no copies", COLOURS["GPU"]),
    "activations": ("GPU, activations copied", COLOURS["transfer"]),
    "weights": ("GPU, weights streamed", "#B5442E"),
}
_TIME = "µs; whiskers span the interquartile range"
_LOOKS = [("-", "o", ""), ("--", "s", "////"), (":", "^", "...."), ("-.", "D", "xxxx")]  # line, marker, hatch


def _one_problem(table: pd.DataFrame, cache: str | None, keys: list[str]) -> tuple[pd.DataFrame, str]:
    """The rows to draw, by default the cold ones, and their title."""
    rows = measured(table)
    rows.attrs = table.attrs
    cache = cache or ("cold" if (rows["cache"] == "cold").any() else "hot")
    if (rows := rows[rows["cache"] == cache]).empty:
        raise WorkbenchError(f"there is no measured row with {cache} caches to plot")
    for key in keys:
        if len(values := rows[key].unique()) > 1:
            hint = ", ".join(map(str, values[:4]))
            raise WorkbenchError(f"this plot shows one {key}, not {len(values)} ({hint}); select its rows first")
    first = rows.iloc[0]
    return rows, " ".join(f"{first['op']} {first['options']} in {first['dtype']}, {cache} caches".split())


def _contenders(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, str, str, tuple[str, str, str]]]:
    """Each way of running, with its name, the colour of its device and copies, and the look of its implementation."""
    kernels = list(dict.fromkeys(zip(rows["impl"], rows["tensor_cores"], strict=True)))
    several_gpus = len(set(rows["device"]) - {CPU}) > 1
    for (device, impl, tensor_cores, transfers), own in rows.groupby(CONTENDER, sort=False):
        name, colour = ("CPU", COLOURS["CPU"]) if device == CPU else _WAYS[transfers]
        name = name.replace("GPU", device) if several_gpus else name
        if len(kernels) > 1:
            name += f": {impl}" + ", no tensor cores" * (tensor_cores == "off")
        yield own, plain(name), colour, _LOOKS[kernels.index((impl, tensor_cores)) % len(_LOOKS)]


def _whisker_ends(rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return ends that are the interquartile range apart, and lie evenly around the time on a logarithmic axis."""
    half = (rows["iqr_pct"].fillna(0) if "iqr_pct" in rows else 0) / 200
    factor = half + np.hypot(half, 1)
    return rows["time_us"] / factor, rows["time_us"] * factor


def crossover(table: pd.DataFrame, cache: str | None = None, ax: Axes | None = None) -> Axes:
    """Time against size for one op, type and series of shapes. A ring marks where a GPU overtakes the CPU."""
    rows, title = _one_problem(table, cache, PROBLEM)
    rows, ax = rows.sort_values("size", kind="stable"), axes_for(ax, 4.2, 9)
    for own, name, colour, (line, marker, _) in _contenders(rows):
        ax.loglog(own["size"], own["time_us"], line, marker=marker, markersize=4, color=colour, label=name)
        ax.vlines(own["size"], *_whisker_ends(own), color=colour, linewidth=1.2)
    best = rows[rows["device"] == CPU].groupby("size")["time_us"].min()
    if len(sizes := crossovers(rows)["crossover_size"].dropna().to_numpy(float)):
        times = np.exp(np.interp(np.log(sizes), np.log(best.index.to_numpy(float)), np.log(best.to_numpy(float))))
        ax.plot(sizes, times, "o", markersize=11, fillstyle="none", color="black", label="crossover")
    shapes = rows.drop_duplicates("size")
    ax.set_xticks(shapes["size"], map(plain, shapes["shape"]), rotation=30, ha="right", fontsize=8)
    ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    ax.grid(color="#E6E6E6")
    legend(ax)
    return finish(ax, title, "shape", _TIME, source=source_of(rows))


def op_times(table: pd.DataFrame, cache: str | None = None, ax: Axes | None = None) -> Axes:
    """For each shape of one op and type, a bar for each way of running it."""
    rows, title = _one_problem(table, cache, [key for key in PROBLEM if key != "series"])
    shapes, contenders = list(rows["shape"].unique()), list(_contenders(rows))
    ax, height = bar_axes(ax, shapes, 0.1 + 0.16 * len(contenders)), 0.84 / len(contenders)
    for index, (own, name, colour, (_, _, hatch)) in enumerate(contenders):
        places = own["shape"].map(shapes.index) + (index + 0.5) * height - 0.42
        look: dict[str, Any] = {"color": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}
        look["error_kw"] = {"elinewidth": 0.8}
        spans = [abs(end - own["time_us"]) for end in _whisker_ends(own)]
        bars = ax.barh(places, own["time_us"], 0.92 * height, label=name, log=True, xerr=spans, **look)
        ax.bar_label(bars, [figure(time) for time in own["time_us"]], padding=3, fontsize=8)
    ax.set_xlim(rows["time_us"].min() / 3, rows["time_us"].max() * 4)
    legend(ax)
    return finish(ax, title, _TIME, source=source_of(rows))
