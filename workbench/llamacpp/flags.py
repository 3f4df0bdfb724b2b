"""Reads and writes a Placement as llama.cpp's flags."""

import warnings

from ..common.device_names import FIRST_GPU
from ..errors import WorkbenchWarning
from ..placement.placement import OFFLOAD_BATCH, Placement
from .commands import read_command
from .gpus import split_flags


def placement_flags(placement: Placement) -> list[str]:
    """Return the flags that `parse_placement` reads back as this placement."""
    flags = ["-ngl", "all" if placement.gpu_layers is None else str(placement.gpu_layers)]
    if placement.rules:
        flags += ["-ot", ",".join(map(str, placement.rules))]
    if placement.layer_gpus != (FIRST_GPU,):
        flags += split_flags(placement.layer_gpus, placement.tensor_split)
    for flag, kind in zip(("-ctk", "-ctv"), placement.kv_types, strict=True):
        if kind != "f16":
            flags += [flag, kind]
    if placement.offload_batch is None:
        flags.append("--no-op-offload")
    elif placement.offload_batch != OFFLOAD_BATCH:
        flags += ["--offload-batch", str(placement.offload_batch)]
    if placement.headroom is not None:
        flags += ["--headroom", str(placement.headroom)]
    if placement.kv_on_cpu:
        flags.append("-nkvo")
    if placement.load_mode != "mmap":
        flags += ["-lm", placement.load_mode]
    if placement.moe_cache_mib:
        flags += ["--moe-cache-mib", str(placement.moe_cache_mib)]
    if placement.moe_cache_cpu_share is not None:
        flags += ["--moe-cache-cpu-share", f"{placement.moe_cache_cpu_share:g}"]
    if placement.slots != 1:
        flags += ["-np", str(placement.slots)]
    if placement.kv_unified:
        flags.append("-kvu")
    if placement.swa_full:
        flags.append("--swa-full")
    return flags


def parse_placement(text: str) -> Placement:
    """Return the placement in a preset, flags or a whole command, and warn of what else the text says."""
    command = read_command(text, strict=False)
    for message in command.caveats():
        warnings.warn(message, WorkbenchWarning, stacklevel=3)
    return command.placement
