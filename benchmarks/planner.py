"""How good the planner is: predictions against measurements. `whole_requests` tries its flags in llama.cpp.

Each step saves its rows as they finish, and skips those that OUT already holds. Run all steps on one machine,
because they use the profile that `calibrate` leaves there.
"""

import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import workbench as wb
from workbench.calibration.llama_cpp import calibrate_llama_cpp
from workbench.common.formatting import table_text
from workbench.sources.outline import shape_outline
from workbench.sources.shapes import Shape

from .common import LLAMA_8B, QWEN_30B, parser
from .planner_buffers import check_buffers, summarize_buffers
from .planner_predictions import check_predictions, summarize_predictions
from .planner_repricing import reprice
from .planner_rows import Rows
from .planner_shapes import MODELS, check_shapes, summarize_shapes

BUDGETS_GIB = {LLAMA_8B: (2.5, 3.5, 4.5), QWEN_30B: (5, 10, 15)}
DEPTHS = (0, 4096)
QWEN_235B = Shape("qwen3moe", 94, 4096, 1536, 64, 4, 128, 151936, 40960, 1e6, experts=128, experts_used=8)
STEPS = ("buffers", "calibrate", "solver", "shapes", "predictions", "reprice", "summary")


def calibrate(out: Path, llama_bench: str | None) -> None:
    if not (out / "machine.json").exists():
        marks = [time.perf_counter()]

        def marked(*arguments: Any) -> Any:
            marks.append(time.perf_counter())
            return calibrate_llama_cpp(*arguments)

        with mock.patch("workbench.calibration.measuring.calibrate_llama_cpp", marked):
            machine = wb.calibrate(llama_bench)
        times = zip(machine.engines, np.diff([*marks, time.perf_counter()]), strict=True)
        machine.save(out / "machine.json")
        Rows(out / "timings.csv").add([{"step": f"calibrate {engine}", "seconds": s} for engine, s in times])
        print(machine, flush=True)


def time_solver(out: Path, machine: wb.Machine) -> None:
    rows = Rows(out / "timings.csv")
    model = shape_outline("qwen3-235b-a22b", QWEN_235B, "Q4_K_M")
    for vram, work in (("24GiB", {}), ("64GiB", {}), ("24GiB", {"objective": "total", "prompt": 4096})):
        if not rows.holds(step=(step := f"plan 94 blocks in {vram} for {work.get('objective', 'a request')}")):
            started = time.perf_counter()
            wb.plan(model, vram, machine=machine, ram="256GiB", **work)
            rows.add([{"step": step, "seconds": time.perf_counter() - started}])
    four_cards = wb.Machine.describe("4090 + 2x 3090 + 3060 12gb", 16, "DDR5-6000", 2, "192GiB")
    for build in ("current", "older"):
        if not rows.holds(step=(step := f"plan 94 blocks over four cards for the {build} build")):
            started = time.perf_counter()
            wb.plan(model, machine=four_cards, build=build)
            rows.add([{"step": step, "seconds": time.perf_counter() - started}])
    if not rows.holds(step=(step := "predict 30B-A3B, median of 9")):
        predict = partial(wb.predict, QWEN_30B, "--n-cpu-moe 30", machine=machine, engine="llama.cpp")
        rows.add([{"step": step, "seconds": np.median(timeit.repeat(predict, "gc.enable()", repeat=9, number=1))}])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", help="built with CUDA, with llama-server beside it")
    options.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    options.add_argument("--rounds", type=int, default=10, help="turns that each placement takes, at least")
    options.add_argument("--budgets", nargs="+", metavar="MODEL=GIB,...", help="in place of the usual models")
    options.add_argument("--models", nargs="+", default=MODELS, help="for the step `shapes`")
    arguments = options.parse_args()
    out, steps = arguments.out / "planner", arguments.steps
    given = (text.rpartition("=") for text in arguments.budgets or ())
    budgets = {model: tuple(map(float, sizes.split(","))) for model, _, sizes in given} or BUDGETS_GIB
    if "buffers" in steps and arguments.llama_bench:
        check_buffers(out, arguments.llama_bench)
    if "calibrate" in steps:
        calibrate(out, arguments.llama_bench)
    machine = partial(wb.Machine.load, out / "machine.json")
    if "solver" in steps:
        time_solver(out, machine())
    if "shapes" in steps:
        check_shapes(out, machine(), arguments.models, arguments.llama_bench, arguments.rounds)
    if "predictions" in steps:
        check_predictions(out, machine(), budgets, DEPTHS, arguments.rounds)
    if "reprice" in steps:
        reprice(out, machine())
    if "summary" in steps:
        print(table_text(Rows(out / "timings.csv").table))
        if len(table := Rows(out / "buffers.csv").table):
            print(summarize_buffers(table).to_string())
        if len(table := Rows(out / "shapes.csv").table):
            print(table_text(summarize_shapes(table)))
        if len(table := Rows(out / "predictions.csv").table):
            print(summarize_predictions(table).round(1).to_string())


if __name__ == "__main__":
    main()
