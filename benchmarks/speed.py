"""Speed against llama.cpp: the same file, placement, threads and depth.

llama-bench is loaded beforehand and waits. Our repeats run just before and just after its own, so that a machine whose
speed drifts treats both alike. Rows are saved as they end, and a second run does only those that are missing.
"""

import argparse
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import workbench as wb
from workbench.benchmark.cases import DEFAULT_BATCH, Case, make_cases
from workbench.benchmark.conditions import describe_machine
from workbench.benchmark.llama_cpp_trial import placement_to_run
from workbench.benchmark.passes import timed_pass, warm_up
from workbench.common.device_names import CPU, FIRST_GPU
from workbench.common.formatting import table_text
from workbench.common.units import ceil_div
from workbench.llamacpp.export import bench_arguments, work_arguments
from workbench.llamacpp.runner import LlamaBench
from workbench.sources import DEFAULT_MODEL

from .common import GPT_OSS_20B, LLAMA_1B, LLAMA_8B, QWEN_30B, QWEN_35B, parser, speed_figures
from .planner_rows import Rows

REPEATS = 5
DEEPSEEK, GEMMA_4B = "random:deepseek-v2-lite:Q4_K_M", "random:gemma3-4b:Q4_K_M"
GEMMA_26B = "random:gemma4-26b-a4b:Q4_K_M"


@dataclass(frozen=True)
class Comparison:
    model: str | Path
    placement: str
    prompt: int = 0
    tokens: int = 0
    depth: int = 0
    batch: int = DEFAULT_BATCH
    threads: int | None = None

    def cases(self) -> list[Case]:
        """Return the prefill and the decode, as far as it has them, in llama-bench's order."""
        work = self.prompt, self.tokens, self.depth, None, self.batch
        return make_cases(self.model, self.placement, *work, None, self.threads, "replay", None)


COMPARISONS = {
    "8b-gpu": Comparison(LLAMA_8B, "gpu", prompt=512, tokens=128),
    "8b-gpu-deep": Comparison(LLAMA_8B, "gpu", tokens=128, depth=8192),
    "1b-gpu": Comparison(LLAMA_1B, "gpu", tokens=128),
    "30b-gpu": Comparison(QWEN_30B, "gpu", prompt=512, tokens=128),
    "gpt-oss-gpu": Comparison(GPT_OSS_20B, "gpu", prompt=512, tokens=128),
    "35b-gpu": Comparison(QWEN_35B, "gpu", prompt=512, tokens=128),
    "deepseek-gpu": Comparison(DEEPSEEK, "gpu", prompt=512, tokens=128),
    "gemma-4b-gpu": Comparison(GEMMA_4B, "gpu", tokens=128),
    "gemma-26b-gpu": Comparison(GEMMA_26B, "gpu", tokens=128),
    "30b-experts-cpu": Comparison(QWEN_30B, "experts-cpu", prompt=512, tokens=24),
    "30b-experts-cpu-long-prefill": Comparison(QWEN_30B, "experts-cpu", prompt=4096, batch=2048),
    "gpt-oss-experts-cpu": Comparison(GPT_OSS_20B, "experts-cpu", tokens=24),
    "35b-experts-cpu": Comparison(QWEN_35B, "experts-cpu", tokens=24),
    "8b-mixed": Comparison(LLAMA_8B, "-ngl 16", prompt=512, tokens=16),
    "8b-cpu": Comparison(LLAMA_8B, "cpu", tokens=8),
    "8b-cpu-deep": Comparison(LLAMA_8B, "cpu", tokens=6, depth=4096),
    "1b-cpu": Comparison(LLAMA_1B, "cpu", prompt=512, tokens=32, threads=2),
    "smollm2-cpu": Comparison(DEFAULT_MODEL, "cpu", tokens=64, threads=2),
}


def _columns(case: Case) -> dict[str, Any]:
    names = ("model", "placement", "phase", "depth", "tokens", "batch", "threads")
    return {name: case.columns()[name] for name in names}


def _started(executable: str, comparison: Comparison, case: Case, repeats: int) -> LlamaBench:
    """It makes one more repeat than it keeps, since a pause may come late."""
    arguments = work_arguments(case.model.path, comparison.prompt, comparison.tokens, comparison.depth)
    arguments += bench_arguments(placement_to_run(case, case.gpu()), case.batch, case.threads)
    return LlamaBench(executable, arguments, repeats + 1)


