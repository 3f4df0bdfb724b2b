"""Remembers the schedules of a program, since building them is most of a prediction's cost."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from ..placement import Placement
from ..program import Program
from ..schedule import Schedule, build_schedule

_MOST_KEPT = 128  # for each program
# A schedule holds a copy of its program, so the original's end frees them all.
_built: WeakKeyDictionary[Program, dict[tuple[Placement, int, int], Schedule]] = WeakKeyDictionary()


def fused_schedule(program: Program, placement: Placement, context: int, batch: int) -> Schedule:
    """Return the fused schedule. Placements that differ only in load mode or expert cache share its segments."""
    schedules = _built.setdefault(program, {})
    key = replace(placement.without_expert_cache(), load_mode="mmap"), context, min(batch, context)
    if key not in schedules:
        if len(schedules) == _MOST_KEPT:
            del schedules[next(iter(schedules))]
        schedules[key] = build_schedule(program, *key, fused=True)
    return replace(schedules[key], placement=placement)
