"""Helpers shared by the tests."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench.model.header import StringArray
from workbench.model.tensor import block_size
from workbench.sources.random_blocks import random_blocks
from workbench.sources.writer import PlannedTensor, write_gguf

DATA = Path(__file__).with_name("data")
ROOT = Path(__file__).parents[1]
LLAMA_FAMILY = ["llama", "llama3-rope", "qwen2", "qwen3", "qwen3moe", "mixtral"]
OTHER_FAMILIES = ["gpt-oss", "deepseek2", "glm4moe", "qwen3next", "qwen35moe", "gemma3", "gemma4", "gemma4-moe"]
OTHER_FAMILIES += ["qwen35", "granitemoe", "mistral3", "phi3", "minimax-m2"]
OTHER_FAMILIES += ["nemotron-h-moe", "qwen4exp", "qwen4exp-sparse"]
REFERENCE_MODELS = LLAMA_FAMILY + OTHER_FAMILIES
TINY_MOE = "random:tiny-moe:Q4_K_M"
TINY = "random:tiny:Q4_K_M"


def nmse(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(((actual - expected) ** 2).sum() / (expected**2).sum())


def shared(relative):
    """A public test file that is not part of the project; the test skips without it."""
    path = ROOT.parent / "shared" / "reference" / relative
    if not path.exists():
        pytest.skip(f"{relative} is not at hand")
    return path


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def reference_case(name):
    """A tiny model, its tokens, and the logits that transformers gives for them."""
    case = np.load(DATA / f"{name}.npz")
    return wb.load(DATA / f"{name}.gguf"), case["tokens"], case["logits"]


def random_tensor(dtype, shape, rng, name="weight"):
    data = random_blocks(dtype, int(np.prod(shape)), shape[-1] ** -0.5, rng).copy()
    blocks = data.reshape(-1, block_size(dtype)[1])
    if dtype in ("Q2_K", "Q4_K", "Q5_K"):  # make each group's minimum independent of its scale
        factors = blocks[:, :16] if dtype == "Q2_K" else blocks[:, 4:16]
        factors[:] = rng.integers(0, 256, factors.shape)
    if dtype == "MXFP4":  # more than two exponents, and now and then one whose scale is subnormal
        blocks[:, 0] -= rng.integers(0, 4, len(blocks), np.uint8)
        blocks[5::16, 0] = rng.integers(0, 3, len(blocks[5::16]))
    if dtype == "NVFP4":  # normal scales as well as subnormal ones, and the two that llama.cpp reads in its own way
        blocks[:, :4] += rng.integers(0, 4, (len(blocks), 4), np.uint8) * 4
        blocks[5::16, 1] = 0x7F
        blocks[3::16, 2] |= 0x80
    return wb.Tensor(name, dtype, shape, data)


def rewrite(model, path, metadata=None, tensors=None):
    """A copy of `model` with keys and tensors replaced, or with None removed."""
    values = {
        key: list(value)
        if isinstance(value, StringArray)
        else value.tolist()
        if isinstance(value, np.ndarray) and value.dtype != np.uint64
        else value
        for key, value in model.metadata.items()
    } | (metadata or {})
    architecture = values.pop("general.architecture")
    planned = [
        PlannedTensor(name, tensor.dtype, tensor.shape, lambda tensor=tensor: [tensor.data])
        for name, tensor in (model.tensors | (tensors or {})).items()
        if tensor is not None
    ]
    write_gguf(path, architecture, {key: value for key, value in values.items() if value is not None}, planned)
    return path


def quick_bench(model=TINY, placements="cpu", **arguments):
    return wb.bench(model, placements, **({"prompt": 8, "tokens": 4, "repeats": 2, "progress": False} | arguments))
