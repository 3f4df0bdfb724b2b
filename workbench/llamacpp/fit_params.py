"""Asks llama-fit-params what llama.cpp would allocate. It reads a model's header, and loads no weights."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..common.device_names import CPU, device_name
from ..common.units import MIB
from ..errors import WorkbenchError
from .builds import FIT_PARAMS, Build
from .known_flags import SERVER, find_flag
from .programs import ABORT, ask, program_beside

_SECONDS = 60.0
_ROW = re.compile(r"^(\S+) ([0-9]{1,9}) ([0-9]{1,9}) ([0-9]{1,9}) *\r?$", re.MULTILINE)
# What it does not take of a server's flags. It counts no projector, draft or adapter.
_LEFT_OUT_ROLES = ("mmproj", "draft", "loras", "cache_ram", "checkpoints")


class DeviceMemory(NamedTuple):
    """Each figure is rounded down to a MiB. `context_bytes` are the KV caches, the states and the expert cache."""

    model_bytes: int
    context_bytes: int
    compute_bytes: int

    @property
    def total_bytes(self) -> int:
        return sum(self)


def asked_memory(build: Build, model: Path | None, arguments: Sequence[str]) -> dict[str, DeviceMemory] | None:
    """Return the buffers on each device (`cpu`, `cuda:0`) for the model under llama-server's `arguments`.

    Return None if the build has no llama-fit-params at hand or the model is no local file, and raise if it fails.
    The CUDA context, the kernels' pool and CUDA graphs are not among the buffers. Nor are weights that a build
    without CUDA repacks for the CPU. One that sees no GPU lists only `cpu`, or refuses the arguments' -dev.
    """
    executable = program_beside(build.path, FIT_PARAMS) if build.path else None
    if executable is None or model is None or not model.is_file():
        return None
    answer = ask([executable, "-m", str(model), *_taken(arguments), "--fit-print", "on"], _SECONDS)
    rows = _ROW.findall(answer.text)
    if answer.status and (abort := ABORT.search(answer.cause)):
        raise WorkbenchError(
            f"{FIT_PARAMS} aborted ({abort[0]}), so this build's llama-server will probably not start with these "
            "flags; try an f16 KV cache, or another build"
        )
    if answer.status or not rows:
        raise WorkbenchError(f"{FIT_PARAMS} gave no figures (status {answer.status}): {answer.cause}")
    return {_device(name): DeviceMemory(*(int(mib) * MIB for mib in sizes)) for name, *sizes in rows}


def _device(name: str) -> str:
    if name == "Host":
        return CPU
    return device_name(name) if re.fullmatch("CUDA[0-9]+", name) else name


def _taken(arguments: Sequence[str]) -> list[str]:
    """It has no -kvu either, and so gives each slot a cache of its own: as large in all, but with smaller masks."""
    taken: list[str] = []
    is_kept = True
    for word in arguments:
        if found := word.startswith("-") and find_flag(word, SERVER):
            is_kept = found[1].role not in _LEFT_OUT_ROLES and found[1].name != "-kvu"
        if is_kept:
            taken.append(word)
    return taken
