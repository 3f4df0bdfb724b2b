"""A look-up by the hashes of the last few tokens."""

from dataclasses import dataclass

import numpy as np

from ..common.c_header import CDefinitions
from .definitions import Caches, Embed
from .limits import LIMITS_PATH
from .operands import VALUE_BYTES, StateSpec

_LIMITS = CDefinitions(LIMITS_PATH)
MAX_NGRAM: int = _LIMITS.MAX_NGRAM
MAX_NGRAM_HEADS: int = _LIMITS.MAX_NGRAM_HEADS


@dataclass(frozen=True, kw_only=True, eq=False)
class NgramEmbed(Embed):
    """A row of the table for each head, side by side. Equal shares of the heads take the last 2, 3, ... tokens.

    The hash is the xor of each token times its multiplier, in 64 bits, and a head reads row offset + hash % size.
    The token `boundary` hides all before it from later tokens, and stands in for those and for what precedes the text.
    The state is the last token ids, newest first.
    """

    multipliers: tuple[int, ...]  # for the token itself, the one before, and so on
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    boundary: int
    state: StateSpec

    @property
    def name(self) -> str:
        return "EmbedNgrams"

    @property
    def cache_or_state(self) -> StateSpec:
        return self.state

    def workspace_bytes(self, tokens: int) -> int:
        return self.looked_up(tokens) * VALUE_BYTES

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        earlier = len(self.multipliers) - 1
        seen = list(caches[self.state][0]) if position else [self.boundary] * earlier
        rows = []
        for token in inputs[0].reshape(-1).tolist():
            products = [int(t) * factor % 2**64 for t, factor in zip([token, *seen], self.multipliers, strict=True)]
            hashes = np.bitwise_xor.accumulate(np.array(products, np.uint64))[1:].repeat(len(self.sizes) // earlier)
            rows.append(hashes % np.array(self.sizes, np.uint64) + np.array(self.offsets, np.uint64))
            seen = [token] * earlier if token == self.boundary else [token, *seen[:-1]]
        caches[self.state] = (np.array(seen),)
        return [self.table.dequantize()[np.array(rows)].reshape(len(rows), -1)]
