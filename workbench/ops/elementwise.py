"""The ops that take each number on its own."""

from __future__ import annotations

from typing import Any

from . import operands
from .activation import float_type
from .dispatch import hybrid
from .job import Job
from .operands import Operand, Weight, activation, activations, real_number, require


def _unary(title: str, flops: int, x: Operand, **settings: Any) -> Job:
    x = activation(x)
    return Job(title, {"x": x, **settings}, [(x.shape, settings.get("dtype", x.dtype))], flops * x.size)


def _binary(title: str, flops: int, **given: Operand) -> Job:
    a, b = inputs = activations(title.lower(), **given)
    require(a.shape[-len(b.shape) :] == b.shape, title.lower(), f"{b.shape} is not the last axes of {a.shape}")
    return Job(title, dict(zip(given, inputs, strict=True)), [(a.shape, a.dtype)], flops * a.size)


@hybrid
def copy(x: Operand) -> Job:
    return _unary("Copy", 0, x)


@hybrid
def cast(x: Operand, dtype: Any) -> Job:
    """To f32, f16 or bf16. Rounds to nearest even, and what is too large becomes infinite."""
    return _unary("Cast", 0, x, dtype=float_type(dtype))


@hybrid
def dequantize(weight: Weight, dtype: Any = "f32") -> Job:
    """The numbers of a Tensor of any supported type, as f32, f16 or bf16."""
    tensor, dtype = operands.weight(weight, "weight"), float_type(dtype)
    return Job("Dequantize", {"weight": tensor, "dtype": dtype}, [(tensor.shape, dtype)], 2 * tensor.size)


@hybrid
def scale(x: Operand, factor: float) -> Job:
    return _unary("Scale", 1, x, factor=real_number("factor", factor))


@hybrid
def relu(x: Operand) -> Job:
    return _unary("ReLU", 1, x)


@hybrid
def sigmoid(x: Operand) -> Job:
    return _unary("Sigmoid", 4, x)


@hybrid
def tanh(x: Operand) -> Job:
    return _unary("Tanh", 5, x)


@hybrid
def gelu(x: Operand, approximate: bool = False) -> Job:
    """`x` times the normal distribution's mass below it. `approximate` takes the tanh form, as llama.cpp does."""
    require(isinstance(approximate, bool), "gelu", f"approximate must be True or False, not {approximate!r}")
    return _unary("GELU", 8, x, approximate=approximate)


@hybrid
def silu(x: Operand) -> Job:
    return _unary("SiLU", 4, x)


@hybrid
def swiglu(gate: Operand, up: Operand) -> Job:
    """`silu(gate) * up`."""
    return _binary("SwiGLU", 5, gate=gate, up=up)


@hybrid
def mul(a: Operand, b: Operand) -> Job:
    """`b` has the shape of `a`, or of its last axes."""
    return _binary("Mul", 1, a=a, b=b)


@hybrid
def add(a: Operand, b: Operand) -> Job:
    """`b` has the shape of `a`, or of its last axes."""
    return _binary("Add", 1, a=a, b=b)
