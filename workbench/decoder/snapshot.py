"""The state of a decoder, on the host and usable by every placement."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from ..opset import CacheOrState, KVSpec
from ..opset.limits import KV_GROUP
from ..opset.operands import KV_STORAGE, is_scaled

Planes = dict[str, np.ndarray]  # named as in CacheOrState, each [heads, the last positions that are needed, width]


@dataclass(frozen=True)
class Snapshot:
    fingerprint: str  # of the model
    position: int
    caches: dict[str, Planes] = field(repr=False)

    def planes(self, spec: CacheOrState) -> Planes:
        """The cache `spec`, converted if it was taken with other KV types."""
        held, planes = self.caches[spec.name], {}
        if not isinstance(spec, KVSpec):
            return held
        for side, kind in zip(("keys",) if spec.latent else ("keys", "values"), spec.types, strict=False):
            data, scales = held[side], held.get(f"{side} scales")
            if data.dtype != KV_STORAGE[kind][0]:
                data, scales = _encoded(_decoded(data, scales), kind)
            planes[side] = data
            if scales is not None:
                planes[f"{side} scales"] = scales
        return planes


def _decoded(data: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
    """Return a plane's numbers as float32. `Cache` in args.h has the layouts."""
    if scales is None:
        return data.astype(np.float32) if data.dtype == np.float16 else (data.astype(np.uint32) << 16).view(np.float32)
    steps = data.reshape(*scales.shape, data.shape[-1] // scales.shape[-1])
    if data.dtype == np.uint8:
        steps = np.concatenate([steps & 15, steps >> 4], axis=-1).astype(np.int8) - 8
    return (steps * scales[..., None].astype(np.float32)).reshape(*scales.shape[:-1], scales.shape[-1] * KV_GROUP)


def _encoded(values: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the plane that holds `values` in a cache of this type, and its scales."""
    if kind == "f16":
        return values.clip(-65504, 65504).astype(np.float16), None
    if not is_scaled(kind):
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), None
    *rows, size = values.shape
    groups = values.reshape(*rows, size // KV_GROUP, KV_GROUP)
    largest = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)
    scales = np.abs(largest) / 127 if kind == "q8_0" else largest / -8
    steps = np.rint(groups / np.where(np.abs(scales) > 1e-30, scales, 1)).astype(np.int8)
    if kind == "q4_0":
        low, high = np.split(np.minimum(steps + 8, 15).astype(np.uint8), 2, axis=-1)
        steps = low | high << 4
    return steps.reshape(*rows, size // KV_STORAGE[kind][1]), scales[..., 0].astype(np.float16)


def random_snapshot(fingerprint: str, specs: Iterable[CacheOrState], position: int) -> Snapshot:
    """Seeded noise for timing a depth without reaching it. All heads share one array, so it is small."""
    made: dict[CacheOrState, Planes] = {}
    caches = {}
    for spec in specs:
        if (kind := replace(spec, name="", layer=None)) not in made:
            rng, count = np.random.default_rng(0), spec.needed(position)
            plain = replace(kind, types=("f16", "f16")) if isinstance(kind, KVSpec) else kind
            noise = {
                name: rng.standard_normal((1, count, width), np.float32).astype(dtype)
                for name, (width, dtype) in plain.planes.items()
            }
            made[kind] = Snapshot("", position, {"": noise}).planes(kind)
        caches[spec.name] = {name: np.broadcast_to(a, (spec.heads, *a.shape[1:])) for name, a in made[kind].items()}
    return Snapshot(fingerprint, position, caches)
