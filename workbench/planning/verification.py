"""Runs a plan's candidates, in turns, on the engine that the plan is for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..backends import get_backend
from ..benchmark.cases import Case
from ..benchmark.passes import timed_pass, warm_up
from ..benchmark.trial import failure_columns
from ..calibration.local import local_card
from ..common.engines import LLAMA_CPP
from ..common.progress import progress_bar
from ..common.topology import cpu_name
from ..decoder.budgets import Budgets
from ..errors import DeviceUnavailableError, WorkbenchError, whole_number
from ..llamacpp.runner import Executable, Work, find_llama_bench, run_placement
from ..model import Model
from ..profile import timers
from ..sources import Source, load
from .candidates import Candidate, Pricer

_REPEATS = 2  # in each round


@dataclass
class Measured:
    """What has been seen of one candidate so far."""

    candidate: Candidate
    rates: dict[str, list[float]] = field(default_factory=lambda: {"decode": [], "prefill": []})  # tokens/s
    vram_bytes: int | None = None
    failure: dict[str, str] = field(default_factory=dict)

    def row(self) -> dict[str, Any]:
        if self.failure:
            figures = dict.fromkeys(["tokens_per_s", "noise_pct", "prefill_tokens_per_s"], np.nan)
            return {**figures, "vram_peak_bytes": None, **self.failure}
        decode, prefill = pd.Series(self.rates["decode"], dtype=float), self.rates["prefill"]
        return {
            "tokens_per_s": decode.median(),
            "noise_pct": 100 * decode.std() / decode.mean(),
            "prefill_tokens_per_s": np.median(prefill) if prefill else np.nan,
            "vram_peak_bytes": self.vram_bytes,
            "status": "ok",
            "reason": "",
        }


def _what_runs(candidate: Candidate) -> tuple[object, ...]:
    """The same placement can come under two names, or in two spellings."""
    placement = candidate.placement
    settings = placement.offload_batch, placement.load_mode, placement.moe_cache_mib, placement.moe_cache_cpu_share
    return candidate.batch, candidate.threads, settings, frozenset(candidate.buffers)


class Verification:
    """Times `tokens` of decode, and the prompt, within a budget of `vram`."""

    def __init__(self, pricer: Pricer, vram: Budgets, llama_bench: Executable | None, tokens: int) -> None:
        self._pricer, problem = pricer, pricer.problem
        if problem.machine.extrapolated:
            raise WorkbenchError("a plan for extrapolated hardware cannot be verified")
        self._llama_bench = None
        if problem.engine == LLAMA_CPP:
            if llama_bench is None:
                raise WorkbenchError("to verify a plan for llama.cpp, give the path of its llama-bench")
            self._llama_bench = find_llama_bench(llama_bench)
        self._machine, self._work, self._vram = problem.machine, problem.work, vram
        self._tokens = min(whole_number("tokens", tokens), self._work.context)
        self._decode_depth = min(self._work.decode_depth, self._work.context - self._tokens)

    def run(
        self, source: Source, candidates: Sequence[Candidate], rounds: int, prefill: bool, progress: bool
    ) -> pd.DataFrame:
        """Return a row for each candidate. Prefill, which can be slow, is timed in the first round alone."""
        rounds, card = whole_number("rounds", rounds), local_card()
        if card is None and any(candidate.vram_bytes for candidate in candidates):
            raise DeviceUnavailableError(
                f"this plan is for {self._machine.title}, and there is no GPU here to verify it on"
            )
        model = load(source)
        keys = [_what_runs(candidate) for candidate in candidates]
        distinct = {key: Measured(candidate) for key, candidate in zip(keys, candidates, strict=True)}
        with progress_bar(rounds * len(distinct), progress) as advance:
            for number in range(rounds):
                for index, measured in enumerate(distinct.values(), 1):
                    title = f"Verifying candidate {index} of {len(distinct)} (round {number + 1})"
                    advance(title, 0)
                    if not measured.failure:
                        self._visit(model, measured, with_prefill=prefill and number == 0)
                    advance(title, 1)
        table = pd.DataFrame([distinct[key].row() for key in keys]).astype({"vram_peak_bytes": "Int64"})
        return table.assign(measured_on=f"{card.name} + {cpu_name()}" if card else cpu_name())

    def _visit(self, model: Model, measured: Measured, with_prefill: bool) -> None:
        try:
            if self._llama_bench:
                self._run_llama_cpp(self._llama_bench, model, measured, with_prefill)
            else:
                self._run_decoder(model, measured, with_prefill)
        except (WorkbenchError, MemoryError, RuntimeError) as error:
            measured.failure = failure_columns(error)

    def _case(self, model: Model, candidate: Candidate, phase: str) -> Case:
        """Caches are filled with noise up to the depth, which is right for timing."""
        return Case(
            model=model,
            placement=candidate.placement,
            phase=phase,
            tokens=self._tokens if phase == "decode" else self._work.prompt,
            depth=self._decode_depth if phase == "decode" else self._work.prefill_depth,
            depth_fill="random",
            context=self._work.context,
            batch=candidate.batch,
            threads=candidate.threads,
            mode="replay",
            vram=self._vram or None,
        )

    def _run_decoder(self, model: Model, measured: Measured, with_prefill: bool) -> None:
        repeats = {"decode": _REPEATS, "prefill": 1} if with_prefill else {"decode": _REPEATS}
        with timers.recording_into(None), self._case(model, measured.candidate, "decode").open() as decoder:
            for phase, count in repeats.items():
                case = self._case(model, measured.candidate, phase)
                ids = case.ids()[1]
                decoder.fill_random(case.depth)
                warm_up(decoder, case, ids)
                if phase == "decode" and model.config.experts:
                    timed_pass(decoder, case, ids)  # pages in the experts that these tokens choose
                for _ in range(count):
                    steps_us, _ = timed_pass(decoder, case, ids)
                    measured.rates[phase].append(case.tokens * 1e6 / steps_us.sum())
            used = get_backend(decoder.schedule.gpu).used_bytes() if decoder.schedule.gpu else 0
            measured.vram_bytes = None if used is None else max(used, measured.vram_bytes or 0)

    def _run_llama_cpp(self, executable: str, model: Model, measured: Measured, with_prefill: bool) -> None:
        """llama-bench reserves no more context than its test needs, so it may hold less VRAM than a server would."""
        work, candidate = self._work, measured.candidate
        decode = Work(model.path, 0, self._tokens, self._decode_depth, work.context)
        if not with_prefill:
            runs = [decode]
        elif work.prefill_depth == self._decode_depth:  # one process reaches a depth once
            runs = [replace(decode, prompt=work.prompt)]
        else:
            runs = [decode, replace(decode, prompt=work.prompt, reply=0, depth=work.prefill_depth)]
        placement, needs_gpu = self._pricer.for_batched_bench(candidate), bool(candidate.vram_bytes)
        for run in runs:
            for test in run_placement(
                executable, placement, candidate.batch, candidate.threads, run, _REPEATS, needs_gpu
            ):
                measured.rates[test.phase] += test.rates
                measured.vram_bytes = max(test.vram_bytes or 0, measured.vram_bytes or 0) or None
