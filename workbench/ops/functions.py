"""The ops of `wb.ops`. Each checks its shapes, because the kernels do not.

Operands are Activations or arrays; weights are a model's Tensors or arrays. An op runs on `device`, by
default where its first operand is, and returns an Activation there.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from ..backends.base import HostBlock
from ..device_names import CPU
from ..errors import WorkbenchError, whole_number
from ..model import Tensor
from ..opset import (
    Attention,
    Embed,
    KVSpec,
    Linear,
    Map,
    Norm,
    Projection,
    RMSNorm,
    Rope,
    Rotation,
    Softmax,
    Value,
)
from . import dispatch
from .activation import Activation
from .dispatch import Operand, Weight, activation, run, vector

PAIRINGS = ("adjacent", "half")


def _require(condition: bool, op: str, problem: str) -> None:
    if not condition:
        raise WorkbenchError(f"{op}: {problem}")


def _values(*widths: int) -> tuple[Value, ...]:
    return tuple(Value("operand", width) for width in widths)


def embed(ids: ArrayLike, table: Weight, device: str = CPU) -> Activation:
    """The rows `ids` of `table` [vocabulary, width]."""
    matrix, tokens = dispatch.weight(table, "table"), np.array(ids, ndmin=1)
    _require(len(matrix.shape) == 2, "embed", f"the table must be a matrix, not {matrix.shape}")
    valid = tokens.dtype.kind in "iu" and tokens.size and tokens.min() >= 0 and tokens.max() < matrix.rows
    _require(bool(valid), "embed", f"token ids must be whole numbers from 0 to {matrix.rows - 1}")
    bits = Activation.over(HostBlock(np.array(tokens, np.int32, order="C")), tokens.shape, CPU)
    op = Embed(inputs=_values(1), outputs=_values(matrix.columns), table=matrix)
    return run(op, [bits], (*tokens.shape, matrix.columns), tokens.size, device)


def linear(x: Operand, weight: Weight, bias: Weight | None = None, device: str | None = None) -> Activation:
    """`x @ weight.T + bias`, for `x` [..., in] and `weight` [out, in] in any supported type."""
    x, matrix = activation(x), dispatch.weight(weight, "weight")
    offset = None if bias is None else vector(bias, "bias")
    fits = len(matrix.shape) == 2 and x.shape[-1] == matrix.columns
    _require(fits, "linear", f"x {x.shape} does not fit weight {matrix.shape}, which must be [out, in]")
    if offset:
        _require(offset.size == matrix.rows, "linear", f"bias {offset.shape} does not fit weight {matrix.shape}")
    op = Linear(
        inputs=_values(matrix.columns),
        outputs=_values(matrix.rows),
        projections=(Projection(matrix, offset),),
    )
    return run(op, [x], (*x.shape[:-1], matrix.rows), x.size // matrix.columns, device)


def rms_norm(x: Operand, weight: Weight | None = None, eps: float = 1e-5, device: str | None = None) -> Activation:
    """Normalise the last axis. A `weight` shorter than that axis normalises each head of its length."""
    x = activation(x)
    width = x.shape[-1]
    scale = dispatch.ones(width) if weight is None else vector(weight, "weight")
    _require(width % scale.size == 0, "rms_norm", f"x {x.shape} does not divide into heads of weight {scale.shape}")
    op = RMSNorm(inputs=_values(x.size), outputs=_values(x.size), norm=Norm(scale, eps))
    return run(op, [x], x.shape, 1, device)


@lru_cache(maxsize=16)
def _frequencies(base: float, pairs: int) -> Tensor:
    return Tensor.from_array(base ** -(np.arange(pairs) / pairs), name="rope.frequencies")


def rope(
    x: Operand,
    position: int = 0,
    base: float = 10_000.0,
    pairing: str = "adjacent",
    dims: int | None = None,
    frequencies: Weight | None = None,
    device: str | None = None,
) -> Activation:
    """Rotate `x` [heads, size] at `position`, or `x` [tokens, heads, size] at consecutive positions from it.

    `pairing` is "adjacent" (llama) or "half" (qwen, NeoX). Only the first `dims` elements of a head turn.
    `frequencies`, in radians per position for each pair, take the place of `base` and `dims`.
    """
    x = activation(x)
    _require(len(x.shape) in (2, 3), "rope", f"x must be [heads, size] or [tokens, heads, size], not {x.shape}")
    _require(pairing in PAIRINGS, "rope", f"pairing must be 'adjacent' or 'half', not {pairing!r}")
    heads, size = x.shape[-2:]
    if frequencies is None:
        dims = whole_number("dims", size if dims is None else dims)
        _require(dims % 2 == 0 and base > 0, "rope", f"dims must be even and base positive, not {dims} and {base}")
        frequencies = _frequencies(base, dims // 2)
    turns = vector(frequencies, "frequencies")
    _require(2 * turns.size <= size, "rope", f"{turns.size} pairs do not fit the heads of x {x.shape}")
    rotation = Rotation(turns, size, adjacent=pairing == "adjacent")
    op = Rope(inputs=_values(heads * size), outputs=_values(heads * size), rotation=rotation)
    return run(op, [x], x.shape, x.size // (heads * size), device, whole_number("position", position, 0, 2**30))


def softmax(x: Operand, device: str | None = None) -> Activation:
    """Over the last axis."""
    x = activation(x)
    width = x.shape[-1]
    return run(Softmax(inputs=_values(width), outputs=_values(width)), [x], x.shape, x.size // width, device)


def attention(
    q: Operand, k: Operand, v: Operand, start: int = 0, scale: float | None = None, device: str | None = None
) -> Activation:
    """Causal attention of `q` [tokens, heads, size], whose first token is at position `start`.

    `k` and `v` [start + tokens, kv_heads, size] hold every position, and are rounded to f16 as in a cache.
    """
    q, k, v = activation(q), activation(k), activation(v)
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    _require(len(q.shape) == len(k.shape) == len(v.shape) == 3, "attention", f"{shapes} must each have 3 axes")
    (tokens, heads, size), kv_heads, start = q.shape, k.shape[1], whole_number("start", start, least=0)
    fits = k.shape == (start + tokens, kv_heads, size) and v.shape[:2] == k.shape[:2] and heads % kv_heads == 0
    _require(
        fits,
        "attention",
        f"{shapes} do not fit: k and v need {start + tokens} positions, and heads that divide q's",
    )
    value_size = v.shape[2]
    op = Attention(
        inputs=_values(heads * size, kv_heads * size, kv_heads * value_size),
        outputs=_values(heads * value_size),
        cache=KVSpec("kv", None, kv_heads, size, value_size),
        scale=size**-0.5 if scale is None else scale,
    )
    return run(op, [q, k, v], (tokens, heads, value_size), tokens, device, start)


def _map(function: str, device: str | None, *operands: Operand) -> Activation:
    inputs = [activation(operand) for operand in operands]
    a, b = inputs[0], inputs[-1]
    _require(a.shape[-len(b.shape) :] == b.shape, function.lower(), f"{b.shape} is not the last axes of {a.shape}")
    values = (Value("a", b.size), Value("b", b.size, last_only=True))[: len(inputs)]
    op = Map(inputs=values, outputs=_values(b.size), function=function)
    return run(op, inputs, a.shape, a.size // b.size, device)


def copy(x: Operand, device: str | None = None) -> Activation:
    return _map("Copy", device, x)


def silu(x: Operand, device: str | None = None) -> Activation:
    return _map("SiLU", device, x)


def swiglu(gate: Operand, up: Operand, device: str | None = None) -> Activation:
    """`silu(gate) * up`."""
    return _map("SwiGLU", device, gate, up)


def mul(a: Operand, b: Operand, device: str | None = None) -> Activation:
    """`b` has the shape of `a`, or of its last axes."""
    return _map("Mul", device, a, b)


def add(a: Operand, b: Operand, device: str | None = None) -> Activation:
    """`b` has the shape of `a`, or of its last axes."""
    return _map("Add", device, a, b)
