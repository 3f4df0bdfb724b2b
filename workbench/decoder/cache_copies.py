"""The work that moves rows of a borrowed KV cache between the host and a GPU."""

from dataclasses import replace

import numpy as np

from ..backends.args import EXCHANGE
from ..profile.labels import BY_KERNEL, transfer_label
from ..runtime.routine import LabelledWork
from ..schedule.segments import CacheCopy
from .residence import Residence


def cache_copy(step: CacheCopy, tokens: int, on_host: int, on_gpu: int, gpu: Residence) -> LabelledWork:
    """The two addresses are those of the whole cache, which has the same layout in both places."""
    cache, is_upload = step.op.cache, step.direction == "h2d"
    lookback = gpu.capacity if cache.lookback is None else cache.lookback
    args = EXCHANGE.CacheRowsArgs(
        source=on_host if is_upload else on_gpu,
        target=on_gpu if is_upload else on_host,
        row_bytes=tuple(width * np.dtype(kind).itemsize for width, kind in cache.planes.values()),
        heads=cache.heads,
        slots=cache.slots(gpu.capacity),
        earlier=lookback if is_upload else 0,
        tokens=0 if is_upload else tokens,
    )
    ((direction, kind, nbytes),) = step.copies(tokens)
    label = replace(transfer_label(direction, kind, gpu.device, nbytes, step.op.layer), impl=BY_KERNEL)
    if is_upload:
        label = replace(label, bytes_per_position=cache.nbytes(1), last_position=lookback)
    return label, gpu.backend.exchange_call("copy_cache_rows", args)
