"""Calibrates a machine, prices schedules on it, and finds the fastest placement for a budget."""

from .calibration import calibrate
from .machine import Machine
from .planner import plan, predict
from .plans import Plan

__all__ = ["Machine", "Plan", "calibrate", "plan", "predict"]
