"""Remembers the schedules of a program, since building them is most of a prediction's cost."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from ..common.device_names import CPU
from ..common.engines import WORKBENCH
from ..placement import Placement
from ..program import Program
from ..schedule import Schedule, build_schedule
from ..schedule.expert_cache import unusable_cache

_MOST_KEPT = 128  # for each program
# A schedule holds a copy of its program, so the original's end frees them all.
_built: WeakKeyDictionary[Program, dict[tuple[Placement, int, int, bool], Schedule]] = WeakKeyDictionary()


def fused_schedule(program: Program, placement: Placement, context: int, batch: int, engine: str) -> Schedule:
    """Return the fused schedule. Only our engine's has the expert cache and borrowed KV caches in it.

    Placements that differ only in what is not in it share its segments.
    """
    schedules = _built.setdefault(program, {})
    is_cached = engine == WORKBENCH and placement.moe_cache_mib > 0 and not unusable_cache(program, placement)
    built = placement if is_cached else placement.without_expert_cache()
    built, batch = replace(built, load_mode="mmap", moe_cache_cpu_share=None), min(batch, context)
    borrows = engine == WORKBENCH and placement.offload_batch is not None and built.kv_device(0, program.blocks) == CPU
    key = built, context, batch, borrows
    if key not in schedules:
        if len(schedules) == _MOST_KEPT:
            del schedules[next(iter(schedules))]
        schedules[key] = build_schedule(
            program, built, context, batch, fused=True, expert_cache=is_cached, borrows_caches=borrows
        )
    return replace(schedules[key], placement=placement)
