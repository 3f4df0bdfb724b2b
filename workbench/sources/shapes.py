"""The dimensions of well-known models, and the tensor types llama-quantize would give them."""

from dataclasses import dataclass

from ..model.tensor import block_size


@dataclass(frozen=True)
class Shape:
    architecture: str
    blocks: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context: int
    rope_base: float
    tied: bool = False
    experts: int = 0  # each `ffn_width` wide
    experts_used: int = 0

    def tensors(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        block: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (self.width,),
            "attn_q.weight": (queries, self.width),
            "attn_k.weight": (keys, self.width),
            "attn_v.weight": (keys, self.width),
            "attn_output.weight": (self.width, queries),
            "ffn_norm.weight": (self.width,),
            "ffn_gate.weight": (self.ffn_width, self.width),
            "ffn_up.weight": (self.ffn_width, self.width),
            "ffn_down.weight": (self.width, self.ffn_width),
        }
        if self.experts:
            block["ffn_gate_inp.weight"] = (self.experts, self.width)
            for name in ("ffn_gate", "ffn_up", "ffn_down"):
                block[f"{name}_exps.weight"] = (self.experts, *block.pop(f"{name}.weight"))
        if self.architecture == "qwen2":
            block |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
        if self.architecture in ("qwen3", "qwen3moe"):
            block |= {"attn_q_norm.weight": (self.head_size,), "attn_k_norm.weight": (self.head_size,)}
        shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (self.vocab_size, self.width)}
        shapes |= {f"blk.{n}.{name}": shape for n in range(self.blocks) for name, shape in block.items()}
        shapes["output_norm.weight"] = (self.width,)
        if not self.tied:
            shapes["output.weight"] = (self.vocab_size, self.width)
        return shapes

    @property
    def head_name(self) -> str:
        return "token_embd.weight" if self.tied else "output.weight"


SHAPES = {
    "tiny": Shape("llama", 4, 256, 512, 4, 2, 64, 512, 4096, 1e4),
    "tiny-moe": Shape("qwen3moe", 3, 256, 256, 4, 2, 64, 512, 4096, 1e4, experts=8, experts_used=3),
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5, tied=True),
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, tied=True),
    "llama-3b": Shape("llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, 5e5, tied=True),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, 5e5),
    "llama-70b": Shape("llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072, 5e5),
    "qwen2.5-0.5b": Shape("qwen2", 24, 896, 4864, 14, 2, 64, 151936, 32768, 1e6, tied=True),
    "qwen2.5-7b": Shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 32768, 1e6),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, 1e6, tied=True),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, 1e6),
    "qwen3-32b": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960, 1e6),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 40960, 1e6, experts=128, experts_used=8),
    "mixtral-8x7b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 32000, 32768, 1e6, experts=8, experts_used=2),
}

# The type of most matrices under each quantisation's name.
QUANTS = {
    **{name: name for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K")},
    "Q4_K_S": "Q4_K", "Q4_K_M": "Q4_K", "Q5_K_S": "Q5_K", "Q5_K_M": "Q5_K",
    **{name: name for name in ("Q2_K", "Q3_K", "Q8_K", "IQ4_NL", "IQ4_XS", "MXFP4", "IQ3_XXS", "IQ3_S")},
    **{name: name for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S", "IQ1_M")},
}  # fmt: skip
_FOR_SHORT_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "Q8_K": "Q8_0"}


def fitting_type(dtype: str, dims: tuple[int, ...]) -> str:
    """`dtype`, or what takes its place for a vector or for rows that are no whole number of its blocks."""
    if len(dims) == 1:
        return "F32"
    for candidate in (dtype, _FOR_SHORT_ROWS.get(dtype, "IQ4_NL")):
        if dims[-1] % block_size(candidate)[0] == 0:
            return candidate
    return "F16"


def mixed_type(shape: Shape, quant: str, name: str) -> str:
    """The type of one matrix: the head and some sensitive matrices get more bits than the rest."""
    usual = QUANTS[quant]
    if name == shape.head_name:
        return usual if usual in ("F32", "F16", "BF16", "Q8_0") else "Q6_K"
    if "ffn_gate_inp" in name:
        return "F32"
    is_value, is_down = "attn_v" in name, "ffn_down" in name
    if shape.experts == 8 and usual not in ("F32", "F16", "BF16"):  # attention is a small part of such a model
        if is_value or "attn_k" in name:
            return "Q8_0"
        if "attn_output" in name and usual == "Q4_K":
            return "Q5_K"
    if not (is_value or is_down):
        return usual
    block, eighth = int(name.split(".")[1]), shape.blocks // 8
    if quant.endswith("_K_M") and (block < eighth or block >= 7 * shape.blocks // 8 or (block - eighth) % 3 == 2):
        return "Q6_K"
    if quant == "Q4_K_S" and block < (4 if is_value else eighth):
        return "Q5_K"
    if is_value and usual == "Q4_K" and shape.blocks == 80:  # the 70B models
        return "Q5_K"
    return usual
