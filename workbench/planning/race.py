"""Chooses among the placements that are proposed for one budget: the simplest of those that are about the fastest.

Building a real schedule is slow, so that is done only for a proposal that may win.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..common.device_names import CPU
from ..common.units import MIB
from ..llamacpp.expert_biases import with_biases
from ..placement import Placement
from ..placement.placement import OFFLOAD_BATCH
from .budgets import Memory
from .candidates import Candidate
from .estimates import Estimates, Finder, Proposal, Trial
from .plain_flags import cpu_experts, is_plain
from .settings import with_pinnable_ram
from .workload import Aim

ALIKE = 1.03  # a simpler plan may take this much longer than the fastest
# The factor on another's estimate that a proposal has to beat, if it is simpler, as simple, or odder.
_IF_SIMPLER, _IF_AS_SIMPLE, _IF_ODDER = 1.035, 0.995, 0.98
_EVEN_SHARE = 0.5
_ESTIMATE_ERROR = 64 * MIB  # at most, of VRAM that is added up from stages


class Oddity(NamedTuple):
    """How hard a plan is to read, and how much it suits only this one request. Less is better."""

    has_regex: bool
    others: int


@dataclass(frozen=True, eq=False)
class _Entry:
    finder: Finder
    trial: Trial
    budget: Memory  # what the finder was given
    proposal: Proposal
    candidate: Candidate | None = None  # once its real schedule is known to fit


class Race:
    def __init__(self, estimates: Estimates, budget: Memory, aim: Aim) -> None:
        self._estimates, self._problem, self.budget, self.aim = estimates, estimates.problem, budget, aim
        self._entries: list[_Entry] = []

    @property
    def candidates(self) -> list[Candidate]:
        return [entry.candidate for entry in self._entries if entry.candidate]

    def time_us(self, candidate: Candidate) -> float:
        return candidate.time_us(self._problem.work, self.aim)

    def ranked(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the winner first, and then the others from the fastest."""
        by_time = sorted({(c.placement, c.batch): c for c in candidates}.values(), key=self.time_us)
        alike = [c for c in by_time if self.time_us(c) <= ALIKE * self.time_us(by_time[0])]
        winner = min(alike, key=lambda c: self._oddity(c.placement, c.batch), default=None)
        return sorted(by_time, key=lambda candidate: candidate is not winner)

    def enter_quick(self, finders: Sequence[Finder], trials: Iterable[Trial]) -> dict[Trial, float]:
        """Enter what each finder proposes for each trial, and return each trial's best estimate."""
        promise: dict[Trial, float] = {}
        for trial in trials:
            for finder in finders:
                if entry := self._proposed(finder, trial, self._limit(trial).with_more(_ESTIMATE_ERROR)):
                    self._entries.append(entry)
                    promise[trial] = min(promise.get(trial, math.inf), entry.proposal.time_ns)
        while entry := self._next_to_check():
            self._entries.remove(entry)
            if checked := self._checked(entry):
                self._entries.append(checked)
        return promise

    def _next_to_check(self) -> _Entry | None:
        """Return the entry that would win, or else the one that it is measured against, if that is still unchecked."""
        by_time = sorted(self._entries, key=lambda entry: entry.proposal.time_ns)
        alike = [entry for entry in by_time if entry.proposal.time_ns <= ALIKE * by_time[0].proposal.time_ns]
        leaders = [min(alike, key=self._oddity_of), by_time[0]] if by_time else []
        return next((entry for entry in leaders if entry.candidate is None), None)

    def enter_solver(self, finder: Finder, trial: Trial) -> None:
        """Enter a solver's placement if it could win; it gives up as soon as it knows that none can."""
        oddity = self._oddity(self._estimates.base(trial), trial.setting.batch)._replace(has_regex=True)
        to_beat = math.inf
        for other in filter(lambda entry: entry.candidate, self._entries):
            others = self._oddity_of(other)
            factor = _IF_SIMPLER if oddity < others else _IF_ODDER if oddity > others else _IF_AS_SIMPLE
            to_beat = min(to_beat, factor * other.proposal.time_ns)
        if entry := self._fitting(finder, trial, self._limit(trial), to_beat):
            self._entries.append(entry)

    def fullest(self, finder: Finder, trial: Trial) -> Candidate | None:
        """Return a quick finder's placement, without entering it."""
        entry = self._fitting(finder, trial, self._limit(trial).with_more(_ESTIMATE_ERROR), math.inf)
        return entry.candidate if entry else None

    def _fitting(self, finder: Finder, trial: Trial, budget: Memory, to_beat: float) -> _Entry | None:
        entry = self._proposed(finder, trial, budget, to_beat)
        while entry and entry.candidate is None:
            entry = self._checked(entry, to_beat)
        return entry

    def _proposed(self, finder: Finder, trial: Trial, budget: Memory, to_beat: float = math.inf) -> _Entry | None:
        proposal = finder(trial, budget, to_beat)
        if proposal is None or proposal.time_ns >= to_beat:
            return None
        placement = proposal.placement
        if placement.gpu_layers == self._estimates.blocks + 1 and all(rule.device != CPU for rule in placement.rules):
            placement = replace(placement, offload_batch=OFFLOAD_BATCH, load_mode="mmap")  # neither has anything to do
        return _Entry(finder, trial, budget, proposal._replace(placement=placement))

    def _checked(self, entry: _Entry, to_beat: float = math.inf) -> _Entry | None:
        """Return the entry with its candidate. If the real schedule exceeds a budget, tighten that and ask again."""
        limit = self._limit(entry.trial)
        candidate = self._estimates.pricer.price(entry.proposal.placement, entry.trial.setting.batch)
        if candidate.fits(limit):
            return replace(entry, candidate=candidate)
        budget = _tightened(entry.budget, entry.proposal.memory, candidate.needed, limit)
        return self._proposed(entry.finder, entry.trial, budget, to_beat)

    def _limit(self, trial: Trial) -> Memory:
        return with_pinnable_ram(self._estimates.pricer.costs, self.budget) if trial.setting.is_pinned else self.budget

    def _oddity_of(self, entry: _Entry) -> Oddity:
        return self._oddity(entry.proposal.placement, entry.trial.setting.batch)

    def _oddity(self, placement: Placement, batch: int) -> Oddity:
        blocks, has_cache = self._estimates.blocks, placement.moe_cache_mib > 0
        is_mixed = has_cache and with_biases(placement.rules) != cpu_experts(blocks, blocks)
        oddities = [
            placement.kv_on_cpu,
            placement.offload_batch is None,
            has_cache,
            2 * is_mixed,  # odder than a large CPU share: the smaller cache leaves more to the CPU and the link
            bool(placement.moe_cache_cpu_share),
            (placement.moe_cache_cpu_share or 0) > _EVEN_SHARE,  # the CPU's speed is the least certain part of a price
        ]
        halvings = max(self._problem.usual_batch // batch, 1).bit_length() - 1
        return Oddity(not is_plain(placement), sum(oddities) + halvings + len(placement.named_gpus))


def _tightened(budget: Memory, estimated: Memory, needed: Memory, limit: Memory) -> Memory:
    """Return `budget`, but wherever too much was `needed`, that much less than was `estimated`."""
    vram = dict(budget.vram)
    for gpu, size in needed.vram.items():
        if size > limit.vram[gpu]:
            vram[gpu] = min(vram[gpu], estimated.vram.get(gpu, 0)) - (size - limit.vram[gpu])
    ram = min(budget.ram, estimated.ram) - (needed.ram - limit.ram) if needed.ram > limit.ram else budget.ram
    return Memory(vram, ram)
