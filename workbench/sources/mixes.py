"""The type that llama-quantize gives each tensor under a name such as Q4_K_M.

The IQ mixes are those made with an importance matrix, as published files are; the others are made without one.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import ModelError
from ..model.tensor import block_size
from ..opset.limits import WEIGHT_TYPES
from .shapes import Shape

PURE = "-pure"  # after a weight type: every matrix has that type


@dataclass(frozen=True)
class Mix:
    """The type of most matrices, and of the kinds that differ from it in every block."""

    usual: str
    head: str = "Q6_K"
    embedding: str | None = None
    query_and_key: str | None = None
    value: str | None = None
    grouped_value: str | None = None  # where four heads or more share a KV head, which makes the matrix small
    attention_output: str | None = None
    down: str | None = None
    early_down: str | None = None  # in the first eighth of the blocks


def _below_3_bits(usual: str, better: str, attention_output: str | None = None) -> Mix:
    return Mix(
        usual,
        head="Q5_K",
        embedding=better,
        value=better,
        grouped_value="Q4_K",
        attention_output=attention_output,
        early_down=better,
    )


_SMALLEST_MIXES = {
    "IQ1_S": _below_3_bits("IQ1_S", better="Q2_K", attention_output="IQ2_XXS"),
    "IQ1_M": _below_3_bits("IQ1_M", better="Q2_K", attention_output="IQ2_XXS"),
    "IQ2_XXS": _below_3_bits("IQ2_XXS", better="Q2_K"),
    "IQ2_XS": _below_3_bits("IQ2_XS", better="Q2_K"),
    "IQ2_S": _below_3_bits("IQ2_XS", better="IQ3_S", attention_output="IQ3_S"),
    "IQ2_M": _below_3_bits("IQ2_S", better="IQ3_S", attention_output="IQ3_S"),
}
MIXES = {
    "F32": Mix("F32", head="F32"),
    "F16": Mix("F16", head="F16"),
    "BF16": Mix("BF16", head="BF16"),
    "Q8_0": Mix("Q8_0", head="Q8_0"),
    "Q6_K": Mix("Q6_K"),
    "Q5_K_M": Mix("Q5_K"),
    "Q5_K_S": Mix("Q5_K"),
    "Q5_1": Mix("Q5_1"),
    "Q5_0": Mix("Q5_0"),
    "Q4_K_M": Mix("Q4_K"),
    "Q4_K_S": Mix("Q4_K", early_down="Q5_K"),
    "Q4_1": Mix("Q4_1"),
    "Q4_0": Mix("Q4_0"),
    "Q3_K_L": Mix("Q3_K", value="Q5_K", attention_output="Q5_K", down="Q5_K"),
    "Q3_K_M": Mix("Q3_K", value="Q4_K", attention_output="Q4_K", down="Q4_K"),
    "Q3_K_S": Mix("Q3_K"),
    "Q2_K": Mix("Q2_K", value="Q3_K", grouped_value="Q4_K", attention_output="Q3_K", down="Q3_K"),
    "Q2_K_S": Mix("Q2_K", grouped_value="Q4_K", early_down="Q4_K"),
    "IQ4_NL": Mix("IQ4_NL", grouped_value="Q5_K"),
    "IQ4_XS": Mix("IQ4_XS", grouped_value="Q5_K"),
    "IQ3_M": Mix("IQ3_S", value="Q4_K", attention_output="Q4_K", early_down="Q4_K"),
    "IQ3_S": Mix("IQ3_S", grouped_value="Q4_K"),
    "IQ3_XS": Mix("IQ3_S", query_and_key="IQ3_XXS", grouped_value="Q4_K"),
    "IQ3_XXS": Mix(
        "IQ3_XXS", head="Q5_K", embedding="IQ3_S", query_and_key="IQ2_S", grouped_value="Q4_K", attention_output="IQ3_S"
    ),
    **_SMALLEST_MIXES,
    "Q2_0": Mix("Q2_0", embedding="Q4_K"),
    "Q1_0": Mix("Q1_0"),
    "MXFP4_MOE": Mix("Q8_0", head="Q8_0"),
    # llama-quantize has no mix by these names.
    "NVFP4": Mix("NVFP4"),
    "F8_E4M3": Mix("F8_E4M3", head="F8_E4M3"),
    "MXFP4": Mix("MXFP4"),
    "Q8_K": Mix("Q8_K"),
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_FOR_SHORT_ROWS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "Q8_K": "Q8_0",
    "Q2_0": "Q4_0",
}
_KEPT_IN_F32 = re.compile(r"\.bias$|ffn_gate_inp|ssm_conv1d|ssm_[ad]$|_norm\.weight")
_NEVER_QUANTISED = re.compile(r"per_layer_model_proj|indexer\.[qk]_proj")
_KINDS = {
    "embedding": re.compile(r"token_embd\."),
    "head": re.compile(r"^output\."),
    "value": re.compile(r"attn_(v|qkv|kv_b)\."),
    "query": re.compile(r"attn_q\."),
    "key": re.compile(r"attn_k\."),
    "attention_output": re.compile(r"attn_output\."),
    "gate_or_up": re.compile(r"ffn_(gate|up)"),
    "down": re.compile(r"ffn_down"),
}


def parse_quant(text: str) -> str:
    """Return the usual spelling of a mix's name, or of `TYPE-pure`."""
    name = text.upper()
    dtype = name.removesuffix(PURE.upper())
    if dtype != name and dtype in WEIGHT_TYPES:
        return dtype + PURE
    name = _ALIASES.get(name, name)
    if name not in MIXES:
        raise ModelError(
            f"cannot make random weights of type {text!r}; choose from {', '.join(MIXES)}, "
            f"or add {PURE} to a weight type, as in Q4_K{PURE}"
        )
    return name


