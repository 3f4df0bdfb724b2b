"""Records the examples that the notebooks show to a reader without a GPU. `OUT` = data replaces those shipped.

The shapes are small and nothing is downloaded, to keep it short.
"""

import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import workbench as wb
from workbench import notebook as nb
from workbench.backends import get_backend
from workbench.sources.shapes import SHAPES

from .common import LLAMA_1B, parser, publish
from .op_lab import MLA_MATRICES

SMALL, DENSE, TINY = "random:smollm2-135m:Q8_0", LLAMA_1B, "random:tiny"
# Blocks of the real size, so that the devices overlap as they would, but few enough to generate in seconds.
MOE_SHAPE, MOE_BLOCKS = "qwen3-30b-a3b", 8
DEPTHS = [0, 16384]
LADDERS = {
    "add": ["1x4096", "4x4096", "16x4096", "64x4096", "256x4096", "1024x4096"],
    "matmul": ["32x32x32", "64x64x64", "128x128x128", "256x256x256", "512x512x512", "1024x1024x1024"],
}
GRANITE_ROUTING = Path(__file__).parents[1] / "tests" / "data" / "granite-routing.npz"

_KEPT = {
    "NVTX_EVENTS": "start, end, globalTid, text, textId, uint64Value, int64Value, uint32Value, int32Value",
    "CUPTI_ACTIVITY_KIND_KERNEL": "start, end, deviceId, streamId, globalPid, correlationId, shortName",
    "CUPTI_ACTIVITY_KIND_MEMCPY": "start, end, deviceId, streamId, globalPid, correlationId, bytes, copyKind",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, globalTid, correlationId",
}


def slim_export(source: Path, target: Path) -> None:
    """Only what Trace reads. A full export also holds the machine's paths, environment and host name."""
    with closing(sqlite3.connect(target)) as database:
        database.execute("ATTACH ? AS whole", (str(source),))
        for table, columns in _KEPT.items():
            database.execute(f"CREATE TABLE {table} AS SELECT {columns} FROM whole.{table}")
        database.execute(
            "CREATE TABLE StringIds AS SELECT id, value FROM whole.StringIds WHERE id IN "
            "(SELECT textId FROM main.NVTX_EVENTS UNION SELECT shortName FROM main.CUPTI_ACTIVITY_KIND_KERNEL)"
        )
        database.commit()


def save(results: wb.Results, folder: Path, timeline: wb.Results | None = None) -> Path:
    """Replace an example with what the notebooks read: no samples or expert counts, and one run's `timeline`."""
    if results.failures:
        raise SystemExit("\n".join(results.failures))
    print(results, flush=True)
    tables = results.tables | {"samples": None, "experts": None, "records": timeline and timeline.records}
    kept = wb.Results({name: table for name, table in tables.items() if table is not None}, results.meta)
    shutil.rmtree(folder, ignore_errors=True)
    kept.save(folder)
    for name in ("samples", "experts", "records", "gpus", "expert_cache"):
        if kept.tables[name].empty:
            (folder / f"{name}.csv").unlink()
    return folder


def bench(model: wb.Model | str, placements: Any, prompt: Any, tokens: int, **more: Any) -> wb.Results:
    return wb.bench(model, placements, prompt, tokens, progress=False, **{"repeats": 3} | more)


def record_smollm2(out: Path) -> None:
    save(bench(SMALL, None, 128, 32), out / "placements")


def record_dense(out: Path) -> None:
    model = wb.load(DENSE)
    results = bench(model, nb.splits(model), 0, 8, depth=DEPTHS)
    save(results, out / "depth", nb.mixed_run(results))


def record_experts(out: Path) -> None:
    name = f"{MOE_SHAPE}-{MOE_BLOCKS}-blocks"
    SHAPES[name] = replace(SHAPES[MOE_SHAPE], blocks=MOE_BLOCKS)
    model = wb.load(f"random:{name}:Q4_K_M:skewed")
    experts = [tensor for name, tensor in model.tensors.items() if name.endswith("_exps.weight")]
    pins = get_backend("cuda:0").pin(experts)  # once, for all the decoders
    results = bench(model, nb.expert_placements(model, 0.25), 0, 16, depth=DEPTHS)
    pins.clear()
    save(results, out / "experts", nb.cache_run(results))


def record_residencies(out: Path) -> None:
    placements = ["gpu", "gpu-f16", "gpu-f32", "streamed", "naive", "attention", "cpu"]
    save(bench(SMALL, placements, 0, 8), out / "residency")
    save(bench(DENSE, ["-ngl 1", "-ngl 1 --no-op-offload"], [32, 512], 0), out / "offload")


def record_traces(out: Path) -> None:
    for mode in ("eager", "replay"):
        with tempfile.TemporaryDirectory() as scratch:
            trace = wb.trace(TINY, "-ngl 3", prompt=0, tokens=3, mode=mode, out=scratch, progress=False)
            assert trace.results
            slim_export(Path(scratch, "trace.sqlite"), save(trace.results, out / f"trace-{mode}") / "trace.sqlite")


def record_ops(out: Path) -> None:
    how: dict[str, Any] = {"impls": "own", "seconds": 0.02, "progress": False}
    ways: dict[str, Any] = {"cache": "hot", "transfers": ["none", "activations"]}
    ladders = [wb.ops.sweep(op, shapes, "f16", **ways, **how) for op, shapes in LADDERS.items()]
    publish(pd.concat(ladders), out / "ladders.csv")
    publish(wb.ops.sweep("linear", MLA_MATRICES[:3], "bf16", cache="cold", **how), out / "matvec.csv")


def record_routing(out: Path) -> None:
    """Routing depends on no machine, and its model would have to be downloaded, so it is taken from the tests."""
    experts = np.load(GRANITE_ROUTING)["prose.experts"][:256]
    out.mkdir(parents=True, exist_ok=True)
    source = "256 tokens of prose, run by transformers in float32"
    wb.ExpertTrace(experts, 32, model_name="granite-3.1-1b-a400m-instruct", source=source).save(out / "routing.npz")


def main() -> None:
    steps = record_experts, record_smollm2, record_dense, record_residencies, record_ops, record_routing, record_traces
    examples = {record.__name__.removeprefix("record_"): record for record in steps}
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=examples, default=list(examples))
    arguments = options.parse_args()
    for name in arguments.only:
        started = time.perf_counter()
        examples[name](arguments.out / "examples")
        print(f"{name} took {time.perf_counter() - started:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()
