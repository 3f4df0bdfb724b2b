"""Decode with our expert cache, against our whole blocks and llama.cpp's cache, at equal measured VRAM.

llama.cpp goes first, with a cache of a share of the experts' bytes, pinned, and with each CPU share. Our two placements
are the largest that hold no more VRAM than its fastest run. They then take turns, on the tokens of `wb.bench`.
"""

import time
from bisect import bisect_left
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import workbench as wb
from workbench.backends import get_backend
from workbench.benchmark.cases import Case, make_cases
from workbench.benchmark.conditions import describe_machine
from workbench.benchmark.passes import refill_cache, timed_pass, warm_up, warming_routing
from workbench.common.device_names import CPU, FIRST_GPU
from workbench.common.engines import LLAMA_CPP, WORKBENCH
from workbench.common.formatting import table_text
from workbench.common.units import MIB
from workbench.llamacpp.builds import BATCHED_BENCH
from workbench.llamacpp.expert_biases import has_expert_biases, without_biases
from workbench.llamacpp.export import server_arguments
from workbench.llamacpp.programs import program_beside
from workbench.profile import Profile, timers
from workbench.program import build_program
from workbench.schedule import build_schedule

from .common import GPT_OSS_20B, QWEN_30B, QWEN_35B, parser, speed_figures
from .llama_batches import time_replies
from .planner_rows import Rows

MODELS = (f"{QWEN_30B}:skewed", QWEN_30B, f"{GPT_OSS_20B}:skewed", f"{QWEN_35B}:skewed")
SHARES, CPU_SHARES = (0.25, 0.5), (0, 0.35, 0.5, 0.7)
_CONTEXT, _BATCH, _TOKENS, _LLAMA_CPP_REPEATS = 1024, 512, 96, 2
_ROUNDING_MIB = 4  # the driver rounds allocations up
_CELL = ["model", "routing", "share"]
_CACHE, _BLOCKS = "cache", "whole blocks"


def with_cache(mib: int) -> wb.Placement:
    return wb.Placement.parse(f"--cpu-moe --moe-cache-mib {mib}")


def in_llama_cpp(llama_bench: str, case: Case, mib: int, cpu_shares: list[float]) -> list[dict[str, Any]]:
    """Return a row for each CPU share. All of them are in the RAM at once."""
    if (program := program_beside(llama_bench, BATCHED_BENCH)) is None:
        raise SystemExit(f"there is no {BATCHED_BENCH} beside {llama_bench}")
    cached = replace(with_cache(mib), gpu_layers=999, label="")
    if has_expert_biases(build_program(case.model)):
        cached = replace(cached, rules=without_biases(cached.rules))
    flags = [f"{cached} -lm none --moe-cache-cpu-share {share:g}" for share in cpu_shares]
    start = [program, "-m", str(case.model.path)]
    commands = [start + server_arguments(wb.Placement.parse(own), _CONTEXT, _BATCH, case.threads) for own in flags]
    return [
        {"engine": LLAMA_CPP, "kind": _CACHE, "flags": own, "vram_bytes": vram_bytes} | speed_figures(rates)
        for own, (rates, vram_bytes) in zip(flags, time_replies(commands, _TOKENS, _LLAMA_CPP_REPEATS), strict=True)
    ]


def held_alone(case: Case) -> int:
    """Return the process's VRAM, as NVML sees it, after a prompt and a token."""
    with case.open() as decoder:
        decoder.prefill([1] * _BATCH)
        decoder.step(1)
        return get_backend(FIRST_GPU).used_bytes() or 0


def scheduled_bytes(case: Case, placement: wb.Placement) -> int:
    schedule = build_schedule(build_program(case.model), placement, _CONTEXT, _BATCH, fused=True, expert_cache=True)
    return sum(buffer.bytes for buffer in schedule.buffers() if buffer.device != CPU)


def largest_within(case: Case, mib: int, vram: int | None) -> dict[str, tuple[Case, int]]:
    """Return our cache and our whole blocks, each with the VRAM that it was measured to hold."""
    cached = replace(case, placement=with_cache(mib))
    held = held_alone(cached)
    vram = vram or held
    runtime = held - scheduled_bytes(case, cached.placement)
    is_settled = held == vram
    while not is_settled:
        mib += (vram - held) // MIB - _ROUNDING_MIB
        cached = replace(case, placement=with_cache(mib))
        held = held_alone(cached)
        is_settled = held <= vram
    blocks = [wb.Placement.parse(f"--n-cpu-moe {count}") for count in range(case.model.config.blocks + 1)]
    fewest = bisect_left(blocks, True, key=lambda placement: scheduled_bytes(case, placement) + runtime <= vram)
    whole = replace(case, placement=blocks[min(fewest, len(blocks) - 1)])
    return {_CACHE: (cached, held), _BLOCKS: (whole, held_alone(whole))}


