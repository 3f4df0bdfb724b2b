"""Records the results that the notebooks show to a reader without a GPU."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import workbench as wb

from .common import LLAMA_8B, parser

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


def main() -> None:
    out, smollm2 = parser(__doc__).parse_args().out, wb.load_default()
    print(wb.bench(smollm2, tokens=64, repeats=6, out=out / "smollm2", progress=False))
    placements = ["cpu", "-ngl 16", "-ot ffn_(gate|up|down)=CPU", "gpu"]
    print(wb.bench(LLAMA_8B, placements, 0, 8, [0, 4096, 16384], repeats=3, out=out / "llama-8b", progress=False))
    for mode in ("eager", "replay"):
        with tempfile.TemporaryDirectory() as scratch:
            trace = wb.trace("random:tiny", "-ngl 3", prompt=16, tokens=3, mode=mode, out=scratch, progress=False)
            assert trace.results
            slim_export(Path(scratch, "trace.sqlite"), trace.results.save(out / f"trace-{mode}") / "trace.sqlite")


if __name__ == "__main__":
    main()