def fitting_type(dtype: str, dims: tuple[int, ...]) -> str:
    """Return `dtype`, or what takes its place for a vector or for rows that are no whole number of its blocks."""
    if len(dims) == 1:
        return "F32"
    for candidate in (dtype, _FOR_SHORT_ROWS.get(dtype, "IQ4_NL")):
        if dims[-1] % block_size(candidate)[0] == 0:
            return candidate
    return "F16"


def tensor_types(shape: Shape, quant: str, tensors: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Return the type of each of `tensors`, which are the names and dimensions of all that `shape` has."""
    quant = parse_quant(quant)
    types = {name: "F32" for name, dims in tensors.items() if len(dims) == 1 or _KEPT_IN_F32.search(name)}
    matrices = sorted(tensors.keys() - types.keys(), key=lambda name: (_block(name), name))
    if quant.endswith(PURE):
        wanted = dict.fromkeys(matrices, quant.removesuffix(PURE))
    else:
        mixer = _Mixer(shape, quant, matrices)
        wanted = {name: mixer.matrix_type(name, tensors[name][-1]) for name in matrices}
    for name, dtype in wanted.items():
        never_quantised = _NEVER_QUANTISED.search(name) and _is_quantised(dtype)
        types[name] = "BF16" if never_quantised else fitting_type(dtype, tensors[name])
    return types


def _is_quantised(dtype: str) -> bool:
    return block_size(dtype)[0] > 1


def _block(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else -1


def _kind(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), "other")


def _gets_more_bits(index: int, count: int) -> bool:
    """Return true for the first and the last eighth, and for every third one between them."""
    eighth = count // 8
    return index < eighth or index >= 7 * count // 8 or (index - eighth) % 3 == 2


class _Mixer:
    """The rules of one mix for one model. `matrices` are in llama-quantize's order: by block, then by name."""

    def __init__(self, shape: Shape, quant: str, matrices: list[str]) -> None:
        self.shape, self.quant, self.mix = shape, quant, MIXES[quant]
        self.is_smallest = quant in _SMALLEST_MIXES
        self.has_8_experts = shape.experts == 8  # attention is a small part of a Mixtral, so it gets more bits
        self.kinds = {name: _kind(name) for name in matrices}
        self.counts: Counter[str] = Counter()
        self.index: dict[str, int] = {}  # among the matrices of its kind
        for name, kind in self.kinds.items():
            self.index[name] = self.counts[kind]
            self.counts[kind] += 1

    def matrix_type(self, name: str, columns: int) -> str:
        kind, mix = self.kinds[name], self.mix
        if not _is_quantised(mix.usual):
            return mix.usual
        if kind == "head" or (kind == "embedding" and self.shape.tied):
            return "Q8_0" if columns % block_size(mix.usual)[0] else mix.head
        if "_exps." in name and (self.quant == "MXFP4_MOE" or self.shape.architecture == "gpt-oss"):
            return "MXFP4"  # gpt-oss was released so, and its published files keep that
        if self.quant == "MXFP4_MOE":
            return mix.usual
        match kind:
            case "embedding":
                special = mix.embedding
            case "query":
                special = mix.query_and_key
            case "key":
                special = self._key_type()
            case "value":
                special = self._value_type(self.index[name])
            case "attention_output":
                special = self._attention_output_type()
            case "gate_or_up":
                special = self._gate_or_up_type(_block(name))
            case "down":
                # The smallest mixes count matrices, of which a block with a shared expert has two.
                special = self._down_type(self.index[name] if self.is_smallest else _block(name))
            case _:
                special = None
        return special or mix.usual

    def _key_type(self) -> str | None:
        if self.has_8_experts:
            return "Q4_K" if self.is_smallest else "Q8_0"
        return self.mix.query_and_key

    def _value_type(self, index: int) -> str:
        shape, mix = self.shape, self.mix
        is_grouped = shape.heads // shape.kv_heads >= 4 or (self.is_smallest and shape.experts >= 4)
        dtype = (mix.grouped_value if is_grouped else None) or mix.value or mix.usual
        if self.is_smallest:
            return dtype
        if self.has_8_experts:
            return "Q8_0"
        if self.quant in ("Q4_K_M", "Q5_K_M") and _gets_more_bits(index, self.counts["value"]):
            return "Q6_K"
        if (self.quant == "Q3_K_M" and index < 2) or (self.quant == "Q4_K_S" and index < 4):
            return "Q5_K"
        is_70b = shape.architecture in ("llama", "qwen2") and shape.blocks == 80 and shape.kv_heads < shape.heads
        return "Q5_K" if is_70b and dtype in ("Q3_K", "Q4_K") else dtype

    def _attention_output_type(self) -> str | None:
        if not self.has_8_experts:
            return self.mix.attention_output
        if self.quant in ("Q2_K_S", "Q3_K_L"):
            return None
        return "Q5_K" if self.mix.usual.startswith(("IQ", "Q2_K", "Q3_K", "Q4_K")) else None

    def _gate_or_up_type(self, block: int) -> str | None:
        blocks = self.shape.blocks
        return "IQ3_XXS" if self.quant == "IQ3_XS" and blocks // 8 <= block < 7 * blocks // 8 else None

    def _down_type(self, index: int) -> str | None:
        blocks = self.shape.blocks
        if self.quant in ("Q4_K_M", "Q5_K_M") and _gets_more_bits(index, blocks):
            return "Q6_K"
        if self.quant == "IQ3_M" and self.has_8_experts and _gets_more_bits(index, blocks):
            return "Q4_K"
        if self.quant == "Q3_K_M" and index < blocks // 16:
            return "Q5_K"
        if self.mix.early_down and index < blocks // 8:
            return self.mix.early_down
        return self.mix.down
