"""Sparse attention: an indexer chooses pools of neighbouring positions, and attention reads only those.

A token's selection is a row of `budget / pool` numbers of pools, ascending, as float32. While no more pools are
complete than that, it is 0, 1, 2, ... The positions after the last complete pool are always read.
"""

from dataclasses import dataclass

import numpy as np

from . import reference
from .definitions import Attention, Caches, Op
from .operands import VALUE_BYTES

LLAMA_CPP_SCORES = 3  # that its indexer holds for each token and cell: a score, its rank and the mask that follows


@dataclass(frozen=True, kw_only=True, eq=False)
class Indexer(Attention):
    """From queries and one key for each token: the pools with the highest sums of max(query . pooled key, 0).

    The cache's keys are as they came. Its value at the last position of a pool is the mean of the pool's keys, normed
    and rotated to the pool's first position. Of equal scores the earlier wins. With a `pool` of 0 it only keeps keys.
    """

    pool: int
    context: int = 0  # the most positions that are scored; a schedule sets it

    @property
    def name(self) -> str:
        return "Indexer"

    @property
    def most_pools(self) -> int:
        return self.context // self.pool if self.pool else 0

    def workspace_bytes(self, tokens: int) -> int:
        return self.inputs[0].nbytes(tokens) + tokens * self.most_pools * VALUE_BYTES

    def bytes_moved(self, tokens: int, position: int) -> int:
        pooled = self.cache.nbytes(position) // (2 * self.pool) if self.pool else 0
        return Op.bytes_moved(self, tokens, position) + self.cache.nbytes(tokens) + pooled

    def flops(self, tokens: int, position: int) -> int:
        return tokens * (2 * position + tokens) * self.inputs[0].width // self.pool if self.pool else 0

    def scores(self, inputs: list[np.ndarray], position: int, caches: Caches) -> np.ndarray:
        """Return [tokens, pools], with minus infinity where a pool is not complete yet."""
        q, keys = inputs
        keys = np.concatenate([caches[self.cache][0][:position], keys]) if position else keys
        caches[self.cache] = (keys,)
        pools = len(keys) // self.pool
        # Each mean stands at all of its pool's positions, so that the first of them is rotated as it should be.
        means = keys[: pools * self.pool].reshape(pools, self.pool, keys.shape[1]).mean(axis=1).repeat(self.pool, 0)
        pooled = reference.rope(reference.rms_norm(means, self.norms[1]), self.rotations[1], 0) if pools else means
        q = reference.rope(reference.rms_norm(q, self.norms[0]), self.rotations[0], position)
        scores = np.maximum(q.reshape(len(q), self.heads, -1) @ pooled[:: self.pool].T, 0).sum(axis=1)
        complete = (position + 1 + np.arange(len(q))) // self.pool
        return np.where(np.arange(pools) < complete[:, None], scores, -np.inf)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        count = self.outputs[0].width
        chosen = np.tile(np.arange(count, dtype=inputs[0].dtype), (len(inputs[0]), 1))
        if self.pool:
            best = np.argsort(-self.scores(inputs, position, caches), kind="stable")[:, :count]
            chosen[:, : best.shape[1]] = np.sort(best)
        return [chosen]


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseAttention(Attention):
    """Attention whose inputs are Q, K, V and an indexer's selection."""

    pool: int

    @property
    def budget(self) -> int:
        """The positions of a selection."""
        return self.inputs[3].width * self.pool

    @property
    def name(self) -> str:
        return super().name.replace("Attention", "SparseAttention")

    @property
    def lookback(self) -> int:
        return self.budget + self.pool - 2

    def _hidden(self, inputs: list[np.ndarray], position: int) -> np.ndarray:
        selection = inputs[3].astype(int)
        pools = np.arange(position + len(selection)) // self.pool
        incomplete = pools >= (position + 1 + np.arange(len(selection))[:, None]) // self.pool
        return ~(incomplete | np.array([np.isin(pools, chosen) for chosen in selection]))
