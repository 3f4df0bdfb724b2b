"""The buffers that each engine needs for a schedule."""

from collections.abc import Iterable

from ..decoder.residence import LATE_BYTES
from ..device_names import CPU
from ..opset import Attention, Embed, Experts, Linear, Op, is_dense
from ..opset.operands import VALUE_BYTES
from ..placement.placement import OFFLOAD_BATCH
from ..schedule import Buffer, Schedule
from ..schedule.schedule import STREAM_SLOTS
from ..units import MIB
from .machine import LLAMA_CPP, OWN, Machine

# Stand-ins for a machine that was not named, or not calibrated for the engine.
RUNTIME_ON_H200 = {OWN: 541 * MIB, LLAMA_CPP: 621 * MIB}
# Kept free in a budget. Ours is what a Decoder insists on; llama.cpp's covers the error of the sizes below.
MARGIN = {OWN: LATE_BYTES + 8 * MIB, LLAMA_CPP: 48 * MIB}
_CUBLAS_BYTES = 96 * MIB  # on Hopper; llama.cpp starts it for unquantised matrices, such as routers


def runtime_buffer(device: str, engine: str, machine: Machine | None) -> Buffer:
    if machine and machine.gpu and engine in machine.engines:
        return Buffer(device, "runtime", None, "CUDA context", machine.engines[engine].runtime_bytes)
    return Buffer(device, "runtime", None, "CUDA context, as large as on an H200", RUNTIME_ON_H200[engine])


def engine_buffers(schedule: Schedule, engine: str, machine: Machine | None) -> list[Buffer]:
    buffers, gpu = schedule.buffers(), schedule.gpu
    if engine == LLAMA_CPP:
        buffers = [buffer for buffer in buffers if buffer.kind != "scratch"]
        for device in schedule.devices:
            buffers += [Buffer(device, "scratch", None, *row) for row in _llama_cpp_scratch(schedule, device).items()]
    return buffers + ([runtime_buffer(gpu, engine, machine)] if gpu else [])


def total_bytes(buffers: Iterable[Buffer], on_gpu: bool) -> int:
    return sum(buffer.bytes for buffer in buffers if (buffer.device != CPU) == on_gpu)


def _llama_cpp_scratch(schedule: Schedule, device: str) -> dict[str, int]:
    """llama.cpp reserves one buffer for a chunk in which every token gets logits, and a pool for its kernels."""
    tokens, offloads = schedule.variants[-1].batch, schedule.placement.offload_batch is not None
    need = ScratchNeeds(schedule, tokens, offloads and device != CPU)
    peak = max(need.llama_cpp(op, s.device == device) for s in schedule.segments for op in s.ops)
    return {"compute buffer": peak} | ({"kernel pool": need.pool} if device != CPU else {})


class ScratchNeeds:
    """What single ops ask of a GPU's scratch. An engine's scratch is as large as the largest of these."""

    def __init__(self, schedule: Schedule, tokens: int, offloads: bool) -> None:
        ops = [op for segment in schedule.segments for op in segment.ops]
        self._tokens, self._capacity, self._offloads = tokens, schedule.capacity, offloads
        self._width = next(op.outputs[0].width for op in ops if isinstance(op, Embed))
        linears = [op for op in ops if isinstance(op, Linear)]
        self.pool = max(tokens * op.slots(1) * op.weights[0].columns for op in linears) * 9 // 8  # 8-bit inputs
        self.pool += _CUBLAS_BYTES * any(is_dense(op.weights[0]) for op in linears)
        self._hole = max(op.slots(1) * op.weights[0].shape[-2] * isinstance(op, Experts) for op in linears)

    def own(self, op: Op, on_gpu: bool) -> int:
        """Beyond activations and workspace."""
        is_streamed = self._offloads and not on_gpu and isinstance(op, Linear) and not op.outputs[0].last_only
        return STREAM_SLOTS * sum(tensor.nbytes for tensor in op.tensors) * is_streamed

    def llama_cpp(self, op: Op, on_gpu: bool) -> int:
        """An offloaded op's weights are copied into the compute buffer, one matrix at a time."""
        is_offloaded = self._offloads and self._tokens >= OFFLOAD_BATCH
        if not on_gpu and not (isinstance(op, Attention) or (is_offloaded and isinstance(op, Linear))):
            return 0
        row_bytes, outputs = self._tokens * VALUE_BYTES, sum(value.width for value in op.outputs)
        copied = 0 if on_gpu or not op.weights else max(weight.nbytes for weight in op.weights)
        if op.layer is None:  # the logits do not fit in the gap that the experts' results leave
            return row_bytes * (outputs + 2 * self._width + self._hole) + copied
        nbytes = row_bytes * 3 * self._width + 2 * self._tokens * self._capacity  # with the attention mask
        if isinstance(op, Attention):
            nbytes += op.cache.nbytes(self._capacity) * (not on_gpu)
            if op.cache.types != ("f16", "f16"):  # it is widened for flash attention
                nbytes += 2 * op.cache.slots(self._capacity) * op.cache.kv_heads * 2 * op.cache.head_size
        if isinstance(op, Linear) and op.gated:  # gate, up and their product are results of their own
            return nbytes + row_bytes * 3 * outputs + copied
        inputs = sum(value.width for value in op.inputs)
        weighted = 3 * outputs * isinstance(op, Experts)  # likewise the slots, once weighted and as they are summed
        return nbytes + max(row_bytes * (inputs + outputs) + copied, row_bytes * weighted)
