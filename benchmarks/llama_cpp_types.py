"""The rate at which llama.cpp's CPU decodes each weight type when it has a GPU beside it, and so repacks nothing.

All types take turns in one llama-bench, so their files, 13 GB, are in the temporary folder together.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.common.topology import default_threads
from workbench.llamacpp.export import bench_arguments
from workbench.llamacpp.runner import run_llama_bench
from workbench.opset.limits import WEIGHT_TYPES

from .common import parser, publish
from .weight_types import PEER_LACKS, write_model

TYPES = [dtype for dtype in WEIGHT_TYPES if dtype not in PEER_LACKS]
_BATCH, _TOKENS, _REPEATS = 512, 4, 3


def measure(llama_bench: str, types: list[str], threads: int, sweeps: int) -> pd.DataFrame:
    """Return a row for each type and sweep."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {dtype: Path(folder, f"{dtype}.gguf") for dtype in types}
        for dtype, path in paths.items():
            write_model(path, dtype, "cpu")
        turns = sweeps * types
        arguments = bench_arguments(wb.Placement.parse("-ngl 0 -dev none"), _BATCH, threads)
        arguments += ["--repack", "0", "-p", "0", "-n", str(_TOKENS)]
        for dtype in turns:
            arguments += ["-m", str(paths[dtype])]
        tests = run_llama_bench(llama_bench, arguments, _REPEATS, needs_gpu=False)
        sizes = [paths[dtype].stat().st_size for dtype in turns]
    rates = [size * np.median(test.rates) / 1e9 for size, test in zip(sizes, tests, strict=True)]
    return pd.DataFrame({"dtype": turns, "threads": threads, "gb_per_s": rates})


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", required=True)
    options.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    options.add_argument("--threads", type=int, default=default_threads())
    options.add_argument("--sweeps", type=int, default=5, help="over all types, since a machine's speed drifts")
    arguments = options.parse_args()
    table = measure(arguments.llama_bench, arguments.types, arguments.threads, arguments.sweeps)
    rates = table.groupby(["dtype", "threads"], sort=False)["gb_per_s"]
    summary = rates.agg(gb_per_s="median", lowest_gb_per_s="min", highest_gb_per_s="max", sweeps="size")
    publish(summary.reset_index(), arguments.out / "llama_cpp_types.csv")


if __name__ == "__main__":
    main()
