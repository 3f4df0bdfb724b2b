"""nemotron_h and nemotron_h_moe: each block is one of Mamba-2, attention without RoPE, an FFN, or experts."""

from ..opset import Routing, SelectiveScan, StateSpec, Value
from .attention import self_attention
from .blocks import head, routed_experts, router
from .builder import Builder, Program
from .delta_net import convolve, state_size

_ACTIVATION = "SquaredReLU"


def nemotron_h(b: Builder) -> Program:
    c = b.config
    x = b.embed("token_embd", c.width)
    for layer in b.blocks():
        ffn_width = c.block_ffn_widths[layer]
        h = b.rms_norm(b.needed_onward(x) if ffn_width else x, "attn_norm")
        if ffn_width and c.experts:
            x = _experts(b, x, h)
        elif ffn_width:
            x = b.add_to(x, _ffn(b, h, ffn_width))
        elif c.block_kv_heads[layer]:
            x = b.add_to(x, self_attention(b, h, rope=None, qk_norm=False))
        else:
            x = b.add_to(x, _mamba2(b, h))
    return b.finish(head(b, x))


def _mamba2(b: Builder, x: Value) -> Value:
    groups, heads, inner = (b.integer(f"ssm.{name}") for name in ("group_count", "time_step_rank", "inner_size"))
    if inner % heads or heads % groups:
        raise b.metadata.error(f"{inner} channels cannot be {heads} equal heads in {groups} equal groups")
    size = state_size(b)
    channels = inner + 2 * groups * size
    projected = b.linear(x, "ssm_in", inner + channels + heads)  # the gates, what is convolved, and the steps
    mixed = convolve(b, projected, channels, first=inner, bias=b.optional_vector("ssm_conv1d.bias", channels))
    recalled = b.emit(
        *(SelectiveScan, "recalled", inner, mixed, projected),
        groups=groups,
        size=size,
        rates=b.vector("ssm_a", heads, 1),
        offsets=b.vector("ssm_dt.bias", heads),
        skips=b.vector("ssm_d", heads, 1),
        state=StateSpec(b.full_name("state"), b.layer, inner * size),
    )
    weight = b.vector("ssm_norm.weight", groups, inner // groups)
    return b.linear(b.grouped_norm(b.needed_onward(recalled), "ssm_norm", groups, weight), "ssm_out", x.width)


def _ffn(b: Builder, x: Value, width: int, suffix: str = "") -> Value:
    hidden = b.map(_ACTIVATION, f"ffn_hidden{suffix}", b.linear(x, f"ffn_up{suffix}", width))
    return b.linear(hidden, f"ffn_down{suffix}", x.width)


def _experts(b: Builder, x: Value, h: Value) -> Value:
    """Each block has its own number of experts, and of used ones. Latent experts work on a narrower row."""
    assert b.layer is not None
    c, stored = b.config, b.stored("ffn_gate_inp.weight")
    experts, used = stored.rows if stored else c.experts, c.block_experts_used[b.layer]
    if not 1 <= used <= experts <= c.experts:
        raise b.metadata.error(f"block {b.layer} cannot use {used} of {experts} experts, out of {c.experts} at most")
    x = b.add_to(x, _ffn(b, h, b.integer("expert_shared_feed_forward_length"), "_shexp"), "with_shared")
    logits, latent = router(b, h, experts), b.integer("moe_latent_size", 0, least=0) or c.width
    is_latent = latent != c.width or b.has("ffn_latent_down.weight")
    routed = routed_experts(
        *(b, b.linear(h, "ffn_latent_down", latent) if is_latent else h, logits),
        routing=Routing(b.full_name("expert use"), b.layer, latent, experts, used),
        width=c.block_expert_widths[b.layer] or c.block_ffn_widths[b.layer] // used,
        function=_ACTIVATION,
        sigmoid=True,
        normalised=b.flag("expert_weights_norm", False),
        bias=b.vector("exp_probs_b.bias", experts),
    )
    return b.add_to(x, b.linear(routed, "ffn_latent_up", c.width) if is_latent else routed)
