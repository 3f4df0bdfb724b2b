"""Plots with a bar or a line for each placement."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..common.engines import LLAMA_CPP
from ..common.formatting import figure
from ..results.analysis import measured
from ..results.naming import case_names, run_names
from .style import (
    COLOURS,
    axes_for,
    bar_axes,
    drawn_from,
    finish,
    label_ends,
    legend,
    one_phase,
    source_of,
    stack,
    wrapped,
)

_MIB = 2**20
_SPEED_WITH_NOISE = "tokens per second, ± the noise"


_FURTHER_MIXED = ("#7B5EA7", "#B0496B", "#6B6B2E")  # lines need more than one colour to be told apart


def _colour(placement: str) -> str:
    return COLOURS["CPU" if placement == "cpu" else "GPU" if placement in ("gpu", "gpu-f16", "gpu-f32") else "mixed"]


@drawn_from("results.runs", "phase", "status", "placement", "tokens_per_s")
def throughput(runs: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """Tokens per second from `results.runs`, with the noise as whiskers. Runs that are missing say why."""
    runs, phase = one_phase(runs, phase)
    ax = bar_axes(ax, run_names(runs))
    speed = runs["tokens_per_s"].fillna(0)
    noise = (speed * runs["noise_pct"] / 100).fillna(0)
    bars = ax.barh(range(len(runs)), speed, 0.68, color=[_colour(p) for p in runs["placement"]])
    for bar, engine in zip(bars, runs["engine"], strict=True):
        bar.set_alpha(0.45 if engine == LLAMA_CPP else 1)
    ax.errorbar(speed, range(len(runs)), xerr=noise, fmt="none", ecolor="#333333", elinewidth=1)
    labels = [figure(v) if s == "ok" else s.replace("_", " ") for v, s in zip(speed, runs["status"], strict=True)]
    label_ends(ax, speed + noise, labels)
    return finish(ax, f"{phase.capitalize()} speed", _SPEED_WITH_NOISE, source=source_of(runs))


@drawn_from("results.runs", "phase", "status", "placement", "depth", "tokens_per_s")
def depth_curves(runs: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """Tokens per second over depth, from `results.runs`, with the noise as whiskers."""
    runs, phase = one_phase(runs[runs["status"] == "ok"], phase)
    ax = axes_for(ax, 3.6)
    colours = {placement: _colour(placement) for placement in runs["placement"]}
    mixed = [placement for placement, colour in colours.items() if colour == COLOURS["mixed"]]
    colours.update(zip(mixed[1:], _FURTHER_MIXED, strict=False))
    for index, (name, line) in enumerate(runs.groupby(case_names(runs, without=("depth",)), sort=False)):
        line = line.sort_values("depth")
        style = "osD^vP"[index % 6] + ("--" if line["engine"].iloc[0] == LLAMA_CPP else "-")
        speed, colour = line["tokens_per_s"], colours[line["placement"].iloc[0]]
        noise = (speed * line["noise_pct"] / 100).fillna(0)
        ax.plot(line["depth"], speed, style, color=colour, markersize=4, label=wrapped(name, 30))
        ax.vlines(line["depth"], speed - noise, speed + noise, color=colour, linewidth=1.2)
    if runs["tokens_per_s"].max() > 8 * runs["tokens_per_s"].min():
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    else:
        ax.set_ylim(0, (runs["tokens_per_s"] * (1.08 + runs["noise_pct"].fillna(0) / 100)).max())
    ax.grid(color="#E6E6E6")
    legend(ax)
    return finish(
        ax,
        f"{phase.capitalize()} speed over depth",
        "depth (tokens in the cache)",
        _SPEED_WITH_NOISE,
        source=source_of(runs),
    )


@drawn_from("results.runs", "phase", "status", "placement", "h2d_bytes")
def transfers(runs: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """Bytes and copies per token between host and GPU, from `results.runs`."""
    runs, phase = one_phase(measured(runs[runs["h2d_count"].notna()]), phase)
    counts = (runs["h2d_count"] + runs["d2h_count"]) / runs["tokens"]
    ax = bar_axes(ax, [f"{case} ({count:.3g} copies)" for case, count in zip(runs["case"], counts, strict=True)])
    up, down = (runs[f"{direction}_bytes"] / runs["tokens"] / 1024 for direction in ("h2d", "d2h"))
    stack(ax, {"host to GPU": (up, COLOURS["transfer"]), "GPU to host": (down, "#F3C58C")})
    return finish(ax, f"Transfers in {phase}", "KiB per token", source=source_of(runs))


@drawn_from("results.vram()", "case", "phase", "weight_bytes")
def vram(table: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """GPU memory by kind, from `results.vram()`, or with a bar for each card from `results.vram_by_gpu()`."""
    table, phase = one_phase(table, phase)
    ax = bar_axes(ax, table["case"] + " on " + table["device"] if "device" in table else table["case"])
    kinds = {
        "weight": ("weights", COLOURS["GPU"]), "kv": ("KV cache", "#A5D193"), "state": ("state", "#2E6B1E"),
        "expert_cache": ("expert cache", "#7FC4B0"), "scratch": ("scratch", "#D9C85A"),
        "runtime": ("CUDA runtime", COLOURS["overhead"]),
    }  # fmt: skip
    stack(ax, {name: (table[f"{kind}_bytes"] / _MIB, colour) for kind, (name, colour) in kinds.items()})
    return finish(ax, f"VRAM in {phase}", "MiB", source=source_of(table))


@drawn_from("results.account()", "case", "phase", "cpu_compute_us")
def account(table: pd.DataFrame, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """The shares of a token's time, from `results.account()`."""
    table, phase = one_phase(table, phase)
    parts = {
        "cpu_compute_us": ("CPU compute", COLOURS["CPU"]), "gpu_compute_us": ("GPU compute", COLOURS["GPU"]),
        "transfers_us": ("transfers", COLOURS["transfer"]), "waiting_us": ("waiting", COLOURS["overhead"]),
        "host_overhead_us": ("host overhead", "#555555"), "sampling_us": ("sampling", "#A678C2"),
    }  # fmt: skip
    total = table[list(parts)].sum(axis=1)
    ax = bar_axes(ax, table["case"])
    shares = {name: (100 * table[column] / total, colour) for column, (name, colour) in parts.items()}
    stack(ax, shares, labels=[f"{figure(us / 1e3)} ms" for us in total])
    ax.set_xticks(range(0, 101, 20))
    return finish(
        ax, f"Where a {phase} token's time goes", "share of the token (%)", source=source_of(table, one_pass=True)
    )
