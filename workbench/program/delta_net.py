"""qwen3next, qwen35 and qwen35moe: gated delta nets, with gated attention in every few blocks."""

from typing import Any

from ..opset import Convolution, DeltaRule, StateSpec, Value
from ..opset.limits import MAX_STATE_SIZE, MAX_TAPS
from .attention import rotation, self_attention
from .blocks import gated_ffn, head, mixture_of_experts, router, shared_expert
from .builder import Builder, Program


def qwen_hybrid(b: Builder) -> Program:
    c, rope, recurrent = b.config, rotation(b), recurrent_blocks(b)
    x = b.embed("token_embd", c.width)
    for layer in b.blocks():
        h = b.rms_norm(x, "attn_norm")
        mixed = delta_net(b, h) if recurrent[layer] else self_attention(b, h, rope, qk_norm=True, gated=True)
        x = b.add_to(x, mixed, "attended")
        h = b.rms_norm(x, "post_attention_norm")
        if c.experts:
            logits = router(b, h)
            x = b.add_to(x, gated_shared_expert(b, h), "with_shared")
            x = b.add_to(x, mixture_of_experts(b, h, logits))
        else:
            x = b.add_to(x, gated_ffn(b, h))
    return b.finish(head(b, x))


def recurrent_blocks(b: Builder) -> list[bool]:
    """Return for each block whether it has a delta net in place of attention."""
    if (key := b.key("attention.recurrent_layers")) in b.metadata:
        return list(map(bool, b.metadata.per_block(key, b.config.blocks, least=0)))
    interval = b.integer("full_attention_interval", 4)
    return [(layer + 1) % interval > 0 for layer in range(b.config.blocks)]


def state_size(b: Builder) -> int:
    if (size := b.integer("ssm.state_size")) > MAX_STATE_SIZE:
        raise b.refusal(f"a state size of {size} (up to {MAX_STATE_SIZE} run)")
    return size


def convolve(
    b: Builder,
    x: Value,
    channels: int,
    prefix: str = "ssm",
    state: str = "conv_state",
    dilation: int = 1,
    **fields: Any,
) -> Value:
    """Return `x` after the causal filter whose key and tensor start with `prefix`. `fields` are Convolution's."""
    if not 2 <= (taps := b.integer(f"{prefix}.conv_kernel")) <= MAX_TAPS:
        raise b.refusal(f"{taps} taps (2 to {MAX_TAPS} run)")
    return b.emit(
        *(Convolution, f"{prefix}_convolved", channels, x),
        taps=b.vector(f"{prefix}_conv1d.weight", channels, taps),
        state=StateSpec(b.full_name(state), b.layer, (taps - 1) * dilation * channels),
        dilation=dilation,
        **fields,
    )


def delta_net(b: Builder, x: Value, sigmoid_gate: bool = False) -> Value:
    """The result's gate goes through SiLU, unless it is a `sigmoid_gate`."""
    key_heads, value_heads, inner = (
        b.integer(f"ssm.{name}") for name in ("group_count", "time_step_rank", "inner_size")
    )
    size = state_size(b)
    if inner != value_heads * size:
        raise b.refusal("delta-net keys and values of different lengths")
    if value_heads % key_heads:
        raise b.metadata.error(f"{value_heads} value heads cannot share {key_heads} key heads evenly")
    channels, tiled = inner + 2 * key_heads * size, b.model.architecture != "qwen3next"
    group = value_heads // key_heads

    if b.has("attn_qkv_gate.weight"):
        mixed = gate = b.linear(x, "attn_qkv_gate", channels + inner)  # the convolution reads only its own channels
    elif b.has("ssm_in.weight") and not b.has("attn_qkv.weight"):
        # As first converted: Q, K, V and the gate of one key head after another.
        both = b.linear(x, "ssm_in", channels + inner)
        q, k, v, gate = b.split(both, key_heads, q=size, k=size, v=group * size, attn_gate=group * size)
        mixed = b.join("attn_qkv", b.join("qk", q, k), v)
    else:
        mixed, gate = b.linear(x, "attn_qkv", channels), b.linear(x, "attn_gate", inner)
        b.ignore("ssm_in.")  # some files keep it beside these two
    if b.has("ssm_beta_alpha.weight"):
        beta, alpha = b.split(b.linear(x, "ssm_beta_alpha", 2 * value_heads), 1, beta=value_heads, alpha=value_heads)
    elif tiled:
        alpha, beta = b.linear(x, "ssm_alpha", value_heads), b.linear(x, "ssm_beta", value_heads)
    else:
        beta, alpha = b.split(b.linear(x, "ssm_ba", 2 * value_heads), key_heads, beta=group, alpha=group)
    if gate is mixed:  # only now, so that the products above can share a launch
        gate = b.splice("attn_gate", 1, (mixed, range(channels, mixed.width)))
    recalled = b.emit(
        *(DeltaRule, "recalled", inner, convolve(b, mixed, channels), alpha, beta),
        key_heads=key_heads,
        size=size,
        rates=b.vector("ssm_a", value_heads),
        offsets=b.vector("ssm_dt.bias", value_heads),
        epsilon=b.config.norm_epsilon,
        tiled=tiled,
        state=StateSpec(b.full_name("delta_state"), b.layer, inner * size),
    )
    normed, gate = b.rms_norm(b.needed_onward(recalled), "ssm_norm", size), b.needed_onward(gate)
    function, sides = ("SigmoidGate", (normed, gate)) if sigmoid_gate else ("SwiGLU", (gate, normed))
    return b.linear(b.map(function, "ssm_gated", *sides), "ssm_out", b.config.width)


def gated_shared_expert(b: Builder, x: Value) -> Value:
    gate = b.linear(x, "ffn_gate_inp_shexp", 1)
    width = b.integer("expert_shared_feed_forward_length", 0, least=0) or b.config.ffn_width
    return b.map("SigmoidGate", "shared_gated", shared_expert(b, x, width), gate)
