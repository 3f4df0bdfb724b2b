"""What llama.cpp holds beyond weights and caches. Its allocator is not simulated, so these err high."""

from ..device_names import CPU
from ..opset import Attention, Embed, Experts, Linear, Op, StateSpec, is_dense
from ..opset.operands import VALUE_BYTES
from ..placement.placement import OFFLOAD_BATCH
from ..schedule import Schedule
from ..units import KIB, MIB

# As on Hopper; smaller cards need less of the first two.
_CUBLAS_BYTES = 98 * MIB  # it is started for unquantised matrices, such as routers
_PARTIAL_TILE_BYTES = 9 * MIB  # each SM's unfinished tile of a matmul
_GRAPH_BYTES = 128 * KIB


def peer_scratch(schedule: Schedule, device: str) -> dict[str, int]:
    """llama-bench reserves one buffer for a chunk in which every token gets logits."""
    tokens, offloads = schedule.variants[-1].batch, schedule.placement.offload_batch is not None
    need = PeerNeeds(schedule, tokens, offloads and device != CPU)
    peak = max(need.of_op(op, s.device == device) for s in schedule.segments for op in s.ops)
    if device == CPU:
        return {"compute buffer": peak}
    return {"compute buffer": peak, **need.fixed, "CUDA graphs": _GRAPH_BYTES * _graphs(schedule)}


def _graphs(schedule: Schedule) -> int:
    """One for each run of ops on the GPU. An offloaded weight begins a run, and a server keeps two kinds of chunk."""
    runs = sum(segment.device != CPU for segment in schedule.segments)
    offloaded = len(schedule.tensors(CPU)) + len(schedule.caches(CPU)) if schedule.offloaded else runs
    return runs + 2 * offloaded


class PeerNeeds:
    """The compute buffer is as large as the neediest op asks. `fixed` is the same for every placement."""

    def __init__(self, schedule: Schedule, tokens: int, offloads: bool) -> None:
        ops = [op for segment in schedule.segments for op in segment.ops]
        self._capacity, self._offloads = schedule.capacity, offloads and tokens >= OFFLOAD_BATCH
        self._row_bytes, self._mask_bytes = tokens * VALUE_BYTES, 2 * tokens * schedule.capacity
        self._width = next(op.outputs[0].width for op in ops if isinstance(op, Embed))
        linears = [op for op in ops if isinstance(op, Linear)]
        pool = max(tokens * op.slots(1) * op.weights[0].columns for op in linears) * 9 // 8  # 8-bit inputs
        pool += _PARTIAL_TILE_BYTES + _CUBLAS_BYTES * any(is_dense(op.weights[0]) for op in linears)
        # Its allocator never moves a tensor, so a small one that lives long can strand the room below it.
        gaps = 2 * self._mask_bytes + self._row_bytes * max(map(_stranded_numbers, ops))
        self.fixed = {"gaps in the compute buffer": gaps, "kernel pool": pool}

    def of_op(self, op: Op, on_gpu: bool) -> int:
        """An offloaded op's weights are copied into the compute buffer, one matrix at a time."""
        outputs = sum(value.width for value in op.outputs)
        nbytes = self._row_bytes * 3 * self._width + self._mask_bytes
        # The slots of experts are held as they are, once weighted, and as they are summed, wherever they were made.
        weighted = self._row_bytes * 3 * outputs if isinstance(op, Experts) and not op.gated else 0
        if not on_gpu and not (isinstance(op, Attention) or (self._offloads and isinstance(op, Linear))):
            return nbytes + weighted if weighted else 0
        copied = 0 if on_gpu or not op.weights else max(weight.nbytes for weight in op.weights)
        if op.layer is None:
            return self._row_bytes * (outputs + self._width) + copied
        if isinstance(op, Attention):
            nbytes += 2 * op.cache.nbytes(self._capacity) * (not on_gpu)  # the block before leaves its copy's room
            if op.cache.types != ("f16", "f16"):  # it is widened for flash attention
                nbytes += 2 * op.cache.slots(self._capacity) * op.cache.kv_heads * 2 * op.cache.head_size
        if isinstance(op, Linear) and op.gated:  # gate, up and their product are results of their own
            return nbytes + self._row_bytes * 3 * outputs + copied
        inputs = sum(value.width for value in op.inputs)
        return nbytes + max(self._row_bytes * (inputs + outputs) + copied, weighted)


def _stranded_numbers(op: Op) -> int:
    """For each token. Experts, recurrent blocks and embeddings for every block have wide results of many sizes."""
    if isinstance(op, Experts):
        return 2 * op.slots(1) * op.weights[0].shape[-2]
    if isinstance(op, Embed):
        return 3 * op.outputs[0].width
    if isinstance(op.carried, StateSpec):
        return 4 * op.inputs[0].width
    return 0