def profiling_pct(decoder: wb.Decoder, ids: list[int]) -> float:
    """Run each token with and without a profile. Which goes first alternates, since the second finds warmer caches."""
    profile, ratios = Profile(), []
    for index, token in enumerate(2 * ids):
        position, times = index % len(ids), {}
        for into in (profile, None) if index % 2 else (None, profile):
            decoder.reset(position)
            with timers.recording_into(into):
                started = time.perf_counter()
                decoder.step(token, copy=False)
                times[into] = time.perf_counter() - started
        ratios.append(times[profile] / times[None])
    return float(100 * (np.sqrt(np.median(ratios[2::2]) * np.median(ratios[3::2])) - 1))


def in_turns(entrants: dict[str, tuple[Case, int]], rounds: int) -> list[dict[str, Any]]:
    rates: dict[str, list[float]] = {kind: [] for kind in entrants}
    with ExitStack() as stack:
        decoders = {kind: stack.enter_context(case.open()) for kind, (case, _) in entrants.items()}
        case, cache = entrants[_CACHE][0], decoders[_CACHE].expert_cache
        ids, warming = case.ids()[1], warming_routing(decoders[_CACHE], case)
        for _ in range(rounds):
            for kind, decoder in decoders.items():
                warm_up(decoder, case, ids)
                refill_cache(decoder, warming if kind == _CACHE else None)
                rates[kind].append(1e6 / timed_pass(decoder, case, ids)[0].mean())
        assert cache is not None
        of_cache = {"expert_hit_pct": cache.hit_pct, "link_counts": " ".join(map(str, cache.link_counts))}
        if case.model.architecture == "qwen3moe" and not case.replayed:  # a state or a window cannot go back a token
            of_cache["profiling_pct"] = profiling_pct(decoders[_CACHE], ids)
    return [
        {"engine": WORKBENCH, "kind": kind, "flags": str(case.placement), "vram_bytes": held}
        | speed_figures(rates[kind])
        | (of_cache if kind == _CACHE else {})
        for kind, (case, held) in entrants.items()
    ]


def measure(rows: Rows, source: str, trace: Path | None, options: Any) -> None:
    model = wb.load(source)
    tokens = min(_TOKENS, len(wb.ExpertTrace.load(trace)) // 2) if trace else _TOKENS
    (case,) = make_cases(model, "gpu", 0, tokens, 0, _CONTEXT, _BATCH, None, None, "replay", None, experts=trace)
    experts = [tensor for name, tensor in model.tensors.items() if name.endswith("_exps.weight")]
    pins = get_backend(FIRST_GPU).pin(experts)  # once, for all the decoders
    routing = f"replayed from {trace.stem}" if trace else "skewed" if source.endswith(":skewed") else "even"
    for share in options.shares:
        cell = dict(zip(_CELL, (model.name, routing, share), strict=True))
        if rows.holds(**cell):
            continue
        mib, found = round(share * sum(tensor.nbytes for tensor in experts) / MIB), []
        if options.llama_bench and routing == "skewed":
            found = in_llama_cpp(options.llama_bench, case, mib, options.cpu_shares)
        vram = max(found, key=lambda row: row["tokens_per_s"])["vram_bytes"] if found else None
        found += in_turns(largest_within(case, mib, vram), options.rounds)
        rows.add([cell | row | {"machine": describe_machine([FIRST_GPU])[0]} for row in found])
    pins.clear()


def summarize(table: pd.DataFrame) -> pd.DataFrame:
    best = table.sort_values("tokens_per_s").groupby([*_CELL, "engine", "kind"]).last()
    speeds = best["tokens_per_s"].unstack(["engine", "kind"])
    ours = best.xs((WORKBENCH, _CACHE), level=["engine", "kind"])
    summary = ours.reindex(columns=["tokens_per_s", "noise_pct", "expert_hit_pct", "profiling_pct"]).assign(
        vram_mib=ours["vram_bytes"] / MIB,
        to_whole_blocks=ours["tokens_per_s"] / speeds[WORKBENCH, _BLOCKS],
        to_llama_cpp=ours["tokens_per_s"] / speeds.get((LLAMA_CPP, _CACHE), np.nan),
    )
    return summary.reset_index()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", help="built with CUDA, with llama-batched-bench beside it")
    options.add_argument("--models", nargs="*", default=MODELS)
    options.add_argument("--shares", nargs="+", type=float, default=SHARES, help="of the experts, for the cache")
    options.add_argument("--cpu-shares", nargs="+", type=float, default=CPU_SHARES, help="for llama.cpp")
    options.add_argument("--trace", type=Path, help="of Qwen3-30B-A3B, to replay on that shape")
    options.add_argument("--rounds", type=int, default=5)
    arguments = options.parse_args()
    rows = Rows(arguments.out / "expert_cache.csv")
    if arguments.trace:
        measure(rows, QWEN_30B, arguments.trace, arguments)
    for source in arguments.models:
        measure(rows, source, None, arguments)
    print(table_text(summarize(rows.table)))


if __name__ == "__main__":
    main()
