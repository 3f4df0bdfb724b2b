"""Measures cases, interleaved, and turns them into Results."""

from .sweep import bench

__all__ = ["bench"]
