"""The plan and its rivals on the workbench's engine: predicted against measured."""

import time
from contextlib import ExitStack
from itertools import count, product, takewhile
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.benchmark.cases import make_cases
from workbench.benchmark.passes import timed_pass
from workbench.common.units import GIB, MIB
from workbench.profile import timers

from .planner_rows import Rows

PROMPT = 512
_TOKENS = 4  # in a turn
_LEAST_SECONDS = 8  # of turns, which gives fast placements, the noisier ones, more rounds


def decode_in_turns(model: wb.Model, table: pd.DataFrame, rounds: int) -> pd.DataFrame:
    """Tokens/s, with a column for each placement and batch. All stay open, so that the turns can be short."""
    with ExitStack() as stack, timers.recording_into(None):
        entrants = {}
        for row in table.drop_duplicates(["placement", "batch"]).itertuples():
            settings = row.depth, row.context, row.batch, None, row.threads, "replay", "random"
            (case,) = make_cases(model, row.placement, 0, _TOKENS, *settings)
            decoder = stack.enter_context(case.open())
            decoder.fill_random(case.depth)
            entrants[row.placement, row.batch] = decoder, case, case.ids()[1]
        rates: dict[object, list[float]] = {key: [] for key in entrants}
        for entrant in entrants.values():
            timed_pass(*entrant)  # pages the weights in
        deadline = time.perf_counter() + _LEAST_SECONDS
        for number in takewhile(lambda number: number < rounds or time.perf_counter() < deadline, count()):
            for key in list(entrants)[:: -1 if number % 2 else 1]:
                rates[key].append(1e6 / np.median(timed_pass(*entrants[key])[0]))
    return pd.DataFrame(rates)


def check_predictions(
    out: Path, machine: wb.Machine, budgets: dict[str, tuple[float, ...]], depths: tuple[int, ...], rounds: int
) -> None:
    """`verify` runs each candidate alone within its budget, for VRAM and prefill. Decode is timed apart."""
    rows = Rows(out / "predictions.csv")
    for source, sizes in budgets.items():
        model = wb.load(source)
        for size, depth in product(sizes, depths):
            cell = {"model": model.name, "vram_budget_bytes": int(size * GIB), "depth": depth}
            if rows.holds(**cell):
                continue
            plan = wb.plan(model, int(size * GIB), depth + PROMPT, depth, machine, prompt=PROMPT, engine="workbench")
            table = plan.verify(rounds=1, tokens=2, prefill=depth == 0, progress=False).assign(**cell)
            rates = decode_in_turns(model, table, rounds)[list(zip(table["placement"], table["batch"], strict=True))]
            table["tokens_per_s"] = rates.median().to_numpy()
            table["noise_pct"] = (100 * rates.std() / rates.mean()).to_numpy()
            table["error_pct"] = 100 * (table["predicted_tokens_per_s"] / table["tokens_per_s"] - 1)
            table["ratio_to_plan"] = rates.div(rates.iloc[:, 0], axis=0).median().to_numpy()  # turn by turn
            table["rounds"] = len(rates)
            rows.add(table[[*cell, *table.columns.drop(list(cell))]].to_dict("records"))


def summarize_predictions(table: pd.DataFrame) -> pd.Series:
    cell = ["model", "vram_budget_bytes", "depth"]
    once = table[table["status"] == "ok"].drop_duplicates([*cell, "tokens_per_s"])  # one run can have two names
    off = (once["predicted_vram_bytes"] - once["vram_peak_bytes"]).abs()
    prefill = 100 * (once["predicted_prefill_tokens_per_s"] / once["prefill_tokens_per_s"] - 1).abs()
    errors = once["error_pct"].abs()
    behind = 100 * (1 - 1 / table.groupby(cell)["ratio_to_plan"].max())
    return pd.Series({
        "runs": len(once), "distinct placements": len(once.drop_duplicates(["model", "placement"])),
        "failed": (table["status"] != "ok").sum(),
        "decode error, median %": errors.median(), "decode error, worst %": errors.max(),
        "prefill error, median %": prefill.median(), "prefill error, worst %": prefill.max(),
        "VRAM error, worst MiB": off.max() / MIB, "VRAM error, worst %": (100 * off / once["vram_peak_bytes"]).max(),
        "over budget": (once["vram_peak_bytes"] > once["vram_budget_bytes"]).sum(),
        "plan behind the best, worst %": behind.max(),
    })  # fmt: skip
