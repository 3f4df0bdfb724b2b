"""A placement and its settings as llama.cpp's arguments. Nothing that a model file says is among them."""

from dataclasses import replace

from ..device_names import CPU, llama_cpp_name
from .placement import OFFLOAD_BATCH, Placement

_LOGICAL_BATCH = 2048  # llama.cpp's default for -b, which may not be below -ub


def _common(placement: Placement, batch: int, threads: int, joiner: str) -> list[str]:
    assert placement.gpu_layers is not None, "llama-bench has no `all`"
    flags = {
        "-ngl": placement.gpu_layers,
        "-ot": joiner.join(map(str, placement.rules)),
        # Left to itself, llama.cpp would spread the model over all GPUs.
        "-dev": "none" if placement.gpu == CPU else llama_cpp_name(placement.gpu),
        **dict(zip(("-ctk", "-ctv"), placement.kv_types, strict=True)),
        "-b": max(batch, _LOGICAL_BATCH),
        "-ub": batch,
        "-t": threads,
    }
    return [str(word) for pair in flags.items() if pair[1] != "" for word in pair]


def expressible(placement: Placement) -> Placement:
    """With llama.cpp's own offload threshold, for which it has no flag."""
    return placement if placement.offload_batch is None else replace(placement, offload_batch=OFFLOAD_BATCH)


def server_arguments(placement: Placement, context: int, batch: int, threads: int) -> list[str]:
    """For llama-server. One slot has the whole context, and the only recurrent state."""
    arguments = _common(placement, batch, threads, ",")
    arguments += ["-nkvo"] * placement.kv_on_cpu + ["--no-op-offload"] * (placement.offload_batch is None)
    return [*arguments, "-c", str(context), "-np", "1", "-fa", "on", "--fit", "off"]


def bench_arguments(placement: Placement, batch: int, threads: int) -> list[str]:
    """For llama-bench, which joins rules with `;`, fits nothing unasked, and sizes the context by its test."""
    arguments = _common(placement, batch, threads, ";")
    arguments += ["-nkvo", "1"] * placement.kv_on_cpu + ["-nopo", "1"] * (placement.offload_batch is None)
    return [*arguments, "-fa", "1"]
