"""Random weights made directly in their stored format: random bits under chosen scales."""

import math

import numpy as np

from ..model.tensor import Tensor, block_size

# Per format: where the f16 scale lies in a block, and the standard deviation of weights at scale 1.
_SCALES = {
    "Q8_0": (0, 73.6), "Q4_0": (0, 4.64), "Q4_1": (0, 4.61), "Q5_0": (0, 9.25), "Q5_1": (0, 9.23),
    "Q4_K": (0, 168.0), "Q5_K": (0, 337.0), "Q6_K": (208, 1365.0),
}  # fmt: skip
# Formats with an f16 offset after the scale: the offset, in scales, that centres the weights on zero.
_OFFSETS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q4_K": 7.5, "Q5_K": 15.5}


def random_blocks(dtype: str, count: int, std: float, rng: np.random.Generator) -> np.ndarray:
    """The bytes of `count` weights with mean 0 and standard deviation `std`."""
    if dtype not in _SCALES:
        values = (rng.random(count, dtype=np.float32) - 0.5) * np.float32(std * math.sqrt(12))
        return Tensor.from_array(values, dtype).data
    weights, nbytes = block_size(dtype)
    total = count // weights * nbytes
    blocks = rng.bit_generator.random_raw(total // 8 + 1).view(np.uint8)[:total].reshape(-1, nbytes)
    halves = blocks.view(np.float16)
    at, unit_std = _SCALES[dtype]
    scale = (rng.random(len(blocks), dtype=np.float32) / 2 + 0.75) * np.float32(std / unit_std)
    # Random signs cancel the slight negative mean of the symmetric formats.
    halves[:, at // 2] = scale if dtype in _OFFSETS else np.copysign(scale, blocks[:, 1].view(np.int8))
    if dtype in _OFFSETS:
        halves[:, 1] = halves[:, 0].astype(np.float32) * _OFFSETS[dtype]
    if dtype in ("Q4_K", "Q5_K"):
        # Give each group's 6-bit minimum the value of its 6-bit scale, so that every group is centred.
        words = blocks.view(np.uint32)
        words[:, 2] = words[:, 1]
        words[:, 3] = (words[:, 3] & 0x0F0F0F0F) * 0x11
    return blocks.reshape(-1)
