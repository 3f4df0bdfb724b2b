"""The state of a decoder, on the host and usable by every placement."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..opset import KVSpec
from ..opset.operands import KV_GROUP

Planes = dict[str, np.ndarray]  # named as in KVSpec, each [kv_heads, position, width]


@dataclass(frozen=True)
class Snapshot:
    fingerprint: str  # of the model
    position: int
    caches: dict[str, Planes] = field(repr=False)

    def planes(self, spec: KVSpec) -> Planes:
        """The cache `spec`, converted if it was taken with other KV types."""
        held, planes = self.caches[spec.name], {}
        for side, kind in zip(("keys", "values"), spec.types, strict=True):
            data, scales = held[side], held.get(f"{side} scales")
            if kind == "f16":
                planes[side] = data if scales is None else data.astype(np.float16) * scales.repeat(KV_GROUP, axis=-1)
            else:
                planes[side], planes[f"{side} scales"] = _quantised(data) if scales is None else (data, scales)
        return planes


def _quantised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    groups = values.astype(np.float32).reshape(*values.shape[:-1], values.shape[-1] // KV_GROUP, KV_GROUP)
    scales = np.abs(groups).max(axis=-1) / 127
    steps = np.rint(groups / np.maximum(scales, 1e-30)[..., None]).astype(np.int8)
    return steps.reshape(values.shape), scales.astype(np.float16)


def random_snapshot(fingerprint: str, specs: Iterable[KVSpec], position: int) -> Snapshot:
    """Seeded noise for timing a depth without reaching it. All heads share one array, so it is small."""
    made: dict[tuple[int, int, tuple[str, str]], Planes] = {}
    caches = {}
    for spec in specs:
        if (key := (spec.head_size, spec.value_size, spec.types)) not in made:
            rng = np.random.default_rng(0)
            keys, values = (rng.standard_normal((1, position, size), np.float32).astype(np.float16) for size in key[:2])
            made[key] = Snapshot("", position, {spec.name: {"keys": keys, "values": values}}).planes(spec)
        caches[spec.name] = {name: np.broadcast_to(a, (spec.kv_heads, *a.shape[1:])) for name, a in made[key].items()}
    return Snapshot(fingerprint, position, caches)
