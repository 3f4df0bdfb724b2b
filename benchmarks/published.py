"""Fits llama.cpp's default efficiencies to the speeds that people have published, and checks them.

Every machine is also predicted by a fit that leaves it out. With --write, the fit to all machines replaces the one
that ships, and the left-out predictions and their picture are saved.
"""

import argparse
import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq

import workbench as wb
from workbench.common.formatting import table_text
from workbench.hardware.costs import Chunk, prefill_chunks
from workbench.hardware.demands import Demand
from workbench.hardware.facts import EngineProfile, Spread
from workbench.hardware.least_squares import Observation, ObservedWork, Parameters, Prior
from workbench.hardware.ranges import spread_of
from workbench.llamacpp.costs import FITTED_PATH, CardClass, LlamaCppCosts, efficiencies_from
from workbench.program import Program, build_program
from workbench.schedule import Schedule, build_schedule
from workbench.sources.outline import outline

from .published_plot import draw

ROOT = Path(__file__).parents[1]
SPEEDS = ROOT / "data" / "published" / "speeds.csv"
CLASSES = ["decode, all on the GPU", "decode, mixed", "prefill, all on the GPU", "prefill, mixed"]
COVERAGE = 0.8

PRIORS = {
    "GPU launch, us": Prior(1.5, 0.7),
    "GPU bandwidth": Prior(0.9, 0.2, most=1),
    "GPU unpacking": Prior(1.0, 0.5),
    "unpacking before Ampere": Prior(0.8, 0.4),
    "pass, us": Prior(200, 0.7),
    "crossing, us": Prior(30, 0.7),
    "CPU bandwidth": Prior(0.85, 0.2, most=1),
    "CPU unpacking": Prior(1.0, 0.4),
    "CPU attention": Prior(0.04, 0.7, most=1),
    "CPU matmul": Prior(0.25, 0.5, most=1),
    "GPU matmul": Prior(0.35, 0.5, most=1),
    "GPU experts matmul": Prior(0.35, 0.5, most=1),
    "GPU prefill attention": Prior(0.15, 0.7, most=1),
    "GPU prefill recurrent": Prior(0.008, 1.0, most=1),
    "prefill on Turing": Prior(0.7, 0.4, most=1),
    "prefill on GTX 16": Prior(0.4, 0.7, most=1),
    "prefill when power-limited": Prior(0.9, 0.3, most=1),
    "staging bandwidth": Prior(0.7, 0.7, most=1),
}
# How far rows are expected to scatter, which weighs them in the fit. The ranges come from the left-out errors.
_EXPECTED_SCATTER = Spread(gpu_decode=0.05, host_decode=0.1, gpu_prefill=0.1, host_prefill=0.2)
_NOT_YET_FITTED = EngineProfile({}, _EXPECTED_SCATTER)
_VARIANTS = {"RTX 4060 Ti": "RTX 4060 Ti 16GB", "RTX 5060 Ti": "RTX 5060 Ti 16GB"}  # either size is as fast
_USUAL = {"batch": 512, "depth": 0, "prompt": 512, "reply": 128}  # where a source does not say


@dataclass(frozen=True)
class Row:
    """A published figure, as work on a described machine."""

    observation: Observation
    assumed: list[str]
    phase: str


def all_speeds(path: Path = SPEEDS) -> pd.DataFrame:
    return pd.read_csv(path).fillna(_USUAL)


def read_speeds(path: Path = SPEEDS) -> pd.DataFrame:
    """Return the rows to fit: one GPU at most, no expert cache, and none of the machines that are held out."""
    table = all_speeds(path)
    is_held_out = table["machine"].str.startswith("p") | table["flags"].str.contains("--moe-cache")
    table = table[(table["gpus"] <= 1) & ~is_held_out].reset_index(drop=True)
    placed = table["kind"].map({"whole": "all on the GPU", "mixed": "mixed", "cpu": "CPU alone"})
    return table.assign(group=table["phase"] + ", " + placed)


def machine_of(row: Any) -> wb.Machine:
    def stated(value: Any) -> Any:
        return None if pd.isna(value) else int(value) if isinstance(value, float) else value

    cores = stated(row.cores) or stated(row.threads)
    gpu = _VARIANTS.get(row.gpu, stated(row.gpu))
    return wb.Machine.describe(
        [gpu] * row.gpus, cores, stated(row.memory), stated(row.channels), pcie=gpu and stated(row.pcie)
    )


@cache
def program_of(model: str) -> Program:
    return build_program(outline(model))


@cache
def _schedule(model: str, flags: str, batch: int) -> Schedule:
    """Times do not depend on the context, so one that is large enough serves all rows."""
    return build_schedule(program_of(model), wb.Placement.parse(flags), 2**18, batch, fused=True)


