"""Runs one op on Activations."""

import weakref
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from ..backends.lowering import MAX_TOKENS, Addresses, lower
from ..device_names import device_name
from ..errors import WorkbenchError
from ..model import Tensor
from ..opset import Attention, Linear, Op
from ..opset.weight_types import check_weight_type
from ..opset.workspace import workspace_bytes
from ..profile.labels import op_label
from ..units import round_up
from .activation import Activation, as_floats
from .lanes import lane

Operand = Activation | ArrayLike
Weight = Tensor | ArrayLike

_converted: dict[int, Tensor] = {}  # by the id of a live array


def activation(x: Operand) -> Activation:
    return x if isinstance(x, Activation) else Activation(x)


def weight(given: Weight, what: str) -> Tensor:
    """An array becomes the same Tensor, and so a cache hit, for as long as it is unchanged."""
    if isinstance(given, Tensor):
        check_weight_type(given)
        return given
    dtype = "F16" if getattr(given, "dtype", None) == np.float16 else "F32"
    tensor = Tensor.from_array(as_floats(given, what), dtype, what)
    if not isinstance(given, np.ndarray):
        return tensor
    known = _converted.get(id(given))
    if known and (known.shape, known.dtype) == (tensor.shape, dtype) and np.array_equal(known.data, tensor.data):
        return known
    if not known:
        weakref.finalize(given, _converted.pop, id(given), None)
    _converted[id(given)] = tensor
    return tensor


def vector(given: Weight, what: str) -> Tensor:
    tensor = weight(given, what)
    if len(tensor.shape) != 1:
        raise WorkbenchError(f"{what} must be a vector, not of shape {tensor.shape}")
    return tensor if tensor.dtype == "F32" else Tensor.from_array(tensor.dequantize(), name=tensor.name)


@lru_cache(maxsize=16)
def ones(size: int) -> Tensor:
    return Tensor.from_array(np.ones(size), name="ones")


def run(
    op: Op,
    inputs: list[Activation],
    shape: tuple[int, ...],
    tokens: int,
    device: str | None,
    position: int = 0,
) -> Activation:
    """Run `op` on `device`, by default that of its first input, and wait for it."""
    if tokens > MAX_TOKENS and isinstance(op, Linear | Attention):
        raise WorkbenchError(f"{op.name} takes at most {MAX_TOKENS} rows at a time, not {tokens}")
    device = inputs[0].device if device is None else device_name(device)
    home = lane(device)
    with home.runner.lock:
        addresses = {value: x.ensure_on(device).address_on(device) for value, x in zip(op.inputs, inputs, strict=True)}
        out = home.allocate(op.outputs[0].nbytes(tokens))
        addresses[op.outputs[0]] = out.address
        # Attention gets a cache of its own for this call, after the workspace.
        workspace, positions = round_up(workspace_bytes(op, tokens), 256), position + tokens
        capacity = round_up(positions, 8)  # keeps the values aligned
        caches = [op.cache] if isinstance(op, Attention) else []
        scratch = home.scratch(workspace + sum(cache.nbytes(capacity) for cache in caches))
        weights = home.runner.acquire(op.tensors, keep=True)
        at = Addresses(addresses.__getitem__, weights, dict.fromkeys(caches, scratch + workspace), capacity, scratch)
        home.runner.run_once([(op_label(op, device, tokens), lower(op, tokens, at, positions))], position)
    return Activation.over(out, shape, device)
