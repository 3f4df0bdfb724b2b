"""The planner's flags against llama.cpp's --fit, both run by llama-bench.

--fit goes first, and the VRAM that it is measured to hold becomes the planner's budget. Both get the
thread count that the planner chooses, so that only the placement differs.
"""

import shlex
import subprocess
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pynvml

import workbench as wb
from workbench.planning.export import bench_arguments
from workbench.planning.llama_bench import PeerRun, gpu_handles, run_llama_bench
from workbench.units import GIB, MIB

from .planner_rows import Rows

PROMPT, TOKENS = 512, 16
_CELL = ["model", "nominal_gib", "depth"]


@dataclass(frozen=True)
class Entrant:
    placement: wb.Placement
    batch: int
    threads: int
    columns: dict[str, Any]


def fitted(program: str, model: wb.Model, budget: int, context: int) -> wb.Placement:
    """What --fit chooses when told to leave all but `budget` of the card free."""
    margin = (pynvml.nvmlDeviceGetMemoryInfo(gpu_handles()[0]).free - budget) // MIB
    command = [Path(program).with_name("llama-fit-params"), "-m", model.path, "-c", context, "-ub", PROMPT, "-fa", "on"]
    done = subprocess.run([*map(str, command), "--fit-target", str(margin)], capture_output=True, text=True, check=True)
    with warnings.catch_warnings(action="ignore"):
        return wb.Placement.parse(done.stdout.strip().splitlines()[-1])


def run_together(
    program: str, model: wb.Model, entrants: list[Entrant], depth: int, with_prefill: bool
) -> Iterator[tuple[Entrant, list[PeerRun]]]:
    """A process keeps the cache of a depth for its later tests, so a first one reaches it with all on the GPU."""
    everything = model.config.blocks + 1
    groups: dict[tuple[str, ...], list[Entrant]] = defaultdict(list)  # those that differ in -ot alone
    for entrant in entrants:
        layers = everything if entrant.placement.gpu_layers is None else entrant.placement.gpu_layers
        shared = replace(entrant.placement, gpu_layers=layers, rules=entrant.placement.rules * (layers < everything))
        groups[tuple(bench_arguments(shared, entrant.batch, entrant.threads))].append(entrant)
    for flags, group in groups.items():
        arguments, tests = list(flags), 1 + with_prefill
        if (layers := int(arguments[1])) < everything:
            arguments[1] = ",".join(map(str, [everything] * bool(depth) + [layers] * len(group)))
        else:
            rules = [";".join(map(str, entrant.placement.rules)) or "^$=CPU" for entrant in group]
            arguments += ["-ot", ",".join(["^blk=CUDA0"] * bool(depth) + rules)]
        arguments += ["-m", str(model.path), "-p", str(PROMPT * with_prefill), "-n", str(TOKENS), "-d", str(depth)]
        runs = run_llama_bench(program, arguments, 1 if with_prefill else 3, needs_gpu=True)[tests * bool(depth) :]
        yield from ((entrant, runs[tests * n : tests * (n + 1)]) for n, entrant in enumerate(group))


def compare_with_fit(
    out: Path,
    machine: wb.Machine,
    program: str,
    budgets: dict[str, tuple[float, ...]],
    depths: tuple[int, ...],
    rounds: int,
) -> None:
    """The first round also prefills, and so finds the peak of VRAM. Later ones alternate who goes first."""
    rows, models = Rows(out / "against_fit.csv"), {source: wb.load(source) for source in budgets}

    def entrant(cell: dict[str, Any], planner: str) -> Entrant:
        model, context = models[source], cell["depth"] + PROMPT
        if len(known := rows.select(**cell, planner=planner, round=0)):
            row = known.iloc[0]
            columns = row[["vram_budget_bytes", "predicted_tokens_per_s", "predicted_vram_bytes"]].to_dict()
            return Entrant(wb.Placement.parse(row["flags"]), row["batch"], row["threads"], columns)
        if planner == "--fit":
            placement = fitted(program, model, int(cell["nominal_gib"] * GIB), context)
            predicted = wb.predict(model, placement, context, cell["depth"], machine, prompt=PROMPT, engine="llama.cpp")
            columns = predicted.iloc[0][["predicted_tokens_per_s", "predicted_vram_bytes"]].to_dict()
            return Entrant(placement, PROMPT, predicted["threads"][0], columns | {"vram_budget_bytes": None})
        budget = int(rows.select(**cell, planner="--fit")["vram_peak_bytes"].max())
        plan = wb.plan(model, budget, context, cell["depth"], machine, prompt=PROMPT, engine="llama.cpp")
        columns = {name: getattr(plan, name) for name in ("predicted_tokens_per_s", "predicted_vram_bytes")}
        return Entrant(plan.placement, plan.batch, plan.threads, columns | {"vram_budget_bytes": budget})

    for number, source, depth in product(range(rounds), budgets, depths):
        order = ["--fit", "plan"][:: -1 if number % 2 else 1]
        for planners in [order] if number else [["--fit"], ["plan"]]:
            entrants = []
            for size, planner in product(budgets[source], planners):
                cell = dict(zip(_CELL, (models[source].name, size, depth), strict=True))
                if not rows.holds(**cell, planner=planner, round=number):
                    made = entrant(cell, planner)
                    entrants.append(replace(made, columns=cell | {"planner": planner, "round": number} | made.columns))
            for made, runs in run_together(program, models[source], entrants, depth, with_prefill=number == 0):
                settings = {"flags": shlex.join(made.placement.flags), "batch": made.batch, "threads": made.threads}
                rows.add([
                    made.columns | settings | {
                        "phase": run.phase, "tokens_per_s": rate, "vram_peak_bytes": run.vram_bytes,
                        "machine": machine.name,
                    }
                    for run in runs for rate in run.rates
                ])  # fmt: skip


def summarize_fit(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell. Noise is how far one side's rounds differ, as a standard deviation; the larger is shown."""
    lines = []
    for cell, rows in table.groupby(_CELL):
        line, noise = dict(zip(_CELL, cell, strict=True)), []
        for planner, own in rows.groupby("planner"):
            name, rates = str(planner).lstrip("-"), own[own["phase"] == "decode"]
            by_round = rates.groupby("round")["tokens_per_s"].median()
            noise.append(100 * by_round.std() / by_round.mean())
            line |= {
                f"{name}_mib": own["vram_peak_bytes"].max() / MIB,
                f"{name}_decode": rates["tokens_per_s"].median(),
                f"{name}_prefill": own["tokens_per_s"][own["phase"] == "prefill"].median(),
            }
        ratio = line.get("plan_decode", np.nan) / line["fit_decode"]
        lines.append(line | {"rounds": len(by_round), "noise_pct": max(noise), "ratio": ratio})
    return pd.DataFrame(lines)
