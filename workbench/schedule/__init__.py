"""A Program cut into one-device segments, with its transfers and buffers. Plain data; needs no GPU."""

from .schedule import Buffer, Schedule, build_schedule
from .segments import Segment, Transfer

__all__ = ["Buffer", "Schedule", "Segment", "Transfer", "build_schedule"]
