"""Variants that any family's file may have, and the models that llama.cpp writes for its own tests."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from benchmarks.architecture_caches import write_models
from workbench.model.tensor import Blank
from workbench.opset.reference import softmax
from workbench.program import ARCHITECTURES, build_program
from workbench.sources.outline import outline

from ..support import nmse, reference_case, rewrite, shared, tool
from .llama_cpp import SCORED, log_probabilities
from .test_families import HYBRID, VARIANTS, small, write

# Older builds of llama.cpp do not load these.
RECENT = {
    "expert-counts": small("qwen3moe", 3, {"expert_used_count": [3, 1, 2]}, experts=(6, 3)),
    "gemma4-merged": replace(VARIANTS["gemma4"], optional=("rope_freqs", "attn_qkv.weight")),
    "qwen35-merged": small("qwen35", 4, HYBRID, ("attn_qkv_gate.weight", "ssm_beta_alpha.weight")),
}


def recent_perplexity():
    return Path(tool("test-llama-archs")).with_name("llama-perplexity")


def logits_of(path, tokens):
    return build_program(wb.load(path)).reference(tokens)


def test_llama_cpps_test_models_are_built_or_refused_by_their_architecture(tmp_path):
    built = set()
    for path in write_models(shared("architectures.npz"), shared("architectures.csv"), tmp_path).values():
        if (architecture := path.stem.rpartition("-")[0]) in ARCHITECTURES:
            model = outline(path)  # of a file of zeros, which no divisors of RoPE can be
            model.tensors = {name: Blank(name, t.dtype, t.shape) for name, t in model.tensors.items()}
            assert build_program(model).logits.width == 128
            built.add(architecture)
    assert built == set(ARCHITECTURES)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llama_cpps_test_models_give_its_logits(architecture, tmp_path):
    """Their weights are larger than by default, or the scales would leave the blocks almost no effect."""
    command = [tool("test-llama-archs"), "-a", f"^{architecture}$", "-s", "1", "-d", "0.3", "-o", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    paths = list(tmp_path.glob("*.gguf"))
    assert paths
    for path in paths:
        tokens, expected = log_probabilities(wb.load(path), tmp_path, recent_perplexity())
        with wb.Decoder(path, context=len(tokens)) as decoder:
            ours = np.stack([decoder.step(token) for token in tokens])[SCORED]
        ours, expected = (rows - rows.mean(axis=1, keepdims=True) for rows in (ours, expected))
        assert nmse(ours, expected) <= 1e-4, path.name


@pytest.mark.parametrize("name", RECENT)
def test_a_recent_llama_cpp_gives_the_same_probabilities(name, tmp_path):
    perplexity, model = recent_perplexity(), write(tmp_path, RECENT[name], "F32")
    tokens, expected = log_probabilities(model, tmp_path, perplexity)
    assert nmse(softmax(build_program(model).reference(tokens))[SCORED], np.exp(expected)) <= 1e-5


@pytest.mark.parametrize("name", ["expert-counts", "gemma4-merged"])
def test_recent_variants_match_the_numpy_pass(name, stand_in, tmp_path):
    tokens = np.arange(100, 120)
    with wb.Decoder(write(tmp_path, RECENT[name]), "-ngl 2", context=20) as decoder:
        expected = decoder.schedule.program.reference(tokens)
        assert nmse([decoder.prefill(tokens[:-1]), decoder.step(tokens[-1])], expected[-2:]) <= 1e-4


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe", "gemma4-moe", "phi3"])
def test_a_scale_multiplies_its_matrix_but_not_the_bias(name, gpu, tmp_path):
    model, tokens, logits = reference_case(name)
    rng, tensors = np.random.default_rng(0), {}
    for key, tensor in model.tensors.items():
        scale_name = key.replace(".weight", ".scale")
        is_matrix = key.startswith("blk.") and key.endswith(".weight") and tensor.dtype == "F16"
        if is_matrix and scale_name not in model.tensors and "gate_inp" not in key:
            scale = rng.choice([-4, -0.5, 0.25, 2], (*tensor.shape[:-2], 1, 1))
            tensors[key] = wb.Tensor.from_array(tensor.dequantize() / scale)
            tensors[scale_name] = wb.Tensor.from_array(scale.ravel())
    path = rewrite(model, tmp_path / "m.gguf", {}, tensors)
    assert len(tensors) > 10 and nmse(logits_of(path, tokens), logits) < 1e-10
    for placement in ("gpu", "-ot ffn_(gate|up|down)=CPU --offload-batch 10"):
        with wb.Decoder(path, placement, context=48) as decoder:
            assert nmse([decoder.prefill(tokens[:-1]), decoder.step(tokens[-1])], logits[-2:]) <= 1e-4


def test_tensors_that_do_not_change_the_logits_are_not_loaded(tmp_path):
    model, tokens, logits = reference_case("qwen3")
    names = "blk.0.attn_k.k_scale", "blk.1.attn_v.v_scale", "blk.0.ffn_up.input_scale", "cls.output.weight"
    path = rewrite(model, tmp_path / "m.gguf", {}, dict.fromkeys(names, wb.Tensor.from_array([0.3])))
    with wb.Decoder(path, context=48) as decoder:
        assert nmse(decoder.prefill(tokens), logits[-1]) <= 1e-4
        assert not set(names) & set(decoder.memory()["name"])


def test_one_matrix_for_q_k_and_v_may_have_three_biases(tmp_path):
    model, tokens, logits = reference_case("qwen2")
    tensors = {}
    for block in range(model.config.blocks):
        names = [f"blk.{block}.attn_{side}.weight" for side in "qkv"]
        merged = np.concatenate([model.tensors[name].dequantize() for name in names])
        tensors |= dict.fromkeys(names) | {f"blk.{block}.attn_qkv.weight": wb.Tensor.from_array(merged)}
    assert nmse(logits_of(rewrite(model, tmp_path / "m.gguf", {}, tensors), tokens), logits) < 1e-10


def test_each_block_may_have_its_own_expert_width(tmp_path):
    """Padding the first block's experts with zeros changes nothing."""
    model, tokens, logits = reference_case("qwen3moe")
    c, tensors = model.config, {}
    for side, padding in {"gate": (32, 0), "up": (32, 0), "down": (0, 32)}.items():
        name = f"blk.0.ffn_{side}_exps.weight"
        padded = np.pad(model.tensors[name].dequantize(), [(0, count) for count in (0, *padding)])
        tensors[name] = wb.Tensor.from_array(padded)
    settings = {
        "qwen3moe.expert_feed_forward_length": [c.expert_width + 32] + [c.expert_width] * (c.blocks - 1),
        "qwen3moe.expert_used_count": [c.experts_used] * c.blocks,
    }
    assert nmse(logits_of(rewrite(model, tmp_path / "m.gguf", settings, tensors), tokens), logits) < 1e-10


