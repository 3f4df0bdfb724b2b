"""Random weights made directly in their stored format: random bits under chosen scales."""

import math

import numpy as np

from ..model.block_types import E4M3
from ..model.tensor import Tensor, block_size

# Per format, the standard deviation of weights at scale 1.
_UNIT_STD = {
    "Q8_0": 73.6, "Q4_0": 4.64, "Q4_1": 4.61, "Q5_0": 9.25, "Q5_1": 9.23,
    "Q2_K": 9.84, "Q3_K": 43.3, "Q4_K": 168.0, "Q5_K": 337.0, "Q6_K": 1365.0, "Q8_K": 73.9,
    "IQ4_NL": 67.4, "IQ4_XS": 1247.0, "MXFP4": 5.85, "IQ3_XXS": 142.0, "IQ3_S": 140.0,
    "IQ2_XXS": 53.3, "IQ2_XS": 55.9, "IQ2_S": 56.4, "IQ1_S": 7.19, "IQ1_M": 7.19,
    "NVFP4": 2.93, "Q2_0": 1.225, "Q1_0": 1.0,
}  # fmt: skip
# Where the f16 scale lies in blocks that do not start with it.
_SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
# Formats with an f16 offset after the scale: the offset, in scales, that centres the weights on zero.
_OFFSETS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def random_blocks(dtype: str, count: int, std: float, rng: np.random.Generator) -> np.ndarray:
    """The bytes of `count` weights with mean 0 and standard deviation `std`."""
    if dtype == "F8_E4M3":  # rounding each weight would take several times as long
        levels = _evenly_spread((np.arange(256) + 0.5) / 256, std, dtype)
        return levels.take(_random_bytes(count, rng))
    if dtype not in _UNIT_STD:
        return _evenly_spread(rng.random(count, dtype=np.float32), std, dtype)
    weights, nbytes = block_size(dtype)
    blocks = _random_bytes(count // weights * nbytes, rng).reshape(-1, nbytes)
    draws, usual = rng.random(len(blocks), dtype=np.float32), std / _UNIT_STD[dtype]
    if dtype == "MXFP4":
        # Scales are powers of two: mix the two around the wanted one so that the variance comes out right.
        below = math.floor(math.log2(usual))
        blocks[:, 0] = (draws < ((usual / 2**below) ** 2 - 1) / 3) + np.uint8(128 + below)
    elif dtype == "NVFP4":
        blocks[:, :4] = _e4m3_scales(usual).take(blocks[:, :4])
    else:
        _set_scales(dtype, blocks, (draws / 2 + 0.75) * np.float32(usual))
    if dtype in _OFFSETS:
        _centre(dtype, blocks)
    return blocks.reshape(-1)


def _random_bytes(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count]


def _evenly_spread(fractions: np.ndarray, std: float, dtype: str) -> np.ndarray:
    """The bytes of dense weights, from `fractions` that are spread evenly between 0 and 1."""
    return Tensor.from_array((fractions - 0.5) * np.float32(std * math.sqrt(12)), dtype).data


def _e4m3_scales(usual: float) -> np.ndarray:
    """256 bytes of scales around `usual`. Small scales are coarse, so they are rounded to keep their mean square."""
    codes = np.arange(127, dtype=np.uint8)
    wanted = usual * np.linspace(0.75, 1.25, 16)
    between = np.interp(wanted**2, codes.view(E4M3).astype(np.float64) ** 2, codes)
    return (between[:, None] + (np.arange(16) + 0.5) / 16).astype(np.uint8).reshape(-1)


def _set_scales(dtype: str, blocks: np.ndarray, scales: np.ndarray) -> None:
    if dtype not in _OFFSETS:  # random signs cancel the slight mean of the symmetric formats
        scales = np.copysign(scales, blocks[:, -1 if dtype == "IQ1_M" else 1].view(np.int8))
    if dtype == "Q8_K":  # its sums stay random bits; nothing reads those of weights
        blocks.view(np.float32)[:, 0] = scales
    elif dtype == "IQ1_M":  # the f16 lies in the top nibbles of the last four 16-bit words
        bits, words = scales.astype(np.float16).view(np.uint16), blocks.view(np.uint16)[:, -4:]
        for nibble in range(4):
            words[:, nibble] = words[:, nibble] & 0x0FFF | bits >> 4 * nibble << 12
    else:
        blocks.view(np.float16)[:, _SCALE_AT.get(dtype, 0) // 2] = scales


def _centre(dtype: str, blocks: np.ndarray) -> None:
    """Set the offset, and give each group's factor of it the value of its factor of the scale."""
    halves, at = blocks.view(np.float16), _SCALE_AT.get(dtype, 0) // 2
    halves[:, at + 1] = halves[:, at].astype(np.float32) * _OFFSETS[dtype]
    words = blocks.view(np.uint32)
    if dtype == "Q2_K":
        words[:, :4] = (words[:, :4] & 0x0F0F0F0F) * 0x11
    elif dtype in ("Q4_K", "Q5_K"):
        words[:, 2] = words[:, 1]
        words[:, 3] = (words[:, 3] & 0x0F0F0F0F) * 0x11
