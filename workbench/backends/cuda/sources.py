"""Names each specialised kernel and writes its source. Needs no GPU."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...common.c_header import CDefinitions
from ..args import KERNEL_TABLE, SHARED_HEADERS, C
from ..tables import TABLES_HEADER, tables_header

KERNELS = Path(__file__).with_name("kernels")
FRAME = CDefinitions(KERNELS / "frame.h")
OPTIONS = ("-std=c++17", "-default-device")

# The constants of each kernel, which launches must agree with.
COMMON, MATVEC, MATMUL, ROUTER, EXPERTS, RECURRENT, INDEXER, ARRAYS, ARRAY_PRODUCTS = (
    CDefinitions(KERNELS / f"{name}.cuh")
    for name in ("common", "matvec", "matmul", "router", "experts", "recurrent", "indexer", "arrays", "array_products")
)
WARP: int = COMMON.WARP
MAX_BLOCK_THREADS = 1024


@dataclass(frozen=True)
class KernelSpec:
    """`name` is what profilers show. The kernel calls `function` of `header` with an `args` struct."""

    name: str
    header: str
    function: str
    args: str
    threads: int = MAX_BLOCK_THREADS
    blocks: int = 1  # for which an SM's registers must suffice

    @property
    def entry(self) -> str:
        return (
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.blocks})\n'
            f"{self.name}(const {self.args} args, const Frame frame) {{ {self.function}(args, frame); }}\n"
        )


def _plain(header: str, function: str, args: str) -> KernelSpec:
    return KernelSpec(f"wb_{function}", header, function, args)


BEGIN_RUN = _plain("control.cuh", "begin_run", "BeginArgs")
STAMP = _plain("control.cuh", "stamp", "BeginArgs")
EXPORT_STAMPS = _plain("control.cuh", "export_stamps", "ExportArgs")
EXPORT_CLOCK = _plain("control.cuh", "export_clock", "ExportArgs")
TO_HALVES = _plain("matmul.cuh", "to_halves", "LinearArgs")
ROUTER_TOKENS = KernelSpec("wb_router_tokens", "router.cuh", "router_tokens", "LinearArgs", ROUTER.ROUTER_THREADS, 2)

CacheRows = tuple[int, int]  # their size and their CacheType
_CACHE_TYPES = C.enums["CacheType"]
_CACHE_NAMES = {C.CACHE_F16: "", C.CACHE_BF16: "bf", C.CACHE_Q8_0: "q8", C.CACHE_Q4_0: "q4"}


def from_table(kernel: int, header: str, *sizes: int, threads: int = MAX_BLOCK_THREADS) -> KernelSpec:
    """Return the kernel of this number in args.h, for the `sizes` that are its template's parameters."""
    _, function, args = KERNEL_TABLE[kernel]
    parameters = f"<{', '.join(map(str, sizes))}>" if sizes else ""
    return KernelSpec("_".join(("wb", function, *map(str, sizes))), header, function + parameters, args, threads)


def gather(dtype: str) -> KernelSpec:
    return KernelSpec(f"wb_gather_{dtype}", "rows.cuh", f"gather<{dtype}>", "GatherArgs", 256)


def _linear(kind: str, formats: tuple[str, ...], gated: bool, size: int, threads: int, blocks: int = 1) -> KernelSpec:
    name = "_".join(("wb", kind, *["gated"] * gated, *formats, f"x{size}"))
    function = f"{kind}<{str(gated).lower()}, {size}, {', '.join(formats)}>"
    return KernelSpec(name, f"{kind}.cuh", function, "LinearArgs", threads, blocks)


def matvec(formats: tuple[str, ...], gated: bool, lanes: int = WARP) -> KernelSpec:
    """So many `lanes` share a pair of rows."""
    return _linear("matvec", tuple(sorted(set(formats))), gated, lanes, MATVEC.MATVEC_THREADS)


def matmul(formats: tuple[str, ...], gated: bool, tokens: int = MATMUL.MANY_TOKENS, blocks: int = 1) -> KernelSpec:
    """A block takes so many `tokens`, and so many `blocks` share an SM."""
    return _linear("matmul", formats, gated, tokens, MATMUL.MATMUL_THREADS, blocks)


def router_token(loads: int) -> KernelSpec:
    name = f"wb_router_token_{loads}"
    return KernelSpec(name, "router.cuh", f"router_token<{loads}>", "LinearArgs", ROUTER.ROUTER_THREADS)


def group_slots(tokens: int) -> KernelSpec:
    return KernelSpec(f"wb_group_slots_{tokens}", "experts.cuh", f"group_slots<{tokens}>", "LinearArgs")


def _cache_rows(rows: CacheRows, stride: int) -> str:
    return f"CacheRows<{rows[0]}, {_CACHE_TYPES[rows[1]]}, {stride}>"


def _cache_name(rows: CacheRows) -> str:
    return f"{rows[0]}{_CACHE_NAMES[rows[1]]}"


def indexer(stage: str, keys: CacheRows) -> KernelSpec:
    """`stage` is store or score."""
    name, function = f"wb_indexer_{stage}_{_cache_name(keys)}", f"indexer_{stage}<{_cache_rows(keys, keys[0])}>"
    warps = INDEXER.STORING_WARPS if stage == "store" else 8
    return KernelSpec(name, "indexer.cuh", function, "IndexerArgs", WARP * warps)


def attention(
    stage: str, keys: CacheRows, values: CacheRows, rows: int = 16, latent: bool = False, sparse: bool = False
) -> KernelSpec:
    """`stage` is prepare, prefill or decode. A warp takes `rows` query heads at a time: in prefill, 8 or 16."""
    sides = keys, values
    parameters = [_cache_rows(side, keys[0] if latent else side[0]) for side in sides]
    name = "_".join(["wb_attention", stage, *map(_cache_name, sides), *["latent"] * latent])
    warps = 4 if stage == "prefill" else 8
    if stage == "prefill":
        parameters.append(str(rows // 8))
    if stage == "decode":
        parameters.append(str(rows))
        name += f"_x{rows}"
    if stage != "prepare":
        parameters.append(str(sparse).lower())
        name += "_sparse" * sparse
    header = "attention_decode.cuh" if stage == "decode" else "attention.cuh"
    return KernelSpec(name, header, f"attention_{stage}<{', '.join(parameters)}>", "AttentionArgs", WARP * warps)


def source(*specs: KernelSpec) -> str:
    """One self-contained text, so that CuPy's cache, which is keyed by it, sees every change."""
    included: set[str] = set()

    def expand(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        return re.sub(r'#include "(.+)"', lambda match: expand(match[1]), _text(name))

    return "".join(expand(spec.header) for spec in specs) + "".join(spec.entry for spec in specs)


@cache
def _text(name: str) -> str:
    if name == TABLES_HEADER:
        return tables_header()
    shared = {path.name: path for path in SHARED_HEADERS}
    return shared.get(name, KERNELS / name).read_text(encoding="utf-8").replace("#pragma once", "")
