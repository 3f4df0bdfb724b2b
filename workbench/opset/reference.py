"""The arithmetic of each op in plain NumPy. Kernels are tested against these."""

from collections.abc import Callable

import numpy as np

from .operands import Norm, Projection, Rotation


def rms_norm(x: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return x
    runs = x.reshape(-1, norm.weight.size)
    scale = 1 / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon)
    return (runs * scale * norm.weight.dequantize()).reshape(x.shape)


def project(x: np.ndarray, projection: Projection) -> np.ndarray:
    product = x @ projection.matrix.dequantize().T
    return product if projection.bias is None else product + projection.bias.dequantize()


def rope(x: np.ndarray, rotation: Rotation | None, start: int) -> np.ndarray:
    """Row t of `x` is at position `start + t`."""
    if rotation is None:
        return x
    pairs = rotation.frequencies.size
    heads = x.reshape(len(x), -1, rotation.head_size).copy()
    angles = np.outer(start + np.arange(len(x)), rotation.frequencies.dequantize().astype(np.float64))
    first = np.arange(pairs) * (2 if rotation.adjacent else 1)
    second = first + (1 if rotation.adjacent else pairs)
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles[:, None]) * rotation.magnitude
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def silu(x: np.ndarray) -> np.ndarray:
    return x * np.exp(-np.logaddexp(0, -x))


def attention(q: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float) -> np.ndarray:
    """`q` [tokens, heads * size] holds the last positions of `keys` and `values` [positions, kv_heads, size]."""
    tokens, (positions, kv_heads, size) = len(q), keys.shape
    grouped = q.reshape(tokens, kv_heads, -1, size).transpose(1, 2, 0, 3)
    scores = grouped @ keys.transpose(1, 2, 0)[:, None] * scale
    visible = np.arange(positions) <= np.arange(positions - tokens, positions)[:, None]
    mixed = softmax(np.where(visible, scores, -np.inf)) @ values.transpose(1, 0, 2)[:, None]
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


# Elementwise functions: name -> (function, FLOPs per element). The order gives their ids in args.h.
MAPS: dict[str, tuple[Callable[..., np.ndarray], int]] = {
    "Copy": (np.copy, 0),
    "SiLU": (silu, 4),
    "SwiGLU": (lambda gate, up: silu(gate) * up, 5),
    "Mul": (np.multiply, 1),
    "Add": (np.add, 1),
}
