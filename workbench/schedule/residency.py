"""Applies a placement's storage to a program: the types and sizes of caches and states, and dequantised weights."""

from collections.abc import Iterator
from dataclasses import replace

from ..common.units import ceil_div, round_up
from ..errors import UnsupportedError
from ..model.widened import Widened
from ..opset import Attention, Indexer, KVSpec, Linear, Op, Projection
from ..opset.limits import KV_GROUP
from ..opset.operands import is_scaled
from ..opset.recurrent import Recurrent
from ..placement import Placement
from ..program import Program

CONTEXT_PADDING = 256  # as in llama.cpp, so that caches have the same size there


def with_storage(program: Program, placement: Placement, capacity: int, batch: int) -> Program:
    """Return the program with its caches and states sized as llama-server does for a padded context of `capacity`."""
    ops = [_stored(op, placement, capacity, batch) for op in program.ops]
    return replace(program, ops=tuple(_with_mirrors(ops, placement, program.blocks)))


def _stored(op: Op, placement: Placement, capacity: int, batch: int) -> Op:
    if isinstance(op, Indexer):  # its pooled keys are keys too
        of_keys = replace(placement, kv_types=(placement.kv_types[0],) * 2)
        return replace(op, cache=_sized_cache(op.cache, of_keys, capacity, batch), context=capacity)
    if isinstance(op, Attention):
        return replace(op, cache=_sized_cache(op.cache, placement, capacity, batch))
    if isinstance(op, Recurrent):
        return replace(op, state=replace(op.state, reserved=placement.slots))
    if isinstance(op, Linear) and any(rule.residency in ("f16", "f32") for rule in placement.rules):
        return replace(op, projections=tuple(_widened(projection, placement) for projection in op.projections))
    return op


def _sized_cache(cache: KVSpec, placement: Placement, capacity: int, batch: int) -> KVSpec:
    types = (placement.kv_types[0],) * 2 if cache.latent else placement.kv_types
    for size, kind in zip((cache.head_size, cache.value_size), types, strict=True):
        if is_scaled(kind) and size % KV_GROUP:
            raise UnsupportedError(f"a {kind} KV cache needs a head size that is a multiple of {KV_GROUP}, not {size}")
    is_ring = cache.window and not placement.swa_full
    ring = round_up(cache.window + batch, CONTEXT_PADDING) if is_ring else 0
    return replace(cache, types=types, ring=ring, reserved=_server_cells(cache, placement, capacity, batch))


def _server_cells(cache: KVSpec, placement: Placement, capacity: int, batch: int) -> int:
    """Return how many positions a server allocates: one stream for each sequence, or one that they all share."""
    cells = capacity if placement.kv_unified else round_up(capacity // placement.slots, CONTEXT_PADDING)
    is_shared = placement.kv_unified and not cache.never_unified
    streams, sequences_in_each = (1, placement.slots) if is_shared else (placement.slots, 1)
    if cache.window and not placement.swa_full:
        cells = min(cells, cache.window * sequences_in_each + batch)
    return streams * round_up(ceil_div(cells, cache.stride), CONTEXT_PADDING)


def _with_mirrors(ops: list[Op], placement: Placement, blocks: int) -> Iterator[Op]:
    """Yield the ops, those that -ngl parts from a mirrored cache with a copy of it."""
    mirrors: dict[KVSpec, KVSpec] = {}
    for op in ops:
        if (
            isinstance(op, Attention)
            and op.cache.mirrored
            and placement.kv_device(op.layer, blocks) != placement.kv_device(op.cache.layer, blocks)
        ):
            mirror = replace(op.cache, name=f"{op.cache.name} copy", layer=op.layer)
            op = replace(op, cache=mirrors.setdefault(op.cache, mirror))
        yield op


def _widened(projection: Projection, placement: Placement) -> Projection:
    dtype = placement.residency(projection.matrix.name).upper()
    if dtype in ("F16", "F32") and dtype != projection.matrix.dtype:
        return replace(projection, matrix=Widened(projection.matrix, dtype))
    return projection
