"""Turns an op and the addresses of its operands into a kernel call, the same for both back ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import UnsupportedError
from ..model import Tensor
from ..opset import (
    AddToStreams,
    Attention,
    CacheOrState,
    Combine,
    Convolution,
    DeltaRule,
    Embed,
    Experts,
    GateStreams,
    HeadLinear,
    Indexer,
    KVSpec,
    Linear,
    Map,
    MixStreams,
    NgramEmbed,
    Norm,
    Op,
    RMSNorm,
    Rope,
    Rotation,
    Route,
    Routing,
    SelectiveScan,
    SparseAttention,
    Splice,
    Value,
)
from ..opset.limits import MAX_HEAD_SIZE, check_weight_type
from ..opset.operands import VALUE_BYTES
from ..opset.workspace import input_bytes
from .args import C
from .base import Call, Resident

MAX_ELEMENTS = 2**31 - 2**13  # of one activation: kernels count in int
MAX_TOKENS = 2**15  # in one call: a grid's second dimension ends at 65,535


@dataclass(frozen=True)
class Addresses:
    value: Callable[[Value], int]
    weights: Mapping[Tensor, Resident]
    state: Mapping[CacheOrState | Routing, int]  # caches, recurrent states, and each router's counts of its choices
    capacity: int
    workspace: int

    def tensor(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self.weights[tensor].address


def lower(op: Op, tokens: int, at: Addresses, new_tokens: int | None = None) -> Call:
    """`new_tokens` is the number of K and V rows that attention stores, if not `tokens`."""
    if max(value.rows(tokens) * value.width for value in op.inputs + op.outputs) > MAX_ELEMENTS:
        raise UnsupportedError(f"{op.name} on {tokens} tokens exceeds 2^31 numbers; use a smaller batch")
    for tensor in op.weights:
        check_weight_type(tensor)
    x, out = at.value(op.inputs[0]), at.value(op.outputs[0])
    rows, width = op.outputs[0].rows(tokens), op.outputs[0].width
    match op:
        case NgramEmbed():
            return Call(C.KERNEL_NGRAMS, _ngrams(op, tokens, at), (op.table.dtype,))
        case Embed():
            return Call(C.KERNEL_GATHER, _gather(op, x, rows, at), (op.table.dtype,))
        case Linear():
            return Call(C.KERNEL_LINEAR, _linear(op, tokens, at), tuple(matrix.dtype for matrix in op.weights))
        case RMSNorm():
            return Call(C.KERNEL_NORM, _rms_norm(op, rows, at))
        case Rope(rotation=rotation):
            size = _head_size(rotation.head_size)
            return Call(C.KERNEL_ROPE, C.RopeArgs(x, out, _head(None, rotation, at), rows, width // size, size))
        case Map():
            spread = op.inputs[-1].width < width
            period = width // op.inputs[-1].width if spread else op.inputs[-1].rows(tokens) * width
            args = C.MapArgs(
                x, _input(op, 1, at), out, _function(op.function), rows * width, period, spread, op.constant or 0
            )
            return Call(C.KERNEL_MAP, args)
        case Splice():
            args = C.SpliceArgs(out=out, runs=rows * op.runs, repeats=op.runs // op.runs_of(1))
            for n, (value, part) in enumerate(zip(op.inputs, op.parts, strict=True)):
                start = at.value(value) + part.start * VALUE_BYTES
                args.parts[n] = C.Part(start, len(part), value.width // op.runs_of(n))
            return Call(C.KERNEL_SPLICE, args)
        case Convolution():
            return Call(C.KERNEL_CONVOLUTION, _convolution(op, tokens, at))
        case SelectiveScan():
            return Call(C.KERNEL_SELECTIVE_SCAN, _selective_scan(op, tokens, at))
        case MixStreams():
            return Call(C.KERNEL_MIX_STREAMS, C.MixStreamsArgs(x, _input(op, 1, at), out, rows, op.streams, width))
        case AddToStreams() | GateStreams():
            return Call(C.KERNEL_TO_STREAMS, _to_streams(op, rows, at))
        case DeltaRule():
            operands = *map(at.value, op.inputs), at.tensor(op.rates), at.tensor(op.offsets), at.state[op.state], out
            args = C.DeltaRuleArgs(*operands, rows, op.key_heads, op.value_heads, op.size, op.tiled, op.epsilon)
            return Call(C.KERNEL_DELTA_RULE, args)
        case Route(routing=r):
            args = C.RouteArgs(
                *(x, at.value(op.inputs[1]), out, at.state[r], rows, r.width, width, r.experts, r.used),
                *(at.tensor(op.bias), at.tensor(op.expert_scales)),
                *(op.sigmoid, op.normalised, op.groups, op.groups_used, op.scale),
            )
            if op.norm:
                args.norm, args.epsilon = at.tensor(op.norm.weight), op.norm.epsilon
            return Call(C.KERNEL_ROUTE, args)
        case Combine(routing=r):
            shares = at.value(op.inputs[1]) + (r.width + r.used) * VALUE_BYTES
            args = C.CombineArgs(x, shares, _input(op, 2, at), out, rows, width, r.row_width, op.summed)
            return Call(C.KERNEL_COMBINE, args)
        case Indexer():
            return Call(C.KERNEL_INDEXER, _indexer(op, tokens, at))
        case Attention():
            return Call(C.KERNEL_ATTENTION, _attention(op, tokens, new_tokens or tokens, at))
    raise TypeError(f"no kernel for {op.name}")


def _input(op: Op, index: int, at: Addresses) -> int | None:
    return at.value(op.inputs[index]) if index < len(op.inputs) else None


def _function(name: str) -> int:
    return getattr(C, f"MAP_{name.upper()}")


def _last_columns(value: Value, count: int, at: Addresses) -> int:
    return at.value(value) + (value.width - count) * VALUE_BYTES


def _gather(op: Embed, ids: int, tokens: int, at: Addresses) -> Any:
    table, out = op.table, at.value(op.outputs[0])
    sizes = table.rows, table.columns, op.looked_up(tokens)
    return C.GatherArgs(at.tensor(table), ids, out, getattr(C, table.dtype), *sizes)


def _ngrams(op: NgramEmbed, tokens: int, at: Addresses) -> Any:
    return C.NgramArgs(
        rows=_gather(op, at.workspace, tokens, at),
        ids=at.value(op.inputs[0]),
        state=at.state[op.state],
        multipliers=op.multipliers,
        offsets=op.offsets,
        sizes=op.sizes,
        tokens=tokens,
        length=len(op.multipliers),
        heads=len(op.sizes),
        boundary=op.boundary,
    )


def _rms_norm(op: RMSNorm, rows: int, at: Addresses) -> Any:
    norm, beside = op.norm, _input(op, 1, at)
    return C.RowArgs(
        x=at.value(op.inputs[0]),
        weight=at.tensor(norm.weight),
        out=at.value(op.outputs[0]),
        rows=rows * op.outputs[0].width // norm.size,
        size=norm.size,
        epsilon=norm.epsilon,
        groups=norm.groups,
        factor=1 if op.factor is None else op.factor,
        gate=beside if op.gate else None,
        residual=None if op.gate else beside,
        sigmoid=op.gate == "SigmoidGate",
    )


def _convolution(op: Convolution, tokens: int, at: Addresses) -> Any:
    return C.ConvolutionArgs(
        x=at.value(op.inputs[0]) + op.first * VALUE_BYTES,
        weights=at.tensor(op.taps),
        bias=at.tensor(op.bias),
        state=at.state[op.state],
        out=at.value(op.outputs[0]),
        tokens=tokens,
        channels=op.taps.rows,
        x_stride=op.inputs[0].width,
        taps=op.taps.columns,
        dilation=op.dilation,
    )


def _selective_scan(op: SelectiveScan, tokens: int, at: Addresses) -> Any:
    mixed, projected = op.inputs
    return C.SelectiveScanArgs(
        mixed=at.value(mixed),
        gates=at.value(projected),
        steps=_last_columns(projected, op.heads, at),
        rates=at.tensor(op.rates),
        offsets=at.tensor(op.offsets),
        skips=at.tensor(op.skips),
        state=at.state[op.state],
        out=at.value(op.outputs[0]),
        tokens=tokens,
        stride=projected.width,
        width=op.outputs[0].width,
        heads=op.heads,
        groups=op.groups,
        size=op.size,
    )


def _to_streams(op: AddToStreams | GateStreams, rows: int, at: Addresses) -> Any:
    x, *others = op.inputs
    args = C.ToStreamsArgs(x=at.value(x), out=at.value(op.outputs[0]), tokens=rows, streams=op.streams, width=x.width)
    if isinstance(op, GateStreams):
        args.keys, args.queries = map(at.value, others)
    elif others:
        streams, weights = others
        args.residual, args.weights = at.value(streams), _last_columns(weights, op.streams, at)
        args.stride = weights.width
    return args


def _linear(op: Linear, tokens: int, at: Addresses) -> Any:
    args = C.LinearArgs(
        x=at.value(op.inputs[0]),
        residual=at.value(op.inputs[1]) if op.has_residual else None,
        workspace=at.workspace,
        count=len(op.projections) + op.is_merged,
        merged=op.is_merged,
        routing=C.Routing(experts=1),
        columns=op.weights[0].columns,
        x_stride=op.inputs[0].width * op.inputs[0].rows(tokens) // op.input_rows(tokens),
        tokens=op.input_rows(tokens),
        slots=op.slots(tokens),
        gated=_function(op.gate) * op.gated,
    )
    order = at.workspace + input_bytes(op, tokens)
    sorted_slots = order + args.slots * VALUE_BYTES, order
    if isinstance(op, Experts):
        r = op.routing
        ids = at.value(op.inputs[-1]) + r.width * VALUE_BYTES
        args.routing = C.Routing(ids, *sorted_slots, r.row_width, r.used, r.experts)
    elif isinstance(op, HeadLinear):
        args.routing = C.Routing(at.tensor(op.numbers), *sorted_slots, 0, op.numbers.size, op.numbers.size)
    if op.norm:
        args.norm, args.epsilon = at.tensor(op.norm.weight), op.norm.epsilon
    for index, projection in enumerate(op.projections * (1 + op.is_merged)):
        matrix, out = projection.matrix, at.value(op.outputs[0 if op.gated else index])
        rows = matrix.shape[-2] // (1 + op.is_merged)
        args.matrices[index] = C.Matrix(
            at.tensor(matrix), at.tensor(projection.bias), out, getattr(C, matrix.dtype), rows
        )
    return args


def _head(norm: Norm | None, rotation: Rotation | None, at: Addresses) -> Any:
    head = C.HeadArgs()
    if norm:
        head.norm, head.epsilon = at.tensor(norm.weight), norm.epsilon
    if rotation:
        rotation = rotation.in_context(at.capacity)
        head.frequencies, head.pairs = at.tensor(rotation.frequencies), rotation.frequencies.size
        head.adjacent, head.first, head.magnitude = rotation.adjacent, rotation.first, rotation.magnitude
        head.temperature, head.temperature_length = rotation.temperature, rotation.temperature_length
    return head


def _caches(cache: KVSpec, at: Addresses) -> tuple[Any, Any]:
    """Return the keys and the values."""
    planes = {name: at.state[cache] + offset for name, offset in cache.plane_offsets(at.capacity).items()}

    def side(name: str, size: int, kind: str) -> Any:
        return C.Cache(planes[name], planes.get(f"{name} scales"), size, getattr(C, f"CACHE_{kind.upper()}"))

    keys = side("keys", cache.head_size, cache.types[0])
    return keys, keys if cache.latent else side("values", cache.value_size, cache.types[1])


def _indexer(op: Indexer, tokens: int, at: Addresses) -> Any:
    keys, pooled = _caches(op.cache, at)
    return C.IndexerArgs(
        *map(at.value, op.inputs + op.outputs),
        keys=keys,
        pooled=pooled,
        queries=at.workspace,
        scores=at.workspace + op.inputs[0].nbytes(tokens),
        q_head=_head(op.norms[0], op.rotations[0], at),
        k_head=_head(op.norms[1], op.rotations[1], at),
        tokens=tokens,
        heads=op.heads,
        size=_head_size(op.cache.head_size),
        pool=op.pool,
        chosen=op.outputs[0].width,
        most_pools=op.most_pools,
    )


def _attention(op: Attention, tokens: int, new_tokens: int, at: Addresses) -> Any:
    cache = op.cache
    keys, values = _caches(cache, at)
    args = C.AttentionArgs(
        *(_input(op, index, at) for index in range(3)),
        out=at.value(op.outputs[0]),
        sinks=at.tensor(op.sinks),
        keys=keys,
        values=values,
        workspace=at.workspace,
        q_head=_head(op.norms[0], op.rotations[0], at),
        k_head=_head(op.norms[1], op.rotations[1], at),
        tokens=tokens,
        new_tokens=new_tokens if len(op.inputs) > 1 else 0,
        heads=op.heads,
        kv_heads=cache.kv_heads,
        head_size=_head_size(cache.head_size),
        value_size=_head_size(cache.value_size),
        capacity=cache.slots(at.capacity),
        window=min(cache.window or at.capacity, at.capacity),
        scale=op.scale,
    )
    if isinstance(op, SparseAttention):
        args.selection, args.chosen, args.pool = at.value(op.inputs[3]), op.inputs[3].width, op.pool
    return args


def _head_size(size: int) -> int:
    if size > MAX_HEAD_SIZE:
        raise UnsupportedError(f"a head size of {size} is not supported; the limit is {MAX_HEAD_SIZE}")
    return size
