"""Pictures of a plan, and sliders that make new ones."""

import colorsys
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator

from ..common.device_names import CPU, FIRST_GPU, llama_cpp_name
from ..common.display import printable
from ..common.formatting import figure
from ..common.provenance import PREDICTED, Provenance, in_words
from ..common.units import GIB, format_size
from ..errors import WorkbenchError
from ..planning import Plan
from ..planning.choosing import distinct_parts
from ..planning.layout import PARTS
from .style import COLOURS, WIDTH, axes_for, bar_axes, drawn_from, finish, label_ends, legend, source_of, wrapped

_SPEED_WITH_RANGE = "decode, tokens/s, with its likely range"
_WITHOUT_A_PLAN = {"out_of_memory": "does not fit", "unsupported": "cannot be planned"}
_LINES = {"plan": ("o-", COLOURS["GPU"]), "--n-cpu-moe": ("s--", COLOURS["mixed"]), "-ngl": ("^:", COLOURS["CPU"])}


@drawn_from("plan.curve()", "candidate", "vram_budget_bytes", "predicted_tokens_per_s")
def vram_curve(curve: pd.DataFrame, ax: Axes | None = None, budget: int | None = None) -> Axes:
    """Predicted decode speed over the VRAM budget, from `Plan.curve`."""
    if curve.empty:
        raise WorkbenchError("nothing fits any of these budgets")
    ax = axes_for(ax, 3.6)
    for name, rows in curve.groupby("candidate", sort=False):
        style, colour = _LINES[name]
        ax.plot(rows["vram_budget_bytes"] / GIB, rows["predicted_tokens_per_s"], style, c=colour, ms=4, label=name)
        if name == "plan" and "predicted_low_tokens_per_s" in rows:
            ends = rows["predicted_low_tokens_per_s"], rows["predicted_high_tokens_per_s"]
            ax.fill_between(rows["vram_budget_bytes"] / GIB, *ends, color=colour, alpha=0.15, lw=0, label="its range")
    if budget is not None:
        ax.axvline(budget / GIB, color=COLOURS["overhead"], linewidth=1, label="this budget")
    ax.set_yscale("log")
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set(major_formatter="{x:g}", minor_formatter="")
    ax.grid(axis="y", color="#E6E6E6")
    legend(ax)
    first = curve.iloc[0]
    kind = "Extrapolated" if curve["extrapolated"].any() else "Predicted"
    return finish(
        ax,
        f"{kind} for {first['engine']} at depth {first['depth']:,}",
        "VRAM budget, GiB",
        "decode, tokens/s",
        source=source_of(curve, PREDICTED),
    )


