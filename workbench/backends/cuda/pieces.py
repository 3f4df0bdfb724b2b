"""Cuts a tensor, or some of its experts, into the pieces that are copied to the GPU."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...model.tensor import Tensor
from ...model.widened import Widened
from ..widening import widened_pieces
from .layout import device_order
from .uploader import PIECE_BYTES


def pieces(tensor: Tensor, address: int, experts: Sequence[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """Each piece with its address. With `experts`, only theirs, each where it would lie in the whole."""
    if isinstance(tensor, Widened):
        for piece in widened_pieces(tensor, PIECE_BYTES):
            yield address, piece
            address += piece.nbytes
        return
    for plane in device_order(tensor, tensor.nbytes):
        share = len(plane) if experts is None else len(plane) // tensor.shape[0]
        step = PIECE_BYTES // plane.itemsize
        for first in [0] if experts is None else [expert * share for expert in experts]:
            for start in range(first, first + share, step):
                yield address + start * plane.itemsize, plane[start : min(start + step, first + share)]
        address += plane.nbytes
