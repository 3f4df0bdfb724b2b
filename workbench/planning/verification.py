"""Runs a plan's candidates, in turns, on the engine that the plan is for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..backends import get_backend
from ..backends.cpu.topology import cpu_name
from ..benchmark.cases import Case, make_cases
from ..benchmark.passes import timed_pass, warm_up
from ..benchmark.peer_trial import find_llama_bench
from ..benchmark.trial import failure_columns
from ..errors import DeviceUnavailableError, WorkbenchError, whole_number
from ..model import Model
from ..placement.export import bench_arguments
from ..profile import timers
from ..progress import progress_bar
from ..sources import Source, load
from .llama_bench import run_llama_bench
from .local import Program, local_card
from .machine import LLAMA_CPP
from .search import Candidate, Search

_REPEATS = 2  # in each round


@dataclass
class Seen:
    decode: list[float] = field(default_factory=list)  # tokens/s
    prefill: list[float] = field(default_factory=list)
    vram_bytes: int | None = None
    failure: dict[str, str] = field(default_factory=dict)

    def row(self) -> dict[str, Any]:
        decode, prefill = (pd.Series([] if self.failure else x, dtype=float) for x in (self.decode, self.prefill))
        return {
            "tokens_per_s": decode.median() if len(decode) else np.nan,
            "noise_pct": 100 * decode.std() / decode.mean(),
            "prefill_tokens_per_s": prefill.median() if len(prefill) else np.nan,
            "vram_peak_bytes": None if self.failure else self.vram_bytes,
        } | (self.failure or {"status": "ok", "reason": ""})


def verify(
    source: Source,
    search: Search,
    candidates: Sequence[Candidate],
    vram: int,
    llama_bench: Program,
    rounds: int,
    tokens: int,
    prefill: bool,
    progress: bool,
) -> pd.DataFrame:
    """A row for each candidate. Prefill, which can be slow, is timed in the first round alone."""
    rounds, tokens = whole_number("rounds", rounds), min(whole_number("tokens", tokens), search.work.context)
    if search.machine.extrapolated:
        raise WorkbenchError("a plan for extrapolated hardware cannot be verified")
    if search.engine == LLAMA_CPP and llama_bench is None:
        raise WorkbenchError("to verify a plan for llama.cpp, give the path of its llama-bench")
    llama_bench = llama_bench if search.engine == LLAMA_CPP else None
    card = local_card()
    if card is None and any(candidate.vram_bytes for candidate in candidates):
        raise DeviceUnavailableError(
            f"this plan is for {search.machine.title}, and there is no GPU here to verify it on"
        )
    visit: Callable[..., None] = (
        partial(_visit_own, vram=vram or None)
        if llama_bench is None
        else partial(_visit_peer, program=find_llama_bench(llama_bench))
    )
    model = load(source)
    # The same placement can come under two names, or in two spellings.
    keys = [(c.batch, c.placement.offload_batch, frozenset(c.buffers)) for c in candidates]
    unique = {key: (candidate, Seen()) for key, candidate in zip(keys, candidates, strict=True)}
    with progress_bar(rounds * len(unique), progress) as advance:
        for number in range(rounds):
            for index, (candidate, seen) in enumerate(unique.values(), 1):
                advance(f"Verifying candidate {index} of {len(unique)} (round {number + 1})", 0)
                try:
                    if not seen.failure:
                        visit(model, search, candidate, seen, tokens, prefill and number == 0)
                except (WorkbenchError, MemoryError, RuntimeError) as error:
                    seen.failure = failure_columns(error)
                advance(f"Verifying candidate {index} of {len(unique)} (round {number + 1})", 1)
    table = pd.DataFrame([unique[key][1].row() for key in keys]).astype({"vram_peak_bytes": "Int64"})
    return table.assign(measured_on=" + ".join([*([card.name] if card else []), cpu_name()]))


def _decode_depth(search: Search, tokens: int) -> int:
    return min(search.work.decode_depth, search.work.context - tokens)


def _visit_own(
    model: Model, search: Search, candidate: Candidate, seen: Seen, tokens: int, with_prefill: bool, vram: int | None
) -> None:
    """Caches are filled with noise up to the depth, which is right for timing."""
    work = search.work

    def case(prompt: int, tokens: int, depth: int) -> Case:
        settings = work.context, candidate.batch, vram, candidate.threads, "replay", "random"
        return make_cases(model, candidate.placement, prompt, tokens, depth, *settings)[0]

    decode = case(0, tokens, _decode_depth(search, tokens))
    jobs = [(decode, seen.decode, _REPEATS)]
    jobs += [(case(work.prompt, 0, work.prefill_depth), seen.prefill, 1)] * with_prefill
    with timers.recording_into(None), decode.open() as decoder:
        for job, rates, repeats in jobs:
            ids = job.ids()[1]
            decoder.fill_random(job.depth)
            warm_up(decoder, job, ids)
            if job is decode and model.config.experts:
                timed_pass(decoder, job, ids)  # pages in the experts that these tokens choose
            rates += [job.tokens * 1e6 / timed_pass(decoder, job, ids)[0].sum() for _ in range(repeats)]
        used = get_backend(decoder.schedule.gpu).used_bytes() if decoder.schedule.gpu else 0
        seen.vram_bytes = None if used is None else max(used, seen.vram_bytes or 0)


def _visit_peer(
    model: Model, search: Search, candidate: Candidate, seen: Seen, tokens: int, with_prefill: bool, program: str
) -> None:
    """llama-bench reserves no more context than its test needs, so it may hold less VRAM than a server would."""
    work, flags = search.work, bench_arguments(candidate.placement, candidate.batch, candidate.threads)
    tests = [(0, tokens, _decode_depth(search, tokens)), *[(work.prompt, 0, work.prefill_depth)] * with_prefill]
    if with_prefill and tests[0][2] == tests[1][2]:  # one process reaches a depth once
        tests = [(work.prompt, tokens, work.prefill_depth)]
    for prompt, steps, depth in tests:
        arguments = ["-m", model.path, *flags, "-p", prompt, "-n", steps, "-d", depth]
        for run in run_llama_bench(program, arguments, _REPEATS, bool(candidate.vram_bytes)):
            getattr(seen, run.phase).extend(run.rates)
            seen.vram_bytes = max(run.vram_bytes or 0, seen.vram_bytes or 0) or None
