"""Hybrid ops for use in a cell. Each runs at once, in its own NVTX range and timer, on the CPU or a GPU."""

from .activation import Activation
from .functions import add, attention, copy, embed, linear, mul, rms_norm, rope, silu, softmax, swiglu
from .lanes import weight_cache

__all__ = [
    "Activation", "add", "attention", "copy", "embed", "linear", "mul", "rms_norm", "rope", "silu", "softmax",
    "swiglu", "weight_cache",
]  # fmt: skip
