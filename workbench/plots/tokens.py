"""The timeline of one token."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from ..common.device_names import device_kind
from ..errors import WorkbenchError
from ..profile.chrome_trace import track_title
from .style import COLOURS, bar_axes, drawn_from, finish, legend, one_run

_THINNEST = 0.002  # of the axis: a copy would otherwise vanish beside a token of milliseconds
_ORDER = {"cpu": 0, "copy": 1, "admission": 2, "host": 4}  # GPUs come before the host
_KINDS = {"transfer": "transfer", "wait": "overhead", "sample": "overhead"}


@drawn_from("results.records or profile.records()", "track", "category", "start_us", "end_us")
def timeline(records: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Tracks of ops, copies and waiting, from one run's `results.records` or a Profile's."""
    drawn = one_run(records)[records["category"].isin(["op", "transfer", "wait", "sample"])]
    if drawn.empty:
        raise WorkbenchError("there is no op or transfer to draw")
    span = records["end_us"].max()
    unit, scale = ("ms", 1e3) if span > 5e3 else ("µs", 1.0)
    tracks = sorted(drawn["track"].unique(), key=lambda track: (_ORDER.get(track, 3), track))
    ax = bar_axes(ax, map(track_title, tracks), 0.5)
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
    ax.set_xlim(0, span * (1 + _THINNEST) / scale)
    legend(ax)
    return finish(ax, "Timeline of one pass; blocks alternate in shade", f"time ({unit})")
