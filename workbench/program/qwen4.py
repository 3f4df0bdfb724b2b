"""qwen4exp: Qwen3.5's blocks between hyper-connections, with sparse attention and a table of n-grams."""

from dataclasses import replace

import numpy as np

from ..opset import (
    AddToStreams,
    GateStreams,
    Indexer,
    KVSpec,
    MixStreams,
    NgramEmbed,
    Norm,
    Rotation,
    StateSpec,
    Value,
)
from ..opset.ngrams import MAX_NGRAM, MAX_NGRAM_HEADS
from ..opset.sparse import LLAMA_CPP_SCORES
from .attention import Selection, rotation, self_attention
from .blocks import logits_of, mixture_of_experts, router
from .builder import Builder, Program
from .delta_net import convolve, delta_net, gated_shared_expert, recurrent_blocks

_TABLE = "per_layer_token_embd"
_MOST_STREAMS = 64
_MOST_SELECTED = 2**24  # pools and token ids are held as float32


def qwen4exp(b: Builder) -> Program:
    c, rope, recurrent = b.config, rotation(b), recurrent_blocks(b)
    streams = b.integer("hyper_connection.count", least=2, most=_MOST_STREAMS)
    pools = b.metadata.per_block(b.key("attention.compress_ratios"), c.blocks, 0, least=0)
    x, table_block = b.embed("token_embd", c.width), _table_block(b, recurrent)
    ngrams = None if table_block is None else _ngram_rows(b)
    for layer in b.blocks():
        if layer == 0:
            x = b.emit(AddToStreams, "streams", streams * c.width, x, streams=streams)
        if ngrams and layer == table_block:
            x = _add_ngrams(b, x, ngrams)
        h, weights = _read_streams(b, x, "hc_attn")
        if recurrent[layer]:
            change = delta_net(b, h, sigmoid_gate=True)
        else:
            b.hide("attn_q.bias", "attn_k.bias", "attn_v.bias")  # llama.cpp loads them, and never adds them
            selection = _index(b, h, rope, pools)
            change = self_attention(b, h, rope, qk_norm=True, gated=True, selection=selection if pools[layer] else None)
        x = _write_streams(b, x, "attended", change, weights)
        h, weights = _read_streams(b, x, "hc_ffn")
        logits, shared = router(b, h), gated_shared_expert(b, h)
        x = _write_streams(b, x, "hidden", b.map("Add", "ffn_both", mixture_of_experts(b, h, logits), shared), weights)
    return b.finish(logits_of(b, _read_streams(b, x, "output_hc")[0]))


def _norm_streams(b: Builder, x: Value, name: str) -> Value:
    """Files have the weights of all streams as one row, or as a row for each."""
    streams, stored = x.width // b.config.width, b.stored(f"{name}.weight")
    shape = (streams, b.config.width) if stored and len(stored.shape) > 1 else (x.width,)
    return b.grouped_norm(x, name, streams, b.vector(f"{name}.weight", *shape))


def _read_streams(b: Builder, x: Value, name: str) -> tuple[Value, Value]:
    """Return the mix of the streams, and in a block a row that ends in the weights for writing back to them."""
    streams, rank = x.width // b.config.width, b.integer("hyper_connection.low_rank")
    normed = _norm_streams(b, x, f"{name}_norm")
    if b.layer is not None and b.has(f"{name}_down_inject.weight"):
        weights = b.linear(normed, f"{name}_down_inject", rank + streams)
        narrow = b.splice(f"{name}_down", 1, (weights, range(rank)))
    else:
        narrow = b.linear(normed, f"{name}_down", rank)
        weights = narrow if b.layer is None else b.linear(normed, f"{name}_inject", streams)
    gates = b.linear(b.map("ScaledSiLU", f"{name}_hidden", narrow, constant=1 / streams), f"{name}_up", x.width)
    return b.emit(MixStreams, f"{name}_mixed", b.config.width, normed, gates, streams=streams), weights


