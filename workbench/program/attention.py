"""The pieces of a block's attention: RoPE, sliding windows, and the usual projections around a KV cache."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import WeightValueError
from ..model import Tensor
from ..model.config import RopeConfig
from ..opset import Attention, KVSpec, Rope, Rotation, SparseAttention, Value
from .builder import Builder

_INTERLEAVED_SECTIONS = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp")


class Selection(NamedTuple):
    """An indexer's choice of pools, each of `pool` positions."""

    chosen: Value
    pool: int


def rotation(
    b: Builder, adjacent: bool = False, rope: RopeConfig | None = None, head_size: int | None = None
) -> Rotation:
    """RoPE with the scaling folded into the frequencies. Only the file's own `rope` takes its stored divisors."""
    own, rope = rope is None, rope or b.config.rope
    pairs = rope.dims // 2
    frequencies = rope.base ** -(np.arange(pairs) / pairs)
    magnitude = rope.attention_factor
    frequencies[_unturned_pairs(b, pairs)] = 0
    if rope.scaling in ("linear", "longrope"):
        frequencies /= rope.factor
    elif rope.scaling == "yarn":
        slowed = _yarn_ramp(rope)
        frequencies *= 1 - slowed + slowed / rope.factor
        magnitude *= yarn_gain(rope)
    elif rope.scaling != "none":
        raise b.refusal(f"RoPE scaling {rope.scaling!r}")
    long_context: dict[str, Any] = {}
    if own and b.has("rope_freqs.weight"):
        frequencies /= _divisors(b, "rope_freqs.weight", pairs)
    elif own and (b.has("rope_factors_long.weight") or b.has("rope_factors_short.weight")):
        slow = b.made("rope.long_frequencies", frequencies / _divisors(b, "rope_factors_long.weight", pairs))
        long_context = {"long_frequencies": slow, "original_context": rope.original_context}
        frequencies /= _divisors(b, "rope_factors_short.weight", pairs)
    stored = b.made("rope.frequencies", frequencies)
    return Rotation(stored, head_size or b.config.head_size, adjacent, magnitude, **long_context)


def _divisors(b: Builder, name: str, pairs: int) -> np.ndarray:
    stored = b.optional_vector(name, pairs)
    divisors = stored.dequantize() if stored else np.ones(pairs)
    if not (divisors > 0).all():
        raise WeightValueError(f"{b.metadata.origin}: tensor {name} must hold only positive numbers")
    return divisors


def _unturned_pairs(b: Builder, pairs: int) -> np.ndarray:
    """Return a mask of the pairs in the fourth section of multimodal RoPE, where a text's position is always 0."""
    interleaved = b.model.architecture in _INTERLEAVED_SECTIONS
    if not interleaved and b.model.architecture != "glm4moe":
        return np.zeros(pairs, bool)
    sections = np.array(b.metadata.per_block(b.key("rope.dimension_sections"), 4, 0, least=0))
    if not (sections.any() if interleaved else sections[:2].all()):
        return np.zeros(pairs, bool)
    place = np.arange(pairs) % sections.sum()
    return place >= (3 * sections[place % 3] if interleaved else sections[:3].sum())


def with_temperature(b: Builder, rope: Rotation, length: int) -> Rotation:
    """Return `rope` with the file's attention temperature, if any, which rises after every `length` positions."""
    if not (temperature := b.real("attention.temperature_scale", 0.0)):
        return rope
    if not length:
        raise b.metadata.error(f"{b.key('attention.temperature_scale')} needs an attention.temperature_length")
    return replace(rope, temperature=temperature, temperature_length=length)


def yarn_gain(rope: RopeConfig, multiplier: float = 0.1) -> float:
    return 1 + multiplier * math.log(max(rope.factor, 1)) if rope.scaling == "yarn" else 1


