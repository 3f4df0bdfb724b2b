"""A launch, and what its grid depends on."""

from dataclasses import dataclass
from typing import Any

from ...common.units import round_up
from .sources import MAX_BLOCK_THREADS, WARP, KernelSpec


@dataclass(frozen=True)
class Chip:
    arch: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int  # the most that one block can have


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    args: Any
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int = 0


def threads_for(jobs: int) -> int:
    """Return the size of a block with a thread for each job, as far as that goes."""
    return min(round_up(jobs, WARP), MAX_BLOCK_THREADS)
