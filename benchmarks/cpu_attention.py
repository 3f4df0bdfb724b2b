"""What a position in the KV cache costs llama.cpp's decode on the CPU, for heads of many shapes.

The models have next to no weights, and enough blocks that their caches exceed a desktop CPU's.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.common.topology import default_threads
from workbench.common.units import MIB
from workbench.llamacpp.export import bench_arguments, work_arguments
from workbench.llamacpp.runner import run_llama_bench
from workbench.sources.shapes import Shape
from workbench.sources.synthetic import write_random_model

from .common import parser, publish

# Heads, KV heads and their size.
HEADS = [
    (16, 16, 128), (16, 8, 128), (32, 8, 64), (32, 8, 128), (8, 4, 256), (64, 8, 64), (28, 4, 128), (24, 3, 128),
    (32, 4, 128), (64, 8, 128), (32, 2, 128), (16, 2, 256), (24, 3, 256), (32, 1, 128), (16, 1, 512),
]  # fmt: skip
_SHALLOW, _POSITIONS_PER_THREAD = 16, 512  # each thread takes a part of the cache, for all heads
_CACHE_BYTES, _MOST_BLOCKS = 160 * MIB, 96
_BATCH, _TOKENS, _REPEATS = 512, 8, 15


def ns_per_position(llama_bench: str, heads: int, kv_heads: int, head_size: int, threads: int) -> float:
    """In one block."""
    depth = threads * _POSITIONS_PER_THREAD
    blocks = min(max(_CACHE_BYTES // (depth * kv_heads * head_size * 4), 1), _MOST_BLOCKS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "heads.gguf")
        shape = Shape("llama", blocks, 256, 256, heads, kv_heads, head_size, 1000, 2 * depth, 5e5)
        write_random_model(path, "heads", shape, "Q4_K_M")
        arguments = bench_arguments(wb.Placement.parse("-ngl 0 -dev none"), _BATCH, threads)
        arguments += work_arguments(path, 0, _TOKENS, f"{_SHALLOW},{depth}")
        shallow, deep = (np.median(test.wall_us) for test in run_llama_bench(llama_bench, arguments, _REPEATS, False))
    return float(1e3 * (deep - shallow) / _TOKENS / (depth - _SHALLOW) / blocks)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", required=True)
    options.add_argument("--threads", type=int, default=default_threads())
    arguments = options.parse_args()
    table = pd.DataFrame(HEADS, columns=["heads", "kv_heads", "head_size"]).assign(threads=arguments.threads)
    table["ns_per_position"] = [ns_per_position(arguments.llama_bench, *heads, arguments.threads) for heads in HEADS]
    publish(table, arguments.out / "cpu_attention.csv")


if __name__ == "__main__":
    main()
