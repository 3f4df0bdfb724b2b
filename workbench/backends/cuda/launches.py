"""Chooses the kernels and grids for a call. Needs no GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...common.units import ceil_div
from ..args import C
from ..base import Call
from . import sources
from .grids import Chip, Launch, threads_for
from .linear_launches import linear_launches
from .sources import EXPERTS, FRAME, INDEXER, RECURRENT, WARP, KernelSpec

_DECODE_ROWS = 8  # query heads to a block of decode attention


class Plain(NamedTuple):
    """A kernel that is one launch, whose grid follows from its arguments."""

    header: str
    threads: int
    grid: Callable[[Any], tuple[int, ...]]
    is_sized: bool = False  # it is a template of the arguments' `size`

    def spec(self, kernel: int, size: int = 0) -> KernelSpec:
        return sources.from_table(kernel, self.header, *[size] * self.is_sized, threads=self.threads)


def _on_state(grid: Callable[[Any], tuple[int, ...]]) -> Plain:
    return Plain("recurrent.cuh", RECURRENT.STATE_THREADS, grid, is_sized=True)


def _state_blocks(rows: int) -> int:
    return ceil_div(rows * RECURRENT.ROW_LANES, RECURRENT.STATE_THREADS)


PLAIN = {
    C.KERNEL_ROPE: Plain("rows.cuh", 8 * WARP, lambda a: (ceil_div(a.tokens * a.heads, 8),)),
    C.KERNEL_MAP: Plain("map.cuh", 256, lambda a: (ceil_div(a.count, 256),)),
    C.KERNEL_SPLICE: Plain("map.cuh", 256, lambda a: (ceil_div(a.runs * sum(p.count for p in a.parts), 256),)),
    C.KERNEL_COMBINE: Plain("experts.cuh", 128, lambda a: (ceil_div(a.width, 128), a.tokens)),
    C.KERNEL_CONVOLUTION: Plain("recurrent.cuh", 64, lambda a: (ceil_div(a.channels, 64), a.dilation)),
    C.KERNEL_DELTA_RULE: _on_state(lambda a: (_state_blocks(a.size), a.value_heads)),
    C.KERNEL_SELECTIVE_SCAN: _on_state(lambda a: (_state_blocks(a.width),)),
    C.KERNEL_MIX_STREAMS: Plain("streams.cuh", 128, lambda a: (ceil_div(a.tokens * a.width, 128),)),
    C.KERNEL_TO_STREAMS: Plain("streams.cuh", 512, lambda a: (a.tokens * a.streams, ceil_div(a.width, 512))),
}
RMS_NORM = sources.from_table(C.KERNEL_NORM, "norm.cuh")
ROUTE = sources.from_table(C.KERNEL_ROUTE, "experts.cuh")
READ_MEMORY = sources.from_table(C.KERNEL_READ, "rows.cuh")
NGRAMS = sources.from_table(C.KERNEL_NGRAMS, "ngrams.cuh")
CHOOSE_POOLS = sources.from_table(C.KERNEL_INDEXER, "indexer.cuh", threads=INDEXER.CHOOSING_THREADS)


def plan_launches(call: Call, chip: Chip) -> list[Launch]:
    a = call.args
    if plain := PLAIN.get(call.kernel):
        return [Launch(plain.spec(call.kernel, a.size if plain.is_sized else 0), a, plain.grid(a), plain.threads)]
    match call.kernel:
        case C.KERNEL_GATHER:
            return [_gather(a, call.formats[0])]
        case C.KERNEL_NGRAMS:
            return [Launch(NGRAMS, a, (1,), threads_for(a.tokens * a.heads)), _gather(a.rows, call.formats[0])]
        case C.KERNEL_LINEAR:
            return linear_launches(call, chip)
        case C.KERNEL_NORM:
            return [Launch(RMS_NORM, a, (a.rows,), threads_for(ceil_div(a.size, 4)))]
        case C.KERNEL_ROUTE:
            return [Launch(ROUTE, a, (a.tokens, 2), threads_for(max(a.experts, ceil_div(a.width, EXPERTS.ROUTE_HELD))))]
        case C.KERNEL_ATTENTION:
            return _attention(a, chip)
        case C.KERNEL_INDEXER:
            return _indexer(a, chip)
        case C.KERNEL_READ:
            return [Launch(READ_MEMORY, a, (16 * chip.sm_count,), 512)]
        case C.KERNEL_OTHER if call.launches:
            return call.launches(chip)
    raise ValueError(f"unknown kernel {call.kernel}")


def _gather(a: Any, dtype: str) -> Launch:
    kernel = sources.gather(dtype)
    return Launch(kernel, a, (a.tokens,), kernel.threads)


def _warp_each(kernel: KernelSpec, args: Any, jobs: int) -> Launch:
    return Launch(kernel, args, (ceil_div(jobs * WARP, kernel.threads),), kernel.threads)


def _attention(a: Any, chip: Chip) -> list[Launch]:
    def kernel_for(stage: str, rows: int) -> KernelSpec:
        caches = (a.head_size, a.keys.type), (a.value_size, a.values.type)
        return sources.attention(stage, *caches, rows, latent=a.values.data == a.keys.data, sparse=bool(a.selection))

    group = a.heads // a.kv_heads
    rows = min(group, _DECODE_ROWS)
    problems = a.kv_heads * ceil_div(group, rows)
    if a.tokens == 1 and a.new_tokens <= 1 and problems <= FRAME.MAX_ARRIVALS:
        kernel = kernel_for("decode", rows)
        most_seen = min(a.window, (a.chosen + 1) * a.pool) if a.selection else a.window
        pieces = max(1, min(C.MAX_SPLITS, ceil_div(most_seen, kernel.threads // 2), chip.sm_count // problems))
        return [Launch(kernel, a, (a.kv_heads, ceil_div(group, rows), pieces), kernel.threads)]
    rows = 16 if a.value_size <= 256 else 8  # whose sums must fit in the registers
    kernel = kernel_for("prefill", rows)
    warps = a.tokens * ceil_div(group, rows) if a.selection else ceil_div(a.tokens * group, rows)
    tiles = ceil_div(warps * WARP, kernel.threads)
    return [
        _warp_each(kernel_for("prepare", rows), a, a.tokens * a.heads + 2 * a.new_tokens * a.kv_heads),
        Launch(kernel, a, (a.kv_heads, tiles), kernel.threads),
    ]


def _indexer(a: Any, chip: Chip) -> list[Launch]:
    store, score = (sources.indexer(stage, (a.size, a.keys.type)) for stage in ("store", "score"))
    pools = ceil_div(a.tokens - 1, max(a.pool, 1)) + 1  # that the batch may reach into
    launches = [_warp_each(store, a, a.tokens * a.heads + pools)]
    if a.most_pools > a.chosen:
        needed = ceil_div(a.most_pools * INDEXER.KEY_LANES, score.threads)
        launches.append(Launch(score, a, (a.tokens, min(needed, ceil_div(8 * chip.sm_count, a.tokens))), score.threads))
    return [*launches, Launch(CHOOSE_POOLS, a, (a.tokens,), CHOOSE_POOLS.threads)]
