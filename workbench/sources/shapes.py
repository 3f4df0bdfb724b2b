"""The dimensions of well-known models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..program.survey import implied_tensors

_QKV_BIASES = (r"attn_[qkv]\.bias",)
_USUAL = {"qwen2": _QKV_BIASES, "glm4moe": (*_QKV_BIASES, "exp_probs_b"), "gpt-oss": (r"blk.*\.bias",)}
_USUAL |= dict.fromkeys(("nemotron_h", "nemotron_h_moe"), ("ssm_conv1d.bias",))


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
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)  # further metadata, without the prefix
    optional: tuple[str, ...] = ()  # regexes that find the tensors it has, of those that its architecture may lack

    def metadata(self) -> dict[str, Any]:
        values = {
            "block_count": self.blocks,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "vocab_size": self.vocab_size,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": float(self.rope_base),
        }
        if self.experts:
            values |= {"expert_count": self.experts, "expert_used_count": self.experts_used}
            values["expert_feed_forward_length"] = self.ffn_width
        return {f"{self.architecture}.{key}": value for key, value in (values | dict(self.settings)).items()}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        optional = self.optional + _USUAL.get(self.architecture, ())
        if not self.tied:
            optional += (r"^output\.weight",)
        return implied_tensors(self.architecture, self.metadata(), self.vocab_size, optional)


def yarn(factor: float, original_context: int) -> dict[str, Any]:
    values = {"type": "yarn", "factor": float(factor), "original_context_length": original_context}
    return {f"rope.scaling.{key}": value for key, value in values.items()}


def latent_attention(latent: int, content: int, rotary: int, value: int, q_rank: int = 0) -> dict[str, Any]:
    """A head's query has `content` numbers and `rotary` more that RoPE rotates."""
    lengths = {"key_length": latent + rotary, "value_length": latent, "kv_lora_rank": latent, "q_lora_rank": q_rank}
    lengths |= {"key_length_mla": content + rotary, "value_length_mla": value}
    return {f"attention.{key}": length for key, length in lengths.items()} | {"rope.dimension_count": rotary}


def shared_experts(dense_blocks: int, dense_width: int, shared: int, sigmoid: bool) -> dict[str, Any]:
    dense = {"leading_dense_block_count": dense_blocks, "feed_forward_length": dense_width}
    return dense | {"expert_shared_count": shared, "expert_gating_func": 1 + sigmoid, "expert_weights_norm": sigmoid}


