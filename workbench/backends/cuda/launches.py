"""Chooses the kernels and grids for a call. Needs no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...common.units import ceil_div, format_size, round_up
from ...errors import UnsupportedError
from ...opset.experts import most_slot_groups
from ...opset.limits import DENSE_TYPES
from ..args import C
from ..base import Call
from . import sources
from .sources import FRAME, INDEXER, MATMUL, MAX_BLOCK_THREADS, RECURRENT, WARP, KernelSpec

MATMUL_FROM_TOKENS = 9  # below this, reading the weights once per token is faster than a mostly empty tile

_TILE = MATMUL.TILE
_STAGE_BYTES = 2 * _TILE * MATMUL.DEPTH * 2  # a tile of weights and one of activations, in f16
_DECODE_THREADS, _DECODE_ROWS = 256, 8  # of decode attention: the threads of an SM, and query heads to a block
_MOST_GRID_ROWS = 65535
_MATVEC_STATIC_SHARED = 128


@dataclass(frozen=True)
class Chip:
    arch: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int  # the most that one block can have


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    args: Any
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int = 0


class Plain(NamedTuple):
    """A kernel that is one launch, whose grid follows from its arguments."""

    header: str
    threads: int
    grid: Callable[[Any], tuple[int, ...]]
    is_sized: bool = False  # it is a template of the arguments' `size`

    def spec(self, kernel: int, size: int = 0) -> KernelSpec:
        return sources.from_table(kernel, self.header, *[size] * self.is_sized, threads=self.threads)


def _state_blocks(rows: int) -> int:
    return ceil_div(rows * RECURRENT.ROW_LANES, 128)


PLAIN = {
    C.KERNEL_ROPE: Plain("rows.cuh", 8 * WARP, lambda a: (ceil_div(a.tokens * a.heads, 8),)),
    C.KERNEL_MAP: Plain("map.cuh", 256, lambda a: (ceil_div(a.count, 256),)),
    C.KERNEL_SPLICE: Plain("map.cuh", 256, lambda a: (ceil_div(a.runs * sum(p.count for p in a.parts), 256),)),
    C.KERNEL_ROUTE: Plain("experts.cuh", MAX_BLOCK_THREADS, lambda a: (a.tokens,)),
    C.KERNEL_COMBINE: Plain("experts.cuh", 128, lambda a: (ceil_div(a.width, 128), a.tokens)),
    C.KERNEL_CONVOLUTION: Plain("recurrent.cuh", 64, lambda a: (ceil_div(a.channels, 64), a.dilation)),
    C.KERNEL_DELTA_RULE: Plain("recurrent.cuh", 128, lambda a: (_state_blocks(a.size), a.value_heads), is_sized=True),
    C.KERNEL_SELECTIVE_SCAN: Plain("recurrent.cuh", 128, lambda a: (_state_blocks(a.width),), is_sized=True),
    C.KERNEL_MIX_STREAMS: Plain("streams.cuh", 128, lambda a: (ceil_div(a.tokens * a.width, 128),)),
    C.KERNEL_TO_STREAMS: Plain("streams.cuh", 512, lambda a: (a.tokens * a.streams, ceil_div(a.width, 512))),
}
RMS_NORM = sources.from_table(C.KERNEL_NORM, "rows.cuh")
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
            return [Launch(NGRAMS, a, (1,), _threads_for(a.tokens * a.heads)), _gather(a.rows, call.formats[0])]
        case C.KERNEL_LINEAR:
            # F32 weights stay off the tensor cores, which would round them.
            many = a.slots >= MATMUL_FROM_TOKENS * max(a.routing.used, 1) and a.slots >= 2 * a.routing.experts
            tiled = many and a.columns % 8 == 0 and "F32" not in call.formats
            return _matmul(call, chip) if tiled else [_matvec(call, chip)]
        case C.KERNEL_NORM:
            return [Launch(RMS_NORM, a, (a.rows,), _threads_for(ceil_div(a.size, 4)))]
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


def _threads_for(jobs: int) -> int:
    return min(round_up(jobs, WARP), MAX_BLOCK_THREADS)


def _warp_each(kernel: KernelSpec, args: Any, jobs: int) -> Launch:
    return Launch(kernel, args, (ceil_div(jobs * WARP, kernel.threads),), kernel.threads)


def _row_sets(a: Any, size: int) -> int:
    """How many sets of `size` rows the matrices make; gate and up share theirs."""
    if a.gated:
        return ceil_div(2 * a.matrices[0].rows, size)
    return sum(ceil_div(matrix.rows, size) for matrix in a.matrices[: a.count])


def _matvec(call: Call, chip: Chip) -> Launch:
    a = call.args
    kernel = sources.linear("matvec", call.formats, bool(a.gated))
    is_dense = call.formats[0] in DENSE_TYPES
    shared = 0 if is_dense else round_up(a.columns, 128) // 32 * 40
    if shared + _MATVEC_STATIC_SHARED > chip.shared_bytes:
        raise UnsupportedError(
            f"rows of {a.columns} weights need {format_size(shared)} of shared memory, and this GPU has "
            f"{format_size(chip.shared_bytes)}; place them on the CPU"
        )
    if a.slots > _MOST_GRID_ROWS:
        raise UnsupportedError(f"{a.slots} rows are too many for one call on {call.formats[0]}; use a smaller batch")
    blocks = min(max(chip.sm_count // a.slots, 1), ceil_div(_row_sets(a, 2), 4))
    return Launch(kernel, a, (blocks, a.slots), kernel.threads, shared)


def _matmul(call: Call, chip: Chip) -> list[Launch]:
    a = call.args
    kernel = sources.linear("matmul", call.formats, bool(a.gated))
    groups = most_slot_groups(a.slots, a.routing.experts) if a.routing.ids else ceil_div(a.slots, _TILE)
    grid = groups, _row_sets(a, _TILE)
    return [
        *[Launch(sources.GROUP_SLOTS, a, (1,), MAX_BLOCK_THREADS)] * bool(a.routing.ids),
        Launch(sources.TO_HALVES, a, (a.tokens,), min(_threads_for(a.columns // 8), 512)),
        Launch(kernel, a, grid, kernel.threads, _STAGE_BYTES * (2 if chip.arch >= 80 else 1)),
    ]


def _attention(a: Any, chip: Chip) -> list[Launch]:
    def kernel_for(stage: str, rows: int) -> KernelSpec:
        caches = (a.head_size, a.keys.type), (a.value_size, a.values.type)
        return sources.attention(stage, *caches, rows, latent=a.values.data == a.keys.data, sparse=bool(a.selection))

    group = a.heads // a.kv_heads
    rows = min(group, _DECODE_ROWS)
    problems = a.kv_heads * ceil_div(group, rows)
    if a.tokens == 1 and a.new_tokens <= 1 and problems <= FRAME.MAX_ARRIVALS:
        kernel = kernel_for("decode", rows)
        room = chip.sm_count * (_DECODE_THREADS // kernel.threads)  # wide heads have small blocks
        most_seen = min(a.window, (a.chosen + 1) * a.pool) if a.selection else a.window
        pieces = max(1, min(C.MAX_SPLITS, ceil_div(most_seen, kernel.threads // 2), room // problems))
        return [Launch(kernel, a, (pieces, a.kv_heads, ceil_div(group, rows)), kernel.threads)]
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
