"""GGUF's tensor types: their numbers, the sizes of their blocks, and the values that their bytes stand for.

Most of it comes from the gguf package. This module adds the types that it does not name, or cannot decode.
"""

from collections.abc import Callable

import gguf
import ml_dtypes
import numpy as np

TYPE_NUMBERS = {kind.name: int(kind) for kind in gguf.GGML_QUANT_SIZES} | {"Q2_0": 42, "F8_E4M3": 43}
TYPE_NAMES = {number: name for name, number in TYPE_NUMBERS.items()}
# Weights and bytes in a block.
BLOCK_SIZES = {kind.name: size for kind, size in gguf.GGML_QUANT_SIZES.items()} | {"Q2_0": (64, 18), "F8_E4M3": (1, 1)}

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
_LARGEST_E4M3 = 448


def quantize(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return the flat bytes of float32 `values` as `dtype`. Raises NotImplementedError for a type with no encoder."""
    if dtype == "F8_E4M3":
        blocks = values.clip(-_LARGEST_E4M3, _LARGEST_E4M3).astype(E4M3)
    elif dtype in _DECODERS:
        raise NotImplementedError(dtype)
    else:
        blocks = gguf.quantize(values, gguf.GGMLQuantizationType[dtype])
    return blocks.reshape(-1).view(np.uint8)


def dequantize(rows: np.ndarray, dtype: str) -> np.ndarray:
    """Return the flat float32 values of `rows`, which has the bytes of one row of weights in each of its own."""
    if dtype in _DECODERS:
        return _DECODERS[dtype](rows.reshape(-1)).reshape(-1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[dtype]).reshape(-1)


def _q8_k(data: np.ndarray) -> np.ndarray:
    blocks = data.view([("scale", "<f4"), ("q", "i1", 256), ("sums", "<i2", 16)])
    return blocks["scale"].reshape(-1, 1) * blocks["q"]


def _packed_levels(data: np.ndarray, levels: list[int]) -> np.ndarray:
    """Decode blocks of an f16 scale and 16 bytes of indices into `levels`, the first in the lowest bits."""
    blocks = data.view([("scale", "<f2"), ("indices", "u1", 16)])
    mask = len(levels) - 1
    of_byte = np.array(levels, np.float32)[np.arange(256)[:, None] >> np.arange(0, 8, mask.bit_length()) & mask]
    return blocks["scale"].astype(np.float32).reshape(-1, 1, 1) * of_byte[blocks["indices"]]


_DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Q8_K": _q8_k,
    "Q2_0": lambda data: _packed_levels(data, [-1, 0, 1, 2]),
    "Q1_0": lambda data: _packed_levels(data, [-1, 1]),
    "F8_E4M3": lambda data: data.view(E4M3).astype(np.float32),
}
