"""The timeline of an nsys capture, with each bar's name on it."""

from collections.abc import Iterable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from ..common.provenance import RECORDED
from ..errors import WorkbenchError
from .style import COLOURS, axes_for, drawn_from, finish, plain, source_of
from .tokens import time_of_blocks, time_unit

_WIDTH = 10.0  # inches
_CHARACTERS_ACROSS, _UPRIGHT_LABELS_ACROSS = 135, 75  # as many as fit along the axis
_TALL_ROW = 3.6  # holds upright labels; any other row is 1 high
_MOST_BARS = 20_000


@drawn_from("trace.one_token() or trace.ranges", "name", "depth", "layer", "role", "start_us", "end_us")
def ranges(table: pd.DataFrame, ax: Axes | None = None, *, blocks: Iterable[int] | None = None) -> Axes:
    """NVTX ranges by their nesting, over the kernels and copies, from `trace.one_token()`. `blocks` zooms in."""
    if table.empty:
        raise WorkbenchError("there is no range, kernel or copy to draw")
    start, end = (table["start_us"].min(), table["end_us"].max()) if blocks is None else time_of_blocks(table, blocks)
    rows = table[(table["end_us"] > start) & (table["start_us"] < end)].sort_values("start_us")
    if len(rows) > _MOST_BARS:
        raise WorkbenchError(f"{len(rows):,} bars are too many to draw; take one token, or some of its blocks")
    span = end - start
    unit, scale = time_unit(span)
    rows = rows.assign(left=rows["start_us"].clip(lower=start), right=rows["end_us"].clip(upper=end), text=_texts(rows))
    rows["fits"] = (rows["right"] - rows["left"]) / span * _CHARACTERS_ACROSS > rows["text"].str.len()
    tracks = _tracks(rows)
    heights = [1 if (bars["fits"] | (bars["text"].str.len() < 4)).all() else _TALL_ROW for _, bars in tracks]
    ax, top, middles = axes_for(ax, 1.2 + 0.3 * sum(heights), _WIDTH), 0.0, []
    for (_, bars), height in zip(tracks, heights, strict=True):
        middles.append(top + height / 2)
        lengths = (bars["right"] - bars["left"]).clip(lower=span / 700)
        colours = [to_rgba(_colour(name, track), 0.5) for name, track in zip(bars["name"], bars["track"], strict=True)]
        extents = list(zip(bars["left"] / scale, lengths / scale, strict=True))
        ax.broken_barh(extents, (top + 0.06, height - 0.12), facecolors=colours, edgecolor="white", linewidth=0.3)
        _label_bars(ax, bars, middles[-1], span, scale, upright=height > 1)
        top += height
    ax.set_yticks(middles, [plain(name) for name, _ in tracks])
    ax.set(xlim=(start / scale, end / scale), ylim=(top, 0))
    title = "What nsys saw: CPU in blue, GPU in green, copies in orange"
    return finish(ax, title, f"time ({unit})", source=source_of(table, RECORDED))


def _texts(rows: pd.DataFrame) -> pd.Series:
    """Return an op's role, or else the name."""
    return rows["role"].where(rows["role"] != "", rows["name"]).astype(str)


def _tracks(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Return a track for each level of ranges, then those of the devices."""
    rows = rows.assign(track=rows["track"].fillna("") if "track" in rows else "")
    levels = rows[rows["track"] == ""].groupby("depth")
    nested = [(f"ranges, level {level}", bars) for level, (_, bars) in enumerate(levels, 1)]
    return nested + list(rows[rows["track"] != ""].groupby("track"))


def _colour(name: str, track: str) -> str:
    if track == "copies" or name.startswith("Transfer/"):
        return COLOURS["transfer"]
    if track or "/GPU" in name:
        return COLOURS["GPU"]
    return COLOURS["CPU" if "/CPU" in name else "overhead"]


def _label_bars(ax: Axes, bars: pd.DataFrame, y: float, span: float, scale: float, upright: bool) -> None:
    """Where labels would collide, the longer bar gets its own."""
    taken: list[float] = []
    named = bars.assign(length=bars["right"] - bars["left"])
    for bar in named.sort_values("length", ascending=False, kind="stable").itertuples():
        middle = (bar.left + bar.right) / 2
        if bar.fits or all(abs(middle - other) > span / _UPRIGHT_LABELS_ACROSS for other in taken):
            is_turned = upright and not bar.fits
            text = plain(bar.text, 18 if is_turned else 60)
            ax.text(middle / scale, y, text, ha="center", va="center", fontsize=7.5, rotation=90 * is_turned)
            taken.append(middle)
