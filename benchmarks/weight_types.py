"""Decode speed per weight type: GB/s of the big matvecs, and tokens/s on the CPU against llama.cpp."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.backends import get_backend
from workbench.errors import DeviceUnavailableError
from workbench.model.tensor import block_size
from workbench.opset.weight_types import WEIGHT_TYPES
from workbench.results import Results
from workbench.sources.shapes import QUANTS, Shape
from workbench.sources.synthetic import write_random_model

from .common import parser, publish

# Two blocks of an 8B model. The vocabulary is tiny, so that the head, which has another type, hardly counts.
SHAPE = Shape("llama", 2, 4096, 14336, 32, 8, 128, 512, 4096, 5e5)
BIG_CALL_WEIGHTS = SHAPE.width * SHAPE.ffn_width
THREADS, REPEATS = 2, 2
PEER_LACKS = ("Q8_K",)  # llama.cpp has it for activations only


def has_gpu() -> bool:
    try:
        get_backend("cuda:0")
    except DeviceUnavailableError:
        return False
    return True


def matvec_gb_per_s(results: Results, dtype: str) -> float | None:
    """Over the FFN's matrices of that type: the ops with at least two flops for each weight of one."""
    if not (results.runs["status"] == "ok").any():
        return None
    ops = results.roofline()
    big = ops[(ops["dtype"] == dtype) & (ops["flops"] >= 2 * BIG_CALL_WEIGHTS * ops["calls"])]
    return float(big["bytes"].sum() / big["total_us"].sum() / 1e3) if len(big) else None


def measure(dtype: str, path: Path, llama_bench: str | None, on_gpu: bool) -> dict[str, object]:
    shape = SHAPE if block_size(dtype)[0] > 1 else replace(SHAPE, blocks=1)  # one dense block outgrows the caches
    plainest_mix = next(quant for quant, usual in QUANTS.items() if usual == dtype)
    write_random_model(path, "8b-rows", shape, plainest_mix)
    model, peer = wb.load(path), None if dtype in PEER_LACKS else llama_bench
    cpu = wb.bench(model, "cpu", prompt=0, tokens=4, threads=THREADS, repeats=REPEATS, llama_bench=peer, progress=False)
    row: dict[str, object] = {"dtype": dtype, "threads": THREADS, "cpu_gb_per_s": matvec_gb_per_s(cpu, dtype)}
    failures = cpu.failures
    if on_gpu:
        gpu = wb.bench(model, "gpu", prompt=0, tokens=16, repeats=REPEATS, progress=False)
        row["gpu_gb_per_s"] = matvec_gb_per_s(gpu, dtype)
        failures += gpu.failures
    if peer and not cpu.failures:
        row |= cpu.against_peer().iloc[0][["tokens_per_s", "peer_tokens_per_s", "ratio"]].to_dict()
    for failure in failures:
        print(f"{dtype}: {failure}", flush=True)
    return row


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", help="built natively; without it there are no ratios")
    options.add_argument("--types", nargs="+", choices=WEIGHT_TYPES, default=WEIGHT_TYPES)
    arguments = options.parse_args()
    rows, on_gpu = [], has_gpu()
    for dtype in arguments.types:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(dtype, Path(scratch, f"{dtype}.gguf"), arguments.llama_bench, on_gpu))
    publish(pd.DataFrame(rows), arguments.out / "weight_types.csv")


if __name__ == "__main__":
    main()
