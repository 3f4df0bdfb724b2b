"""Plots of a cache of experts: simulated, and in the engine."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..common.provenance import SIMULATED
from ..errors import WorkbenchError
from .style import COLOURS, axes_for, drawn_from, finish, legend, one_run, plain, source_of

# None of these is a device's colour.
_LOOKS = [("#7B52AB", "o"), ("#B5442E", "s"), ("#8C6D31", "^"), ("#D1609B", "D"), ("#1B2A5B", "v"), ("#17A2A8", "P")]


@drawn_from("trace.hit_rates()", "policy", "share", "simulated_hit_pct")
def hit_rates(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Simulated hit rate against cache size, a line for each policy. Placing whole blocks gives the diagonal."""
    if table.empty:
        raise WorkbenchError("there is no simulated row to plot")
    ax, looks = axes_for(ax, 4.2), cycle(_LOOKS)
    for policy, rows in table.groupby("policy", sort=False):
        ordered = rows.sort_values("share")
        colour, marker = ("black", "") if policy == "optimum" and len(rows) > 1 else next(looks)
        line = "--" if policy == "optimum" else "-"
        x, y = 100 * ordered["share"], ordered["simulated_hit_pct"]
        ax.plot(x, y, line, color=colour, marker=marker, markersize=4, clip_on=False, label=plain(policy, 32))
    ax.axline((0, 0), slope=1, linestyle=":", color=COLOURS["overhead"], label="whole blocks")
    ax.set(xlim=(0, min(105 * table["share"].max(), 100) or 100), ylim=(0, 100))
    ax.grid(color="#E6E6E6")
    legend(ax)
    return finish(
        ax,
        "Simulated hit rate of a cache of experts",
        "experts cached, %",
        "choices found in the cache, %",
        source=source_of(table, SIMULATED),
    )


@drawn_from("results.expert_cache or profile.expert_cache()", "layer", "hits", "cpu_misses", "link_misses")
def cache_use(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Where each block's chosen experts ran, from one run's `results.expert_cache` or a Profile's."""
    if table.empty:
        raise WorkbenchError("no run used an expert cache")
    parts = {
        "hits": ("hit, on the GPU", COLOURS["GPU"]),
        "link_misses": ("miss, sent to the GPU", COLOURS["transfer"]),
        "cpu_misses": ("miss, on the CPU", COLOURS["CPU"]),
    }
    counts = one_run(table).set_index("layer")[list(parts)].astype(float)
    shares = 100 * counts.div(counts.sum(axis=1), axis=0)
    starts = shares.cumsum(axis=1) - shares
    ax = axes_for(ax, 3)
    for column, (name, colour) in parts.items():
        if shares[column].any():
            ax.bar(shares.index.to_numpy(int), shares[column], 0.86, starts[column], color=colour, label=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylim(0, 100)
    legend(ax)
    return finish(ax, "Where the chosen experts ran", "block", "choices, %", source=source_of(table))
