"""A weight in its stored format."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from ..errors import ModelError, UnsupportedError, WorkbenchError
from .block_types import BLOCK_SIZES, TYPE_NUMBERS, dequantize, quantize


def _known(dtype: str) -> str:
    if dtype not in TYPE_NUMBERS:
        raise UnsupportedError(f"{dtype!r} is not a GGUF tensor type")
    return dtype


def ggml_type(dtype: str) -> int:
    """The number that stands for `dtype` in a file."""
    return TYPE_NUMBERS[_known(dtype)]


def block_size(dtype: str) -> tuple[int, int]:
    """Weights and bytes in one block of `dtype`."""
    return BLOCK_SIZES[_known(dtype)]


def stored_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    weights, nbytes = block_size(dtype)
    if shape[-1] % weights:
        raise WorkbenchError(f"{dtype} needs rows that are a multiple of {weights} long, not {shape[-1]}")
    return math.prod(shape) // weights * nbytes


@dataclass(frozen=True, eq=False)
class Tensor:
    """`data` is the read-only bytes of the blocks; `shape` is in NumPy order, so a matrix is [out, in]."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray = field(repr=False)
    mapped: bool = field(default=False, repr=False)  # whether `data` is a mapping of a file

    def __post_init__(self) -> None:
        if self.data.dtype != np.uint8 or self.data.ndim != 1 or not self.data.flags.c_contiguous:
            raise WorkbenchError(f"the data of tensor {self.name} must be a flat, contiguous uint8 array")
        if not self.shape or min(self.shape) < 1:
            raise WorkbenchError(f"tensor {self.name} has the empty shape {self.shape}")
        if self.dtype in BLOCK_SIZES:
            expected = stored_bytes(self.dtype, self.shape)
            if self.nbytes != expected:
                raise WorkbenchError(
                    f"tensor {self.name}: {self.dtype} {self.shape} takes {expected} bytes, not {self.nbytes}"
                )

    @classmethod
    def from_array(cls, values: ArrayLike, dtype: str = "F32", name: str = "array") -> "Tensor":
        """A copy of `values`, stored as `dtype`."""
        array = np.array(values, dtype=np.float32, ndmin=1, order="C")
        stored_bytes(dtype, array.shape)
        try:
            data = quantize(array, dtype)
        except NotImplementedError:
            raise UnsupportedError(f"cannot quantise to {dtype}; take such tensors from a model") from None
        data.flags.writeable = False
        return cls(name, dtype, array.shape, data)

    @property
    def nbytes(self) -> int:
        return self.data.size

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return self.size // self.columns

    def reshaped(self, shape: tuple[int, ...]) -> "Tensor":
        return replace(self, shape=shape)

    def dequantize(self) -> np.ndarray:
        """The values as float32, decoded in NumPy."""
        return dequantize(self.data.reshape(self.rows, -1), _known(self.dtype)).reshape(self.shape)


class Blank(Tensor):
    """A tensor of an outline: a name, a type, a shape and a size, but no data."""

    _nbytes: int

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], nbytes: int | None = None) -> None:
        vars(self).update(name=name, dtype=dtype, shape=shape, _nbytes=nbytes or stored_bytes(dtype, shape))

    @property
    def data(self) -> np.ndarray:  # type: ignore[override]
        raise ModelError(f"tensor {self.name} belongs to an outline, which has no weights; open the model with wb.load")

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def reshaped(self, shape: tuple[int, ...]) -> "Blank":
        return Blank(self.name, self.dtype, shape, self.nbytes)
