"""The batch sizes, offload thresholds and load modes that a search tries, and the orders of the GPUs."""

from dataclasses import replace

from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.units import GIB
from ..hardware.costs import Chunk, CostModel
from ..hardware.crossover import offload_threshold
from ..opset import Experts, Linear
from ..placement.placement import OFFLOAD_BATCH
from .budgets import Memory
from .candidates import USUAL_BATCH, Problem
from .estimates import Estimates, Setting
from .stages import streaming_us

_BATCHES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_THRESHOLD_BATCHES = (8, 16, *_BATCHES)


def with_pinnable_ram(costs: CostModel, budget: Memory) -> Memory:
    return replace(budget, ram=min(budget.ram, costs.pinnable_bytes))


class Settings:
    def __init__(self, estimates: Estimates) -> None:
        self._estimates, self._problem = estimates, estimates.problem
        self._thresholds: dict[tuple[str, bool], int | None] = {}

    def worth_trying(self, gpu: str, budget: Memory) -> list[Setting]:
        """Return the settings for prompts that are offloaded to `gpu`, the larger batches first."""
        problem = self._problem
        sizes = {
            min(size, problem.work.context) for size in _BATCHES if size < 2 * max(problem.work.prompt, USUAL_BATCH)
        }
        batches = [problem.usual_batch] if problem.batch else sorted(sizes, reverse=True)
        settings = [
            Setting(batch, self._offload_batch(gpu, batch, is_pinned), is_pinned)
            for is_pinned in self._pinnings(budget)
            for batch in batches
        ]
        if problem.app is None:
            settings += [s._replace(offload_batch=None) for s in settings if s.batch <= problem.usual_batch]
        if problem.engine == WORKBENCH:  # with -nkvo, llama.cpp copies each cache to the GPU for every token
            settings += [setting._replace(kv_on_cpu=True) for setting in settings]
        return list(dict.fromkeys(settings))

    def _pinnings(self, budget: Memory) -> list[bool]:
        """Pinned weights are never slower, so mapped ones are tried only where RAM may be too short for them."""
        problem = self._problem
        if problem.app and not problem.app.has_pinning:
            return [False]
        pinnable = with_pinnable_ram(self._estimates.pricer.costs, budget).ram
        if problem.model.nbytes - budget.total_vram > pinnable:
            return [False]
        most_on_cpu = problem.model.nbytes + sum(
            stage.nbytes for stage in self._estimates.stages if stage.ops[0].cache_or_state
        )
        return [True] if most_on_cpu + GIB <= pinnable else [True, False]

    def _offload_batch(self, gpu: str, batch: int, is_pinned: bool) -> int | None:
        """Return the threshold, or None if this batch gains nothing by offload."""
        problem = self._problem
        if problem.app:
            return OFFLOAD_BATCH
        if (gpu, is_pinned) not in self._thresholds:
            self._thresholds[gpu, is_pinned] = self._threshold(gpu, is_pinned)
        threshold = self._thresholds[gpu, is_pinned]
        if threshold is None or threshold > batch:
            return None
        if problem.engine == LLAMA_CPP and problem.build.has_offload_variable:
            matters = any(OFFLOAD_BATCH <= chunk.tokens < threshold for chunk in problem.work.prefill(batch))
            return threshold if matters else OFFLOAD_BATCH
        if threshold > problem.work.prompt:
            return None
        return threshold if problem.engine == WORKBENCH else OFFLOAD_BATCH

    def _threshold(self, gpu: str, is_pinned: bool) -> int | None:
        """Return the batch from which streaming pays, for the matrices that are likeliest to be on the CPU."""
        in_blocks = [op for stage in self._estimates.stages for op in stage.ops if op.layer is not None]
        linears = [op for op in in_blocks if isinstance(op, Linear) and not op.outputs[0].last_only]
        ops = [op for op in linears if isinstance(op, Experts)] or linears
        ops = ops[:: len(ops) // 16 | 1]  # a sample; an odd step takes every kind of matrix
        costs = self._estimates.pricer.costs.on(gpu)
        chunks = [Chunk(tokens, 0) for tokens in _THRESHOLD_BATCHES]
        on_cpu = [sum(costs.op_us(op, "cpu", chunk) for op in ops) for chunk in chunks]
        streamed = [
            sum(costs.op_us(op, "gpu", c) + streaming_us(costs, op, c, is_pinned) for op in ops) for c in chunks
        ]
        return offload_threshold(_THRESHOLD_BATCHES, on_cpu, streamed) if ops else None


def gpu_orders(problem: Problem, budget: Memory) -> list[tuple[str, ...]]:
    """Return an order for each kind of card as the first, which takes the offloaded prompts; the best link first.

    The others follow from the slowest to the fastest, which thus gets the head.
    """
    machine = problem.machine
    facts = {
        gpu: (machine.with_only(gpu).link_gb_per_s or 0, card.read_gb_per_s, budget.vram[gpu])
        for gpu, card in machine.gpus.items()
    }
    by_speed = sorted(facts, key=lambda gpu: facts[gpu][1])
    firsts = [next(gpu for gpu in facts if facts[gpu] == kind) for kind in sorted(set(facts.values()), reverse=True)]
    return [(first, *(gpu for gpu in by_speed if gpu != first)) for first in firsts]
