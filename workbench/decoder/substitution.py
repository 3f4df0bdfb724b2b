"""Puts a user's kernels in the place of ours in an eager pass."""

import warnings
from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from typing import Any

from ..backends.arrays import Array, type_name
from ..backends.base import Compound, Queue
from ..backends.lowering import Addresses
from ..device_names import device_kind
from ..errors import WorkbenchWarning
from ..model import Tensor
from ..ops.kernels import Kernel, find_kernel
from ..opset import Linear, Map, Op, RMSNorm, Rope
from ..profile.labels import Label


def substitute(
    kernels: Sequence[Kernel], op: Op, label: Label, tokens: int, at: Addresses, queue: Queue
) -> tuple[Label, Compound] | None:
    """The work of the first kernel that does just what `op` does, if there is one."""
    if not kernels or not (call := _as_call(op, tokens, at)):
        return None
    name, dtype, arguments, out = call
    if not (kernel := find_kernel(kernels, name, label.device, dtype)):
        return None
    return replace(label, impl=kernel.name), Compound((kernel.step(queue, arguments, [out]),))


def warn_of_unused(kernels: Sequence[Kernel], labels: Sequence[Label]) -> None:
    used = {(label.impl, device_kind(label.device)) for label in labels}
    for kernel in kernels:
        if (kernel.name, kernel.kind) not in used:
            warnings.warn(f"{kernel} fits no op of this model in this placement", WorkbenchWarning, stacklevel=6)


def _as_call(op: Op, tokens: int, at: Addresses) -> tuple[str, str, list[Any], Array] | None:
    """The op of `wb.ops` that `op` amounts to: its name, type, arguments and output."""

    def weight(tensor: Tensor | None) -> Array | None:
        return None if tensor is None else Array.of_weight(tensor, at.weights[tensor].address)

    *inputs, out = (Array(at.value(v), (v.rows(tokens), v.width), "f32") for v in op.inputs + op.outputs[:1])
    match op:
        case Linear(projections=(only,)) if type(op) is Linear and len(inputs) == 1 and _plain(op, only, but="bias"):
            return "linear", type_name(only.matrix.dtype), [*inputs, weight(only.matrix), weight(only.bias)], out
        case RMSNorm(norm=norm) if len(inputs) == 1 and _plain(op, norm):
            return "rms_norm", "f32", [*inputs, weight(norm.weight), norm.epsilon], out
        case Rope(rotation=turn) if _plain(op, turn):
            x, out = (y.reshaped(y.shape[0], -1, turn.head_size) for y in (inputs[0], out))
            return "rope", "f32", [x, 0, weight(turn.frequencies), "adjacent" if turn.adjacent else "half"], out
        case Map(function="Copy" | "SiLU" | "SwiGLU" | "Mul" | "Add") if _plain(op):
            same_rows = all(x.shape[1] == out.shape[1] for x in inputs)
            return (op.function.lower(), "f32", inputs, out) if same_rows else None
    return None


def _plain(*parts: Any, but: str = "") -> bool:
    """Whether no option is set that a user's kernel would not be told of."""
    options = [(part, field) for part in parts for field in fields(part) if field.name not in ("layer", but)]
    return all(field.default is MISSING or getattr(part, field.name) == field.default for part, field in options)
