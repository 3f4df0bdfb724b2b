"""Records the results that the notebooks show to a reader without a GPU."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import workbench as wb

from .common import LLAMA_1B, LLAMA_8B, QWEN_30B, parser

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


def record_smollm2(out: Path) -> None:
    print(wb.bench(wb.load_default(), tokens=64, repeats=6, out=out / "smollm2", progress=False))


def record_traces(out: Path) -> None:
    for mode in ("eager", "replay"):
        with tempfile.TemporaryDirectory() as scratch:
            trace = wb.trace("random:tiny", "-ngl 3", prompt=16, tokens=3, mode=mode, out=scratch, progress=False)
            assert trace.results
            slim_export(Path(scratch, "trace.sqlite"), trace.results.save(out / f"trace-{mode}") / "trace.sqlite")


def record_dense(out: Path) -> None:
    placements = ["cpu", "-ngl 16", "--n-cpu-ffn 32", "gpu"]
    print(wb.bench(LLAMA_8B, placements, 0, 8, [0, 8192, 16384], repeats=2, out=out / "llama-8b", progress=False))


def record_experts(out: Path) -> None:
    placements = ["experts-cpu", "--n-cpu-moe 24", "-ngl 25"]
    print(wb.bench(QWEN_30B, placements, 0, 16, [0, 8192, 16384], repeats=2, out=out / "moe", progress=False))
    print(wb.bench(QWEN_30B, ["gpu"], 2048, 0, repeats=2, out=out / "moe-routing", progress=False))


def record_residencies(out: Path) -> None:
    placements = ["gpu", "gpu-f16", "gpu-f32", "streamed", "naive", "attention", "cpu"]
    print(wb.bench(LLAMA_1B, placements, 0, 8, repeats=2, out=out / "residency", progress=False))
    for cold in (False, True):
        print(wb.bench(LLAMA_1B, "cpu", 0, 4, repeats=2, cold=cold, out=out / "disk", progress=False))
    placements = ["-ngl 1", "-ngl 1 --no-op-offload"]
    print(wb.bench(LLAMA_1B, placements, [32, 512], 0, repeats=2, out=out / "offload", progress=False))


def main() -> None:
    examples = {
        record.__name__.removeprefix("record_"): record
        for record in (record_smollm2, record_traces, record_dense, record_experts, record_residencies)
    }
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=examples, default=list(examples))
    arguments = options.parse_args()
    for name in arguments.only:
        examples[name](arguments.out)


if __name__ == "__main__":
    main()
