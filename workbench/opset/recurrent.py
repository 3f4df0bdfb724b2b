"""The ops that carry a state of fixed size in place of a KV cache."""

from dataclasses import dataclass

import numpy as np

from ..errors import UnsupportedError
from ..model.tensor import Tensor
from . import reference
from .definitions import Caches, Op
from .operands import StateSpec

_DELTA_FLOPS, _SCAN_FLOPS = 7, 5  # for each token and number of the state


@dataclass(frozen=True, kw_only=True, eq=False)
class Recurrent(Op):
    state: StateSpec

    @property
    def cache_or_state(self) -> StateSpec:
        return self.state

    def bytes_moved(self, tokens: int, position: int) -> int:
        return super().bytes_moved(tokens, position) + 2 * self.state.nbytes(1)

    def _state_before(self, position: int, caches: Caches, like: np.ndarray) -> np.ndarray:
        return caches[self.state][0] if position else np.zeros(self.state.size, like.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class Convolution(Recurrent):
    """A causal filter along the tokens for each channel, then SiLU. The state is the last inputs.

    The channels are the input's columns from `first` on.
    """

    taps: Tensor  # [channels, taps]; the last meets the token itself
    bias: Tensor | None = None
    dilation: int = 1  # positions from one tap to the next
    first: int = 0

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.taps, self.bias) if self.bias else (self.taps,)

    def flops(self, tokens: int, position: int) -> int:
        return (2 * self.taps.columns + 4) * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        x = inputs[0][:, self.first : self.first + self.taps.rows]
        history = np.concatenate([self._state_before(position, caches, x).reshape(-1, x.shape[1]), x])
        caches[self.state] = (history[len(x) :],)
        windows = np.lib.stride_tricks.sliding_window_view(history, len(history) - len(x) + 1, axis=0)
        filtered = (windows[..., :: self.dilation] * self.taps.dequantize()).sum(axis=-1)
        return [reference.silu(filtered + self.bias.dequantize() if self.bias else filtered)]


@dataclass(frozen=True, kw_only=True, eq=False)
class DeltaRule(Recurrent):
    """Each value head keeps a matrix S [size, size]. For each token, with q and k scaled to unit length:

        S *= exp(rates * softplus(alpha + offsets));  S += sigmoid(beta) * (v - S k) k';  out = S q / sqrt(size)

    Inputs are the row [q of each key head, k of each, v of each value head], then alpha and beta per value head.
    """

    key_heads: int
    size: int
    rates: Tensor
    offsets: Tensor
    epsilon: float
    tiled: bool  # value head h reads key head h % key_heads; otherwise neighbours share one

    @property
    def value_heads(self) -> int:
        return self.rates.size

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.rates, self.offsets

    def flops(self, tokens: int, position: int) -> int:
        return _DELTA_FLOPS * tokens * self.state.size

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        mixed, alpha, beta = inputs
        q, k, v = np.split(mixed.reshape(len(mixed), -1, self.size), [self.key_heads, 2 * self.key_heads], axis=1)
        heads = np.arange(self.value_heads)
        source = heads % self.key_heads if self.tiled else heads * self.key_heads // self.value_heads
        q, k = (x[:, source] / np.sqrt((x * x).sum(axis=-1, keepdims=True) + self.epsilon)[:, source] for x in (q, k))
        decay = np.exp(self.rates.dequantize() * np.logaddexp(0, alpha + self.offsets.dequantize()))
        state, out = self._state_before(position, caches, mixed).reshape(-1, self.size, self.size), np.empty_like(v)
        for t in range(len(mixed)):
            state = state * decay[t, :, None, None]
            change = (v[t] - np.einsum("hvk,hk->hv", state, k[t])) * reference.sigmoid(beta[t, :, None])
            state = state + change[..., None] * k[t, :, None]
            out[t] = np.einsum("hvk,hk->hv", state, q[t]) * self.size**-0.5
        caches[self.state] = (state,)
        return [out.reshape(len(out), -1)]


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectiveScan(Recurrent):
    """Mamba-2. Each head keeps a matrix S [its channels, size]. For each token, with t = softplus(step + offsets):

        S = S * exp(rates * t) + t x B';  out = (S C + skips * x) * silu(gate)

    Inputs are the row [x of each head, B of each group, C of each], and a row that starts with the gates and ends with
    each head's step. Neighbouring heads share a group.
    """

    groups: int
    size: int
    rates: Tensor
    offsets: Tensor
    skips: Tensor

    @property
    def heads(self) -> int:
        return self.rates.size

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.rates, self.offsets, self.skips

    def flops(self, tokens: int, position: int) -> int:
        return _SCAN_FLOPS * tokens * self.state.size

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        (mixed, projected), width = inputs, self.outputs[0].width
        x = mixed[:, :width].reshape(len(mixed), self.heads, -1)
        shared = mixed[:, width:].reshape(len(mixed), 2, self.groups, self.size).repeat(self.heads // self.groups, 2)
        steps = np.logaddexp(0, projected[:, -self.heads :] + self.offsets.dequantize())[..., None]
        decay = np.exp(steps * self.rates.dequantize().reshape(-1, 1))
        state = self._state_before(position, caches, mixed).reshape(self.heads, -1, self.size)
        out = x * self.skips.dequantize().reshape(-1, 1)
        for t, (written, read) in enumerate(shared):
            state = state * decay[t, ..., None] + (steps[t] * x[t])[..., None] * written[:, None]
            out[t] += np.einsum("hcs,hs->hc", state, read)
        caches[self.state] = (state,)
        return [out.reshape(len(out), -1) * reference.silu(projected[:, :width])]


@dataclass(frozen=True, kw_only=True, eq=False)
class Scan(Recurrent):
    """Any recurrence in a cost-only program. It costs what a delta rule or Mamba-2 does with the same state."""

    is_mamba: bool = False

    def flops(self, tokens: int, position: int) -> int:
        return (_SCAN_FLOPS if self.is_mamba else _DELTA_FLOPS) * tokens * self.state.size

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        raise UnsupportedError("a cost-only program has no logits")
