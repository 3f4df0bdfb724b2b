"""What a piece of work asks of a machine, and what it then costs.

An op costs its launches, plus the larger of the time for its bytes and the time for its FLOPs.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from ..opset import Attention, Experts, Linear, Op
from ..opset.recurrent import Recurrent
from .facts import REFERENCE_TYPE, Device, Efficiency, is_relative_to_our_rate
from .type_rates import matvec_us

STAGING_GB_PER_S = 10.0  # at which one core fills a pinned buffer
# Bytes and FLOPs never overlap perfectly, so the maximum is rounded off: where the two are equal it adds 19%.
_SHARPNESS = 4
# Experts' popularity is taken as gamma-distributed with this shape. Replies of models with 128 experts have about 0.2.
_ROUTING_EVENNESS = 0.3
_EMPTY_SLOTS = 64  # a GPU multiplies whole tiles, so each expert that is used costs about this many more slots

Number = TypeVar("Number", float, np.ndarray)


class Demand(NamedTuple):
    """Work of one kind, with the times that it would take at the machine's own limits."""

    name: str  # of the kind of work, such as "gpu matvec"
    launches: float
    memory_us: float = 0
    compute_us: float = 0

    def us(self, efficiency: Efficiency) -> float:
        return work_us(self.launches, self.memory_us, self.compute_us, **vars(efficiency))


def work_us(
    launches: Number, memory_us: Number, compute_us: Number, launch_us: Number, bandwidth: Number, compute: Number
) -> Number:
    larger = ((memory_us / bandwidth) ** _SHARPNESS + (compute_us / compute) ** _SHARPNESS) ** (1 / _SHARPNESS)
    return launches * launch_us + larger


def efficiency_for(demand: Demand, us: float, usual_bandwidth: float) -> Efficiency:
    """Return shares at which `demand` takes `us`, or else its least time. Bandwidth stays the usual if it can."""
    most_compute = 100.0 if is_relative_to_our_rate(demand.name) else 1.0
    us = max(us, demand.memory_us)
    bandwidth = min(max(usual_bandwidth, demand.memory_us / (0.9 * us)), 1.0)
    compute_us = max(us**_SHARPNESS - (demand.memory_us / bandwidth) ** _SHARPNESS, 0) ** (1 / _SHARPNESS)
    return Efficiency(0.0, bandwidth, demand.compute_us / max(compute_us, demand.compute_us / most_compute))


def kind_of(op: Op, tokens: int) -> str:
    if isinstance(op, Linear):
        product = "matvec" if op.inputs[0].rows(tokens) == 1 else "matmul"
        return f"experts {product}" if isinstance(op, Experts) else product
    if isinstance(op, Attention | Recurrent):
        kind = "attention" if isinstance(op, Attention) else "recurrent"
        return kind if tokens == 1 else f"prefill {kind}"
    return "other"


def share_of_experts_used(op: Op, tokens: int) -> float:
    """Return the share of an op's weights that a pass reads, with routing as skewed as real models'."""
    if not isinstance(op, Experts):
        return 1.0
    slots_per_expert = op.slots(tokens) / op.routing.experts
    share = 1 - (1 + slots_per_expert / _ROUTING_EVENNESS) ** -_ROUTING_EVENNESS
    return max(share, op.routing.used / op.routing.experts)


def bytes_moved(op: Op, tokens: int, position: int) -> float:
    if not isinstance(op, Experts):
        return op.bytes_moved(tokens, position)
    activations = sum(value.nbytes(tokens) for value in op.inputs + op.outputs)
    return activations + share_of_experts_used(op, tokens) * sum(tensor.nbytes for tensor in op.tensors)


def op_demand(op: Op, side: str, device: Device, tokens: int, position: int, launches: float) -> Demand:
    """Return what one pass of an op asks of a device, with all its cores."""
    kind = kind_of(op, tokens)
    memory_us = bytes_moved(op, tokens, position) / device.read_gb_per_s / 1e3
    compute_us = op.flops(tokens, position) / device.peak_gflop_per_s / 1e3
    if kind.endswith("matvec"):  # unpacking the weights is the work
        compute_us = sum(matvec_us(weight, device) for weight in op.weights) * share_of_experts_used(op, tokens)
    elif kind.endswith("matmul"):
        compute_us *= _matmul_slowness(op, device)
        if isinstance(op, Experts) and side == "gpu":
            used = share_of_experts_used(op, tokens) * op.routing.experts
            compute_us *= 1 + _EMPTY_SLOTS * used / op.slots(tokens)
    return Demand(f"{side} {kind}", launches, memory_us, compute_us)


def _matmul_slowness(op: Op, device: Device) -> float:
    """Return how many times slower the op's weight types are multiplied than the reference type; at least 1."""
    rates, reference = device.matmul_gflop_per_s, device.matmul_gflop_per_s[REFERENCE_TYPE]
    slowed = sum(weight.size * reference / rates.get(weight.dtype, reference) for weight in op.weights)
    return max(slowed / sum(weight.size for weight in op.weights), 1)