def as_work(row: Any, weight: float) -> Row:
    machine, depth, prompt, batch = machine_of(row), int(row.depth), int(row.prompt), int(row.batch)
    costs = LlamaCppCosts(machine, None if pd.isna(row.threads) else int(row.threads), _NOT_YET_FITTED)
    if row.phase == "decode":
        tokens, batch, chunks = 1, 1, [Chunk(1, depth + int(row.reply) // 2)]
    else:
        tokens, chunks = prompt, prefill_chunks(prompt, depth, batch)
    demands: Counter[Demand] = Counter()
    for chunk in chunks:
        for demand in costs.pass_demands(_schedule(row.model, row.flags, batch), chunk):
            demands[demand] += chunk.passes  # type: ignore[assignment]
    assumed = list(machine.assumed)
    deviation = spread_of(_EXPECTED_SCATTER, assumed, 1 if row.kind == "whole" else 0.3, row.phase)
    card = CardClass.of(machine.gpu)
    return Row(Observation(demands, tokens * 1e6 / row.tokens_per_s, deviation, weight, card), assumed, row.phase)


class Fit:
    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        weights = 1 / table.groupby(["machine", "group"])["machine"].transform("size")  # each machine counts once
        self._rows = [as_work(row, weight) for row, weight in zip(table.itertuples(), weights, strict=True)]
        self._weights = weights.to_numpy()
        self._kind, self._kinds = pd.Series([(tuple(row.assumed), row.phase) for row in self._rows]).factorize()
        self._work = ObservedWork([row.observation for row in self._rows], efficiencies_from)
        self.parameters = self._work.fit(PRIORS)
        self._gpu_shares = self._work.shares(self.parameters, ("gpu", "host")) * (table["gpus"] > 0).to_numpy()

    def left_out(self) -> pd.DataFrame:
        """Return the table with each row's prediction and range, from fits that have not seen its machine."""
        machines = self.table["machine"].to_numpy()
        errors, widths = np.empty(len(machines)), np.empty(len(machines))
        for machine in np.unique(machines):
            own = machines == machine
            errors[own] = self._work.errors(self._work.fit(PRIORS, ~own, start=self.parameters))[own]
        for machine in np.unique(machines):
            own = machines == machine
            widths[own] = self._widths(self.spread(errors, ~own))[own]
        predicted = self.table["tokens_per_s"] / np.exp(errors)
        return self.table.assign(
            predicted_tokens_per_s=predicted,
            predicted_low_tokens_per_s=predicted / np.exp(widths),
            predicted_high_tokens_per_s=predicted * np.exp(widths),
        )

    def _widths(self, spread: Spread) -> np.ndarray:
        """A width is linear in the GPU's share, and few rows differ in anything else."""
        ends = [[spread_of(spread, list(assumed), share, phase) for share in (0, 1)] for assumed, phase in self._kinds]
        on_host, on_gpu = np.array(ends)[self._kind].T
        return self._gpu_shares * on_gpu + (1 - self._gpu_shares) * on_host

    def spread(self, errors: np.ndarray, chosen: np.ndarray) -> Spread:
        """Return the spreads whose ranges hold 80% of the chosen rows: first on the GPU alone, then the others."""
        found = dict.fromkeys(asdict(_EXPECTED_SCATTER), 0.0)
        is_whole = (self.table["kind"] == "whole").to_numpy()
        for name in sorted(found):
            side, phase = name.split("_")
            rows = np.flatnonzero(chosen & (self.table["phase"] == phase).to_numpy() & (is_whole == (side == "gpu")))

            def shortfall(value: float, name: str = name, rows: np.ndarray = rows) -> float:
                widths = self._widths(Spread(**found | {name: value}))[rows]
                return np.average(np.abs(errors[rows]) <= widths, weights=self._weights[rows]) - COVERAGE

            found[name] = 0.0 if shortfall(0) >= 0 else brentq(shortfall, 0, 5, xtol=1e-3)
        return Spread(**found)


def summarize(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return, for each class, the median over machines of each machine's median error, and the share in range."""
    published = predictions["tokens_per_s"]
    rows = predictions.assign(
        error=100 * (predictions["predicted_tokens_per_s"] / published - 1).abs(),
        inside=100.0 * published.between(*(predictions[f"predicted_{end}_tokens_per_s"] for end in ("low", "high"))),
    )
    by_machine = rows.groupby(["group", "machine"]).agg({"error": "median", "inside": "mean", "phase": "size"})
    return by_machine.groupby("group").agg(
        machines=("error", "size"),
        rows=("phase", "sum"),
        median_error_pct=("error", "median"),
        in_range_pct=("inside", "mean"),
    )


def shipped_form(parameters: Parameters, spread: Spread, machines: int) -> dict[str, Any]:
    def rounded(values: dict[str, float]) -> dict[str, float]:
        return {name: float(f"{value:.3g}") for name, value in values.items()}

    return {"machines": machines, "parameters": rounded(parameters), "spread": rounded(asdict(spread))}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--write", action="store_true", help="replace the shipped fit, predictions and picture")
    arguments = options.parse_args()
    fit = Fit(read_speeds())
    predictions = fit.left_out()
    errors = (predictions["tokens_per_s"] / predictions["predicted_tokens_per_s"]).map(math.log).to_numpy()
    spread = fit.spread(errors, np.ones(len(errors), bool))
    fitted = json.dumps(shipped_form(fit.parameters, spread, predictions["machine"].nunique()), indent=1)
    print(fitted, table_text(summarize(predictions).reset_index()), sep="\n")
    if arguments.write:
        FITTED_PATH.write_text(fitted + "\n")
        kept = ["machine", "gpu", "model", "flags", "phase", "depth", "batch", "tokens_per_s"]
        saved = predictions[[*kept, *predictions.filter(like="predicted_")]]
        saved.to_csv(SPEEDS.with_name("left_out.csv"), index=False, float_format="%.6g")
        draw(predictions, CLASSES).savefig(ROOT / "docs" / "published.png", dpi=110)


if __name__ == "__main__":
    main()