def _yarn_ramp(rope: RopeConfig) -> np.ndarray:
    """0 for pairs that turn often within the original context, 1 for those that turn less than once."""

    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(rope.original_context / (times * math.tau), rope.base)

    low = max(math.floor(pair_that_turns(rope.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(rope.beta_slow)), rope.dims - 1)
    return np.clip((np.arange(rope.dims // 2) - low) / max(high - low, 1e-3), 0, 1)


def local_base(b: Builder, default: float) -> float:
    """The RoPE base of the blocks that have a window."""
    if (base := b.real("rope.freq_base_swa", default)) <= 1:
        raise b.metadata.error(f"{b.key('rope.freq_base_swa')} is {base}, but must be above 1")
    return base


def windows(b: Builder, period: int | None, default: int | None = None) -> list[int]:
    """Each block's sliding window, or 0. Where the file has no list, the last of every `period` blocks has none."""
    window = b.integer("attention.sliding_window", default, least=0)
    if isinstance(b.metadata.get(key := b.key("attention.sliding_window_pattern")), np.ndarray):
        return [window * bool(flag) for flag in b.metadata.numbers(key, b.config.blocks, 0)]
    period = b.metadata.integer(key, period, least=0)
    return [0 if period and (layer + 1) % period == 0 else window for layer in range(b.config.blocks)]


def head_counts(b: Builder) -> tuple[int, int]:
    """The block's query heads and KV heads."""
    assert b.layer is not None
    heads, kv_heads = b.config.block_heads[b.layer], b.config.block_kv_heads[b.layer]
    if not heads or not kv_heads:
        key = b.key("attention.head_count_kv" if heads else "attention.head_count")
        raise b.metadata.error(f"{key} is 0 in block {b.layer}, which has attention")
    return heads, kv_heads


def project_heads(b: Builder, x: Value, *widths: int) -> list[Value]:
    """Q, K and V, from a tensor each or from one for all."""
    sizes = dict(zip(("attn_q", "attn_k", "attn_v"), widths, strict=True))
    if b.has("attn_qkv.weight"):
        bias = None
        if not b.has("attn_qkv.bias") and all(b.has(f"{name}.bias") for name in sizes):
            parts = [b.vector(f"{name}.bias", width).dequantize() for name, width in sizes.items()]
            bias = b.made("attn_qkv.bias", np.concatenate(parts))
        return b.split(b.linear(x, "attn_qkv", sum(widths), bias), 1, **sizes)
    return [b.linear(x, name, width) for name, width in sizes.items()]


def attend(
    b: Builder,
    cache: KVSpec,
    rope: Rotation | None,
    scale: float,
    q: Value,
    *new: Value,
    selection: Selection | None = None,
    **fields: Any,
) -> Value:
    """RoPE and attention. `new` is what goes into the cache: K and V, K alone, or nothing."""
    rotated = [q, *new[:1]]
    if rope:
        sides = zip("qk", rotated, (rope, replace(rope, temperature=0.0)), strict=False)
        rotated = [b.emit(Rope, f"{name}_rotated", x.width, x, rotation=turns) for name, x, turns in sides]
    width = q.width // cache.head_size * cache.value_size
    inputs, fields = [*rotated, *new[1:]], fields | {"cache": cache, "scale": scale}
    if selection:
        return b.emit(SparseAttention, "attention", width, *inputs, selection.chosen, pool=selection.pool, **fields)
    return b.emit(Attention, "attention", width, *inputs, **fields)


def self_attention(
    b: Builder,
    x: Value,
    rope: Rotation | None,
    qk_norm: bool,
    window: int = 0,
    scale: float | None = None,
    sinks: Tensor | None = None,
    gated: bool = False,
    norm_per_head: bool = True,
    selection: Selection | None = None,
) -> Value:
    """With `gated`, each head of Q is followed by a gate for that head's result."""
    c, (heads, kv_heads) = b.config, head_counts(b)
    q, k, v = project_heads(b, x, heads * c.head_size * (1 + gated), kv_heads * c.head_size, kv_heads * c.value_size)
    gate = None
    if gated:
        if c.value_size != c.head_size:
            raise b.refusal("keys and values of different lengths")
        q, gate = b.split(q, heads, q=c.head_size, attention_gate=c.head_size)
    if qk_norm:
        size = c.head_size if norm_per_head else None
        q, k = b.rms_norm(q, "attn_q_norm", size), b.rms_norm(k, "attn_k_norm", size)
    cache = KVSpec(b.full_name("kv"), b.layer, kv_heads, c.head_size, c.value_size, window=window)
    mixed = attend(b, cache, rope, scale or c.head_size**-0.5, q, k, v, selection=selection, sinks=sinks)
    if gate:
        mixed = b.map("SigmoidGate", "attention_gated", mixed, gate)
    return b.linear(b.needed_onward(mixed), "attn_output", c.width)
