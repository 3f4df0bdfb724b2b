"""The hyperparameters of a transformer, read from metadata and checked."""

from dataclasses import dataclass

from .metadata import Metadata

MAX_BLOCKS = 4096


@dataclass(frozen=True)
class RopeConfig:
    dims: int
    base: float
    scaling: str  # "none", "linear", "yarn", ...
    factor: float
    original_context: int
    attention_factor: float
    beta_fast: float
    beta_slow: float


@dataclass(frozen=True)
class Config:
    blocks: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    vocab_size: int
    trained_context: int
    norm_epsilon: float
    rope: RopeConfig
    experts: int = 0  # 0 in a dense model
    experts_used: int = 0
    expert_width: int = 0


def read_config(metadata: Metadata, vocab_size: int) -> Config:
    arch = metadata.text("general.architecture")
    width = metadata.integer(f"{arch}.embedding_length")
    heads = metadata.integer(f"{arch}.attention.head_count")
    kv_heads = metadata.integer(f"{arch}.attention.head_count_kv", heads)
    if heads % kv_heads:
        raise metadata.error(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    head_size = metadata.integer(f"{arch}.attention.key_length", width // heads)
    context = metadata.integer(f"{arch}.context_length", 4096)
    experts = metadata.integer(f"{arch}.expert_count", 0, least=0)
    expert_width = metadata.integer(f"{arch}.expert_feed_forward_length", 0, least=0) if experts else 0
    ffn_width = metadata.integer(f"{arch}.feed_forward_length", expert_width or None)
    return Config(
        blocks=metadata.integer(f"{arch}.block_count", most=MAX_BLOCKS),
        width=width,
        ffn_width=ffn_width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=metadata.integer(f"{arch}.attention.value_length", head_size),
        vocab_size=vocab_size,
        trained_context=context,
        norm_epsilon=metadata.real(f"{arch}.attention.layer_norm_rms_epsilon"),
        rope=_read_rope(metadata, f"{arch}.rope", head_size, context),
        experts=experts,
        experts_used=metadata.integer(f"{arch}.expert_used_count", most=experts) if experts else 0,
        expert_width=expert_width or (ffn_width if experts else 0),
    )


def _read_rope(metadata: Metadata, prefix: str, head_size: int, context: int) -> RopeConfig:
    dims = metadata.integer(f"{prefix}.dimension_count", head_size, least=2, most=head_size)
    if dims % 2:
        raise metadata.error(f"RoPE turns pairs, so it cannot cover {dims} dimensions")
    base = metadata.real(f"{prefix}.freq_base", 10_000.0)
    if base <= 1:
        raise metadata.error(f"{prefix}.freq_base is {base}, but must be above 1")
    # A stored 0 means "not set" for the factor and the betas.
    factor = metadata.real(f"{prefix}.scaling.factor", metadata.real(f"{prefix}.scale_linear", 0.0))
    return RopeConfig(
        dims=dims,
        base=base,
        scaling=metadata.text(f"{prefix}.scaling.type", "linear"),
        factor=factor or 1.0,
        original_context=metadata.integer(f"{prefix}.scaling.original_context_length", context),
        attention_factor=metadata.real(f"{prefix}.scaling.attn_factor", 1.0),
        beta_fast=metadata.real(f"{prefix}.scaling.yarn_beta_fast", 0.0) or 32.0,
        beta_slow=metadata.real(f"{prefix}.scaling.yarn_beta_slow", 0.0) or 1.0,
    )
