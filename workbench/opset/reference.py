"""The arithmetic of each op in plain NumPy. Kernels are tested against these."""

from collections.abc import Callable

import numpy as np

from .operands import Norm, Projection, Rotation


def rms_norm(x: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return x
    runs = x.reshape(-1, norm.groups, norm.size)
    scale = 1 / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon)
    return (runs * scale * norm.weight.dequantize().reshape(norm.groups, -1)).reshape(x.shape)


def project(x: np.ndarray, projection: Projection) -> np.ndarray:
    product = x @ projection.matrix.dequantize().T
    return product if projection.bias is None else product + projection.bias.dequantize()


def rope(x: np.ndarray, rotation: Rotation | None, start: int) -> np.ndarray:
    """Row t of `x` is at position `start + t`."""
    if rotation is None:
        return x
    pairs = rotation.frequencies.size
    heads = x.reshape(len(x), -1, rotation.head_size).copy()
    positions = start + np.arange(len(x))
    heads *= 1 + rotation.temperature * np.log1p(positions // rotation.temperature_length)[:, None, None]
    angles = np.outer(positions, rotation.frequencies.dequantize().astype(np.float64))
    first = rotation.first + np.arange(pairs) * (2 if rotation.adjacent else 1)
    second = first + (1 if rotation.adjacent else pairs)
    rotated = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles[:, None]) * rotation.magnitude
    heads[..., first], heads[..., second] = rotated.real, rotated.imag
    return heads.reshape(x.shape)


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def gelu(x: np.ndarray) -> np.ndarray:
    """The tanh approximation."""
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def clamped_swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """gpt-oss's. Its constants are not in the file."""
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


def attention(
    q: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scale: float,
    window: int = 0,
    sinks: np.ndarray | None = None,
    hidden: np.ndarray | None = None,
) -> np.ndarray:
    """`q` [tokens, heads * size] holds the last positions of `keys` and `values` [positions, kv_heads, size].

    A head's sink is one more score, which has no value. `hidden` [tokens, positions] masks further positions.
    """
    tokens, (positions, kv_heads, size) = len(q), keys.shape
    grouped = q.reshape(tokens, kv_heads, -1, size).transpose(1, 2, 0, 3)
    scores = grouped @ keys.transpose(1, 2, 0)[:, None] * scale
    age = np.arange(positions - tokens, positions)[:, None] - np.arange(positions)
    scores = np.where((age >= 0) & (age < (window or positions)), scores, -np.inf)
    if hidden is not None:
        scores = np.where(hidden, -np.inf, scores)
    if sinks is not None:
        scores = np.concatenate(
            [scores, np.broadcast_to(sinks.reshape(kv_heads, -1, 1, 1), (*scores.shape[:3], 1))], -1
        )
    mixed = softmax(scores)[..., :positions] @ values.transpose(1, 0, 2)[:, None]
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


# Elementwise functions: name -> (function, FLOPs per element). Each has an id in args.h.
MAPS: dict[str, tuple[Callable[..., np.ndarray], int]] = {
    "Copy": (np.copy, 0),
    "SiLU": (silu, 4),
    "SwiGLU": (lambda gate, up: silu(gate) * up, 5),
    "Mul": (np.multiply, 1),
    "Add": (np.add, 1),
    "GeGLU": (lambda gate, up: gelu(gate) * up, 9),
    "ClampedSwiGLU": (clamped_swiglu, 10),
    "SigmoidGate": (lambda x, gate: x * sigmoid(gate), 4),
    "SoftCap": (lambda x, cap: cap * np.tanh(x / cap), 6),
    "SquaredReLU": (lambda x, _=None: np.maximum(x, 0) ** 2, 2),
    "ScaledSiLU": (lambda x, factor: silu(x * factor), 5),
}
GATES = ("SwiGLU", "GeGLU", "ClampedSwiGLU")  # those that a linear op can apply to its gate and up
