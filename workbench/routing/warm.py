"""The hit rate of llama.cpp's policy in a warm cache, estimated from a bounded part of a trace."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .llama_cpp_policy import LlamaCppPolicy
from .simulator import Cache

GRID = (0.025, 0.055, 0.1, 0.165, 0.25, 0.36, 0.5, 0.7)  # shares of all experts
MOST_TOKENS = 256
MOST_CHOICES = 2**14
_WARM_UP = 0.25  # of the tokens, which are not counted

Curve = Callable[[float], float]  # the hit rate at a share of all experts


def curve_through(shares: Sequence[float], rates: Sequence[float]) -> Curve:
    """Return a rising curve from (0, 0) to (1, 1). Straight lines would overstate a large cache's misses."""
    from scipy.interpolate import PchipInterpolator

    return partial(_rate_on, PchipInterpolator([0, *shares, 1], np.maximum.accumulate([0, *rates, 1])))


def _rate_on(spline: Callable[[float], np.ndarray], share: float) -> float:
    return round(float(spline(share)), 9)  # rounding errors must not take it past 1


def warm_hit_rate(experts: np.ndarray, experts_per_block: int, slots: int, cpu_share: float = 0.0) -> float:
    """Return the hit rate after the first tokens, in a cache that other text has filled with arbitrary experts.

    Were it empty, a short trace would show only the misses that fill it.
    """
    tokens, blocks, used = experts.shape
    cache, random = Cache(LlamaCppPolicy(cpu_share), slots, blocks, experts_per_block), np.random.default_rng(0)
    for block in range(blocks):
        count = (slots + block) // blocks
        cache.serve(block, (block * experts_per_block + random.permutation(experts_per_block)[:count]).tolist())
    return float(cache.replay(experts).hits[int(_WARM_UP * tokens) :].mean() / (blocks * used))


def warm_curve(experts: np.ndarray, experts_per_block: int, cpu_share: float) -> Curve:
    """Simulate the sizes of GRID."""
    sample = _sample(experts, experts_per_block)
    total = sample.shape[1] * experts_per_block
    slots = sorted({round(share * total) for share in GRID} - {0, total})
    rates = [warm_hit_rate(sample, experts_per_block, count, cpu_share) for count in slots]
    return curve_through([count / total for count in slots], rates)


def _sample(experts: np.ndarray, experts_per_block: int) -> np.ndarray:
    """Return the middle of the trace, for blocks that range evenly from the least skewed to the most."""
    tokens, blocks, used = experts.shape
    length = min(tokens, MOST_TOKENS, MOST_CHOICES // used)
    experts = experts[(tokens - length) // 2 :][:length]
    kept = min(blocks, MOST_CHOICES // max(length * used, experts_per_block))
    skews = [np.square(np.bincount(experts[:, block].ravel())).sum() for block in range(blocks)]
    ranks = ((np.arange(kept) + 0.5) * blocks / kept).astype(int)
    return experts[:, np.sort(np.argsort(skews, kind="stable")[ranks])]
