"""`random:SHAPE:QUANT`: a valid GGUF file with a real model's shapes and seeded random weights.

Its routers choose evenly. With `:skewed` they favour some experts, as trained ones do.
The functions here take that suffix as the end of `quant`.
"""

import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..common.storage import cached
from ..common.topology import default_threads
from ..errors import ModelError
from ..model.model import RANDOM_KEY
from ..tokenizer.sentencepiece import SPACE
from .mixes import PURE, parse_quant, tensor_types
from .random_blocks import random_blocks
from .shapes import SHAPES, Shape
from .writer import PlannedTensor, write_gguf

_GENERATOR_VERSION = 2  # part of the cache path; raise it when the bytes change
_CHUNK_WEIGHTS = 2**22
_LOGIT_STD = 2.0
SKEWED = ":skewed"
_SKEW = 0.35  # the standard deviation of the logarithm of the factor on each row of a skewed router
# The mean and standard deviation of vectors, by the end of their name; any other is a norm's weight.
_VECTORS = {
    "exp_probs_b.bias": (0, 0.002),  # these two would soon favour some experts
    "ffn_gate_inp.bias": (0, 0.01),
    ".bias": (0, 0.1),
    "ssm_a": (-0.3, 0.03),  # a state must decay
    "layer_output_scale.weight": (1, 0.01),
}


def parse_spec(spec: str) -> tuple[str, str]:
    """The shape's name and the quantisation's, from `SHAPE[:QUANT][:skewed]`."""
    spec, suffix = _split_suffix(spec)
    name, _, quant = spec.partition(":")
    name = name.lower()
    if name not in SHAPES:
        raise ModelError(f"unknown random shape {name!r}; choose from {', '.join(SHAPES)}")
    if ":" in quant:
        raise ModelError(f"a random model is SHAPE, SHAPE:QUANT, or either with {SKEWED} at its end; not {spec!r}")
    if suffix and not SHAPES[name].experts:
        raise ModelError(f"random:{name} has no experts, so it has no routers to skew")
    return name, parse_quant(quant or "Q4_K_M") + suffix


def _split_suffix(text: str) -> tuple[str, str]:
    return (text[: -len(SKEWED)], SKEWED) if text.lower().endswith(SKEWED) else (text, "")


def random_model_file(spec: str) -> Path:
    """The cached file for `SHAPE[:QUANT][:skewed]`."""
    name, quant = parse_spec(spec)
    return cached(
        f"random/v{_GENERATOR_VERSION}/random-{name}-{quant.replace(':', '-')}.gguf",
        lambda path: write_random_model(path, name, SHAPES[name], quant),
    )


def random_metadata(name: str, shape: Shape, quant: str) -> dict[str, Any]:
    """Return the file's metadata, but for its architecture and vocabulary."""
    quant, suffix = _split_suffix(quant)
    quant = parse_quant(quant)
    return {
        "general.name": f"random:{name}:{quant}{suffix}",
        "general.file_type": file_type(quant.removesuffix(PURE)),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        RANDOM_KEY: True,
        **shape.metadata(),
    }


def random_tensors(shape: Shape, quant: str) -> list[PlannedTensor]:
    """Return the file's tensors. No weight is made until a tensor's chunks are asked for."""
    tensors = shape.tensors()
    quant, suffix = _split_suffix(quant)
    types = tensor_types(shape, quant, tensors)
    planned = []
    for name, dims in tensors.items():
        make = _skewed_router if suffix and name.endswith(".ffn_gate_inp.weight") else _weights
        planned.append(PlannedTensor(name, types[name], dims, partial(make, shape, name, types[name], dims)))
    return planned


def random_layout(name: str, shape: Shape, quant: str) -> tuple[dict[str, Any], list[PlannedTensor]]:
    """Return all of the file's metadata, and its tensors."""
    return random_metadata(name, shape, quant) | _vocabulary(shape.vocab_size), random_tensors(shape, quant)


def write_random_model(path: Path, name: str, shape: Shape, quant: str) -> None:
    write_gguf(path, shape.architecture, *random_layout(name, shape, quant), title=f"Generating random:{name}:{quant}")


_NEWER_FILE_TYPES = {"Q2_0": 41, "F8_E4M3": 42}  # than the gguf package knows


def file_type(quant: str) -> int | None:
    """None for a type that llama-quantize has no recipe named after."""
    if quant in _NEWER_FILE_TYPES:
        return _NEWER_FILE_TYPES[quant]
    known = gguf.LlamaFileType.__members__.get("ALL_F32" if quant == "F32" else f"MOSTLY_{quant}")
    return None if known is None else int(known)


def _vocabulary(size: int) -> dict[str, Any]:
    """Bytes, so that any text can be encoded, then numbered filler words."""
    kinds = gguf.TokenType
    pieces = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL, SPACE: kinds.NORMAL}
    pieces |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    pieces |= {f"{SPACE}random{n}": kinds.NORMAL for n in range(len(pieces), size)}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(pieces),
        "tokenizer.ggml.token_type": [int(kind) for kind in pieces.values()],
    }


def _skewed_router(shape: Shape, name: str, dtype: str, dims: tuple[int, ...]) -> Iterator[np.ndarray]:
    """A longer row gives logits that spread wider, so its expert is more often among the best."""
    assert dtype == "F32"
    rows = np.concatenate(list(_weights(shape, name, dtype, dims))).view(np.float32).reshape(dims)
    factors = np.random.default_rng(zlib.crc32(name.encode())).lognormal(0, _SKEW, (len(rows), 1))
    yield rows * factors.astype(np.float32)


def _weights(shape: Shape, name: str, dtype: str, dims: tuple[int, ...]) -> Iterator[np.ndarray]:
    def generator(start: int) -> np.random.Generator:
        return np.random.Generator(np.random.SFC64([zlib.crc32(name.encode()), start]))

    # The embedding weighs about as much as all blocks together, so depth never washes the token out.
    is_gemma = shape.architecture.startswith("gemma")  # it scales its embedding up, and its blocks' results to 1
    embedding_std = math.sqrt(shape.blocks / shape.width) if is_gemma else math.sqrt(shape.blocks) / 2
    count = math.prod(dims)
    if len(dims) == 1 or name.endswith((".bias", "ssm_a", "ssm_d", "ssm_norm.weight")):
        rng = generator(0)
        mean, spread = next((kind for end, kind in _VECTORS.items() if name.endswith(end)), (1, 0.1))
        values = rng.normal(mean, spread, count)
        if shape.architecture == "gemma4" and "attn_q_norm" in name:  # nothing else scales its scores
            values /= math.sqrt(count)
        if name == "output_norm.weight":
            # Random signs keep a tied head from always predicting the token it was given.
            head_gain = embedding_std * math.sqrt(shape.width) if shape.tied else 1
            values *= rng.choice([-1, 1], count) * _LOGIT_STD / head_gain
        yield values.astype(np.float32)
        return
    std = embedding_std if name == "token_embd.weight" else 1 / math.sqrt(dims[-1])
    if name == "output.weight" and shape.architecture == "qwen4exp":  # it has no last norm, and mixing halves a row
        std *= 2 * _LOGIT_STD
    if shape.experts and "attn_output" in name:
        std /= 4  # attention amplifies what all tokens share, and routers would then favour some experts
    starts, threads = range(0, count, _CHUNK_WEIGHTS), default_threads()

    def chunk(start: int) -> np.ndarray:
        return random_blocks(dtype, min(_CHUNK_WEIGHTS, count - start), std, generator(start))

    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(starts), threads):  # a few at a time, to bound memory
            yield from pool.map(chunk, starts[first : first + threads])
