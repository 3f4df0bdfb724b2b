"""Chooses the host's KV caches over which a GPU attends in an offloaded prefill."""

from collections import Counter
from collections.abc import Collection, Sequence

from ..model import Tensor
from ..opset import Attention, KVSpec, Linear, Op


def borrowable_caches(on_cpu: Sequence[Op], capacity: int, pooled: Collection[Tensor] = ()) -> set[KVSpec]:
    """Return the caches of these ops that fit a slot for their streamed weights, so that a copy takes no more VRAM.

    `pooled` weights are not streamed. A cache that several blocks read is left out, as is sparse attention's.
    """
    streamed = [op for op in on_cpu if isinstance(op, Linear) and not op.outputs[0].last_only]
    room = max((sum(weight.nbytes for weight in op.weights if weight not in pooled) for op in streamed), default=0)
    readers = Counter(op.cache_or_state for op in on_cpu)
    caches = (op.cache for op in on_cpu if type(op) is Attention)
    return {cache for cache in caches if readers[cache] == 1 and cache.nbytes(capacity) <= room}
