"""The generic family: a cost-only Program for any GGUF, from its tensor table and metadata."""

from itertools import starmap

from ...common.display import printable
from ...model import Model
from ..builder import Program
from .architectures import KNOWN
from .caches import Kept, kept_by_layer
from .layers import Layers
from .ops import CostBuilder
from .tensors import EMBEDDING, Sorted, is_matrix, is_ollama_layout, sort_tensors

__all__ = ["generic_program", "is_ollama_layout"]


def generic_program(model: Model, refusal: str, must_be_whole: bool) -> Program:
    """Return a program with llama.cpp's weights, caches and costs, which cannot be run, for the reason `refusal`.

    Unless it `must_be_whole`, the file may lack an embedding, blocks or their tensors, as a side file does.
    """
    layers = Layers(model)
    kept, tensors = kept_by_layer(layers), sort_tensors(layers)
    if must_be_whole:
        _check_whole(layers, kept, tensors)
    builder = CostBuilder(layers, tensors)
    logits = builder.forward(kept)
    if layers.name not in KNOWN:
        layers.assume(
            printable(f"the architecture {layers.name!r} is unknown, so it may keep more than its metadata implies")
        )
    if layers.metadata.get(layers.key("classifier_free_guidance")) is True:
        layers.assume("guidance runs two sequences a slot, so windows, states and times may be twice those shown")
    layers.assume("its ops are inferred from its tensors, so speed and scratch memory are estimates")
    return Program(
        ops=tuple(builder.ops),
        tokens=builder.tokens,
        logits=logits,
        blocks=layers.count,
        refusal=refusal,
        assumptions=tuple(layers.assumptions),
        loaded=tuple(tensors.loaded),
        image_rows=layers.metadata.integer(layers.key("n_deepstack_layers"), 0, least=0),
    )


def _check_whole(layers: Layers, kept: list[Kept], tensors: Sorted) -> None:
    metadata = layers.metadata
    metadata.integer(layers.key("block_count"))
    if EMBEDDING not in layers.model.tensors:
        raise metadata.missing_tensor(EMBEDDING, ", so this is no language model")
    filled = {block for block, named in tensors.blocks.items() if any(starmap(is_matrix, named.items()))}
    if not filled:
        raise metadata.error("its blocks have no matrices, so this is no whole language model")
    for block, own in zip(layers.blocks, kept, strict=True):
        if block not in filled and (own.cache or own.states):
            raise metadata.error(f"it states {layers.stated} blocks, but block {block} has no matrices")
