"""Which experts a model's tokens chose, as data, and how often a cache of experts would have held them."""

from .counts import ExpertCounts
from .llama_cpp_policy import LlamaCppPolicy
from .policies import DecayingCounts, FixedSet, LeastRecentlyUsed
from .reading import RoutingSource, read_routing
from .simulator import Policy, TokenPolicy
from .steady import SteadyCounts
from .trace import POLICIES, ExpertTrace

__all__ = [
    "POLICIES",
    "DecayingCounts",
    "ExpertCounts",
    "ExpertTrace",
    "FixedSet",
    "LeastRecentlyUsed",
    "LlamaCppPolicy",
    "Policy",
    "RoutingSource",
    "SteadyCounts",
    "TokenPolicy",
    "read_routing",
]
