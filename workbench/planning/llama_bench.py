"""Runs llama-bench, and watches how much VRAM each of its tests holds."""

import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from ..errors import WorkbenchError
from ..results.llama_bench import parse_json

_RUNNING = re.compile(r"llama-bench: benchmark (\d+)/\d+: .*\brun\b")


@dataclass(frozen=True)
class PeerRun:
    phase: str
    depth: int
    threads: int
    rates: list[float]  # tokens/s of each repeat
    vram_bytes: int | None


def gpu_handles() -> list[Any]:
    """NVML's, which unlike CUDA's take no VRAM."""
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


class VramWatch:
    """NVML's figure for a process or, where it has none, the growth of all GPUs since this was made."""

    def __init__(self) -> None:
        self._handles, self._before = gpu_handles(), 0
        self._before = self.read(0) or 0

    def read(self, pid: int) -> int | None:
        with suppress(pynvml.NVMLError):
            if self._handles:
                running = [p for handle in self._handles for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
                own = sum(process.usedGpuMemory or 0 for process in running if pid and process.pid == pid)
                return own or sum(pynvml.nvmlDeviceGetMemoryInfo(h).used for h in self._handles) - self._before
        return None


def run_llama_bench(program: str, arguments: Sequence[object], repeats: int, needs_gpu: bool) -> list[PeerRun]:
    """Each test in llama-bench's order. One more repeat comes first, as the warm-up, and is dropped.

    llama.cpp's memory only grows during a test, so it is read as each repeat starts, not by a thread that
    would take a core from it.
    """
    command = [program, *map(str, arguments), "-r", str(repeats + 1), "--no-warmup", "--progress", "-o", "json"]
    watch, last_line = VramWatch(), ""
    peaks: dict[int, int] = defaultdict(int)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True, errors="replace")
        except OSError as error:
            raise WorkbenchError(f"cannot run llama-bench: {error}") from error
        with process:
            try:
                for line in process.stderr or ():
                    last_line = line.strip() or last_line
                    if running := _RUNNING.match(line):
                        peaks[int(running[1])] = max(peaks[int(running[1])], watch.read(process.pid) or 0)
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise WorkbenchError(f"llama-bench ended with status {process.returncode}: {last_line}")
        output.seek(0)
        entries = parse_json(output.read(), "llama-bench's output")
    if needs_gpu and not all(entry.get("gpu_info") for entry in entries):
        raise WorkbenchError("this llama-bench sees no GPU; build llama.cpp with CUDA")
    try:
        runs = [_peer_run(entry, peaks[number] or None) for number, entry in enumerate(entries, 1)]
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        runs = []
    if not runs or any(len(run.rates) != repeats for run in runs):
        raise WorkbenchError("llama-bench did not report the results that it was asked for")
    return runs


def _peer_run(entry: dict[str, Any], vram: int | None) -> PeerRun:
    tokens = entry["n_prompt"] + entry["n_gen"]
    rates = [tokens * 1e9 / nanoseconds for nanoseconds in entry["samples_ns"][1:]]
    return PeerRun("prefill" if entry["n_prompt"] else "decode", entry["n_depth"], entry["n_threads"], rates, vram)