def delta_net(key_heads: int, value_heads: int, size: int, rotary: int) -> dict[str, Any]:
    sizes = {"conv_kernel": 4, "state_size": size, "group_count": key_heads, "time_step_rank": value_heads}
    sections = [(rotary // 2 + 2 - n) // 3 for n in range(3)] + [0]
    rest = {"ssm.inner_size": value_heads * size, "rope.dimension_count": rotary, "rope.dimension_sections": sections}
    return {f"ssm.{key}": value for key, value in sizes.items()} | rest | {"full_attention_interval": 4}


def hyper_connections(streams: int, rank: int) -> dict[str, Any]:
    return {"hyper_connection.count": streams, "hyper_connection.low_rank": rank}


def sparse_attention(heads: int, size: int, budget: int, pool: int) -> dict[str, Any]:
    indexer = {"head_count": heads, "key_length": size, "top_k": budget}
    return {f"attention.indexer.{key}": value for key, value in indexer.items()} | {"attention.compress_ratios": pool}


def ngram_table(block: int, length: int, heads: int, size: int, rows: int, taps: int = 4) -> dict[str, Any]:
    """`heads` is the count for all lengths of n-gram together. Each has rows of `size`, and a few more than `rows`."""
    sizes = rows + 1 + 2 * np.arange(heads, dtype=np.uint64)
    values = {
        "layers": [block],
        "ngram_size": length,
        "heads_per_ngram": heads // (length - 1),
        "conv_kernel": taps,
        "eos_token_id": 2,
        "layer_multipliers": np.random.default_rng(0).integers(2**45, size=length, dtype=np.uint64) | np.uint64(1),
        "head_offsets": np.cumsum(sizes) - sizes,
        "head_vocab_sizes": sizes,
    }
    return {f"ple.{key}": value for key, value in values.items()} | {"embedding_length_per_layer_input": size}


def nemotron_blocks(pattern: str, kv_heads: int, ffn_width: int) -> dict[str, Any]:
    """`pattern` has a letter for each block: M for Mamba-2, * for attention, and any other for an FFN or experts."""
    return {
        "attention.head_count_kv": [kv_heads * (kind == "*") for kind in pattern],
        "feed_forward_length": [ffn_width * (kind not in "M*") for kind in pattern],
        "attention.layer_norm_epsilon": 1e-5,
    }


def mamba2(heads: int, head_size: int, groups: int, size: int, taps: int = 4) -> dict[str, Any]:
    sizes = {"conv_kernel": taps, "state_size": size, "group_count": groups, "time_step_rank": heads}
    return {f"ssm.{key}": value for key, value in sizes.items()} | {"ssm.inner_size": heads * head_size}


def gemma4(blocks: int, window: int, local_size: int, shared: int = 0, per_layer: int = 0) -> dict[str, Any]:
    local = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return dict.fromkeys(local, local_size) | {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [(layer + 1) % 6 > 0 for layer in range(blocks)],
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


def granite(embedding: float, residual: float, attention: float, logits: float) -> dict[str, Any]:
    scales = {"embedding_scale": embedding, "residual_scale": residual, "attention.scale": attention}
    return {key: float(scale) for key, scale in (scales | {"logit_scale": logits}).items()}


_GPT_OSS = yarn(32, 4096) | {"attention.sliding_window": 128}
_GEMMA3 = {"attention.sliding_window": 1024, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_GEMMA4_TENSORS = ("rope_freqs", "layer_output_scale")
_GEMMA4_EXPERTS = ("ffn_gate_inp.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.scale")
_QWEN3_VL = {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 3}
_MINISTRAL = yarn(16, 16384) | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
_QWEN_HYBRID = delta_net(16, 32, 128, 64) | {"expert_shared_feed_forward_length": 512}
_QWEN4_TENSORS = ("attn_qkv_gate.weight", "ssm_beta_alpha.weight", "down_inject.weight")
_NEMOTRON_NANO = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
_NEMOTRON_9B = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"

# fmt: off
SHAPES = {
    "tiny": Shape("llama", 4, 256, 512, 4, 2, 64, 512, 4096, 1e4),
    "tiny-moe": Shape("qwen3moe", 3, 256, 256, 4, 2, 64, 512, 4096, 1e4, experts=8, experts_used=3),
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5, tied=True),
    "llama2-7b": Shape("llama", 32, 4096, 11008, 32, 32, 128, 32000, 4096, 1e4),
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
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, False, 32, 4, _GPT_OSS),
    "gpt-oss-120b": Shape("gpt-oss", 36, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, False, 128, 4, _GPT_OSS),
    "deepseek-v2-lite": Shape(
        "deepseek2", 27, 2048, 1408, 16, 1, 576, 102400, 163840, 1e4, False, 64, 6,
        latent_attention(512, 128, 64, 128) | shared_experts(1, 10944, 2, False) | yarn(40, 4096)
        | {"rope.scaling.yarn_log_multiplier": 0.0707},
    ),
    "deepseek-v3": Shape(
        "deepseek2", 61, 7168, 2048, 128, 1, 576, 129280, 163840, 1e4, False, 256, 8,
        latent_attention(512, 128, 64, 128, 1536) | shared_experts(3, 18432, 1, True) | yarn(40, 4096)
        | {"rope.scaling.yarn_log_multiplier": 0.1, "expert_weights_scale": 2.5}
        | {"expert_group_count": 8, "expert_group_used_count": 4},
        ("attn_q_a.weight", "exp_probs_b"),
    ),
    "glm-4.5-air": Shape(
        "glm4moe", 46, 4096, 1408, 96, 8, 128, 151552, 131072, 1e6, False, 128, 8,
        shared_experts(1, 10944, 1, True) | {"rope.dimension_count": 64},
    ),
    "qwen3-next-80b-a3b": Shape(
        "qwen3next", 48, 2048, 512, 16, 2, 256, 151936, 262144, 1e7, False, 512, 10, _QWEN_HYBRID,
    ),
    "qwen3.5-35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, False, 256, 8, _QWEN_HYBRID),
    "qwen3.5-27b": Shape(
        "qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 262144, 1e7, settings=delta_net(16, 48, 128, 64),
    ),
    "qwen3.8-flash-next": Shape(
        "qwen4exp", 48, 2560, 640, 24, 2, 256, 248320, 262144, 1e7, False, 512, 10,
        delta_net(16, 48, 128, 64) | {"expert_shared_feed_forward_length": 640} | hyper_connections(4, 320)
        | sparse_attention(4, 128, 2048, 4) | ngram_table(1, 3, 16, 160, 20_000_000),
        _QWEN4_TENSORS,
    ),
    "nemotron-nano-9b": Shape(
        "nemotron_h", 56, 4480, 15680, 40, 8, 128, 131072, 131072, 1e4,
        settings=nemotron_blocks(_NEMOTRON_9B, 8, 15680) | mamba2(128, 80, 8, 128),
    ),
    "nemotron-3-nano-30b-a3b": Shape(
        "nemotron_h_moe", 52, 2688, 1856, 32, 2, 128, 131072, 262144, 1e4, False, 128, 6,
        nemotron_blocks(_NEMOTRON_NANO, 2, 1856) | mamba2(64, 64, 8, 128)
        | {"expert_shared_feed_forward_length": 3712, "expert_weights_norm": True, "expert_weights_scale": 2.5},
    ),
    "gemma3-4b": Shape("gemma3", 34, 2560, 10240, 8, 4, 256, 262144, 131072, 1e6, True, settings=_GEMMA3),
    "gemma3-27b": Shape("gemma3", 62, 5376, 21504, 32, 16, 128, 262144, 131072, 1e6, True, settings=_GEMMA3),
    "gemma4-e4b": Shape(
        "gemma4", 42, 2560, 10240, 8, 2, 512, 262144, 131072, 1e6, True, 0, 0,
        gemma4(42, 512, 256, shared=18, per_layer=256), (*_GEMMA4_TENSORS, "attn_v.weight"),
    ),
    "gemma4-26b-a4b": Shape(
        "gemma4", 30, 2816, 704, 16, 8, 512, 262144, 262144, 1e6, True, 128, 8,
        gemma4(30, 1024, 256) | {"feed_forward_length": 2112, "attention.head_count_kv": [8, 8, 8, 8, 8, 2] * 5},
        (*_GEMMA4_TENSORS, r"blk\.(?!(5|11|17|23|29)\.).*attn_v.weight", *_GEMMA4_EXPERTS),
    ),
    "granite-3.3-8b": Shape(
        "granite", 40, 4096, 12800, 32, 8, 128, 49159, 131072, 1e7, True, settings=granite(12, 0.22, 1 / 128, 16),
    ),
    "granite-1b-a400m": Shape(
        "granitemoe", 24, 1024, 512, 16, 8, 64, 49155, 131072, 1.5e6, True, 32, 8, granite(12, 0.22, 1 / 64, 6),
    ),
    "qwen3-vl-8b": Shape("qwen3vl", 36, 4096, 12288, 32, 8, 128, 151936, 262144, 5e6, settings=_QWEN3_VL),
    "qwen3-vl-30b-a3b": Shape("qwen3vlmoe", 48, 2048, 768, 32, 4, 128, 151936, 262144, 5e6, False, 128, 8, _QWEN3_VL),
    "ministral3-8b": Shape("mistral3", 34, 4096, 14336, 32, 8, 128, 131072, 262144, 1e6, settings=_MINISTRAL),
    "phi4-14b": Shape("phi3", 40, 5120, 17920, 40, 10, 128, 100352, 16384, 2.5e5, optional=("attn_qkv.weight",)),
    "phi4-mini": Shape(
        "phi3", 32, 3072, 8192, 24, 8, 128, 200064, 131072, 1e4, True, 0, 0,
        {"rope.dimension_count": 96, "rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.19},
        ("attn_qkv.weight", "rope_factors"),
    ),
    "minimax-m2": Shape(
        "minimax-m2", 62, 3072, 1536, 48, 8, 128, 200064, 196608, 5e6, False, 256, 8,
        {"rope.dimension_count": 64, "expert_gating_func": 2},
    ),
}
# fmt: on
