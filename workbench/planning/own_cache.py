"""Our engine's expert cache in a search: what a placement with one is estimated to hold, and to take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..common.units import GIB, MIB
from ..hardware.cached_experts import CachedExperts
from ..hardware.costs import Chunk, runs_in
from ..llamacpp.expert_cache import ExpertBlocks, is_cacheable
from ..opset import Combine, Op
from ..placement import Placement
from ..placement.rules import Rule
from ..schedule.expert_cache import ExpertPool, expert_pool
from .budgets import Memory
from .estimates import Estimates, Proposal, Trial
from .expert_cache import STEP_MIB, CacheFinder
from .stages import Stage
from .workload import BOTH


class OwnCache(CacheFinder):
    """It leaves the CPU's share of the misses to the Decoder, which measures it."""

    def __init__(self, estimates: Estimates) -> None:
        super().__init__(estimates, uploads_every_miss=True)
        self._pools: dict[tuple[Rule, ...], ExpertPool | None] = {}
        self._in_llama_cpp = ExpertBlocks(estimates.pricer.program) if estimates.problem.engine == BOTH else None
        self._stages: dict[int | None, list[Stage]] = {}
        for stage in estimates.stages:
            self._stages.setdefault(stage.layer, []).append(stage)

    def _with_cached_blocks(self, trial: Trial, budget: Memory, count: int) -> Proposal | None:
        """Add what the cache costs to the figures of a placement that has the cached experts on the GPU."""
        estimates, (gpu, *further), setting = self._estimates, trial.gpus, trial.setting
        placement = self._with_cpu_experts(trial, count)
        if further or (pool := self._pool(placement)) is None:
            return None
        layers = [block.routing.layer for block in pool.blocks]
        is_cached = [stage.layer in layers and any(map(is_cacheable, stage.ops)) for stage in estimates.stages]
        devices = [gpu if cached else d for cached, d in zip(is_cached, estimates.devices(placement), strict=True)]
        with_all, in_ram = (
            estimates.memory(trial, placement, devices, is_cached=True),
            sum(matrix.nbytes for matrix in pool.matrices),
        )
        beside = with_all.vram[gpu] - in_ram
        mib = (budget.vram[gpu] - beside - pool.table_bytes) // MIB // STEP_MIB * STEP_MIB
        offloads = setting.offload_batch is not None and setting.batch >= setting.offload_batch
        pool = replace(pool, gpu=gpu, budget=mib * MIB, is_offloading=offloads)
        memory = Memory({gpu: beside + pool.nbytes}, with_all.ram + in_ram)
        if pool.slots < pool.used or not memory.fits(budget):
            return None
        placement = replace(placement, moe_cache_mib=mib)
        if self._in_llama_cpp and not self._in_llama_cpp.pools(placement):
            return None
        cache = CachedExperts(estimates.pricer.costs.on(gpu), pool, None, setting.is_pinned, overlaps=setting.is_pinned)
        return Proposal(placement, estimates.time_ns(trial, devices) + 1e3 * self._extra_us(trial, cache), memory)

    def _pool(self, placement: Placement) -> ExpertPool | None:
        """Return the pool for these rules, of any size."""
        if placement.rules not in self._pools:
            ample = replace(placement, moe_cache_mib=(2 * self._estimates.problem.model.nbytes + GIB) // MIB)
            self._pools[placement.rules] = expert_pool(self._estimates.pricer.program, ample)
        return self._pools[placement.rules]

    def _extra_us(self, trial: Trial, cache: CachedExperts) -> float:
        """Return by how much the cached blocks are slower than they are with all their experts on the GPU."""
        blocks = [self._stages[block.routing.layer] for block in cache.pool.blocks]
        kinds = [tuple(stage.kind for stage in stages) for stages in blocks]
        ops = {kind: [op for stage in stages for op in stage.ops] for kind, stages in zip(kinds, blocks, strict=True)}
        threshold, extra_us = trial.setting.offload_batch, 0.0
        for chunk in self._estimates.problem.work.chunks(trial.aim, trial.setting.batch):
            is_offloaded = threshold is not None and chunk.tokens >= threshold
            for kind, count in Counter(kinds).items():
                extra_us += count * _block_extra_us(cache, ops[kind], chunk, is_offloaded)
            if is_offloaded:
                extra_us += cache.costs.us(cache.reloading(chunk), chunk)
        return extra_us


def _block_extra_us(cache: CachedExperts, ops: Sequence[Op], chunk: Chunk, is_offloaded: bool) -> float:
    costs, one_pass = cache.costs, chunk._replace(passes=1)
    mixture = [op for op in ops if is_cacheable(op) or (isinstance(op, Combine) and op.layer is not None)]
    if not runs_in(mixture[-1], chunk):
        return 0
    if is_offloaded and not mixture[-1].outputs[0].last_only:
        beside, crossings = ops, []
    else:
        beside = [op for op in ops if any("_shexp" in weight.name for weight in op.weights)]
        nbytes = mixture[-1].outputs[0].nbytes(chunk.tokens)
        is_flagged = cache.overlaps and chunk.tokens == 1
        crossings = 2 * (costs.flagged_copy_demands(nbytes) if is_flagged else costs.copy_demands(nbytes))
    beside_us = sum(costs.op_us(op, "gpu", one_pass) for op in beside)
    cached_us = costs.us(cache.demands(mixture, chunk, is_offloaded, beside_us) + crossings, chunk)
    return cached_us - sum(costs.op_us(op, "gpu", chunk) for op in mixture)
