"""The kernels of exchange.cuh and their grids. Needs no GPU."""

from typing import Any

from ...common.c_header import CDefinitions
from .grids import Chip, Launch
from .sources import KERNELS, MAX_BLOCK_THREADS, KernelSpec

_FETCH_THREADS: int = CDefinitions(KERNELS / "exchange.cuh").FETCH_THREADS
# Enough to fill a link. Those that run beside other work leave most SMs to it.
_MOST_BLOCKS = {"fetch_tensor": 22, "fetch": 22, "fetch_misses": 96, "copy_cache_rows": 32}
_SHARE_OF_SMS = {"fetch_tensor": 1 / 6, "fetch": 1 / 6, "fetch_misses": 1, "copy_cache_rows": 1 / 2}


def _spec(function: str, args: str, threads: int) -> KernelSpec:
    return KernelSpec(f"wb_{function}", "exchange.cuh", function, args, threads)


EXCHANGE_KERNELS = {
    spec.function: spec
    for spec in (
        _spec("post", "CrossingArgs", MAX_BLOCK_THREADS),
        _spec("collect", "CrossingArgs", MAX_BLOCK_THREADS),
        _spec("find_unused", "UnusedArgs", MAX_BLOCK_THREADS),
        _spec("fetch", "FetchArgs", _FETCH_THREADS),
        _spec("fetch_tensor", "FetchTensorArgs", _FETCH_THREADS),
        _spec("fetch_misses", "FetchMissesArgs", _FETCH_THREADS),
        _spec("copy_cache_rows", "CacheRowsArgs", _FETCH_THREADS),
    )
}


def plan_exchange_launches(function: str, args: Any, chip: Chip) -> list[Launch]:
    kernel = EXCHANGE_KERNELS[function]
    blocks = max(min(_MOST_BLOCKS.get(function, 1), round(_SHARE_OF_SMS.get(function, 1) * chip.sm_count)), 1)
    return [Launch(kernel, args, (blocks,), kernel.threads)]
