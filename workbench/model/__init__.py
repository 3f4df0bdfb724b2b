"""A GGUF file as a header, a configuration and memory-mapped tensors. Knows nothing of devices."""

from .model import Model
from .tensor import Tensor

__all__ = ["Model", "Tensor"]
