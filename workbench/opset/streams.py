"""The ops of hyper-connections: a hidden state that is several streams side by side in one row."""

from dataclasses import dataclass

import numpy as np

from . import reference
from .definitions import Caches, Op


@dataclass(frozen=True, kw_only=True, eq=False)
class _StreamsOp(Op):
    streams: int

    def _apart(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), self.streams, -1)


@dataclass(frozen=True, kw_only=True, eq=False)
class MixStreams(_StreamsOp):
    """The mean over the streams of x * sigmoid(gates), for the inputs x and gates."""

    def flops(self, tokens: int, position: int) -> int:
        return 5 * self.streams * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        x, gates = inputs
        return [self._apart(x * reference.sigmoid(gates)).mean(axis=1)]


@dataclass(frozen=True, kw_only=True, eq=False)
class AddToStreams(_StreamsOp):
    """Each stream plus a change times 2 * sigmoid(weight / streams).

    Inputs are the change, the streams, and a row that ends in a weight for each stream. With the change alone,
    every stream starts as a copy of it.
    """

    def flops(self, tokens: int, position: int) -> int:
        return 2 * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        if len(inputs) == 1:
            return [np.tile(inputs[0], self.streams)]
        change, streams, weights = inputs
        factors = 2 * reference.sigmoid(weights[:, -self.streams :, None] / self.streams)
        return [streams + (factors * change[:, None]).reshape(streams.shape)]


@dataclass(frozen=True, kw_only=True, eq=False)
class GateStreams(_StreamsOp):
    """A value for each stream, as far as that stream's key and query agree. Inputs: the value, keys and queries.

    With s = key . query / sqrt(width), the gate is sigmoid(sign(s) * sqrt(max(|s|, 1e-6))).
    """

    def flops(self, tokens: int, position: int) -> int:
        return 3 * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        value, keys, queries = inputs
        scores = self._apart(keys * queries).sum(axis=-1, keepdims=True) * value.shape[1] ** -0.5
        gates = reference.sigmoid(np.sign(scores) * np.sqrt(np.maximum(np.abs(scores), 1e-6)))
        return [(gates * value[:, None]).reshape(keys.shape)]
