"""Joins neighbouring ops on one device, so that a block takes five launches instead of fifteen."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from ..opset import Attention, Combine, Experts, Linear, Map, Norm, Op, RMSNorm, Rope, Value, is_dense
from ..opset.limits import MAX_PROJECTIONS
from ..opset.reference import GATES

T = TypeVar("T")


def fuse(placed: list[tuple[Op, str]], alone: Collection[Op] = ()) -> list[tuple[Op, str]]:
    readers = Counter(value.base for op, _ in placed for value in op.inputs)
    fused: list[tuple[Op, str]] = []
    for op, device in placed:
        while fused and fused[-1][1] == device and op not in alone and fused[-1][0] not in alone:
            if not (joined := _join(fused[-1][0], op, readers)):
                break
            op = replace(joined, fused_from=fused.pop()[0].unfused + op.unfused)
        fused.append((op, device))
    return fused


def _join(first: Op, second: Op, readers: Counter[Value]) -> Op | None:
    if isinstance(first, Linear) and isinstance(second, Linear):
        return _side_by_side(first, second)
    # From here on `first`'s outputs vanish, so nothing but `second` may read them.
    reads = len(second.projections) if isinstance(second, Linear) else 1
    if not all(value in second.inputs and readers[value] == reads for value in first.outputs):
        return None
    if isinstance(first, RMSNorm) and isinstance(second, Linear):
        if _is_plain(second) and not second.is_stacked and _is_one_run(first.norm, first.inputs[0].width):
            return replace(second, inputs=first.inputs, norm=first.norm)
    elif isinstance(first, Linear) and isinstance(second, Map):
        return _with_epilogue(first, second)
    elif isinstance(first, Combine) and isinstance(second, Map):
        if second.function == "Add" and len(first.inputs) == 2 and second.inputs[:1] == first.outputs:
            return replace(first, inputs=(*first.inputs, second.inputs[1]), outputs=second.outputs)
    elif isinstance(second, Attention) and first.outputs[0] in second.inputs[:2]:
        return _into_attention(first, second)
    return None


def _is_plain(op: Linear) -> bool:
    return not (op.norm or op.gated or op.has_residual)


def _is_one_run(norm: Norm, size: int) -> bool:
    return norm.groups == 1 and norm.size == size


def _side_by_side(first: Linear, second: Linear) -> Linear | None:
    projections = first.projections + second.projections
    alike = is_dense(first.weights[0]) == is_dense(second.weights[0]) and first.inputs == second.inputs
    alike = alike and first.weights[0].columns == second.weights[0].columns
    if isinstance(first, Experts) and isinstance(second, Experts):  # a cache holds the matrices of only one kind
        alike = alike and first.is_cacheable == second.is_cacheable
    if alike and _is_plain(first) and _is_plain(second) and len(projections) <= MAX_PROJECTIONS:
        return replace(first, outputs=first.outputs + second.outputs, projections=projections)
    return None


def _with_epilogue(linear: Linear, after: Map) -> Linear | None:
    if linear.gated or linear.has_residual:
        return None
    if after.function in GATES and after.inputs == linear.outputs:
        same_type = linear.weights[0].dtype == linear.weights[1].dtype  # the GPU decodes both rows at once
        return replace(linear, outputs=after.outputs, gated=True, gate=after.function) if same_type else None
    if after.function == "Add" and after.inputs[:1] == linear.outputs and not linear.is_stacked:
        return replace(linear, inputs=(linear.inputs[0], after.inputs[1]), outputs=after.outputs)
    return None


def _into_attention(before: Op, attention: Attention) -> Attention | None:
    side = attention.inputs.index(before.outputs[0])
    if attention.norms[side]:
        return None
    inputs = (*attention.inputs[:side], before.inputs[0], *attention.inputs[side + 1 :])
    if isinstance(before, Rope) and not attention.rotations[side]:
        return replace(attention, inputs=inputs, rotations=_with(attention.rotations, side, before.rotation))
    if isinstance(before, RMSNorm) and _is_one_run(before.norm, attention.cache.head_size):
        return replace(attention, inputs=inputs, norms=_with(attention.norms, side, before.norm))
    return None


def _with(pair: tuple[T, T], side: int, item: T) -> tuple[T, T]:
    return (pair[0], item) if side else (item, pair[1])
