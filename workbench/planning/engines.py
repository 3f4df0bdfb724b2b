"""Each engine's cost model, and the buffers that it needs for a schedule."""

from collections import Counter
from collections.abc import Iterable

from ..common.device_names import CPU
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.units import MIB
from ..decoder.residence import LATE_BYTES
from ..errors import PlacementError, UnsupportedError
from ..hardware import Machine
from ..hardware.costs import CostModel
from ..llamacpp.buffers import llama_cpp_buffers
from ..llamacpp.costs import LlamaCppCosts
from ..model import Model
from ..schedule import Buffer, Schedule
from .server import Server

COST_MODELS: dict[str, type[CostModel]] = {WORKBENCH: CostModel, LLAMA_CPP: LlamaCppCosts}
# Kept free in a budget. Ours is what a Decoder insists on; llama.cpp's covers kernels that load late, and the
# part of its context that calibration takes for gaps in the compute buffer.
MARGIN = {WORKBENCH: LATE_BYTES + 8 * MIB, LLAMA_CPP: 32 * MIB}


def runtime_buffer(device: str, engine: str, machine: Machine | None) -> Buffer:
    machine = machine and machine.with_only(device)
    if machine and machine.gpu and engine in machine.engines:
        return Buffer(device, "runtime", None, "CUDA context", machine.engines[engine].runtime_bytes)
    knows_sms = machine and machine.gpu and machine.gpu.cores
    name = "CUDA context, estimated from the card's SMs" if knows_sms else "CUDA context, as large as on an H200"
    return Buffer(device, "runtime", None, name, COST_MODELS[engine].default_profile(machine).runtime_bytes)


def engine_buffers(
    schedule: Schedule, engine: str, machine: Machine | None, server: Server, model: Model
) -> list[Buffer]:
    """Return all that `engine` holds to run `model` by `schedule`. Only llama.cpp has a server."""
    if engine == LLAMA_CPP:
        batch_logits = server.keeps_batch_logits(is_cached=schedule.placement.moe_cache_mib > 0)
        buffers = llama_cpp_buffers(schedule, batch_logits) + server.buffers(model, schedule)
    else:
        schedule.placement.check_runs_here()
        if server.projector or server.draft or server.loras:
            raise UnsupportedError("the workbench's engine has no projector, draft or LoRA; use the engine llama.cpp")
        buffers = schedule.buffers()
    gpus = vram_by_gpu(buffers)
    if machine and len(gpus) > max(len(machine.gpus), 1):
        raise PlacementError(
            f"the placement uses {len(gpus)} GPUs, and {machine.title} has {len(machine.gpus)}; name each card, as in "
            "--gpu 3090 --gpu 3060"
        )
    return buffers + [runtime_buffer(gpu, engine, machine) for gpu in gpus]


def vram_by_gpu(buffers: Iterable[Buffer]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for buffer in buffers:
        if buffer.device != CPU:
            sizes[buffer.device] += buffer.bytes
    return dict(sorted(sizes.items()))


def total_bytes(buffers: Iterable[Buffer], on_gpu: bool) -> int:
    return sum(buffer.bytes for buffer in buffers if (buffer.device != CPU) == on_gpu)
