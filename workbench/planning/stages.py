"""Cuts a model into the stages that the solver places, and prices each on either device."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..hardware.costs import Chunk, CostModel, runs_in
from ..model import Tensor
from ..opset import CacheOrState, Embed, Linear, Op, Value
from ..program import Program
from ..schedule import Schedule
from ..schedule.borrowing import borrowable_caches
from .solver import Site, StagePrice

# The matrices that a rule may move. Norms, routers and attention follow -ngl, as llama.cpp would have them do anyway.
MOVABLE = re.compile(r"blk\.(\d+)\.ffn_((?:gate|up|gate_up|down)(?:_exps|_chexps|_shexp)?)\.weight")
_DEEP = 2**24  # a position beyond every window


@dataclass
class Stage:
    """Neighbouring ops that share a device."""

    site: Site
    layer: int | None
    ops: list[Op] = field(default_factory=list)
    nbytes: int = 0  # of VRAM, if it is on the GPU
    may_begin: bool = False  # whether the blocks of -ngl can begin here
    borrowed: CacheOrState | None = None  # its cache, if our engine's prefill takes that along with the block
    kind: int = 0  # stages of one kind take the same time


def cut_stages(all_on_gpu: Schedule) -> list[Stage]:
    """Return the stages of a fused schedule that has everything on the GPU."""
    ops = [op for segment in all_on_gpu.segments for op in segment.ops]
    end_of_blocks = max(index for index, op in enumerate(ops) if op.layer is not None)
    readers = Counter(weight for op in ops for weight in op.weights)
    stages: list[Stage] = []
    for index, op in enumerate(ops):
        last = stages[-1] if stages else None
        site = Site.FREE if index > end_of_blocks else _site(op, last)
        if site == Site.FREE and op.layer is not None and any(readers[weight] > 1 for weight in op.weights):
            site = Site.LAYER  # the passes of a model that loops cannot be moved one by one
        moves_alone = site == Site.FREE and op.layer is not None and op.weights
        if last is None or (last.site, last.layer) != (site, op.layer) or moves_alone:
            stages.append(Stage(site, op.layer))
        stages[-1].ops.append(op)
    _count_bytes(stages, all_on_gpu.capacity)
    unread = unread_bytes(all_on_gpu.program)
    for stage in stages:
        if stage.site == Site.LAYER:
            stage.nbytes += unread.pop(stage.layer, 0)
    _mark_beginnings(stages)
    kinds: dict[object, int] = {}
    borrowable = borrowable_caches(ops, all_on_gpu.capacity)
    for stage in stages:
        if (cache := stage.ops[0].cache_or_state) in borrowable:
            stage.borrowed = cache
        kind = stage.site, stage.borrowed is None, *map(_what_it_costs_by, stage.ops)
        stage.kind = kinds.setdefault(kind, len(kinds))
    return stages


def _what_it_costs_by(op: Op) -> tuple[object, ...]:
    """Return all that tells the time of one op from that of another."""
    work = [(type(part), part.bytes_moved(2, _DEEP), part.flops(2, _DEEP)) for part in op.unfused]
    tensors = [(tensor.name.split(".", 2)[-1], tensor.dtype, tensor.shape) for tensor in op.tensors]
    values = [(value.width, value.last_only) for value in op.inputs + op.outputs]
    return (*work, *tensors, *values)


def unread_bytes(program: Program) -> Counter[int | None]:
    """Return by layer the size of the tensors that follow -ngl, but that no op reads."""
    read = {tensor for op in program.ops for tensor in op.tensors}
    unread: Counter[int | None] = Counter()
    for tensor, layer, on_host in program.loaded:
        if tensor not in read and not on_host:
            unread[layer] += tensor.nbytes
    return unread


def _site(op: Op, before: Stage | None) -> Site:
    if isinstance(op, Embed):
        return Site.HOST
    if op.cache_or_state:
        return Site.CACHE
    if not op.weights and before and before.layer == op.layer:
        return before.site
    if op.layer is None:
        return Site.GPU
    return Site.FREE if any(MOVABLE.fullmatch(weight.name) for weight in op.weights) else Site.LAYER


def _count_bytes(stages: list[Stage], capacity: int) -> None:
    """A tensor or a cache that several stages share is charged to the first."""
    tensors: set[Tensor] = set()
    caches: set[str] = set()
    for stage in stages:
        if stage.site == Site.HOST:
            continue
        for op in stage.ops:
            stage.nbytes += sum(tensor.nbytes for tensor in set(op.tensors) - tensors)
            tensors.update(op.tensors)
            if (cache := op.cache_or_state) and cache.name not in caches:
                stage.nbytes += cache.allocated_bytes(capacity)
                caches.add(cache.name)


def _mark_beginnings(stages: list[Stage]) -> None:
    """-ngl can begin at a block's first stage, unless that would part a block from an earlier one's cache."""
    closed: set[int | None] = {None}
    for op in (op for stage in stages for op in stage.ops):
        if cache := op.cache_or_state:
            closed.update(range((cache.layer or 0) + 1, (op.layer or 0) + 1))
    for stage in stages:
        stage.may_begin = stage.layer not in closed
        closed.add(stage.layer)


def price_stages(
    stages: Sequence[Stage],
    costs: CostModel,
    chunks: Sequence[Chunk],
    offload_batch: int | None,
    is_pinned: bool,
    borrows: bool = False,
) -> list[StagePrice]:
    """Return the time that `chunks` spend in each stage on either device, and last in delivering the logits.

    With `borrows`, an offloaded prefill attends on the GPU wherever a stage's cache allows it.
    """
    prices = []
    ns_by_kind: dict[int, list[int]] = {}
    for stage in stages:
        if stage.kind not in ns_by_kind:
            by_chunk = [_stage_us(stage, costs, chunk, offload_batch, is_pinned, borrows) for chunk in chunks]
            ns_by_kind[stage.kind] = [round(1e3 * sum(times)) for times in zip(*by_chunk, strict=True)]
        cpu_ns, gpu_ns, crossing_ns = ns_by_kind[stage.kind]
        prices.append(StagePrice(stage.site, stage.nbytes, cpu_ns, gpu_ns, crossing_ns, stage.may_begin))
    logits_bytes = stages[-1].ops[-1].outputs[0].nbytes(1)
    delivery_us = sum(costs.us(costs.copy_demands(logits_bytes), chunk) for chunk in chunks if chunk.with_logits)
    prices.append(StagePrice(Site.HOST, nbytes=0, cpu_ns=0, gpu_ns=0, crossing_ns=round(1e3 * delivery_us)))
    return prices


def _stage_us(
    stage: Stage, costs: CostModel, chunk: Chunk, offload_batch: int | None, is_pinned: bool, borrows: bool
) -> tuple[float, float, float]:
    """Return the time with the stage's weights on the CPU, with them on the GPU, and of crossing into it."""
    first = stage.ops[0]
    on_cpu = sum(costs.op_us(op, "cpu", chunk) for op in stage.ops)
    on_gpu = sum(costs.op_us(op, "gpu", chunk) for op in stage.ops)
    arriving = first.inputs[:1] if isinstance(first, Linear) and first.has_residual else first.inputs
    crossing = _copies_us(costs, arriving, chunk) if runs_in(first, chunk) else 0
    is_offloaded = offload_batch is not None and chunk.tokens >= offload_batch
    if not is_offloaded or stage.site == Site.HOST:
        return on_cpu, on_gpu, crossing
    if borrows and stage.borrowed:
        return on_gpu + costs.us(costs.borrowing_demands(stage.borrowed, chunk), chunk), on_gpu, 0
    if stage.site == Site.CACHE:  # its neighbours are on the GPU in any case
        on_cpu = costs.us(costs.host_cache_demands(first, chunk), chunk)
        on_cpu += sum(costs.op_us(op, "cpu", chunk) for op in stage.ops[1:])
        return on_cpu + crossing + _copies_us(costs, stage.ops[-1].outputs, chunk), on_gpu, 0
    if first.outputs[0].last_only:  # one row is never offloaded
        return on_cpu, on_gpu, crossing
    streaming = sum(streaming_us(costs, op, chunk, is_pinned) for op in stage.ops if not op.outputs[0].last_only)
    return on_gpu + streaming, on_gpu, 0


def streaming_us(costs: CostModel, op: Op, chunk: Chunk, is_pinned: bool) -> float:
    """Return the time to send an op's weights to the GPU. Its own time stands for that of the op before."""
    nbytes, beside_us = sum(tensor.nbytes for tensor in op.tensors), costs.op_us(op, "gpu", chunk._replace(passes=1))
    return costs.us(costs.stream_demands(op, nbytes, chunk, is_pinned, beside_us), chunk)


def _copies_us(costs: CostModel, values: Iterable[Value], chunk: Chunk) -> float:
    return sum(costs.us(costs.copy_demands(value.nbytes(chunk.tokens)), chunk) for value in values)


def settle_caches(prices: Sequence[StagePrice], kv_on_cpu: bool) -> list[StagePrice]:
    site = Site.HOST if kv_on_cpu else Site.LAYER
    return [price._replace(site=site) if price.site == Site.CACHE else price for price in prices]
