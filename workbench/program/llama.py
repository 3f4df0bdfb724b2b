"""Dense decoders of the Llama family: llama, qwen2 and qwen3."""

from . import blocks
from .builder import Builder, Program


def llama(b: Builder) -> Program:
    return _dense_decoder(b, adjacent_pairs=True, qk_norm=False)


def qwen(b: Builder) -> Program:
    return _dense_decoder(b, adjacent_pairs=False, qk_norm=b.model.architecture == "qwen3")


def _dense_decoder(b: Builder, adjacent_pairs: bool, qk_norm: bool) -> Program:
    blocks.refuse_keys(b, {"expert_count": "a mixture of experts"})
    rope = blocks.rotation(b, adjacent_pairs)
    x = blocks.embedding(b)
    for layer in range(b.model.config.blocks):
        b.layer = layer
        attended = blocks.self_attention(b, b.rms_norm(x, "attn_norm"), rope, qk_norm)
        x = b.map("Add", "attended", attended, b.needed_onward(x))
        x = b.map("Add", "hidden", blocks.gated_ffn(b, b.rms_norm(x, "ffn_norm")), x)
    b.layer = None
    return b.finish(blocks.head(b, x))
