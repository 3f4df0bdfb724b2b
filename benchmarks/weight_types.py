"""Decode speed per weight type: GB/s of the big matvecs, and tokens/s on the CPU against llama.cpp."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.opset.limits import DENSE_TYPES, WEIGHT_TYPES
from workbench.results import Results
from workbench.sources.shapes import Shape
from workbench.sources.synthetic import random_layout
from workbench.sources.writer import PlannedTensor, write_gguf

from .common import parser, publish

# Two blocks of an 8B model. The vocabulary is tiny, so that the head hardly counts.
SHAPE = Shape("llama", 2, 4096, 14336, 32, 8, 128, 512, 4096, 5e5)
BIG_CALL_WEIGHTS = SHAPE.width * SHAPE.ffn_width
THREADS, REPEATS, FEWEST_TOKENS = 2, 3, 8
PEER_LACKS = ("Q8_K",)  # llama.cpp has it for activations only
SCALED = ("NVFP4", "F8_E4M3")  # converted files have a scale beside each matrix of these types


def matvec_gb_per_s(results: Results, dtype: str) -> float | None:
    """Over the FFN's matrices of that type: the ops with at least two flops for each weight of one."""
    if not (results.runs["status"] == "ok").any():
        return None
    ops = results.roofline()
    big = ops[(ops["dtype"] == dtype) & (ops["flops"] >= 2 * BIG_CALL_WEIGHTS * ops["calls"])]
    return float(big["bytes"].sum() / big["total_us"].sum() / 1e3) if len(big) else None


def write_model(path: Path, dtype: str, placement: str) -> None:
    shape = SHAPE if dtype not in DENSE_TYPES else replace(SHAPE, blocks=1)  # one dense block outgrows the caches
    if placement == "cpu":
        shape = replace(shape, blocks=2 * shape.blocks)  # a server's L3 cache is larger than a GPU's L2
    metadata, tensors = random_layout("8b-rows", shape, f"{dtype}-pure")
    if dtype in SCALED:
        matrices = [tensor.name for tensor in tensors if tensor.dtype == dtype and tensor.name.startswith("blk.")]
        for name in matrices:
            tensors.append(PlannedTensor(name.replace(".weight", ".scale"), "F32", (1,), lambda: [np.float32([0.9])]))
    write_gguf(path, shape.architecture, metadata, tensors)


def measure(dtype: str, path: Path, placement: str, llama_bench: str | None, threads: int) -> dict[str, object]:
    write_model(path, dtype, placement)
    peer = None if dtype in PEER_LACKS else llama_bench
    tokens = max(FEWEST_TOKENS, threads)  # many threads would make a repeat too short to time
    results = wb.bench(path, placement, 0, tokens, threads=threads, repeats=REPEATS, llama_bench=peer, progress=False)
    row: dict[str, object] = {"dtype": dtype, "placement": placement, "gb_per_s": matvec_gb_per_s(results, dtype)}
    if peer and not results.failures:
        speeds = results.against_peer().iloc[0]
        row |= speeds[["tokens_per_s", "peer_tokens_per_s", "ratio"]].to_dict()
        row["peer_gb_per_s"] = wb.load(path).nbytes * speeds["peer_tokens_per_s"] / 1e9
    for failure in results.failures:
        print(f"{dtype}: {failure}", flush=True)
    return row


def main() -> None:
    options = parser(__doc__)
    options.add_argument("placement", choices=["cpu", "gpu"])
    options.add_argument("--llama-bench", help="built natively; without it there are no ratios")
    options.add_argument("--types", nargs="+", choices=WEIGHT_TYPES, default=WEIGHT_TYPES)
    options.add_argument("--threads", type=int, default=THREADS, help="of both engines; default: %(default)s")
    options.add_argument("--sweeps", type=int, default=1, help="over all types, for a machine whose speed drifts")
    arguments = options.parse_args()
    rows = []
    for dtype in arguments.sweeps * list(arguments.types):
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"{dtype}.gguf")
            rows.append(measure(dtype, path, arguments.placement, arguments.llama_bench, arguments.threads))
    by_type = pd.DataFrame(rows).groupby(["dtype", "placement"], sort=False)
    table = by_type.median().assign(sweeps=by_type.size())
    if "ratio" in table and arguments.sweeps > 1:
        table = table.assign(lowest_ratio=by_type["ratio"].min(), highest_ratio=by_type["ratio"].max())
    publish(table.reset_index(), arguments.out / f"weight_types_{arguments.placement}.csv")


if __name__ == "__main__":
    main()