def test_qwens_experts_share_the_ffns_width_where_the_file_gives_them_none(tmp_path):
    model, tokens, logits = reference_case("qwen3moe")
    total = model.config.expert_width * model.config.experts_used
    settings = {"qwen3moe.expert_feed_forward_length": None, "qwen3moe.feed_forward_length": total}
    assert nmse(logits_of(rewrite(model, tmp_path / "m.gguf", settings), tokens), logits) < 1e-10


@pytest.mark.parametrize(("context", "factors"), [(256, "short"), (257, "long")])
def test_longrope_takes_its_factors_by_the_size_of_the_context(context, factors, device, tmp_path):
    shape = small("phi3", 2, {"rope.scaling.original_context_length": 256}, ("rope_factors",), heads=(3, 1, 32))
    model, tokens = write(tmp_path, shape), np.arange(100, 140)
    fixed = {f"rope_factors_{kind}.weight": None for kind in ("short", "long")}
    fixed["rope_freqs.weight"] = model.tensors[f"rope_factors_{factors}.weight"]
    expected = logits_of(rewrite(model, tmp_path / "fixed.gguf", {}, fixed), tokens)
    assert nmse(build_program(model).reference(tokens, context), expected) < 1e-10
    assert nmse(build_program(model).reference(tokens, 513 - context), expected) > 1e-3
    for mode in ("replay", "eager"):
        with wb.Decoder(model, device, context, mode=mode) as decoder:
            assert nmse([decoder.prefill(tokens[:-1]), decoder.step(tokens[-1])], expected[-2:]) <= 1e-4
