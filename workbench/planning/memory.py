"""The buffers that each engine needs for a schedule."""

from collections.abc import Iterable

from ..decoder.residence import LATE_BYTES
from ..device_names import CPU
from ..opset import Linear, Op
from ..schedule import Buffer, Schedule
from ..schedule.schedule import STREAM_SLOTS
from ..units import MIB
from .machine import LLAMA_CPP, OWN, Machine
from .peer_memory import peer_scratch

# Stand-ins for a machine that was not named, or not calibrated for the engine.
RUNTIME_ON_H200 = {OWN: 541 * MIB, LLAMA_CPP: 570 * MIB}
# Kept free in a budget. Ours is what a Decoder insists on; llama.cpp's covers kernels that load late, and the
# part of its context that calibration takes for gaps in the compute buffer.
MARGIN = {OWN: LATE_BYTES + 8 * MIB, LLAMA_CPP: 32 * MIB}


def runtime_buffer(device: str, engine: str, machine: Machine | None) -> Buffer:
    if machine and machine.gpu and engine in machine.engines:
        return Buffer(device, "runtime", None, "CUDA context", machine.engines[engine].runtime_bytes)
    return Buffer(device, "runtime", None, "CUDA context, as large as on an H200", RUNTIME_ON_H200[engine])


def engine_buffers(schedule: Schedule, engine: str, machine: Machine | None) -> list[Buffer]:
    buffers, gpu = schedule.buffers(), schedule.gpu
    if engine == LLAMA_CPP:
        buffers = [buffer for buffer in buffers if buffer.kind != "scratch"]
        for device in schedule.devices:
            buffers += [Buffer(device, "scratch", None, *row) for row in peer_scratch(schedule, device).items()]
    return buffers + ([runtime_buffer(gpu, engine, machine)] if gpu else [])


def total_bytes(buffers: Iterable[Buffer], on_gpu: bool) -> int:
    return sum(buffer.bytes for buffer in buffers if (buffer.device != CPU) == on_gpu)


def streaming_bytes(op: Op) -> int:
    """What the workbench holds on the GPU to prefill with an op whose weights are on the CPU."""
    is_streamed = isinstance(op, Linear) and not op.outputs[0].last_only
    return STREAM_SLOTS * sum(tensor.nbytes for tensor in op.tensors) * is_streamed
