"""Finds and runs nsys."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import WorkbenchError

CAPTURE_RANGE = "workbench capture"
_INSIDE_NSIGHT_COMPUTE = "nsight-compute*/**/host/target-linux-*/nsys"
_ROOTS = ("/usr/local/cuda*", "/opt/nvidia", "/usr/local", "/usr/lib", "/opt/cuda")


class NsysMissingError(WorkbenchError):
    """Nsight Systems is not installed."""


def find_nsys() -> Path:
    """`$WORKBENCH_NSYS`, the PATH, then the folders of CUDA, Nsight Systems, Nsight Compute and conda."""
    if chosen := os.environ.get("WORKBENCH_NSYS"):
        if not shutil.which(chosen):
            raise NsysMissingError(f"WORKBENCH_NSYS is {chosen}, which is not a program")
        return Path(chosen)
    if on_path := shutil.which("nsys"):
        return Path(on_path)
    named = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")] + [sys.prefix]
    named += [str(Path(ncu).parents[1]) for ncu in [shutil.which("ncu")] if ncu]
    for pattern in ("bin/nsys", "nsight-systems*/**/bin/nsys", _INSIDE_NSIGHT_COMPUTE):
        for root in [*(glob.escape(folder) for folder in named if folder), *_ROOTS]:
            if found := glob.glob(f"{root}/{pattern}", recursive=True):
                return Path(max(found))  # the latest version
    raise NsysMissingError(
        "nsys was not found. Install Nsight Systems from NVIDIA, or `conda install -c conda-forge nsight-compute`, "
        "which holds one; or set WORKBENCH_NSYS to its path. Without it, Profile.export_trace writes a timeline "
        "for ui.perfetto.dev"
    )


def profile(nsys: Path, command: list[str], report: Path, with_cuda: bool) -> str:
    """Run `command`, capturing its CAPTURE_RANGE into `report`. Returns what nsys and the command printed."""
    tracing = ["--trace=cuda,nvtx", "--cuda-graph-trace=node"] if with_cuda else ["--trace=nvtx"]
    return _run(
        nsys, "profile", *tracing, "--sample=none", "--cpuctxsw=none", "--capture-range=nvtx",
        f"--nvtx-capture={CAPTURE_RANGE}", "--capture-range-end=stop", "--env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0",
        f"--output={str(report).replace('%', '%%')}", *command,
    )  # fmt: skip


def require_report(report: Path, log: str) -> None:
    if report.exists():
        return
    if (stream := report.with_suffix(".qdstrm")).exists():
        raise WorkbenchError(qdstrm_advice(stream))
    raise WorkbenchError(f"nsys wrote no report. It said:\n{log[-2000:]}")


def qdstrm_advice(stream: Path) -> str:
    return (
        f"nsys left only {stream}: its importer did not start, most often for lack of libdw.so.1. Install libdw1 "
        f"and libelf1 (elfutils) and capture again, or convert this one with `QdstrmImporter -i {stream}`"
    )


def export_sqlite(report: Path) -> Path:
    """The SQLite export beside `report`, made unless it is there and newer."""
    export = report.with_suffix(".sqlite")
    if not export.exists() or export.stat().st_mtime < report.stat().st_mtime:
        partial = export.with_name(f".{export.name}.partial")
        log = _run(
            find_nsys(),
            "export",
            "--type=sqlite",
            "--force-overwrite=true",
            f"--output={partial}",
            str(report),
        )
        if not partial.exists() or "error" in log.lower():
            partial.unlink(missing_ok=True)
            raise WorkbenchError(f"nsys could not export {report}. It said:\n{log[-2000:]}")
        partial.replace(export)
    return export


def _run(nsys: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [nsys, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise WorkbenchError(f"cannot run {nsys}: {error}") from error
    return done.stdout