@drawn_from("wb.choose(...)", "model", "model_bytes", "machine", "predicted_low_tokens_per_s", "status")
def choices(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Predicted decode speed and its range, with a row for each model and a colour for each machine."""
    if not (table["status"] == "ok").any():
        raise WorkbenchError("none of these models fits any of these machines")
    shared, machines = distinct_parts(table["machine"])
    models = table["model"] + " (" + table["model_bytes"].map(format_size) + ")"
    names, count = list(models.unique()), machines.nunique()
    ax = bar_axes(ax, names, 0.3 + 0.2 * count)
    for index, (machine, rows) in enumerate(table.groupby(machines, sort=False)):
        places = models[rows.index].map(names.index) + 0.8 * ((index + 0.5) / count - 0.5)
        speed, colour = rows["predicted_tokens_per_s"], f"C{index % 10}"
        spans = speed - rows["predicted_low_tokens_per_s"], rows["predicted_high_tokens_per_s"] - speed
        ax.errorbar(speed, places, xerr=spans, fmt="o", ms=4, color=colour, label=wrapped(machine, 70) or None)
        for place, row in zip(places, rows.itertuples(), strict=True):
            text = figure(row.predicted_tokens_per_s) if row.status == "ok" else _WITHOUT_A_PLAN[row.status]
            end = row.predicted_high_tokens_per_s if row.status == "ok" else 0
            ax.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center", size=8, color=colour)
    ax.set_xlim(0, 1.12 * table["predicted_high_tokens_per_s"].max())
    if count > 1:  # below, since machines have long names
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=6, frameon=False, fontsize=9)
    first = table.iloc[0]
    title = f"Predicted for {first['engine']} at depth {first['depth']:,}"
    machine = first["machine"] if count == 1 else f"{count} machines" + f" with {shared}" * bool(shared)
    source = in_words(Provenance(PREDICTED, model, machine) for model in table["model"])
    return finish(ax, title, _SPEED_WITH_RANGE, source=source)


@drawn_from("wb.predict(...)", "candidate", "predicted_tokens_per_s", "predicted_low_tokens_per_s")
def predictions(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Predicted decode speed and its range for each placement. From `plan.verify()`, the measured speed too."""
    ax, rows, speed = bar_axes(ax, table["candidate"], 0.42), np.arange(len(table)), table["predicted_tokens_per_s"]
    spans = speed - table["predicted_low_tokens_per_s"], table["predicted_high_tokens_per_s"] - speed
    ends, source = table["predicted_high_tokens_per_s"], source_of(table, PREDICTED)
    labels = [figure(value) for value in speed]
    ax.errorbar(speed, rows, xerr=spans, fmt="o", mfc="white", color=COLOURS["mixed"], label="predicted")
    if "measured_on" in table:
        measured = table["tokens_per_s"]
        noise = (measured * table["noise_pct"] / 100).fillna(0)
        ax.errorbar(measured, rows + 0.25, xerr=noise, fmt="s", ms=4, color="black", label="measured, ± noise")
        ends, source = np.fmax(ends, measured + noise), f"{source}\nMeasured on {table['measured_on'].iloc[0]}"
        outcomes = [
            f"{figure(run.tokens_per_s)} measured" if run.status == "ok" else run.status.replace("_", " ")
            for run in table.itertuples()
        ]
        labels = [f"{label} predicted\n{outcome}" for label, outcome in zip(labels, outcomes, strict=True)]
    label_ends(ax, ends, labels, room=0.3)
    legend(ax)
    first = table.iloc[0]
    return finish(ax, f"Speed in {first['engine']} at depth {first['depth']:,}", _SPEED_WITH_RANGE, source=source)


@drawn_from("plan.layout", "layer", "part", "device", "bytes")
def placement_map(layout: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """A cell for each part of each block, from `Plan.layout`, coloured by the share of it that each device holds."""
    layout = layout[layout["part"].isin(PARTS) & (layout["part"] != "embedding")]
    parts = [part for part in PARTS if part in set(layout["part"])]
    blocks = int(layout["layer"].max()) + 1
    gpus = sorted(set(layout["device"]) - {CPU}) or [FIRST_GPU]
    colours = {CPU: COLOURS["CPU"]} | {gpu: _shade(index, len(gpus)) for index, gpu in enumerate(gpus)}
    ax = axes_for(ax, 1.1 + 0.3 * max(len(parts), len(gpus)))
    for (part, layer), rows in layout.fillna({"layer": blocks}).groupby(["part", "layer"]):
        heights = 0.8 * rows.groupby("device")["bytes"].sum().reindex(colours, fill_value=0) / rows["bytes"].sum()
        starts = parts.index(part) - 0.4 + heights.cumsum() - heights
        ax.bar(layer, heights, 0.86, starts, color=list(colours.values()))
    ax.set_yticks(range(len(parts)), parts)
    ax.set(ylim=(len(parts) - 0.5, -0.5), xlim=(-0.8, blocks + 0.8))
    labels = {gpu: llama_cpp_name(gpu) if len(gpus) > 1 else "GPU" for gpu in gpus} | {CPU: "CPU"}
    handles = [Patch(color=colours[device], label=label) for device, label in labels.items()]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, borderaxespad=0)
    return finish(ax, "What goes where", "block; the head comes last", source=source_of(layout, PREDICTED))


def _shade(index: int, count: int) -> str:
    """Return the GPU's colour, darker for the first of several cards and lighter for the last."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*to_rgb(COLOURS["GPU"]))
    return to_hex(colorsys.hls_to_rgb(hue, 0.22 + 0.55 * index / (count - 1) if count > 1 else lightness, saturation))


def explore(plan: Plan) -> Any:
    """Sliders for VRAM, context and depth that start at `plan`. The widget's `plan` is the one that it shows."""
    try:
        import ipywidgets as widgets  # type: ignore[import-untyped]
        from IPython.display import display
    except ImportError:
        raise WorkbenchError("sliders need ipywidgets; install the workbench with its [lab] extra") from None
    box = widgets.VBox()
    box.plan = plan  # while only the budget moves, its search is used again

    def show(vram: float, context: int, depth: int) -> None:
        try:
            found = box.plan = box.plan.changed(int(vram * GIB), context, min(depth, context))
        except WorkbenchError as error:
            print(printable(str(error)))
            return
        page, (upper, lower) = plt.subplots(2, figsize=(WIDTH, 6.6), height_ratios=(2, 1), layout="constrained")
        vram_curve(found.curve(), upper, found.vram)
        placement_map(found.layout, lower)
        display(found, page)
        plt.close(page)

    start, context, depth = plan.vram / GIB, plan.context, plan.depth
    most = (plan.predicted_vram_bytes + plan.predicted_ram_bytes) / GIB * 1.5
    lazily = {"continuous_update": False}
    sizes = sorted({context, *(2**power for power in range(9, 19))})
    sliders = {
        "vram": widgets.FloatSlider(start, max=max(start, most), step=0.25, description="VRAM, GiB", **lazily),
        "context": widgets.SelectionSlider(options=sizes, value=context, description="context", **lazily),
        "depth": widgets.IntSlider(depth, max=context, step=256, description="depth", **lazily),
    }
    widgets.dlink((sliders["context"], "value"), (sliders["depth"], "max"))
    box.children = [widgets.HBox(list(sliders.values())), widgets.interactive_output(show, sliders)]
    return box
