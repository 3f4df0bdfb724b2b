"""Picks the next token from logits."""

import math
import numbers

import numpy as np

from ..errors import WorkbenchError, whole_number
from ..opset.reference import softmax


class Sampler:
    """Greedy at temperature 0. Otherwise temperature, then top-k (0 for all), then top-p."""

    def __init__(self, temperature: float = 0.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None) -> None:
        if not (isinstance(temperature, numbers.Real | float) and 0 <= temperature < math.inf):
            raise WorkbenchError(f"temperature must be 0 or more, not {temperature!r}")
        if not (isinstance(top_p, numbers.Real | float) and 0 < top_p <= 1):
            raise WorkbenchError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self.temperature, self.top_k, self.top_p = temperature, whole_number("top_k", top_k, least=0), top_p
        self._rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0, 2**64))

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise WorkbenchError("the model's logits are not finite; its weights may be damaged")
        if self.temperature == 0:
            return best
        if 0 < self.top_k < len(logits):
            threshold = np.partition(logits, -self.top_k)[-self.top_k]
            ids = np.flatnonzero(logits >= threshold)
            ids = ids[np.argsort(-logits[ids], kind="stable")[: self.top_k]]
        else:
            ids = np.argsort(-logits) if self.top_p < 1 else np.arange(len(logits))
        cumulative = np.cumsum(softmax((logits[ids].astype(np.float64) - logits[best]) / self.temperature))
        cumulative = cumulative[: np.searchsorted(cumulative, self.top_p) + 1]
        return int(ids[np.searchsorted(cumulative, self._rng.random() * cumulative[-1], side="right")])
