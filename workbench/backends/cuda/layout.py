"""The order of a tensor's bytes in VRAM: the 16-byte-aligned body of each block, then each block's rest.

codec.cuh reads this order.
"""

from collections.abc import Iterator

import numpy as np

from ...model.tensor import Tensor, block_size

# The bytes of a block that are its body. Formats not named here are stored as in the file.
_BODY = {
    "Q8_0": range(2, 34), "Q4_0": range(2, 18), "Q4_1": range(4, 20), "Q5_0": range(6, 22), "Q5_1": range(8, 24),
    "Q2_K": range(80), "Q3_K": range(96), "Q6_K": range(208), "Q8_K": range(4, 292),
    "IQ4_NL": range(2, 18), "IQ4_XS": range(8, 136), "MXFP4": range(1, 17),
    "IQ3_XXS": range(2, 98), "IQ3_S": range(2, 66), "IQ2_XXS": range(2, 66), "IQ2_XS": range(2, 66),
    "IQ2_S": range(2, 82), "IQ1_S": range(2, 50), "IQ1_M": range(48),
}  # fmt: skip


def device_order(tensor: Tensor, piece_bytes: int) -> Iterator[np.ndarray]:
    """Strided views of at most `piece_bytes` whose elements, end to end, are the tensor in VRAM."""
    for part in _parts(tensor):
        step = piece_bytes // part.itemsize
        for start in range(0, len(part), step):
            yield part[start : start + step]


def _parts(tensor: Tensor) -> list[np.ndarray]:
    if (body := _BODY.get(tensor.dtype)) is None:
        return [tensor.data]
    size = block_size(tensor.dtype)[1]
    blocks, side = tensor.nbytes // size, size - len(body)

    def strided(start: int, length: int, count: int) -> np.ndarray:
        return np.ndarray((count,), f"V{length}", tensor.data, start, (size,))

    bodies = strided(body.start, len(body), blocks)
    if body.start == 0 or body.stop == size:
        return [bodies, strided(body.stop % size, side, blocks)]
    # The rest lies on both sides of the body, so the end of each block adjoins the start of the next.
    return [bodies, tensor.data[: body.start], strided(body.stop, side, blocks - 1), tensor.data[body.stop - size :]]
