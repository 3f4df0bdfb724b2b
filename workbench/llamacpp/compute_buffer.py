"""The size of llama.cpp's compute buffer. Its allocator is not simulated, so its gaps are allowed for."""

from collections.abc import Sequence

from ..common.units import MIB
from ..opset import Attention, Embed, Experts, KVSpec, Linear, Op, StateSpec, is_dense
from ..opset.operands import VALUE_BYTES
from ..placement.placement import OFFLOAD_BATCH, Placement
from ..placement.rules import EXPERTS
from ..schedule import Schedule
from .expert_biases import with_biases
from .export import plain_rule

# As on Hopper; smaller cards need less.
_CUBLAS_BYTES = 98 * MIB  # it is started for unquantised matrices, such as routers
_PARTIAL_TILE_BYTES = 9 * MIB  # each SM's unfinished tile of a matmul
_PIPELINE_COPIES = 4  # of each input of a GPU's part of the graph


def has_all_layers(placement: Placement, blocks: int) -> bool:
    return placement.gpu_layers is None or placement.gpu_layers > blocks


def is_regular(placement: Placement, blocks: int) -> bool:
    """Return whether every block does all of a prompt's work on one GPU, and at most its experts are on the CPU."""
    stays_on_gpu = len(placement.layer_gpus) == 1 and placement.offload_batch is not None and not placement.kv_on_cpu
    moves_experts = all(plain_rule(rule) and rule.pattern.endswith(EXPERTS) for rule in with_biases(placement.rules))
    return has_all_layers(placement, blocks) and stays_on_gpu and moves_experts


class ComputeBuffer:
    """The compute buffer is as large as the neediest op asks, with its gaps."""

    def __init__(self, schedule: Schedule, tokens: int, offloads: bool) -> None:
        ops = [op for segment in schedule.segments for op in segment.ops]
        linears = [op for op in ops if isinstance(op, Linear)]
        self._ops, self._tokens = ops, tokens
        self._capacity, self._image_rows = schedule.capacity, schedule.program.image_rows
        self._offloads = offloads and tokens >= OFFLOAD_BATCH
        self._column_bytes = tokens * VALUE_BYTES  # of one number for each token
        self._mask_bytes = 2 * tokens * schedule.capacity if any(isinstance(op, Attention) for op in ops) else 0
        self._width = next((op.outputs[0].width for op in ops if isinstance(op, Embed)), 0)

        widest_input = max((tokens * op.slots(1) * op.weights[0].columns for op in linears), default=0)
        self.pool_bytes = widest_input * 9 // 8 + _PARTIAL_TILE_BYTES  # inputs are quantised to 8 bits, with scales
        if any(is_dense(op.weights[0]) for op in linears):
            self.pool_bytes += _CUBLAS_BYTES
        self.pipeline_bytes = (_PIPELINE_COPIES - 1) * (self._mask_bytes + self._column_bytes * self._width)
        matrices = [weight for op in ops if isinstance(op, Experts) for weight in op.weights]
        self._largest_matrix = max((matrix.nbytes for matrix in matrices), default=0)
        self._holds_two_matrices = _has_long_lived_results(ops)

    def gap_bytes(self, is_regular: bool) -> int:
        """Its allocator never moves a tensor, so a small one that lives long can strand the room below it.

        A recent llama-server leaves few gaps in a regular placement, unless a cache is latent: its queries are as wide
        as the experts' results.
        """
        least = 3 * (1 + self._image_rows) * self._width if self._image_rows else self._width
        caches = {op.cache for op in self._ops if isinstance(op, Attention)}
        if not is_regular or any(cache.latent for cache in caches):
            return 2 * self._mask_bytes + self._column_bytes * max(least, *map(_stranded_numbers, self._ops))
        stranded = max(least, *(_stranded_when_regular(op, self._width) for op in self._ops))
        return self._column_bytes * stranded + max(map(self._beside_attention, caches), default=0)

    def _beside_attention(self, cache: KVSpec) -> int:
        """A window has a mask of its own, and a widened copy of a cache leaves a gap."""
        mask = 2 * self._tokens * cache.slots(self._capacity) if cache.window else 0
        return mask + (cache.allocated_bytes(self._capacity) if cache.types != ("f16", "f16") else 0)

    def needed_by(self, op: Op, is_here: bool) -> int:
        """Return the bytes that an op needs in this device's buffer, whether or not its weights are here."""
        outputs = sum(value.width for value in op.outputs)
        nbytes = self._column_bytes * 3 * self._width + self._mask_bytes
        # The slots of experts are held as they are, once weighted, and as they are summed, wherever they were made.
        weighted = self._column_bytes * 3 * outputs if isinstance(op, Experts) and not op.gated else 0
        # The states of further slots are gathered, updated and put back.
        state = op.cache_or_state
        further = 3 * (state.allocated_bytes(1) - state.nbytes(1)) if isinstance(state, StateSpec) else 0
        nbytes += further
        is_brought_here = isinstance(op, Attention) or further > 0 or (self._offloads and isinstance(op, Linear))
        if not is_here and not is_brought_here:
            return nbytes + weighted if weighted else 0
        # An offloaded op's weights are copied into the buffer, one matrix at a time.
        copied = 0 if is_here else max((weight.nbytes for weight in op.weights), default=0)
        if op.layer is None:
            return self._column_bytes * (outputs + self._width) + copied
        if isinstance(op, Attention):
            nbytes += self._column_bytes * op.held_scores * op.cache.slots(self._capacity)
            if not is_here:  # the block before leaves its copy's room
                nbytes += 2 * op.cache.allocated_bytes(self._capacity)
            if op.cache.types != ("f16", "f16"):  # it is widened for flash attention
                nbytes += 2 * op.cache.allocated_slots(self._capacity) * op.cache.kv_heads * 2 * op.cache.head_size
        inputs, results = self._column_bytes * sum(value.width for value in op.inputs), self._column_bytes * outputs
        own = max(inputs + results + copied, weighted)
        if isinstance(op, Linear) and op.gated:  # gate, up and their product are results of their own
            own = 3 * results + copied
        if isinstance(op, Experts) and results > self._largest_matrix:  # they do not fit the room that a copy leaves
            own += copied
        elif isinstance(op, Experts) and self._holds_two_matrices:
            own = max(own, results + 2 * copied)
        return nbytes + own


def _stranded_numbers(op: Op) -> int:
    """For each token. Experts, recurrent blocks and embeddings for every block have wide results of many sizes."""
    if isinstance(op, Experts):
        return 2 * op.slots(1) * op.weights[0].shape[-2]
    if isinstance(op, Embed):
        return 3 * op.outputs[0].width
    if isinstance(op.cache_or_state, StateSpec):
        return 4 * op.inputs[0].width
    return 0


def _stranded_when_regular(op: Op, width: int) -> int:
    if isinstance(op, Embed) and op.outputs[0].width > width:
        return _stranded_numbers(op)
    return 3 * op.inputs[0].width if isinstance(op.cache_or_state, StateSpec) else 0


def _has_long_lived_results(ops: Sequence[Op]) -> bool:
    """With a recurrent state, or a dense FFN beside a block's experts, one expert matrix's room is not used again."""
    with_experts = {op.layer for op in ops if isinstance(op, Experts)}
    return any(
        isinstance(op.cache_or_state, StateSpec)
        or (op.layer in with_experts and any(weight.name.endswith(".ffn_down.weight") for weight in op.weights))
        for op in ops
    )
