"""One definition per op: what it reads and writes, what it costs, and its NumPy reference."""

from .definitions import Attention, Embed, Linear, Map, Op, RMSNorm, Rope, Splice
from .experts import Combine, Experts, HeadLinear, Route, Routing
from .ngrams import NgramEmbed
from .operands import CacheOrState, KVSpec, Norm, Projection, Rotation, StateSpec, Value, is_dense
from .recurrent import Convolution, DeltaRule, Scan, SelectiveScan
from .sparse import Indexer, SparseAttention
from .streams import AddToStreams, GateStreams, MixStreams

__all__ = [
    "AddToStreams", "Attention", "CacheOrState", "Combine", "Convolution", "DeltaRule", "Embed", "Experts",
    "GateStreams", "HeadLinear", "Indexer", "KVSpec", "Linear", "Map", "MixStreams", "NgramEmbed", "Norm", "Op",
    "Projection", "RMSNorm", "Rope", "Rotation", "Route", "Routing", "Scan", "SelectiveScan", "SparseAttention",
    "Splice", "StateSpec", "Value", "is_dense",
]  # fmt: skip
