"""The hyperparameters of a transformer, read from metadata and checked."""

from dataclasses import dataclass

from .metadata import Metadata

MAX_BLOCKS = 4096
MAX_LENGTH = 2**16  # of a head: RoPE's frequencies are made before any tensor's shape is checked
# Their blocks are attention, a state or an FFN alone, so the other counts are 0. They have no RoPE.
_ONE_PART_A_BLOCK = ("nemotron_h", "nemotron_h_moe")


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


_NO_ROPE = RopeConfig(
    dims=0, base=10_000, scaling="none", factor=1, original_context=0, attention_factor=1, beta_fast=32, beta_slow=1
)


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
    predictors: int = 0  # the last of `blocks`, which guess further tokens (NextN) and are not run
    # Where blocks differ, the fields above hold the largest.
    block_heads: tuple[int, ...] = ()
    block_kv_heads: tuple[int, ...] = ()
    block_ffn_widths: tuple[int, ...] = ()
    block_experts_used: tuple[int, ...] = ()
    block_expert_widths: tuple[int, ...] = ()  # 0 where the file does not say


def read_config(metadata: Metadata, vocab_size: int) -> Config:
    arch = metadata.text("general.architecture")
    width = metadata.integer(f"{arch}.embedding_length")
    blocks = metadata.integer(f"{arch}.block_count", most=MAX_BLOCKS)
    has_one_part = arch in _ONE_PART_A_BLOCK
    least = 0 if has_one_part else 1
    block_heads = metadata.per_block(f"{arch}.attention.head_count", blocks, least=least)
    heads = max(block_heads)
    block_kv_heads = metadata.per_block(f"{arch}.attention.head_count_kv", blocks, heads, least=0)
    for own, shared in zip(block_heads, block_kv_heads, strict=True):
        if own % (shared or 1):
            raise metadata.error(f"{own} attention heads cannot share {shared} KV heads evenly")
    head_size = metadata.integer(f"{arch}.attention.key_length", width // max(heads, 1), most=MAX_LENGTH)
    context = metadata.integer(f"{arch}.context_length", 4096)
    experts = metadata.integer(f"{arch}.expert_count", 0, least=0)
    experts_used = expert_widths = (0,) * blocks
    if experts:
        experts_used = metadata.per_block(f"{arch}.expert_used_count", blocks, least=0)
        expert_widths = metadata.per_block(f"{arch}.expert_feed_forward_length", blocks, 0, least=0)
        if not 1 <= max(experts_used) <= experts:
            raise metadata.error(
                f"{arch}.expert_used_count is {max(experts_used)}, but must lie between 1 and {experts}"
            )
    expert_width = max(expert_widths)
    ffn_widths = metadata.per_block(f"{arch}.feed_forward_length", blocks, expert_width or None, least)
    ffn_width = max(ffn_widths)
    epsilon = f"{arch}.attention.layer_norm_rms_epsilon"
    if has_one_part and epsilon not in metadata:
        epsilon = f"{arch}.attention.layer_norm_epsilon"
    return Config(
        blocks=blocks,
        width=width,
        ffn_width=ffn_width,
        heads=heads,
        kv_heads=max(block_kv_heads),
        head_size=head_size,
        value_size=metadata.integer(f"{arch}.attention.value_length", head_size),
        vocab_size=vocab_size,
        trained_context=context,
        norm_epsilon=metadata.real(epsilon),
        rope=_NO_ROPE if has_one_part else _read_rope(metadata, f"{arch}.rope", head_size, context),
        experts=experts,
        experts_used=max(experts_used),
        expert_width=expert_width or (ffn_width if experts else 0),
        predictors=metadata.integer(f"{arch}.nextn_predict_layers", 0, least=0, most=blocks - 1),
        block_heads=block_heads,
        block_kv_heads=block_kv_heads,
        block_ffn_widths=ffn_widths,
        block_experts_used=experts_used,
        block_expert_widths=expert_widths,
    )


def _read_rope(metadata: Metadata, prefix: str, head_size: int, context: int) -> RopeConfig:
    dims = metadata.integer(f"{prefix}.dimension_count", head_size, least=2, most=head_size)
    if dims % 2:
        raise metadata.error(f"RoPE turns pairs, so it cannot cover {dims} dimensions")
    base = metadata.real(f"{prefix}.freq_base", 10_000.0)
    if base <= 1:
        raise metadata.error(f"{prefix}.freq_base is {base}, but must be above 1")
    # A stored 0 means "not set" for the factor, the context and the betas.
    factor = metadata.real(f"{prefix}.scaling.factor", metadata.real(f"{prefix}.scale_linear", 0.0))
    return RopeConfig(
        dims=dims,
        base=base,
        scaling=metadata.text(f"{prefix}.scaling.type", "linear"),
        factor=factor or 1.0,
        original_context=metadata.integer(f"{prefix}.scaling.original_context_length", 0, least=0) or context,
        attention_factor=metadata.real(f"{prefix}.scaling.attn_factor", 1.0),
        beta_fast=metadata.real(f"{prefix}.scaling.yarn_beta_fast", 0.0) or 32.0,
        beta_slow=metadata.real(f"{prefix}.scaling.yarn_beta_slow", 0.0) or 1.0,
    )
