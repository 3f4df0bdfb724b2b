"""Settles the `attention` preset: how many blocks' attention the GPU has room for."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from ..backends import get_backend
from ..device_names import CPU
from ..placement import Placement
from ..schedule import Schedule
from .residence import LATE_BYTES, vram_limits


def fit(placement: Placement, blocks: int, vram: int | None, schedule: Callable[[Placement], Schedule]) -> Placement:
    """`placement` with the largest -ngl that leaves its headroom free."""
    if placement.headroom is None or placement.gpu == CPU:
        return placement
    held, limits = vram_limits(get_backend(placement.gpu), vram)
    room = min(limits.values()) - held - max(placement.headroom, 2 * LATE_BYTES)

    def with_layers(count: int) -> Placement:
        return replace(placement, gpu_layers=count, headroom=None)

    def overflows(count: int) -> bool:
        return sum(b.bytes for b in schedule(with_layers(count)).buffers() if b.device != CPU) > room

    most = blocks + 1 if placement.gpu_layers is None else min(placement.gpu_layers, blocks + 1)
    return with_layers(bisect_left(range(1, most + 1), True, key=overflows))
