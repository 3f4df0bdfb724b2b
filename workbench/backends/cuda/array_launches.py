"""Chooses the kernels and grids for the array kernels. Needs no GPU."""

from typing import Any

from ...common.units import ceil_div
from ..args import C
from ..arrays import A
from .grids import Chip, Launch
from .sources import ARRAY_PRODUCTS, ARRAYS, MAX_BLOCK_THREADS, WARP, KernelSpec

_THREADS, _HELD, _TILE = ARRAYS.THREADS, ARRAYS.HELD, ARRAY_PRODUCTS.TILE
_BLOCKS_PER_SM = 32
_FORMATS = {getattr(C, name): name for name in ("F32", "F16", "BF16")}
_EACH = {index: name for name, index in vars(A).items() if name.startswith("EACH_")}
_ROW = {index: name for name, index in vars(A).items() if name.startswith("ROW_")}


def _spec(header: str, function: str, args: Any, *parameters: object, threads: int = _THREADS) -> KernelSpec:
    texts = [str(parameter) for parameter in parameters]
    name = "_".join(["wb", function, *(text.removeprefix("EACH_").removeprefix("ROW_") for text in texts)])
    instance = f"arrays::{function}<{', '.join(texts)}>" if texts else f"arrays::{function}"
    return KernelSpec(name, f"array_{header}.cuh", instance, type(args).__name__, threads)


def _pack(run: int, *types: int) -> int:
    """How many numbers of a run move in one instruction."""
    wide = 4 if C.F32 in types else 8
    return wide if run % wide == 0 else 1


def _held(pack: int) -> int:
    """How many numbers a thread keeps in registers."""
    return _HELD * max(pack, 4)


def plan_array_launches(kernel: str, a: Any, weight_type: str, chip: Chip) -> list[Launch]:
    def launch(spec: KernelSpec, blocks: int, threads: int = _THREADS) -> Launch:
        return Launch(spec, a, (min(blocks, _BLOCKS_PER_SM * chip.sm_count),), threads)

    match kernel:
        case "each":
            spec = _spec("passes", kernel, a, _EACH[a.function], _FORMATS[a.in_type], _FORMATS[a.out_type])
            return [launch(spec, ceil_div(a.count, _THREADS * _held(_pack(0, a.in_type, a.out_type))))]
        case "each_row":
            pack = _pack(a.size, a.in_type, a.out_type)
            a.lanes = min(1 << (ceil_div(a.size, _held(pack)) - 1).bit_length(), MAX_BLOCK_THREADS)
            types, threads = (_FORMATS[a.in_type], _FORMATS[a.out_type]), max(a.lanes, _THREADS)
            spec = _spec("passes", kernel, a, _ROW[a.function], *types, pack, threads=MAX_BLOCK_THREADS)
            return [launch(spec, ceil_div(a.rows, threads // a.lanes), threads)]
        case "batch_norm":
            pack = _pack(a.plane, a.type)
            blocks = ceil_div(a.batch * a.channels * ceil_div(a.plane, WARP * _held(pack)), _THREADS // WARP)
            stages = [("piece_moments", blocks), ("channel_moments", a.channels)] * a.training + [(kernel, blocks)]
            return [launch(_spec("passes", stage, a, _FORMATS[a.type], pack), count) for stage, count in stages]
        case "product":
            tiles = a.batch * ceil_div(a.m, _TILE) * ceil_div(a.n, _TILE)
            return [launch(_spec("products", kernel, a, _FORMATS[a.in_type]), tiles)]
        case "conv2d" | "max_pool2d":
            pixels = a.batch * a.window.out[0] * a.window.out[1]
            tiles = ceil_div(a.filters, _TILE) * ceil_div(pixels, _TILE)
            blocks = tiles if kernel == "conv2d" else ceil_div(pixels * a.channels, _THREADS)
            return [launch(_spec("products", kernel, a, _FORMATS[a.type]), blocks)]
        case "dequantise":
            return [launch(_spec("extras", "widen", a, weight_type), ceil_div(a.rows * a.columns, WARP * _THREADS))]
        case "delay":
            return [launch(_spec("extras", kernel, a), 1, 1)]
    raise ValueError(f"unknown array kernel {kernel}")
