"""Finds the plan for a budget: enters each form of placement, with each setting, in a race."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..common.device_names import CPU
from ..common.engines import LLAMA_CPP
from ..llamacpp.expert_cache import ExpertBlocks
from ..program import Program
from .budgets import Memory
from .candidates import Candidate, Pricer, Problem
from .estimates import Estimates, Finder, Setting, Trial
from .expert_cache import CPU_SHARES, CacheFinder, ExpertCache
from .one_gpu import OneGpu
from .own_cache import OwnCache
from .plain_flags import PlainFlags, cpu_experts
from .race import ALIKE, Race
from .settings import Settings, gpu_orders, with_pinnable_ram
from .several_gpus import SeveralGpus
from .workload import BOTH, Aim

_WORTH_PINNING = 1.02
_SPLITS_SOLVED = 2  # of the settings and orders, the most promising; each takes an integer programme


class Search:
    """The plans for one Problem. It remembers its work, so further budgets are cheap."""

    def __init__(self, problem: Problem, program: Program | None = None) -> None:
        self.problem, self.pricer = problem, Pricer(problem, program)
        self.estimates = Estimates(self.pricer)
        self._settings, self._one_gpu = Settings(self.estimates), OneGpu(self.estimates)

    def changed(self, **changes: Any) -> "Search":
        """Return a search for the same model with other fields of the Problem. It shares this one's schedules."""
        return Search(replace(self.problem, **changes), self.pricer.program)

    def solved(self, budget: Memory, aim: Aim | None = None) -> list[Candidate]:
        """Return candidates that fit the budget: first the recommended one, and then the others from the fastest."""
        race = Race(self.estimates, budget, aim or self.problem.work.aim)
        if self.problem.machine.gpu:
            self._try_gpus(race)
        found = race.candidates
        may_cpu_win = not found or ALIKE * min(map(race.time_us, found)) >= self._time_on_cpu(race.aim)
        if may_cpu_win and self.cpu_alone().fits(budget):
            found.append(self.cpu_alone())
        ranked = race.ranked(found)
        return [self._with_load_mode(ranked[0], budget), *ranked[1:]] if ranked else []

    def cpu_alone(self) -> Candidate:
        return self.pricer.price(replace(self.problem.base, gpu_layers=0, gpu=CPU), self.problem.usual_batch)

    def whole_vram_bytes(self) -> int:
        """Return about the VRAM that the machine's GPUs need, in all, to hold everything."""
        whole = self.pricer.price(self.problem.base, self.problem.usual_batch).needed.total_vram
        beside_weights = whole - sum(stage.nbytes for stage in self.estimates.stages)
        return whole + (len(self.problem.machine.gpus) - 1) * beside_weights

    def _time_on_cpu(self, aim: Aim) -> float:
        """Return the time with no GPU, added up from the stages."""
        trial = Trial((self.problem.base.gpu,), Setting(self.problem.usual_batch, None), aim)
        return sum(price.cpu_ns for price in self.estimates.prices(trial, trial.gpus[0])) / 1e3

    def _try_gpus(self, race: Race) -> None:
        """The quick forms go first, so that the solvers have a time to beat."""
        orders = gpu_orders(self.problem, race.budget)
        has_split = len(orders[0]) > 1 and not self.problem.app
        lineups = [order[:1] for order in orders] + (orders if has_split else [])
        trials = [
            Trial(gpus, setting, race.aim)
            for gpus in lineups
            for setting in self._settings.worth_trying(gpus[0], race.budget)
        ]
        promise = race.enter_quick(self._quick_finders, trials)
        if self.problem.app:
            return
        trials.sort(key=lambda trial: promise.get(trial, math.inf))
        splits = [trial for trial in trials if len(trial.gpus) > 1 and not trial.setting.kv_on_cpu]
        for number, trial in enumerate(splits):
            if number < _SPLITS_SOLVED or not race.candidates:
                race.enter_solver(self._several_gpus.best, trial)
        for trial in trials:
            if len(trial.gpus) == 1:
                race.enter_solver(self._one_gpu.best, trial)

    @cached_property
    def _several_gpus(self) -> SeveralGpus:
        return SeveralGpus(self.estimates)

    @cached_property
    def _has_experts(self) -> bool:
        return bool(ExpertBlocks(self.pricer.program))

    @cached_property
    def _quick_finders(self) -> list[Finder]:
        problem, plain = self.problem, PlainFlags(self.estimates)
        finders: list[Finder] = [plain.by_layers]
        if self._has_experts and (problem.app is None or problem.app.has_cpu_experts):
            finders.append(plain.by_experts)
        if not self._has_experts or not problem.build.has_expert_cache or problem.app:
            return finders
        return finders + [finder for cache in self._caches() for finder in (cache.all_cached, cache.best)]

    def _caches(self) -> list[CacheFinder]:
        problem = self.problem
        if problem.engine != LLAMA_CPP:
            return [OwnCache(self.estimates)]
        has_share = problem.build.has_cpu_share and not problem.server.loras  # with adapters, it uploads every miss
        return [ExpertCache(self.estimates, share) for share in (None, *(CPU_SHARES if has_share else ()))]

    def _with_load_mode(self, candidate: Candidate, budget: Memory) -> Candidate:
        """Return the candidate with pinned weights only if llama.cpp gains by them, and RAM allows."""
        problem, batch = self.problem, candidate.batch
        if not candidate.vram_bytes or not (problem.engine == BOTH or candidate.placement.is_pinned):
            return candidate
        llama_cpp = self.pricer.for_engine(LLAMA_CPP, candidate.threads) if problem.engine == BOTH else self.pricer
        if not candidate.fits(with_pinnable_ram(llama_cpp.costs, budget)):
            return candidate
        mapped, pinned = (replace(candidate.placement, load_mode=mode) for mode in ("mmap", "none"))
        with_mapped, with_pinned = (llama_cpp.price(placement, batch) for placement in (mapped, pinned))
        gains = any(
            with_mapped.time_us(problem.work, aim) > _WORTH_PINNING * with_pinned.time_us(problem.work, aim)
            for aim in (Aim.REPLY, Aim.FIRST_TOKEN)
        )
        return self.pricer.price(pinned if gains else mapped, batch)

    def baselines(self, budget: Memory, like: Candidate) -> dict[str, Candidate]:
        """Return the most that plain -ngl, and --n-cpu-moe, put on the GPUs, with the settings of `like`."""
        if not self.problem.machine.gpu:
            return {}
        gpus = like.placement.layer_gpus if self.problem.app and like.vram_bytes else tuple(self.problem.machine.gpus)
        is_pinned = self.problem.engine == LLAMA_CPP and like.placement.is_pinned  # ours pins whatever it can
        setting = Setting(like.batch, like.placement.offload_batch, is_pinned)
        trial, blocks = Trial(gpus, setting, self.problem.work.aim), self.estimates.blocks
        plain, found = PlainFlags(self.estimates, fills=False), {}
        race = Race(self.estimates, budget, trial.aim)
        if candidate := race.fullest(plain.by_layers, trial):
            found[f"-ngl {candidate.placement.gpu_layers}"] = candidate
        if self._has_experts and (candidate := race.fullest(plain.by_experts, trial)):
            placement = candidate.placement
            flags = f"--n-cpu-moe {next(n for n in range(blocks + 1) if cpu_experts(n, blocks) == placement.rules)}"
            found[flags if placement.gpu_layers == blocks + 1 else f"{flags} -ngl {placement.gpu_layers}"] = candidate
        return found
