"""The best placement with an expert cache: --n-cpu-moe, and all the VRAM that this leaves as the cache."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace

from ..common.engines import LLAMA_CPP
from ..common.units import MIB
from ..hardware.costs import runs_in
from ..llamacpp.costs import LlamaCppCosts
from ..llamacpp.expert_biases import has_expert_biases, without_biases
from ..llamacpp.expert_cache import ExpertBlocks, Pool, gpu_shares, is_cacheable
from ..opset import Op
from ..placement import Placement
from .budgets import Memory
from .estimates import Estimates, Proposal, Trial
from .plain_flags import cpu_experts
from .stages import streaming_us

CPU_SHARES = (0.5, 0.7)  # of the misses. Nearer to 1, the cache would stop following the text.
_MIXES = 8  # of cached blocks and whole ones
STEP_MIB = 50


class CacheFinder(ABC):
    def __init__(self, estimates: Estimates, uploads_every_miss: bool) -> None:
        """If llama.cpp is to run the plan and `uploads_every_miss`, the experts' biases are better off on the GPU."""
        self._estimates = estimates
        is_exported = LLAMA_CPP in estimates.problem.engines
        self._leaves_biases = is_exported and uploads_every_miss and has_expert_biases(estimates.pricer.program)

    def _with_cpu_experts(self, trial: Trial, count: int) -> Placement:
        """Return the placement whose first `count` blocks have their experts on the CPU."""
        rules = cpu_experts(count, self._estimates.blocks)
        return replace(self._estimates.base(trial), rules=without_biases(rules) if self._leaves_biases else rules)

    def best(self, trial: Trial, budget: Memory, to_beat: float) -> Proposal | None:
        """With several GPUs all blocks are cached, since a card's part of the cache goes by its count of layers."""
        blocks = self._estimates.blocks
        counts = {blocks} if len(trial.gpus) > 1 else {blocks - blocks * mix // _MIXES for mix in range(_MIXES)}
        best = None
        for count in sorted(counts, reverse=True):  # each further whole block gains less, and costs the cache more
            proposal = self._with_cached_blocks(trial, budget, count)
            if proposal is None or (best and proposal.time_ns >= best.time_ns):
                break
            best = proposal
        return best

    def all_cached(self, trial: Trial, budget: Memory, to_beat: float) -> Proposal | None:
        """Return the simpler placement that keeps no block whole."""
        return self._with_cached_blocks(trial, budget, self._estimates.blocks)

    @abstractmethod
    def _with_cached_blocks(self, trial: Trial, budget: Memory, count: int) -> Proposal | None:
        """Return the placement with a cache for the first `count` blocks, if one fits."""


class ExpertCache(CacheFinder):
    """llama.cpp's."""

    def __init__(self, estimates: Estimates, cpu_share: float | None) -> None:
        super().__init__(estimates, uploads_every_miss=not cpu_share)
        self._cpu_share, self._blocks = cpu_share, ExpertBlocks(estimates.pricer.program)

    def _with_cached_blocks(self, trial: Trial, budget: Memory, count: int) -> Proposal | None:
        estimates = self._estimates
        placement = self._with_cpu_experts(trial, count)
        if placement.gpus:
            placement = replace(placement, tensor_split=self._split(trial, budget))
        devices = estimates.devices(placement)
        memory = estimates.memory(trial, placement, devices, is_cached=True)
        if not memory.fits(budget) or not (on_host := self._blocks.on_host(placement)):
            return None
        shares = gpu_shares(placement, list(on_host))
        room = min((budget.vram[gpu] - memory.vram[gpu]) / share for gpu, share in shares.items())
        mib = int(room / MIB) // STEP_MIB * STEP_MIB
        placement = replace(placement, moe_cache_mib=mib, moe_cache_cpu_share=self._cpu_share)
        if not (pools := self._blocks.pools(placement)):
            return None
        time_ns = estimates.time_ns(trial, devices) - sum(self._saving_ns(trial, placement, pool) for pool in pools)
        vram = {gpu: size + int(mib * MIB * shares.get(gpu, 0)) for gpu, size in memory.vram.items()}
        return Proposal(placement, time_ns, Memory(vram, memory.ram))

    def _split(self, trial: Trial, budget: Memory) -> tuple[int, ...]:
        """Return each GPU's count of layers, in proportion to its room."""
        layers, counts = self._estimates.blocks + 1, []
        rooms = [max(budget.vram[gpu] - int(self._estimates.needs(trial, gpu).max()), 1) for gpu in trial.gpus]
        for index, room in enumerate(rooms):
            counts.append(round(layers * room / sum(rooms[index:])))
            layers -= counts[-1]
        return tuple(counts)

    def _saving_ns(self, trial: Trial, placement: Placement, pool: Pool) -> float:
        """Return by how much a pool's blocks are faster than they are without it."""
        stages = [stage for stage in self._estimates.stages if stage.layer in pool.layers]
        counts, ops = Counter(stage.kind for stage in stages), {stage.kind: stage.ops for stage in stages}
        return 1e3 * sum(
            count * self._saving_us(op, trial, placement, pool)
            for kind, count in counts.items()
            for op in filter(is_cacheable, ops[kind])
        )

    def _saving_us(self, op: Op, trial: Trial, placement: Placement, pool: Pool) -> float:
        costs, setting = self._estimates.pricer.costs.on(pool.gpu), trial.setting
        assert isinstance(costs, LlamaCppCosts)
        saving = 0.0
        for chunk in self._estimates.problem.work.chunks(trial.aim, setting.batch):
            is_streamed = setting.offload_batch is not None and op.inputs[0].rows(chunk.tokens) >= setting.offload_batch
            if not runs_in(op, chunk) or (is_streamed and pool.gpu != trial.gpus[0]):
                continue
            if is_streamed:
                saving += costs.op_us(op, "gpu", chunk) + streaming_us(costs, op, chunk, setting.is_pinned)
            else:
                saving += costs.op_us(op, "cpu", chunk)
            saving -= costs.us(costs.cached_demands(op, chunk, pool.share, placement, is_streamed), chunk)
        return saving
