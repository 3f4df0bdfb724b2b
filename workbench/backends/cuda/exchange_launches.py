"""The kernels of exchange.cuh and their grids. Needs no GPU."""

from typing import Any

from ...common.c_header import CDefinitions
from .launches import Chip, Launch
from .sources import KERNELS, MAX_BLOCK_THREADS, KernelSpec

_FETCH_THREADS: int = CDefinitions(KERNELS / "exchange.cuh").FETCH_THREADS
_BLOCKS_BESIDE = 16  # enough to fill a link, while the other SMs compute
_BLOCKS_ALONE = 96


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
    )
}


def plan_exchange_launches(function: str, args: Any, chip: Chip) -> list[Launch]:
    kernel = EXCHANGE_KERNELS[function]
    if function == "fetch_misses":
        blocks = min(_BLOCKS_ALONE, chip.sm_count)
    elif function in ("fetch", "fetch_tensor"):
        blocks = min(_BLOCKS_BESIDE, max(chip.sm_count // 6, 1))
    else:
        blocks = 1
    return [Launch(kernel, args, (blocks,), kernel.threads)]
