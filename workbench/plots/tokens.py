"""The timeline of one token."""

from collections.abc import Iterable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from ..common.device_names import device_kind
from ..errors import WorkbenchError
from ..profile.chrome_trace import track_title
from .style import COLOURS, bar_axes, drawn_from, finish, legend, one_run, source_of

_THINNEST = 0.002  # of the axis: a copy would otherwise vanish beside a token of milliseconds
_ORDER = {"cpu": 0, "copy": 1, "admission": 2, "host": 4}  # GPUs come before the host
_KINDS = {"transfer": "transfer", "wait": "overhead", "sample": "overhead"}


@drawn_from("results.records or profile.records()", "track", "category", "start_us", "end_us")
def timeline(records: pd.DataFrame, ax: Axes | None = None, *, blocks: Iterable[int] | None = None) -> Axes:
    """Tracks of ops, copies and waiting, from one run's `results.records` or a Profile's. `blocks` zooms in."""
    drawn = one_run(records)[records["category"].isin(["op", "transfer", "wait", "sample"])]
    if drawn.empty:
        raise WorkbenchError("there is no op or transfer to draw")
    start, end = (0, records["end_us"].max()) if blocks is None else time_of_blocks(drawn, blocks)
    span = end - start
    unit, scale = time_unit(span)
    tracks = sorted(drawn["track"].unique(), key=lambda track: (_ORDER.get(track, 3), track))
    ax = bar_axes(ax, map(track_title, tracks), 0.5)
    drawn = drawn[(drawn["end_us"] >= start) & (drawn["start_us"] <= end)]
    kinds = drawn["category"].map(_KINDS).fillna(drawn["track"].map(device_kind))
    for (track, kind), rows in drawn.groupby(["track", kinds]):
        lengths = (rows["end_us"] - rows["start_us"]).clip(lower=span * _THINNEST * (len(rows) < 100))
        # Blocks alternate in shade, so that they can be counted.
        shades = [to_rgba(COLOURS[kind], 0.6 if layer % 2 else 1) for layer in rows["layer"].fillna(0)]
        label = {"transfer": "transfer", "overhead": "waiting"}.get(kind, f"{kind} ops")
        height = 0.25 if kind == "overhead" and track != "host" else 0.7
        ax.barh(tracks.index(track), lengths / scale, height, rows["start_us"] / scale, color=shades, linewidth=0)
        if label not in ax.get_legend_handles_labels()[1]:  # several tracks share one
            ax.barh(tracks.index(track), 0, color=COLOURS[kind], label=label)
    ax.set_xlim(start / scale, (end + span * _THINNEST) / scale)
    legend(ax)
    title = f"Timeline of {'one' if blocks is None else 'part of a'} pass; blocks alternate in shade"
    return finish(ax, title, f"time ({unit})", source=source_of(records, one_pass=True))


def time_unit(span_us: float) -> tuple[str, float]:
    """Return the unit for an axis of this length, and the microseconds in it."""
    return ("ms", 1e3) if span_us > 5e3 else ("µs", 1.0)


def time_of_blocks(table: pd.DataFrame, blocks: Iterable[int]) -> tuple[float, float]:
    """Return when the first row of these blocks starts, and when the last ends."""
    wanted = list(blocks)
    rows = table[table["layer"].isin(wanted)]
    if rows.empty:
        raise WorkbenchError(f"nothing was recorded in the blocks {wanted}")
    return rows["start_us"].min(), rows["end_us"].max()
