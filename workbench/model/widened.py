"""A weight that is to be held dequantised."""

import numpy as np

from .tensor import Tensor, stored_bytes


class Widened(Tensor):
    """`source` as F16 or F32. It has no data of its own: the values are made while they are uploaded."""

    source: Tensor

    def __init__(self, source: Tensor, dtype: str) -> None:
        vars(self).update(name=source.name, dtype=dtype, shape=source.shape, data=np.empty(0, np.uint8), source=source)

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.dtype, self.shape)

    def dequantize(self) -> np.ndarray:
        return self.source.dequantize()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Widened) and (other.source, other.dtype) == (self.source, self.dtype)

    def __hash__(self) -> int:
        return hash((self.source, self.dtype))
