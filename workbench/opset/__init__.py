"""One definition per op: what it reads and writes, what it costs, and its NumPy reference."""

from .definitions import Attention, Embed, Linear, Map, Op, RMSNorm, Rope, Softmax
from .experts import Combine, Experts, Route, Routing
from .operands import KVSpec, Norm, Projection, Rotation, Value, is_dense

__all__ = [
    "Attention", "Combine", "Embed", "Experts", "KVSpec", "Linear", "Map", "Norm", "Op", "Projection",
    "RMSNorm", "Rope", "Rotation", "Route", "Routing", "Softmax", "Value", "is_dense",
]  # fmt: skip
