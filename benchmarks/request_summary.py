"""What the rows of `whole_requests` come to. Times are compared only within a round, where they took turns."""

import numpy as np
import pandas as pd

from workbench.common.units import MIB

from .request_entrants import FIT, PLAN

_CELL = ["model", "nominal_gib", "depth"]
_ROUND = [*_CELL, "heat", "round"]
_NEAR = 1.15  # a rival that takes longer than this, beside the fastest entrant, cannot be the best


def _beside_plan(requests: pd.DataFrame) -> pd.DataFrame:
    """Add `log`, the logarithm of the plan's time over each request's, in the same round."""
    plans = requests[requests["entrant"] == PLAN][[*_ROUND, "total_s"]].rename(columns={"total_s": "plan_s"})
    paired = requests.merge(plans, on=_ROUND, how="left")
    return paired.assign(log=np.log(paired["plan_s"] / paired["total_s"]))


def nearest_rivals(requests: pd.DataFrame) -> pd.Series:
    """Return the rivals that may be the best in one cell, whatever their heat, with the rounds that each has run."""
    logs = _beside_plan(requests).groupby("entrant")["log"]
    speeds = np.exp(logs.mean())
    return logs.count()[_NEAR * speeds >= speeds.max()].drop(PLAN, errors="ignore")


def summarize_entrants(servers: pd.DataFrame, requests: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each cell and entrant. `plan_ratio` is the plan's time over its own, as a geometric mean."""
    timed = _beside_plan(requests).groupby([*_CELL, "entrant"])
    held = servers.groupby([*_CELL, "entrant"], sort=False)
    table = pd.DataFrame({
        "status": held["status"].min(),  # "failed" if it ever did
        "budget_mib": held["budget_bytes"].max() / MIB,
        "vram_mib": held["vram_peak_bytes"].max() / MIB,
    })  # fmt: skip
    times = timed[["prompt_s", "reply_s", "total_s"]].mean()
    return table.join(times.assign(rounds=timed.size(), plan_ratio=np.exp(timed["log"].mean()))).reset_index()


def summarize_cells(by_entrant: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each cell: the plan's time over the best rival's and over --fit's, and their VRAM."""
    rows = []
    for cell, entrants in by_entrant.groupby(_CELL, sort=False):
        table = entrants.set_index("entrant")
        plan, fit = (table.reindex([name]).iloc[0] for name in (PLAN, FIT))
        ratios = table["plan_ratio"].drop(PLAN, errors="ignore").dropna()
        best_rival = ratios.idxmax() if len(ratios) else None
        best = table.reindex([best_rival]).iloc[0]
        rows.append({
            **dict(zip(_CELL, cell, strict=True)),
            "plan_s": plan["total_s"], "over_best": best["plan_ratio"], "over_fit": fit["plan_ratio"],
            "best_rival": best_rival, "rounds": best["rounds"], "budget_mib": table["budget_mib"].max(),
            "plan_mib": plan["vram_mib"], "best_mib": best["vram_mib"], "fit_mib": fit["vram_mib"],
            "failed": (table["status"] != "ok").sum(),
        })  # fmt: skip
    return pd.DataFrame(rows)


def summarize_contest(cells: pd.DataFrame) -> pd.Series:
    return pd.Series({
        "cells": len(cells),
        "cells within 5% of the best rival": (cells["over_best"] <= 1.05).sum(),
        "plan over the best rival, worst": cells["over_best"].max(),
        "plan over the best rival, geometric mean": np.exp(np.log(cells["over_best"]).mean()),
        "times as fast as --fit, geometric mean": np.exp(-np.log(cells["over_fit"]).mean()),
        "plans measured within their budget": (cells["plan_mib"] <= cells["budget_mib"]).sum(),
        "failed entrants": cells["failed"].sum(),
    })  # fmt: skip
