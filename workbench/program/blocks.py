"""The pieces that architectures are assembled from."""

import math

import numpy as np

from ..errors import UnsupportedError
from ..model import Tensor
from ..model.config import RopeConfig
from ..opset import Attention, Combine, Experts, KVSpec, Linear, Projection, Rope, Rotation, Route, Routing, Value
from ..opset.experts import MAX_EXPERTS
from .builder import Builder


def rotation(b: Builder, adjacent: bool) -> Rotation:
    """RoPE with the file's scaling folded into the frequencies."""
    config = b.model.config
    rope, pairs = config.rope, config.rope.dims // 2
    frequencies = rope.base ** -(np.arange(pairs) / pairs)
    magnitude = rope.attention_factor
    if b.has("rope_freqs.weight"):
        frequencies /= b.vector("rope_freqs.weight", pairs).dequantize()
    if rope.scaling == "linear":
        frequencies /= rope.factor
    elif rope.scaling == "yarn":
        slowed = _yarn_ramp(rope)
        frequencies *= 1 - slowed + slowed / rope.factor
        magnitude *= 1 + 0.1 * math.log(max(rope.factor, 1))
    elif rope.scaling != "none":
        raise UnsupportedError(f"{b.model.name}: RoPE scaling {rope.scaling!r} is not supported")
    return Rotation(Tensor.from_array(frequencies, name="rope.frequencies"), config.head_size, adjacent, magnitude)


def _yarn_ramp(rope: RopeConfig) -> np.ndarray:
    """0 for pairs that turn often within the original context, 1 for those that turn less than once."""

    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(rope.original_context / (times * math.tau), rope.base)

    low = max(math.floor(pair_that_turns(rope.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(rope.beta_slow)), rope.dims - 1)
    return np.clip((np.arange(rope.dims // 2) - low) / max(high - low, 1e-3), 0, 1)


def embedding(b: Builder) -> Value:
    return b.embed(b.tensor("token_embd.weight", b.model.config.vocab_size, b.model.config.width))


def self_attention(b: Builder, x: Value, rope: Rotation, qk_norm: bool) -> Value:
    c = b.model.config
    q = b.linear(x, "attn_q", c.heads * c.head_size)
    k = b.linear(x, "attn_k", c.kv_heads * c.head_size)
    v = b.linear(x, "attn_v", c.kv_heads * c.value_size)
    if qk_norm:
        q, k = b.rms_norm(q, "attn_q_norm", c.head_size), b.rms_norm(k, "attn_k_norm", c.head_size)
    q = b.emit(Rope, "q_rotated", q.width, q, rotation=rope)
    k = b.emit(Rope, "k_rotated", k.width, k, rotation=rope)
    cache = KVSpec(b.full_name("kv"), b.layer, c.kv_heads, c.head_size, c.value_size)
    mixed = b.emit(Attention, "attention", c.heads * c.value_size, q, k, v, cache=cache, scale=c.head_size**-0.5)
    return b.linear(b.needed_onward(mixed), "attn_output", c.width)


def gated_ffn(b: Builder, x: Value) -> Value:
    width = b.model.config.ffn_width
    hidden = b.map("SwiGLU", "ffn_hidden", b.linear(x, "ffn_gate", width), b.linear(x, "ffn_up", width))
    return b.linear(hidden, "ffn_down", x.width)


def mixture_of_experts(b: Builder, x: Value) -> Value:
    """SwiGLU experts, weighted by a softmax over those chosen."""
    c, model = b.model.config, b.model
    if c.experts > MAX_EXPERTS:
        raise UnsupportedError(f"{model.name}: {c.experts} experts are not supported; the limit is {MAX_EXPERTS}")
    if model.metadata.real(f"{model.architecture}.expert_weights_scale", 0.0) not in (0, 1):
        raise UnsupportedError(f"{model.name}: {model.architecture} with scaled expert weights is not supported")
    routing = Routing(b.full_name("expert use"), b.layer, x.width, c.experts, c.experts_used)
    routed = b.emit(Route, "routed", routing.row_width, x, b.linear(x, "ffn_gate_inp", c.experts), routing=routing)

    def experts(name: str, rows: int, columns: int, *inputs: Value) -> Value:
        projection = Projection(b.tensor(f"{name}.weight", c.experts, rows, columns))
        return b.emit(Experts, name, c.experts_used * rows, *inputs, routed, projections=(projection,), routing=routing)

    gate, up = (experts(name, c.expert_width, x.width) for name in ("ffn_gate_exps", "ffn_up_exps"))
    slots = experts("ffn_down_exps", x.width, c.expert_width, b.map("SwiGLU", "ffn_hidden", gate, up))
    return b.emit(Combine, "ffn_combined", x.width, slots, routed, routing=routing)


def head(b: Builder, x: Value) -> Value:
    vocab = b.model.config.vocab_size
    x = b.rms_norm(x, "output_norm")
    if b.has("output.weight"):
        return b.linear(x, "output", vocab)
    tied = Projection(b.tensor("token_embd.weight", vocab, x.width))
    return b.emit(Linear, "output", vocab, x, projections=(tied,))
