"""Joins neighbouring ops on one device, so that a block takes five launches instead of fifteen."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from ..model import Tensor
from ..opset import Attention, Combine, Experts, Linear, Map, Norm, Op, RMSNorm, Rope, Route, Splice, Value, is_dense
from ..opset.limits import MAX_PROJECTIONS
from ..opset.reference import GATES

T = TypeVar("T")
Placed = list[tuple[Op, str]]  # ops in order, each with its device


def fuse(placed: Placed, alone: Collection[Op] = (), streamed: Collection[Tensor] = ()) -> Placed:
    placed = _with_shared_norms(placed, alone, streamed)
    readers = Counter(value.base for op, _ in placed for value in op.inputs)
    fused: Placed = []

    def last(count: int, device: str) -> list[Op]:
        return [op for op, own in fused[-count:] if own == device and op not in alone]

    for op, device in placed:
        if op not in alone and (merged := _with_merged_gate([*last(3, device), op], readers)):
            op = replace(merged, fused_from=tuple(part for each in (*last(3, device), op) for part in each.unfused))
            del fused[-3:]
        while op not in alone and last(1, device) and (joined := _join(fused[-1][0], op, readers)):
            op = replace(joined, fused_from=fused.pop()[0].unfused + op.unfused)
        fused.append((op, device))
    return fused


def _with_shared_norms(placed: Placed, alone: Collection[Op], streamed: Collection[Tensor]) -> Placed:
    """Return the ops without the norms before routers. A Route and the products beside it each do their own."""
    devices, readers = dict(placed), defaultdict(list)
    for op in devices:
        for value in op.inputs:
            readers[value.base].append(op)
    changed: dict[Op, Op | None] = {}
    for op, device in placed:
        if not isinstance(op, RMSNorm) or op in alone or op.norm.weight in streamed:
            continue
        normed = op.outputs[0]
        takers = [
            reader
            for reader in readers[normed]
            if isinstance(reader, Route) or (isinstance(reader, Linear) and not reader.is_stacked)
            if reader.inputs[0] is normed and devices[reader] == device and reader not in alone
        ]
        routes = sum(isinstance(taker, Route) for taker in takers)
        if routes == 1 and takers == readers[normed] and _is_one_run(op.norm, normed.width):
            changed[op] = None
            for taker in takers:
                parts = (op, taker) if isinstance(taker, Route) else (taker,)
                changed[taker] = replace(taker, inputs=op.inputs + taker.inputs[1:], norm=op.norm, fused_from=parts)
    return [(kept, device) for op, device in placed if (kept := changed.get(op, op))]


def _with_merged_gate(ops: list[Op], readers: Counter[Value]) -> Linear | None:
    """Return one op for a product, the two halves that are cut from it, and the gate that joins those."""
    match ops:
        case [Linear() as both, Splice() as gate, Splice() as up, Map() as joining] if joining.function in GATES:
            half = both.weights[0].shape[-2] // 2
            are_halves = gate.parts + up.parts == (range(half), range(half, 2 * half))
            are_halves = are_halves and gate.runs == up.runs == both.outputs[0].width / (2 * half)
            is_chain = gate.inputs == up.inputs == both.outputs and joining.inputs == gate.outputs + up.outputs
            is_private = [readers[value] for value in both.outputs + joining.inputs] == [2, 1, 1]
            if are_halves and is_chain and is_private and not _has_epilogue(both):
                return replace(both, outputs=joining.outputs, gated=True, gate=joining.function)
    return None


def _join(first: Op, second: Op, readers: Counter[Value]) -> Op | None:
    if isinstance(first, Linear) and isinstance(second, Linear):
        return _side_by_side(first, second)
    # From here on `first`'s outputs vanish, so nothing but `second` may read them.
    reads = len(second.projections) if isinstance(second, Linear) else 1
    if not all(value in second.inputs and readers[value] == reads for value in first.outputs):
        return None
    if isinstance(first, RMSNorm) and isinstance(second, Map):
        return _norm_with_epilogue(first, second)
    if isinstance(first, RMSNorm) and first.fused_from:
        return None
    if isinstance(first, RMSNorm) and isinstance(second, Linear):
        is_plain = not (second.norm or _has_epilogue(second) or second.is_stacked)
        if is_plain and _is_one_run(first.norm, first.inputs[0].width):
            return replace(second, inputs=first.inputs, norm=first.norm)
    elif isinstance(first, Linear) and isinstance(second, Map):
        return _with_epilogue(first, second)
    elif isinstance(first, Combine) and isinstance(second, Map):
        if second.function == "Add" and len(first.inputs) == 2 and second.inputs[:1] == first.outputs:
            return replace(first, inputs=(*first.inputs, second.inputs[1]), outputs=second.outputs)
    elif isinstance(second, Attention) and first.outputs[0] in second.inputs[:2]:
        return _into_attention(first, second)
    return None


def _has_epilogue(op: Linear) -> bool:
    return op.gated or op.has_residual


def _is_one_run(norm: Norm, size: int) -> bool:
    return norm.groups == 1 and norm.size == size


def _side_by_side(first: Linear, second: Linear) -> Linear | None:
    projections = first.projections + second.projections
    alike = is_dense(first.weights[0]) == is_dense(second.weights[0]) and first.inputs == second.inputs
    alike = alike and first.weights[0].columns == second.weights[0].columns
    if isinstance(first, Experts) and isinstance(second, Experts):  # a cache holds the matrices of only one kind
        alike = alike and first.is_cacheable == second.is_cacheable
    alike = alike and first.norm == second.norm and not _has_epilogue(first) and not _has_epilogue(second)
    if alike and len(projections) <= MAX_PROJECTIONS:
        return replace(first, outputs=first.outputs + second.outputs, projections=projections)
    return None


def _with_epilogue(linear: Linear, after: Map) -> Linear | None:
    if _has_epilogue(linear):
        return None
    if after.function in GATES and after.inputs == linear.outputs:
        same_type = linear.weights[0].dtype == linear.weights[1].dtype  # the GPU decodes both rows at once
        return replace(linear, outputs=after.outputs, gated=True, gate=after.function) if same_type else None
    if after.function == "Add" and after.inputs[:1] == linear.outputs and not linear.is_stacked:
        return replace(linear, inputs=(linear.inputs[0], after.inputs[1]), outputs=after.outputs)
    return None


def _norm_with_epilogue(norm: RMSNorm, after: Map) -> RMSNorm | None:
    (normed,) = norm.outputs
    if norm.factor is not None:
        return None
    if after.function == "Mul" and after.constant is not None:
        return replace(norm, outputs=after.outputs, factor=after.constant)
    if len(norm.inputs) == 2 or len(after.inputs) != 2:
        return None
    own, other = after.inputs[::-1] if after.function == "SwiGLU" else after.inputs
    is_alike = own is normed and (other.width, other.last_only) == (normed.width, normed.last_only)
    if not is_alike or after.function not in ("Add", "SwiGLU", "SigmoidGate"):
        return None
    gate = "" if after.function == "Add" else after.function
    return replace(norm, inputs=(*norm.inputs, other), outputs=after.outputs, gate=gate)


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
