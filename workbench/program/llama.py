"""The Llama family: llama with or without experts, qwen2, qwen3 and qwen3moe."""

from .attention import rotation, self_attention
from .blocks import gated_ffn, head, mixture_of_experts, router
from .builder import Builder, Program


def llama(b: Builder) -> Program:
    return _decoder(b, adjacent_pairs=True, qk_norm=False)


def qwen(b: Builder) -> Program:
    return _decoder(b, adjacent_pairs=False, qk_norm=b.model.architecture != "qwen2")


def _decoder(b: Builder, adjacent_pairs: bool, qk_norm: bool) -> Program:
    rope = rotation(b, adjacent_pairs)
    x = b.embed("token_embd", b.config.width)
    for _ in b.blocks():
        x = b.add_to(x, self_attention(b, b.rms_norm(x, "attn_norm"), rope, qk_norm), "attended")
        h = b.rms_norm(x, "ffn_norm")
        x = b.add_to(x, mixture_of_experts(b, h, router(b, h)) if b.config.experts else gated_ffn(b, h))
    return b.finish(head(b, x))
