"""Chooses the kernels and grids for a linear op. Needs no GPU."""

from functools import partial
from typing import Any

from ...common.units import ceil_div, format_size, round_up
from ...errors import UnsupportedError
from ...model.tensor import block_size
from ...opset.limits import DENSE_TYPES
from ..base import Call
from ..tables import grid_bytes
from . import sources
from .grids import Chip, Launch, threads_for
from .sources import MATMUL, MATVEC, MAX_BLOCK_THREADS, ROUTER, WARP

MATMUL_FROM_TOKENS = 9  # below this, reading the weights once per token is faster than a mostly empty tile

_TEAMS = (32, 16, 8)  # the lanes that may share a pair of a matvec's rows
_MOST_ROUTER_ROWS = 2048  # for one token; more fill the GPU as a matvec
_MOST_GRID_ROWS = 65535
_MATVEC_STATIC_SHARED = 128


def linear_launches(call: Call, chip: Chip) -> list[Launch]:
    a = call.args
    if router := _router(call):
        return [router]
    # F32 weights stay off the tensor cores, which would round them.
    many = a.slots >= MATMUL_FROM_TOKENS * max(a.routing.used, 1) and a.slots >= 2 * a.routing.experts
    tiled = many and a.columns % 8 == 0 and "F32" not in call.formats
    return _matmul(call, chip) if tiled else [_matvec(call, chip)]


def _row_sets(a: Any, size: int) -> int:
    """How many sets of `size` rows the matrices make; gate and up share theirs."""
    if a.gated:
        return ceil_div(2 * a.matrices[0].rows, size)
    return sum(ceil_div(matrix.rows, size) for matrix in a.matrices[: a.count])


def _router(call: Call) -> Launch | None:
    a = call.args
    if set(call.formats) != {"F32"} or a.gated or a.routing.ids or a.columns % 4:
        return None
    if a.tokens > 1:
        grid = _row_sets(a, ROUTER.ROUTER_ROWS), ceil_div(a.tokens, ROUTER.ROUTER_TOKENS)
        return Launch(sources.ROUTER_TOKENS, a, grid, ROUTER.ROUTER_THREADS)
    loads, rows = ceil_div(a.columns, 4 * ROUTER.ROUTER_THREADS), _row_sets(a, 1)
    if loads > ROUTER.ROUTER_LOADS or rows > _MOST_ROUTER_ROWS:
        return None
    return Launch(sources.router_token(loads), a, (rows,), ROUTER.ROUTER_THREADS)


def _matvec(call: Call, chip: Chip) -> Launch:
    a = type(call.args).from_buffer_copy(call.args)
    is_dense = call.formats[0] in DENSE_TYPES
    shared = 0 if is_dense else round_up(a.columns, 128) // 32 * 40
    needed = shared + _MATVEC_STATIC_SHARED
    if chip.arch >= MATVEC.MATVEC_SHARED_GRID_ARCH:
        needed += sum(map(grid_bytes, set(call.formats)))
    if needed > chip.shared_bytes:
        raise UnsupportedError(
            f"rows of {a.columns} weights need {format_size(needed)} of shared memory, and this GPU has "
            f"{format_size(chip.shared_bytes)}; place them on the CPU"
        )
    if a.slots > _MOST_GRID_ROWS:
        raise UnsupportedError(f"{a.slots} rows are too many for one call on {call.formats[0]}; use a smaller batch")
    matrices = a.matrices[: 1 if a.gated else a.count]
    sms = chip.sm_count
    if len(matrices) > 1 and chip.arch >= 90:  # Q, K and V leave a few SMs, on which attention can prepare
        sms -= sms // 16
    _share_blocks(matrices, call.formats, min(sms // a.slots, ceil_div(_row_sets(a, 2), 4)))
    blocks = sum(matrix.blocks for matrix in matrices)
    step = 128 if "Q3_K" in call.formats else 64  # weights that a lane takes from a row at a time
    lanes = WARP if is_dense else min(_TEAMS, key=partial(_matvec_steps, a, blocks * MATVEC.MATVEC_THREADS, step))
    kernel = sources.matvec(call.formats, bool(a.gated), lanes)
    return Launch(kernel, a, (blocks, a.slots), kernel.threads, shared)


def _share_blocks(matrices: list[Any], formats: tuple[str, ...], blocks: int) -> None:
    """Give each matrix one block, and each further one to the matrix whose blocks have the most to read."""
    per_weight = [nbytes / weights for weights, nbytes in map(block_size, formats)]
    sizes = [matrix.rows * each for matrix, each in zip(matrices, per_weight, strict=False)]
    spare = max(blocks - len(matrices), 0)
    counts = [max(int(spare * size / sum(sizes)), 1) for size in sizes]  # each would get at least these
    for _ in range(blocks - sum(counts)):
        counts[max(range(len(counts)), key=lambda n: sizes[n] / counts[n])] += 1
    for matrix, count in zip(matrices, counts, strict=True):
        matrix.blocks = count


def _matvec_steps(a: Any, threads: int, step: int, lanes: int) -> float:
    """Return how many steps the busiest lane takes. A pair's end costs some, as do short reads."""
    pairs = ceil_div(_row_sets(a, 2) * lanes, threads)
    return pairs * (ceil_div(a.columns, step * lanes) + 0.5) * (1 + 1 / lanes)


def _matmul(call: Call, chip: Chip) -> list[Launch]:
    a = call.args
    tokens, tiles = MATMUL.MANY_TOKENS, _row_sets(a, MATMUL.TILE)
    waves = ceil_div(a.slots, tokens) * tiles / chip.sm_count
    # Small tiles are for experts that get few slots, and for grids that would leave many SMs idle.
    if a.slots <= tokens * a.routing.experts or waves <= 0.5 or 1 < waves <= 1.5:
        tokens = MATMUL.FEW_TOKENS
    shared = (tokens + MATMUL.TILE) * MATMUL.DEPTH * 2 * (2 if chip.arch >= 80 else 1)  # stages of f16
    # Beside a large tile's sums, only the gated kernel gains by making do with half an SM's registers.
    is_halved = tokens == MATMUL.FEW_TOKENS or (a.gated and chip.arch >= 80 and 2 * shared < chip.shared_bytes)
    kernel = sources.matmul(call.formats, bool(a.gated), tokens, 2 if is_halved else 1)
    groups = ceil_div(a.slots, tokens) + (min(a.slots, a.routing.experts) - 1 if a.routing.ids else 0)
    return [
        *[Launch(sources.group_slots(tokens), a, (1,), MAX_BLOCK_THREADS)] * bool(a.routing.ids),
        Launch(sources.TO_HALVES, a, (a.tokens,), min(threads_for(a.columns // 8), 512)),
        Launch(kernel, a, (groups, tiles), kernel.threads, shared),
    ]
