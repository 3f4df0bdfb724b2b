"""Says what would fit when nothing does."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile

from ..errors import UnsupportedError
from ..schedule.schedule import CONTEXT_PADDING
from ..units import GIB, MIB, ceil_div, format_size
from .machine import OWN
from .search import Search
from .workload import Workload

_UNLIMITED, _FIRST_STEP = 2**50, 64 * MIB


def what_would_fit(search: Search, vram: int, ram: int) -> str:
    def enough(fits: Callable[[int], object], start: int, surely: int) -> str:
        """From a size below which nothing can fit, in growing steps."""
        sizes = takewhile(lambda size: size < surely, (start + _FIRST_STEP * 2**power for power in count()))
        return _at_least(next(filter(fits, sizes), surely))

    def variant(context: int, kv_types: tuple[str, str]) -> Search:
        work = Workload.checked(context, 0, None, 0, "decode")
        return Search(search.model, search.machine, work, search.engine, kv_types, search.fixed_batch)

    # Where speed does not matter, memory alone decides, and one search serves every budget.
    quick, context = variant(search.work.context, search.kv_types), search.work.context
    on_cpu, runtime = quick.cpu_alone(), search.machine.engines[OWN].runtime_bytes
    room = max(vram - runtime, 0)
    surely = quick.solved(vram, _UNLIMITED)[0].ram_bytes
    ways = [f"{enough(lambda size: quick.solved(vram, size), max(on_cpu.ram_bytes - room, ram), surely)} of RAM"]
    if search.machine.gpu and (roomy := quick.solved(_UNLIMITED, ram)):
        start = max(on_cpu.ram_bytes - ram + runtime, vram)
        ways.append(f"{enough(lambda size: quick.solved(size, ram), start, roomy[0].vram_needed_bytes)} of VRAM")
    shorter = context // 2
    if shorter >= CONTEXT_PADDING and variant(CONTEXT_PADDING, search.kv_types).solved(vram, ram):
        while shorter > CONTEXT_PADDING and not variant(shorter, search.kv_types).solved(vram, ram):
            shorter //= 2
        ways.append(f"a context of {max(shorter, CONTEXT_PADDING):,}")
    with suppress(UnsupportedError):
        if search.kv_types != ("q8_0", "q8_0") and variant(context, ("q8_0", "q8_0")).solved(vram, ram):
            ways.append("a q8_0 KV cache")
    message = (
        f"{search.model.name} with a context of {context:,} ({format_size(on_cpu.ram_bytes)}) does not fit in "
        f"{format_size(vram)} of VRAM and {format_size(ram)} of RAM. It would with {', or '.join(ways)}"
    )
    if disk := search.machine.disk_gb_per_s:
        message += f". Weights beyond RAM can be paged in from disk, at {disk:.2g} GB/s: raise ram to plan for that"
    return message


def _at_least(nbytes: int) -> str:
    """Rounded up, so that the figure as it is printed is enough."""
    return f"{ceil_div(nbytes * 100, GIB) / 100:.2f} GiB" if nbytes >= GIB else f"{ceil_div(nbytes, MIB)} MiB"
