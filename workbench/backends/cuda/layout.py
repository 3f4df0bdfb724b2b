"""The order of a tensor's bytes in VRAM: the 16-byte-aligned body of each block, then each block's rest.

formats.cuh reads this order.
"""

from collections.abc import Iterator

import numpy as np

from ...model.tensor import Tensor, block_size

# The bytes of a block that are set aside. Formats not named here are stored as in the file.
_SIDE = {
    "Q8_0": range(2), "Q4_0": range(2), "Q4_1": range(4), "Q5_0": range(6), "Q5_1": range(8),
    "Q6_K": range(208, 210),
}  # fmt: skip


def device_order(tensor: Tensor, piece_bytes: int) -> Iterator[np.ndarray]:
    """Strided views of at most `piece_bytes` whose elements, end to end, are the tensor in VRAM."""
    parts = [tensor.data]
    if side := _SIDE.get(tensor.dtype):
        size = block_size(tensor.dtype)[1]
        body = range(side.stop, size) if side.start == 0 else range(side.start)
        count = tensor.nbytes // size
        parts = [np.ndarray((count,), f"V{len(p)}", tensor.data, p.start, (size,)) for p in (body, side)]
    for part in parts:
        step = piece_bytes // part.itemsize
        for start in range(0, len(part), step):
            yield part[start : start + step]
