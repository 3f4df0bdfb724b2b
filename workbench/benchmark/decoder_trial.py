"""Measures a case on the workbench's own Decoder."""

import shlex
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..backends import get_backend
from ..backends.base import Backend
from ..common.device_names import CPU
from ..decoder import Decoder, Sampler, Snapshot
from ..decoder.budgets import budget_of
from ..errors import WorkbenchError
from ..opset import Embed
from ..opset.reference import softmax
from ..profile import timers
from ..routing import ExpertTrace
from ..schedule import Schedule
from .bandwidth import cpu_bandwidth, gpu_bandwidth
from .cases import Case
from .conditions import worst_gpu_state
from .disk import DiskUse, bottleneck, working_set_bytes
from .passes import ProfiledPass, refill_cache, timed_pass, warm_up, warming_routing
from .trial import ROUNDS, Effort, Trial

SAMPLE_PROMPT, SAMPLE_TOKENS = "The planets of the solar system, in order, are", 24
SAMPLED_STEPS = 32
_CHEAP_PASS_US = 1e6  # a shorter pass is profiled in each of the first rounds, and the median kept


@dataclass
class Shared:
    """What the trials of one piece of work have in common."""

    snapshot: Snapshot | None = None
    warming: ExpertTrace | None = None  # for an expert cache
    first_logits: np.ndarray | None = None
    bandwidth: dict[str, float | None] = field(default_factory=dict)  # by GPU


