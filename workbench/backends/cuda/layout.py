"""The order of a tensor's bytes in VRAM: the 16-byte-aligned body of each block, then each block's rest.

codec.cuh reads this order.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...common.units import MIB
from ...model.tensor import Tensor, block_size
from ...model.widened import Widened
from ..widening import widened_pieces

PIECE_BYTES = 4 * MIB

Piece = tuple[int, np.ndarray]  # an address in VRAM, and a view, perhaps strided, of what goes there

# The bytes of a block that are its body. Formats not named here are stored as in the file.
BODY = {
    "Q8_0": range(2, 34), "Q4_0": range(2, 18), "Q4_1": range(4, 20), "Q5_0": range(6, 22), "Q5_1": range(8, 24),
    "Q2_K": range(80), "Q3_K": range(96), "Q6_K": range(208), "Q8_K": range(4, 292),
    "IQ4_NL": range(2, 18), "IQ4_XS": range(8, 136), "MXFP4": range(1, 17),
    "IQ3_XXS": range(2, 98), "IQ3_S": range(2, 66), "IQ2_XXS": range(2, 66), "IQ2_XS": range(2, 66),
    "IQ2_S": range(2, 82), "IQ1_S": range(2, 50), "IQ1_M": range(48),
    "NVFP4": range(4, 36), "Q2_0": range(2, 18), "Q1_0": range(2, 18),
}  # fmt: skip


def pieces(
    tensor: Tensor, address: int, experts: Sequence[int] | None = None, most_bytes: int = PIECE_BYTES
) -> Iterator[Piece]:
    """Yield the copies that put a tensor at `address`. With `experts` only theirs, where they lie in the whole."""
    if isinstance(tensor, Widened):
        for values in widened_pieces(tensor, most_bytes):
            yield address, values
            address += values.nbytes
        return
    if experts is None:
        spans = [range(tensor.nbytes)]
    else:
        expert_bytes = tensor.nbytes // tensor.shape[0]
        spans = [range(expert * expert_bytes, (expert + 1) * expert_bytes) for expert in experts]
    for span in spans:
        for offset, view in _views(tensor, span):
            step = most_bytes // view.itemsize
            for first in range(0, len(view), step):
                yield address + offset + first * view.itemsize, view[first : first + step]


def _views(tensor: Tensor, span: range) -> list[tuple[int, np.ndarray]]:
    """Return views that cover the whole blocks in `span` of the tensor's bytes, each with its offset in VRAM."""
    data = tensor.data[span.start : span.stop]
    body = BODY.get(tensor.dtype)
    if body is None:
        return [(span.start, data)]
    block_bytes = block_size(tensor.dtype)[1]
    rest_bytes = block_bytes - len(body)
    first_block, blocks = span.start // block_bytes, len(span) // block_bytes
    rest_offset = tensor.nbytes // block_bytes * len(body) + first_block * rest_bytes

    def of_each_block(start: int, length: int, count: int) -> np.ndarray:
        return np.ndarray((count,), f"V{length}", data, start, (block_bytes,))

    bodies = first_block * len(body), of_each_block(body.start, len(body), blocks)
    if body.start == 0:
        return [bodies, (rest_offset, of_each_block(body.stop, rest_bytes, blocks))]
    if body.stop == block_bytes:
        return [bodies, (rest_offset, of_each_block(0, rest_bytes, blocks))]
    # The rest lies on both sides of the body, so the end of each block adjoins the start of the next.
    joints = of_each_block(body.stop, rest_bytes, blocks - 1)
    return [
        bodies,
        (rest_offset, data[: body.start]),
        (rest_offset + body.start, joints),
        (rest_offset + body.start + joints.nbytes, data[body.stop - block_bytes :]),
    ]