def _pause_once_loaded(peer: LlamaBench) -> None:
    next(peer.progress(), None)
    peer.process.send_signal(signal.SIGSTOP)


def _rates(decoder: wb.Decoder, case: Case, repeats: int) -> list[float]:
    before, ids = case.ids()
    decoder.fill_random(len(before))
    warm_up(decoder, case, ids)
    return [1e6 * case.tokens / timed_pass(decoder, case, ids)[0].sum() for _ in range(repeats)]


def _against_bandwidth(case: Case, speeds: dict[str, float]) -> dict[str, float]:
    """Return the share of the measured bandwidths that a token reaches in each engine, and our experts on the CPU."""
    work = 0, case.tokens, case.depth
    ops = wb.bench(case.model, case.placement, *work, threads=case.threads, repeats=1, progress=False).roofline()
    least_us = ops["bytes"] / ops["bandwidth_gb_per_s"] / 1e3
    most_per_s = 1e6 * case.tokens / least_us.sum()
    shares = {f"{own}bandwidth_pct": 100 * speeds[f"{own}tokens_per_s"] / most_per_s for own in ("", "peer_")}
    if (are_experts := (ops["device"] == CPU) & ops["op"].str.contains("Experts")).any():
        shares["experts_bandwidth_pct"] = 100 * least_us[are_experts].sum() / ops["total_us"][are_experts].sum()
    return shares


def _measure(cases: list[Case], peer: LlamaBench, repeats: int) -> list[dict[str, Any]]:
    rows, half = [], ceil_div(repeats, 2)
    with ExitStack() as stack:
        decoders = [stack.enter_context(case.open()) for case in cases]
        before = [_rates(decoder, case, half) for decoder, case in zip(decoders, cases, strict=True)]
        peer.process.send_signal(signal.SIGCONT)
        tests = peer.finish()
        after = [_rates(decoder, case, half) for decoder, case in zip(decoders, cases, strict=True)]
        for case, test, rates in zip(cases, tests, np.hstack([before, after]), strict=True):
            if case.gpu() and not test.saw_gpu:
                raise SystemExit("this llama-bench sees no GPU; build llama.cpp with CUDA")
            speeds = speed_figures(rates) | {f"peer_{name}": x for name, x in speed_figures(test.rates[1:]).items()}
            speeds["ratio"] = speeds["tokens_per_s"] / speeds["peer_tokens_per_s"]
            shares = _against_bandwidth(case, speeds) if case.phase == "decode" else {}
            rows.append(_columns(case) | speeds | shares | {"machine": describe_machine([FIRST_GPU])[0]})
    return rows


def compare(comparisons: list[Comparison], path: Path, options: argparse.Namespace) -> None:
    rows = Rows(path)
    missing = [(each, cases) for each in comparisons if not rows.holds(**_columns((cases := each.cases())[0]))]
    for first in range(0, len(missing), options.at_once):
        group = missing[first : first + options.at_once]
        with ThreadPoolExecutor(len(group)) as pool, ExitStack() as stack:
            peers = [
                stack.enter_context(_started(options.llama_bench, each, cases[0], options.repeats))
                for each, cases in group
            ]
            list(pool.map(_pause_once_loaded, peers))
            for (_, cases), peer in zip(group, peers, strict=True):
                rows.add(_measure(cases, peer, options.repeats))
    print(table_text(rows.table.drop(columns="machine")))


def comparing_parser(description: str | None, cases: list[str]) -> argparse.ArgumentParser:
    options = parser(description)
    options.add_argument("--llama-bench", required=True, help="built for this CPU, with CUDA for the GPU cases")
    options.add_argument("--cases", nargs="+", choices=cases, default=cases)
    options.add_argument("--repeats", type=int, default=REPEATS)
    options.add_argument("--at-once", type=int, default=1, help="cases that llama.cpp loads side by side, to save time")
    return options


def main() -> None:
    options = comparing_parser(__doc__, list(COMPARISONS)).parse_args()
    compare([COMPARISONS[name] for name in options.cases], options.out / "speed.csv", options)


if __name__ == "__main__":
    main()
