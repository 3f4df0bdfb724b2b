"""Whole files of the newest weight types, against llama.cpp."""

import numpy as np
import pytest

import workbench as wb
from workbench.sources.random_blocks import random_blocks

from ..support import nmse, rewrite
from .llama_cpp import SCORED, log_probabilities
from .test_variants import recent_perplexity

STORED_STD = 100  # the converter's scales let the stored numbers fill the range of E4M3


def with_scales(model, path):
    """Return `model` as it would be converted: each matrix of a block has a scale beside it."""
    rng, changed = np.random.default_rng(0), {}
    for name, tensor in model.tensors.items():
        if name.startswith("blk.") and tensor.dtype != "F32":
            data = random_blocks(tensor.dtype, tensor.size, STORED_STD, rng)
            scales = rng.uniform(0.5, 1.5, 1) * tensor.dequantize().std() / STORED_STD
            changed[name] = wb.Tensor(name, tensor.dtype, tensor.shape, data)
            changed[name.replace(".weight", ".scale")] = wb.Tensor.from_array(scales)
    return wb.load(rewrite(model, path, tensors=changed))


@pytest.mark.parametrize("dtype", ["NVFP4", "F8_E4M3", "Q2_0", "Q1_0"])
def test_llama_cpp_runs_a_random_file_to_the_same_logits(dtype, tmp_path):
    perplexity, model = recent_perplexity(), wb.load(f"random:tiny:{dtype}-pure")
    if dtype in ("NVFP4", "F8_E4M3"):
        model = with_scales(model, tmp_path / "scaled.gguf")
    tokens, expected = log_probabilities(model, tmp_path, perplexity)
    with wb.Decoder(model, "cpu", context=len(tokens)) as decoder:
        ours = np.stack([decoder.step(token) for token in tokens])[SCORED]
    ours = np.maximum(ours, ours.max(axis=1, keepdims=True) - 16)  # as llama-perplexity saves them
    ours, expected = (rows - rows.mean(axis=1, keepdims=True) for rows in (ours, expected))
    assert nmse(ours, expected) <= (1e-6 if dtype == "F8_E4M3" else 5e-3)
