"""The state of a decoder, on the host and the same for every placement."""

from dataclasses import dataclass, field

import numpy as np

from ..opset import KVSpec


@dataclass(frozen=True)
class Snapshot:
    """`caches` maps a cache's name to its float16 keys and values, each [kv_heads, position, size]."""

    fingerprint: str  # of the model
    position: int
    caches: dict[str, tuple[np.ndarray, np.ndarray]] = field(repr=False)


def random_snapshot(fingerprint: str, specs: list[KVSpec], position: int) -> Snapshot:
    """Seeded noise for timing a depth without reaching it. All heads share one array, so it is small."""
    sizes = sorted({size for spec in specs for size in (spec.head_size, spec.value_size)})
    rng = np.random.default_rng(0)
    noise = {size: rng.standard_normal((position, size), np.float32).astype(np.float16) for size in sizes}

    def heads(count: int, size: int) -> np.ndarray:
        return np.broadcast_to(noise[size], (count, position, size))

    caches = {s.name: (heads(s.kv_heads, s.head_size), heads(s.kv_heads, s.value_size)) for s in specs}
    return Snapshot(fingerprint, position, caches)
