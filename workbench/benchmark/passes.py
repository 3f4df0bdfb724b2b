"""Running a case's tokens through an open Decoder: to warm it up, to time it, and to profile it."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..common.device_names import CPU
from ..decoder import Decoder
from ..profile import Profile, timers
from ..profile.expert_cache import expert_cache_table
from ..profile.tables import one_step, op_table, transfer_table
from ..routing import ExpertTrace
from .cases import Case

WARM_UP_SECONDS = 0.1  # at least: enough for a GPU to raise its clocks


def timed_pass(decoder: Decoder, case: Case, ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each step's microseconds, a prompt being one step, and the decoder's buffer with the last logits."""
    decoder.reset(case.depth)
    clock, step = time.perf_counter_ns, decoder.step
    with decoder.replay_experts(case.replayed.timed) if case.replayed else nullcontext():
        if case.phase == "prefill":
            marks = [clock()]
            logits = decoder.prefill(ids, copy=False)
            marks.append(clock())
        else:
            with timers.span("decode", "phase"):
                marks = [clock()]
                for token in ids:
                    logits = step(token, False)
                    marks.append(clock())
    return np.diff(marks) / 1e3, logits


def warming_routing(decoder: Decoder, case: Case) -> ExpertTrace | None:
    """Return the routing of tokens that are not timed, if the decoder has an expert cache to fill with it."""
    if decoder.expert_cache is None:
        return None
    if case.replayed:
        return case.replayed.warming
    ids, room = case.warming_ids(), decoder.context - case.depth
    with decoder.record_experts() as trace:
        for first in range(0, len(ids), room):
            decoder.reset(case.depth)
            decoder.prefill(ids[first : first + room])
    return trace


def refill_cache(decoder: Decoder, warming: ExpertTrace | None) -> None:
    """Each repeat runs the same tokens, which an expert cache must not have learnt from the repeat before."""
    if warming is not None:
        decoder.start_expert_cache(warm=warming)


def warm_up(decoder: Decoder, case: Case, ids: list[int]) -> float:
    """Meet every shape that the case will, and return the seconds that the first pass took."""
    count = 2 if case.phase == "decode" else decoder.batch + (len(ids) - 1) % decoder.batch + 1
    started = time.perf_counter()
    timed_pass(decoder, case, ids[:count])
    first = time.perf_counter() - started
    while time.perf_counter() - started < WARM_UP_SECONDS + (first if case.phase == "decode" else 0):
        timed_pass(decoder, case, ids[:count])
    return first


@dataclass(frozen=True)
class ProfiledPass:
    profile: Profile
    phase: str
    wall_us: float
    experts: pd.DataFrame

    @classmethod
    def take(cls, decoder: Decoder, case: Case, ids: list[int]) -> "ProfiledPass":
        """The decoder must have been warmed up inside a `profile.record()` block."""
        counted = decoder.model.config.experts and timers.state.capture is None  # a trace gets no extra copies
        if counted:
            decoder.expert_use(clear=True)
        if case.cold:
            decoder.model.evict()
        with timers.record() as profile:
            steps, _ = timed_pass(decoder, case, ids)
        return cls(profile, case.phase, float(steps.sum()), decoder.expert_use() if counted else pd.DataFrame())

    def rows(self, memory: pd.DataFrame) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
        """Columns of the runs table, and the run's rows in the others."""
        records = self.profile.records()
        transfers = transfer_table(records)
        gpus = memory[memory["device"] != CPU].groupby("device", as_index=False).agg(vram_peak_bytes=("bytes", "sum"))
        run = {"profiled_us": self.wall_us, "vram_peak_bytes": gpus["vram_peak_bytes"].sum()}
        for direction in ("h2d", "d2h"):
            moved = transfers[transfers["direction"] == direction]
            run |= {f"{direction}_count": moved["count"].sum(), f"{direction}_bytes": moved["bytes"].sum()}
        ops = op_table(records, self.profile.tick_ns)
        tables = {"ops": ops, "transfers": transfers, "memory": memory, "experts": self.experts, "gpus": gpus}
        cache = expert_cache_table(records, self.profile.admissions)
        if len(cache) and self.phase == "decode":
            run["expert_hit_pct"] = (
                100 * cache["hits"].sum() / cache[["hits", "cpu_misses", "link_misses"]].to_numpy().sum()
            )
        return run, tables | {"records": one_step(records), "expert_cache": cache}
