"""Plots with a row for each kind of op."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ..common.device_names import device_kind
from ..common.formatting import figure
from ..errors import WorkbenchError
from .style import (
    COLOURS,
    axes_for,
    bar_axes,
    drawn_from,
    finish,
    label_ends,
    legend,
    one_phase,
    one_run,
    plain,
    source_of,
    stack,
    wrapped,
)


@drawn_from("results.time_by_op()", "run_id", "case", "phase", "where", "role", "us_per_token", "share_pct")
def time_by_op(table: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """Exposed time per token of each kind of op, from `results.time_by_op()`.

    Several runs differ too much in scale to share an axis of time, so they are shown as shares.
    """
    table, phase = one_phase(table, phase)
    if table["run_id"].nunique() > 1:
        return _shares(table, phase, ax)
    wide = table.pivot_table("us_per_token", "role", "where", "sum", fill_value=0)
    wide = wide.loc[wide.sum(axis=1).sort_values(ascending=False).index]
    ax = bar_axes(ax, wide.index, 0.27)
    stack(ax, {where: (wide[where], colour) for where, colour in COLOURS.items() if where in wide})
    return finish(
        ax,
        f"Time by op in {phase}: {table['case'].iloc[0]}",
        "µs per token, all layers",
        source=source_of(table, one_pass=True),
    )


def _shares(table: pd.DataFrame, phase: str, ax: Axes | None) -> Axes:
    roles = table.groupby("role")["share_pct"].sum().sort_values(ascending=False).index
    ax = bar_axes(ax, roles, 0.27)
    cases, pitch = table["case"].unique(), 1.45 * table.groupby(["case", "role"])["share_pct"].sum().max()
    for column, case in enumerate(cases):
        rows = table[table["case"] == case]
        ends = pd.Series(column * pitch, roles)
        for where, colour in COLOURS.items():
            share = rows[rows["where"] == where].groupby("role")["share_pct"].sum().reindex(roles, fill_value=0)
            if share.any():
                is_new = where not in ax.get_legend_handles_labels()[1]
                ax.barh(range(len(roles)), share, 0.68, ends, color=colour, label=where if is_new else None)
                ends = ends + share
        times = rows.groupby("role")["us_per_token"].sum().reindex(roles)
        label_ends(ax, ends, [figure(us) for us in times])
    ax.set_xlim(0, pitch * len(cases))
    ax.set_xticks(
        pitch * np.arange(len(cases)),
        [wrapped(case, max(64 // len(cases), 8), most_lines=8) for case in cases],
        ha="left",
    )
    legend(ax)
    return finish(
        ax,
        f"Time by op in {phase}",
        "bars: share of each placement's token; figures: µs per token",
        source=source_of(table, one_pass=True),
    )


@drawn_from("results.time_by_layer()", "case", "phase", "layer", "role", "us_per_token")
def layer_heatmap(table: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """Time of each op in each block of one run, from `results.time_by_layer()`."""
    table, phase = one_phase(table, phase)
    grid = one_run(table).pivot_table("us_per_token", "role", "layer", "sum", sort=False).sort_index(axis=1)
    values = np.maximum(grid.to_numpy(float), 1e-3)
    ax = axes_for(ax, 1.5 + 0.32 * len(grid))
    image = ax.imshow(values, aspect="auto", cmap="magma_r", norm=LogNorm(), interpolation="nearest")
    ax.set_yticks(range(len(grid)), [plain(role) for role in grid.index])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ticks, labels = LogLocator(subs=(1, 3)), FuncFormatter(lambda value, _: f"{value:,g}")
    scale = ax.figure.colorbar(image, ax=ax, label="µs per token", ticks=ticks, format=labels)
    scale.ax.yaxis.set_minor_formatter(NullFormatter())
    return finish(
        ax, f"Time by block and op in {phase}: {table['case'].iloc[0]}", "block", source=source_of(table, one_pass=True)
    )


@drawn_from("results.expert_use() or decoder.expert_use()", "layer", "expert", "tokens")
def expert_use(table: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """How often each expert of each block was chosen, from one run's `results.expert_use()` or a decoder's."""
    title = "Expert use"
    if "phase" in table:
        table, phase = one_phase(table, phase)
        title += f" in {phase}: {table['case'].iloc[0]}" if "case" in table else f" in {phase}"
    counts = one_run(table).pivot(index="layer", columns="expert", values="tokens")
    if not counts.to_numpy().any():
        raise WorkbenchError("no expert was chosen: the model has none, or no token has run")
    grid = counts.div(counts.mean(axis=1), axis=0)
    ax = axes_for(ax, min(1.8 + 0.1 * len(grid), 5))
    image = ax.imshow(grid.to_numpy(float), aspect="auto", cmap="Greens", vmin=0, interpolation="nearest")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    ax.figure.colorbar(image, ax=ax, label="tokens, over an even share")
    return finish(ax, title, "expert", "block", source=source_of(table))


@drawn_from("results.roofline()", "case", "phase", "bandwidth_pct")
def roofline(table: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """Each op of one run against its device's measured bandwidth, from `results.roofline()`."""
    table, phase = one_phase(table[table["bandwidth_pct"].notna()], phase)
    table = one_run(table).sort_values(["device", "bytes"], ascending=[True, False])
    ax = bar_axes(ax, table["role"] + " (" + table["dtype"] + ")", 0.27)
    for device, rows in table.reset_index().groupby("device"):
        label = f"{device_kind(device)}: {figure(rows['bandwidth_gb_per_s'].iloc[0])} GB/s"
        ax.barh(rows.index, rows["bandwidth_pct"], 0.68, color=COLOURS[device_kind(device)], label=label)
    ax.axvline(100, color="#333333", linewidth=1, linestyle="--", label="plain read")
    ends = [max(table["bandwidth_pct"].max(), 100)] * len(table)
    label_ends(ax, ends, [f"{figure(rate)} GB/s" for rate in table["gb_per_s"]], room=0.24)
    ax.set_xticks(range(0, int(ends[0]) + 1, 20 if ends[0] < 200 else 100))
    legend(ax)
    return finish(
        ax,
        f"Roofline in {phase}: {table['case'].iloc[0]}",
        "share of measured memory bandwidth (%)",
        source=source_of(table, one_pass=True),
    )
