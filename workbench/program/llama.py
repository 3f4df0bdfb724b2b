"""The Llama family: llama with or without experts, qwen2, qwen3 and qwen3moe."""

from . import blocks
from .builder import Builder, Program


def llama(b: Builder) -> Program:
    return _decoder(b, adjacent_pairs=True, qk_norm=False)


def qwen(b: Builder) -> Program:
    return _decoder(b, adjacent_pairs=False, qk_norm=b.model.architecture != "qwen2")


def _decoder(b: Builder, adjacent_pairs: bool, qk_norm: bool) -> Program:
    ffn = blocks.mixture_of_experts if b.model.config.experts else blocks.gated_ffn
    rope = blocks.rotation(b, adjacent_pairs)
    x = blocks.embedding(b)
    for layer in range(b.model.config.blocks):
        b.layer = layer
        attended = blocks.self_attention(b, b.rms_norm(x, "attn_norm"), rope, qk_norm)
        x = b.map("Add", "attended", attended, b.needed_onward(x))
        x = b.map("Add", "hidden", ffn(b, b.rms_norm(x, "ffn_norm")), x)
    b.layer = None
    return b.finish(blocks.head(b, x))
