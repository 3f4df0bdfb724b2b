"""gpt-oss: attention sinks, a window in every other block, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from .attention import head_counts, local_base, rotation, self_attention, windows
from .blocks import head, mixture_of_experts, router
from .builder import Builder, Program


def gpt_oss(b: Builder) -> Program:
    c, spans = b.config, windows(b, period=2)
    ropes = rotation(b), rotation(b, rope=replace(c.rope, base=local_base(b, c.rope.base)))
    x = b.embed("token_embd", c.width)
    for layer in b.blocks():
        h, window = b.rms_norm(x, "attn_norm"), spans[layer]
        sinks = b.vector("attn_sinks.weight", head_counts(b)[0])
        x = b.add_to(x, self_attention(b, h, ropes[window > 0], False, window, sinks=sinks), "attended")
        h = b.rms_norm(x, "post_attention_norm")
        x = b.add_to(x, mixture_of_experts(b, h, router(b, h), "ClampedSwiGLU"))
    return b.finish(head(b, x))
