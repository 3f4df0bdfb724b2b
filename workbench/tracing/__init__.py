"""Timelines from NVIDIA's Nsight Systems: capturing them, and loading them as DataFrames."""

from .capture import trace
from .timeline import Trace

__all__ = ["Trace", "trace"]
