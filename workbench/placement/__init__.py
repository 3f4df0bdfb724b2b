"""Which device holds each weight and each KV cache, in llama.cpp's terms. Knows nothing of kernels."""

from .placement import Placement
from .rules import Rule

__all__ = ["Placement", "Rule"]