def _write_streams(b: Builder, x: Value, name: str, change: Value, weights: Value) -> Value:
    inputs = change, b.needed_onward(x), b.needed_onward(weights)
    return b.emit(AddToStreams, name, x.width, *inputs, streams=x.width // change.width)


def _index(b: Builder, x: Value, rope: Rotation, pools: tuple[int, ...]) -> Selection:
    """Where attention is dense the keys are still kept, so that the caches are those of llama.cpp."""
    heads, size = b.integer("attention.indexer.head_count"), b.integer("attention.indexer.key_length")
    budget, pool = b.integer("attention.indexer.top_k", most=_MOST_SELECTED), max(pools)
    if set(pools) - {0, pool} or pool == 1 or budget % (pool or 1):
        raise b.metadata.error(
            f"{b.key('attention.compress_ratios')} must be 0 or one number above 1 that divides the budget of {budget}"
        )
    if pool and size < b.config.rope.dims:
        raise b.metadata.error(f"RoPE turns {b.config.rope.dims} numbers, but the indexer's keys have only {size}")
    q_norm, k_norm = (Norm(b.vector(f"indexer.{side}_norm.weight", size), b.config.norm_epsilon) for side in "qk")
    chosen = b.emit(
        *(Indexer, "selection", budget // pool if pool else 1),
        *(b.linear(x, "indexer.q_proj", heads * size), b.linear(x, "indexer.k_proj", size)),
        cache=KVSpec(b.full_name("indexer"), b.layer, 1, size, size if pool else 0, latent=not pool),
        scale=1.0,
        norms=(q_norm, k_norm),
        rotations=(replace(rope, head_size=size) if pool else None,) * 2,
        held_scores=LLAMA_CPP_SCORES,
        pool=pool,
    )
    return Selection(chosen, pool)


def _table_block(b: Builder, recurrent: list[bool]) -> int | None:
    """Return the block before which the n-grams are added, if the file has a table."""
    listed = b.metadata.get(key := b.key("ple.layers"))
    if listed is None or (isinstance(listed, np.ndarray) and not len(listed)):
        return None
    if isinstance(listed, np.ndarray) and len(listed) > 1:
        raise b.refusal("n-gram tables in several blocks (ple.layers)")
    (block,) = b.metadata.per_block(key, 1, least=0)
    if block >= b.config.blocks - b.config.predictors or not recurrent[block]:
        raise b.metadata.error(f"{key} names block {block}, which has no delta net")
    return block


def _constants(b: Builder, name: str, count: int) -> tuple[int, ...]:
    """Return the first `count` entries of an array, which may need all of 64 bits."""
    values = b.metadata.get(key := b.key(name))
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or len(values) < count or values.min() < 0:
        raise b.metadata.error(f"{key} must hold {count} whole numbers, none of them negative")
    return tuple(values[:count].tolist())


def _ngram_rows(b: Builder) -> Value:
    length, size = b.integer("ple.ngram_size", least=2, most=MAX_NGRAM), b.integer("embedding_length_per_layer_input")
    heads = (length - 1) * b.integer("ple.heads_per_ngram", most=MAX_NGRAM_HEADS // (length - 1))
    offsets, sizes = _constants(b, "ple.head_offsets", heads), _constants(b, "ple.head_vocab_sizes", heads)
    needed, stored = max(map(sum, zip(offsets, sizes, strict=True))), b.stored(f"{_TABLE}.weight")
    rows = max(stored.rows if stored else 0, needed)  # the converter pads the table
    if not all(sizes) or rows >= 2**31:
        raise b.metadata.error(f"each head of the n-gram table needs 1 row or more, and all under 2^31, not {rows}")
    if b.config.vocab_size > _MOST_SELECTED:
        raise b.refusal(f"an n-gram table over more than {_MOST_SELECTED} tokens")
    looked_up = b.emit(
        *(NgramEmbed, "ngrams", heads * size, b.tokens),
        table=b.tensor(f"{_TABLE}.weight", rows, size),
        multipliers=_constants(b, "ple.layer_multipliers", length),
        offsets=offsets,
        sizes=sizes,
        boundary=b.integer("ple.eos_token_id", least=0, most=_MOST_SELECTED),
        state=StateSpec("last_tokens", None, length - 1),
    )
    scale = b.optional_vector(f"{_TABLE}.scale", 1)
    return b.map("Mul", "ngrams_scaled", looked_up, constant=scale.dequantize().item()) if scale else looked_up


def _add_ngrams(b: Builder, x: Value, ngrams: Value) -> Value:
    keys, value = b.linear(ngrams, "ple_key", x.width), b.linear(ngrams, "ple_value", b.config.width)
    keys, queries = _norm_streams(b, keys, "ple_norm_key"), _norm_streams(b, x, "ple_norm_query")
    gated = b.emit(GateStreams, "ple_gated", x.width, value, keys, queries, streams=x.width // value.width)
    normed = _norm_streams(b, gated, "ple_norm_conv")
    filtered = convolve(b, normed, x.width, "ple", "table_state", dilation=b.integer("ple.ngram_size"))
    return b.map("Add", "with_ngrams", x, b.map("Add", "ple_change", gated, filtered))
