"""Applies a placement's choices of storage to a program: KV cache types, and dequantised weights."""

from dataclasses import replace

from ..errors import UnsupportedError
from ..model.widened import Widened
from ..opset import Attention, Linear, Op, Projection
from ..opset.operands import KV_GROUP
from ..placement import Placement
from ..program import Program


def with_storage(program: Program, placement: Placement) -> Program:
    return replace(program, ops=tuple(_stored(op, placement) for op in program.ops))


def _stored(op: Op, placement: Placement) -> Op:
    if isinstance(op, Attention):
        for size, kind in zip((op.cache.head_size, op.cache.value_size), placement.kv_types, strict=True):
            if kind != "f16" and size % KV_GROUP:
                raise UnsupportedError(
                    f"a {kind} KV cache needs a head size that is a multiple of {KV_GROUP}, not {size}"
                )
        return replace(op, cache=replace(op.cache, types=placement.kv_types))
    if isinstance(op, Linear):
        return replace(op, projections=tuple(_widened(projection, placement) for projection in op.projections))
    return op


def _widened(projection: Projection, placement: Placement) -> Projection:
    dtype = placement.residency(projection.matrix.name).upper()
    if dtype in ("F16", "F32") and dtype != projection.matrix.dtype:
        return replace(projection, matrix=Widened(projection.matrix, dtype))
    return projection
