"""Measures a case on llama.cpp, through its llama-bench program or the llama-batched-bench beside it."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..backends import get_backend
from ..backends.pinning import PINNED_SHARE_OF_RAM
from ..common.device_names import CPU
from ..common.engines import LLAMA_CPP
from ..common.topology import ram_bytes
from ..errors import DeviceUnavailableError, WorkbenchError
from ..llamacpp.runner import Work, run_placement
from ..placement.placement import Placement
from .cases import Case
from .trial import Effort, Trial

_LOAD_FLAG = re.compile(r"(?<!\S)(-lm|--load[-_]mode|--mmap|-mmp)(?![\w-])")
_PINNED_NOTE = "it ran with pinned weights, its faster mode; for its default, add -lm mmap to the placement"


def placement_to_run(case: Case, gpu: str | None) -> Placement:
    """Return the case's placement for llama.cpp. With no device it cannot lend the GPU to a CPU prefill."""
    placement = case.placement
    if placement.headroom is not None or case.cold or any(rule.residency != "resident" for rule in placement.rules):
        raise DeviceUnavailableError("llama-bench has no way to run this case")
    if gpu is None:
        return Placement(gpu_layers=0, gpu=CPU, kv_types=placement.kv_types, load_mode=placement.load_mode)
    layers = case.model.config.blocks + 1 if placement.gpu_layers is None else placement.gpu_layers
    if placement.gpu == CPU:
        layers = 0
    own_gpu = gpu if layers == 0 else placement.gpu
    return replace(placement, gpu_layers=layers, gpu=own_gpu, load_mode=_load_mode(case))


def _load_mode(case: Case) -> str:
    """Return the mode that the placement names, or else the faster: pinned where blocks' weights cross the link."""
    placement, blocks = case.placement, case.model.config.blocks
    if placement.load_mode != "mmap" or _LOAD_FLAG.search(placement.label):
        return placement.load_mode
    on_cpu = 0
    for name, tensor in case.model.tensors.items():
        block = re.match(r"blk\.([0-9]+)\.", name)
        if block and placement.tensor_device(name, int(block[1]), blocks) == CPU:
            on_cpu += tensor.nbytes
    is_sent = placement.offload_batch is not None or placement.moe_cache_mib > 0
    return "none" if is_sent and 0 < on_cpu <= PINNED_SHARE_OF_RAM * ram_bytes() else "mmap"


def build_digest(executable: str) -> str:
    """Return a hash of llama-bench and of llama.cpp's shared libraries, which a rebuild may change without it."""
    program = Path(executable).resolve()
    libraries = {
        library.resolve()
        for folder in (program.parent, program.parent.parent / "lib")
        for pattern in ("libllama*", "libggml*")
        for library in folder.glob(pattern)
        if library.is_file() and library.suffix != ".a"
    }
    digest = hashlib.sha256()
    for path in [program, *sorted(libraries, key=lambda library: library.name)]:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise WorkbenchError(f"cannot read {path}: {error.strerror or error}") from error
    return f"sha256:{digest.hexdigest()[:12]}"


class LlamaCppTrial(Trial):
    def __init__(self, case: Case, effort: Effort, executable: str, build: str) -> None:
        super().__init__(case, effort)
        self._executable = executable
        self.run.update(engine=LLAMA_CPP, build=build, mode="", load_s=None, depth_fill="prefill" if case.depth else "")

    def measure(self, repeats: int) -> list[np.ndarray]:
        case = self.case
        if gpu := case.gpu():
            get_backend(gpu)  # a machine without one skips the case, as it does for our own engine
        placement = placement_to_run(case, gpu)
        if placement.load_mode != case.placement.load_mode:
            self.run["settings"] = f"load_mode={placement.load_mode}"
        prompt, reply = (case.tokens, 0) if case.phase == "prefill" else (0, case.tokens)
        work = Work(case.model.path, prompt, reply, case.depth, case.context)
        with self.cpu_load:
            tests = run_placement(self._executable, placement, case.batch, case.threads, work, repeats, gpu is not None)
        return [np.array([wall_us]) for wall_us in tests[0].wall_us]

    def finish(self) -> dict[str, pd.DataFrame]:
        tables = super().finish()
        if self.run["status"] == "ok" and "settings" in self.run:
            runs = tables["runs"]
            runs["warnings"] = "; ".join(filter(None, [self.run["warnings"], _PINNED_NOTE]))
        return tables