class DecoderTrial(Trial):
    def __init__(self, case: Case, effort: Effort, shared: Shared) -> None:
        super().__init__(case, effort)
        self._shared = shared
        self._profiled: list[ProfiledPass] = []
        self._disk = DiskUse()
        self._gpu_states: list[dict[str, Any]] = []
        self._gpus: dict[str, dict[str, Any]] = {}  # each one's columns in the table of GPUs

    def measure(self, repeats: int) -> list[np.ndarray]:
        case, is_first = self.case, self.rounds == 0
        before, ids = case.ids()
        with timers.recording_into(None), case.open() as decoder:
            gpus = [get_backend(gpu) for gpu in decoder.schedule.gpus]
            self._reach_depth(decoder, before)
            compiled_for_depth = _compile_seconds(decoder)
            warm_up_seconds = warm_up(decoder, case, ids)
            compiled_in_warm_up = _compile_seconds(decoder)
            warming = None
            if decoder.expert_cache:
                warming = self._shared.warming = self._shared.warming or warming_routing(decoder, case)
            timings = []
            for _ in range(repeats):
                refill_cache(decoder, warming)
                if case.cold:
                    case.model.evict()
                with self.cpu_load, self._disk:
                    steps, logits = timed_pass(decoder, case, ids)
                timings.append(steps)
                self._gpu_states += [gpu.state() for gpu in gpus]
            if is_first:
                self.run |= {
                    "host_working_set_bytes": working_set_bytes(),
                    "flags": shlex.join(decoder.placement.flags),
                }
                self._check_logits(logits.astype(np.float64))
            if is_first or (self.rounds < ROUNDS and timings[-1].sum() < _CHEAP_PASS_US):
                with timers.record():
                    warm_up(decoder, case, ids)
                refill_cache(decoder, warming)
                self._profiled.append(ProfiledPass.take(decoder, case, ids))
            if is_first:
                self._memory = decoder.memory()
                self._describe_gpus(gpus)
                self._time_sampling(decoder, ids)
                self.run |= decoder.startup
                self.run["compile_s"] += compiled_for_depth + compiled_in_warm_up
                self.run["warmup_s"] = max(warm_up_seconds - compiled_in_warm_up, 0)
                self.run["text"] = _sample_text(decoder) if case.phase == "decode" else ""
                _compile_seconds(decoder)  # what the text needed is no run's
        if is_first:
            self._measure_bandwidth(decoder.schedule)
            # Free memory varies, and later rounds must measure the same split.
            self.case = replace(case, placement=replace(case.placement, tensor_split=decoder.placement.tensor_split))
        return timings

    def _reach_depth(self, decoder: Decoder, ids: list[int]) -> None:
        if self.case.depth_fill == "random" or not ids:
            decoder.fill_random(len(ids))
        elif self._shared.snapshot:
            decoder.restore(self._shared.snapshot)
        else:
            decoder.prefill(ids)
            self._shared.snapshot = decoder.snapshot()

    def _check_logits(self, logits: np.ndarray) -> None:
        if not np.isfinite(logits).all():
            raise WorkbenchError("the logits are not finite; the model's weights may be damaged")
        if self._shared.first_logits is None:
            self._shared.first_logits = logits
        first = self._shared.first_logits
        p, q = (np.maximum(softmax(values), 1e-300) for values in (first, logits))
        self.run["logits_nmse"] = ((logits - first) ** 2).sum() / max((first**2).sum(), 1e-300)
        self.run["logits_kl"] = max((p * np.log(p / q)).sum(), 0)

    def _time_sampling(self, decoder: Decoder, ids: list[int]) -> None:
        """With llama.cpp's default sampler. The choice is dropped, so every placement sees the same tokens."""
        sampler = Sampler(temperature=0.8, top_k=40, top_p=0.95, seed=0)
        steps = [[token] for token in ids[:SAMPLED_STEPS]] if self.case.phase == "decode" else [ids]
        decoder.reset(self.case.depth)
        sampler(np.zeros(64, np.float32))
        marks = [time.perf_counter_ns()]
        for step in steps:
            logits = decoder.step(step[0], copy=False) if len(step) == 1 else decoder.prefill(step, copy=False)
            marks.append(time.perf_counter_ns())
            sampler(logits)
            marks.append(time.perf_counter_ns())
        total_us = (marks[-1] - marks[0]) / 1e3
        if self.case.phase == "decode":
            self.run["sampled_tokens_per_s"] = len(steps) * 1e6 / total_us
            self.run["sampling_us"] = np.median(np.diff(marks)[1::2]) / 1e3
        else:
            self.run["first_token_us"] = total_us

    def _describe_gpus(self, gpus: list[Backend]) -> None:
        used = [gpu.used_bytes() for gpu in gpus]
        self.run["vram_nvml_bytes"] = sum(filter(None, used)) if used and None not in used else None
        for gpu, nbytes in zip(gpus, used, strict=True):
            self._gpus[gpu.device] = {
                "device": gpu.device,
                "name": gpu.describe()["name"],
                "vram_nvml_bytes": nbytes,
                "vram_budget_bytes": budget_of(gpu.device, self.case.vram),
            }

    def _measure_bandwidth(self, schedule: Schedule) -> None:
        case, known = self.case, self._shared.bandwidth
        if weights := {t: None for op in schedule.ops(CPU) if not isinstance(op, Embed) for t in op.weights}:
            self.run["cpu_bandwidth_gb_per_s"] = cpu_bandwidth(weights, case.threads)
        for gpu, row in self._gpus.items():
            known[gpu] = row["bandwidth_gb_per_s"] = known.get(gpu) or gpu_bandwidth(gpu, row["vram_budget_bytes"])
            if len(self._gpus) == 1:
                self.run["gpu_bandwidth_gb_per_s"] = known[gpu]

    def finish(self) -> dict[str, pd.DataFrame]:
        if self.run["status"] == "ok":
            median = sorted(self._profiled, key=lambda taken: taken.wall_us)[(len(self._profiled) - 1) // 2]
            columns, self.tables = median.rows(self._memory)
            if self._gpus:
                self.tables["gpus"] = self.tables["gpus"].merge(pd.DataFrame(self._gpus.values()), on="device")
            self.run |= columns | worst_gpu_state(self._gpu_states)
            tokens = len(self._repeats) * self.case.tokens
            self.run["disk_bytes_per_token"] = self._disk.bytes / tokens
            self.run["major_faults_per_token"] = self._disk.faults / tokens
            bandwidth, disk_bytes = self.run.get("cpu_bandwidth_gb_per_s"), self._disk.bytes / len(self._repeats)
            self.run["bottleneck"] = bottleneck(self.tables["ops"], self.tables["transfers"], disk_bytes, bandwidth)
        return super().finish()


def _compile_seconds(decoder: Decoder) -> float:
    return sum(get_backend(device).take_compile_seconds() for device in decoder.schedule.devices)


def _sample_text(decoder: Decoder) -> str:
    """Greedy text, to show that the placement that was timed is one that works."""
    try:
        return decoder.generate(SAMPLE_PROMPT, SAMPLE_TOKENS)
    except WorkbenchError:  # no tokenizer that we can run, or a context too small
        return ""
