"""Measures a case on llama.cpp, through its llama-bench program."""

import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np

from ..backends import get_backend
from ..device_names import CPU
from ..errors import DeviceUnavailableError, WorkbenchError
from ..placement.export import bench_arguments
from ..placement.placement import OFFLOAD_BATCH, Placement
from ..results.llama_bench import ENGINE, parse_json
from .cases import Case
from .trial import Effort, Trial


def find_llama_bench(given: str | os.PathLike[str]) -> str:
    found = shutil.which(os.path.expanduser(given))
    if found is None:
        raise WorkbenchError(f"{given} is not a program; give the path of llama.cpp's llama-bench")
    return found


def placement_arguments(case: Case, gpu: str | None) -> list[str]:
    """llama-bench's spelling of the placement and settings. With no device it cannot lend the GPU to a CPU prefill."""
    placement = case.placement
    ours_alone = placement.headroom is not None or placement.offload_batch not in (None, OFFLOAD_BATCH) or case.cold
    if ours_alone or any(rule.residency != "resident" for rule in placement.rules):
        raise DeviceUnavailableError("llama-bench has no way to run this case")
    if gpu is None:
        placement = Placement(gpu_layers=0, gpu=CPU, kv_types=placement.kv_types)
    else:
        layers = case.model.config.blocks + 1 if placement.gpu_layers is None else placement.gpu_layers
        placement = replace(placement, gpu_layers=0 if placement.gpu == CPU else layers, gpu=gpu)
    return bench_arguments(placement, case.batch, case.threads)


class PeerTrial(Trial):
    def __init__(self, case: Case, effort: Effort, program: str) -> None:
        super().__init__(case, effort)
        self._program = program
        self.run.update(engine=ENGINE, mode="", load_s=None, depth_fill="prefill" if case.depth else "")

    def measure(self, repeats: int) -> list[np.ndarray]:
        case = self.case
        if gpu := case.gpu():
            get_backend(gpu)  # without one, llama-bench would fall back to the CPU and say nothing
        options = {
            "-m": case.model.path,
            "-p": case.tokens if case.phase == "prefill" else 0,
            "-n": case.tokens if case.phase == "decode" else 0,
            "-d": case.depth,
            "-r": repeats + 1,
            "-o": "json",
        }
        command = [
            self._program,
            *(str(word) for pair in options.items() for word in pair),
            *placement_arguments(case, gpu),
        ]
        try:
            with self.cpu_load:
                done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise WorkbenchError(f"cannot run llama-bench: {error}") from error
        if done.returncode:
            last_line = (done.stderr.strip().splitlines() or [""])[-1]
            raise WorkbenchError(f"llama-bench ended with status {done.returncode}: {last_line}")
        entries = parse_json(done.stdout, "llama-bench's output")
        if len(entries) != 1 or len(entries[0].get("samples_ns", ())) != repeats + 1:
            raise WorkbenchError("llama-bench did not report the one result that it was asked for")
        # Its own warm-up is a single token, so its first repeat is dropped as ours would be.
        return [np.array([nanoseconds / 1e3]) for nanoseconds in entries[0]["samples_ns"][1:]]
