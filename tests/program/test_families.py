"""Every family in shapes and variants that the reference models lack: against llama.cpp, and the NumPy pass."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench.opset.reference import softmax
from workbench.program import build_program
from workbench.sources import shapes
from workbench.sources.shapes import SHAPES, Shape
from workbench.sources.synthetic import write_random_model

from ..decoder.test_logits import check_against
from ..support import nmse, reference_case, rewrite
from .llama_cpp import SCORED, log_probabilities


def small(architecture, blocks, settings, optional=(), heads=(6, 2, 64), experts=(0, 0), tied=False):
    return Shape(architecture, blocks, 96, 64, *heads, 300, 4096, 1e4, tied, *experts, settings, optional)


SECTIONS = "rope.dimension_sections"
WINDOW = {"attention.sliding_window": 37}
HYBRID = shapes.delta_net(2, 6, 32, 16)
GRANITE = shapes.granite(0.01, 0.3, 0.2, 1.5)  # an embedding so small that the norms' epsilon matters
ONE_SIZE = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), 64)
VARIANTS = {
    "gpt-oss": small("gpt-oss", 3, WINDOW | shapes.yarn(32, 128), experts=(5, 2)),
    "deepseek-lite": small(
        "deepseek2",
        27,  # llama.cpp knows the models without a low-rank Q by this
        shapes.latent_attention(64, 32, 32, 64) | shapes.shared_experts(25, 32, 2, False) | shapes.yarn(40, 64)
        | {"rope.scaling.yarn_log_multiplier": 0.0707},
        heads=(3, 1, 96),
        experts=(7, 3),
    ),
    "deepseek-fused-experts": small(
        "deepseek2",
        2,
        shapes.latent_attention(64, 32, 32, 64, 32) | shapes.shared_experts(0, 32, 1, True)
        | {"attention.temperature_scale": 0.4, "attention.temperature_length": 20},
        ("attn_q_a.weight", "exp_probs_b", "gate_up_exps.weight"),
        heads=(3, 1, 96),
        experts=(6, 2),
    ),
    "deepseek-unsplit": small(
        "deepseek2",
        2,
        shapes.shared_experts(1, 32, 1, False)
        | {"attention.kv_lora_rank": 32, "attention.q_lora_rank": 32}
        | {"attention.value_length": 32, "rope.dimension_count": 16},
        ("attn_q_a.weight", "attn_kv_b.weight"),
        heads=(3, 3, 96),
        experts=(6, 2),
    ),
    "qwen3-fused-qkv": small("qwen3", 2, {}, ("attn_qkv.weight",)),
    "qwen3vlmoe": small("qwen3vlmoe", 2, {SECTIONS: [5, 1, 2, 3], "n_deepstack_layers": 1}, experts=(5, 2)),
    "mistral3": small(
        "mistral3",
        2,
        shapes.yarn(8, 32) | {"rope.scaling.yarn_log_multiplier": 0.5, "attention.temperature_scale": 0.4},
        experts=(5, 2),
    ),
    "mixtral-scales": small("llama", 2, {}, (r"(attn_[qkv]|_exps)\.scale",), experts=(5, 2)),
    "phi3-longrope": small(
        "phi3",
        2,
        {"rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": 1.2, "rope.dimension_count": 24}
        | WINDOW,
        ("attn_qkv.weight", "rope_factors"),
        heads=(3, 1, 32),
    ),
    "glm-air": small(
        "glm4moe",
        2,
        shapes.shared_experts(1, 32, 1, True) | {"rope.dimension_count": 32, SECTIONS: [2, 1, 2, 3]},
        experts=(9, 4),
    ),
    "qwen3next": small("qwen3next", 5, HYBRID | {"expert_shared_feed_forward_length": 32}, experts=(5, 2)),
    "qwen3next-unsplit": small("qwen3next", 4, HYBRID, ("ssm_in.weight",), experts=(5, 2)),
    "qwen35": small("qwen35", 5, HYBRID, tied=True),
    "granite-no-rope": small("granite", 2, GRANITE | {"rope.scaling.finetuned": False}, (r"blk.*\.bias",), tied=True),
    "granite-shared": small("granitemoe", 2, GRANITE | {"expert_shared_feed_forward_length": 32}, experts=(5, 2)),
    "gemma3-period": small("gemma3", 3, WINDOW | {"attention.sliding_window_pattern": 2}, tied=True),
    "gemma3-no-window": small("gemma3", 2, {"final_logit_softcapping": 3.0}),
    "gemma4": small(
        "gemma4",
        13,
        shapes.gemma4(13, 37, 32, shared=7, per_layer=32) | ONE_SIZE,
        ("rope_freqs", "attn_v.weight", "ffn_gate_inp.weight", "down_exps.scale"),
        experts=(5, 2),
        tied=True,
    ),
}  # fmt: skip
# These keep their caches as Llama does, so a long sequence shows nothing more.
SHORT = ("qwen3vlmoe", "mistral3", "mixtral-scales", "phi3-longrope", "granite-no-rope", "granite-shared")


def write(folder, shape, quant="F16"):
    write_random_model(folder / "variant.gguf", "variant", shape, quant)
    return wb.load(folder / "variant.gguf")


@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_gives_the_same_probabilities(name, tmp_path):
    model = write(tmp_path, VARIANTS[name], "F32")
    tokens, expected = log_probabilities(model, tmp_path)
    assert nmse(softmax(build_program(model).reference(tokens))[SCORED], np.exp(expected)) <= 1e-5


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_match_the_numpy_pass_beyond_the_end_of_a_ring(device, name, tmp_path):
    shape = VARIANTS[name]
    tokens = np.random.default_rng(0).integers(0, shape.vocab_size, 70 if name in SHORT else 300)
    # Without a choice of experts: in 300 tokens, rounding would overturn some near tie.
    with wb.Decoder(write(tmp_path, replace(shape, experts_used=shape.experts)), device, 300, batch=50) as decoder:
        check_against(decoder, tokens, decoder.schedule.program.reference(tokens), 1e-4)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-fused-experts", "qwen3next"])
def test_quantised_variants(device, name, tmp_path):
    shape, tokens = VARIANTS[name], np.arange(100, 150)
    model = write(tmp_path, replace(shape, experts_used=shape.experts), "MXFP4_MOE")
    assert {tensor.dtype for tensor in model.tensors.values()} == {"F32", "Q8_0", "MXFP4"}
    with wb.Decoder(model, f"-dev {device.replace('cpu', 'none')} -ctk q8_0 -ctv q8_0", context=50) as decoder:
        check_against(decoder, tokens, decoder.schedule.program.reference(tokens), 5e-3)


@pytest.mark.parametrize("name", ["glm4moe", "deepseek2"])
def test_nextn_blocks_are_skipped_but_count_for_ngl(name, stand_in, tmp_path):
    model, tokens, logits = reference_case(name)
    extra = {key.replace("blk.2.", "blk.3."): t for key, t in model.tensors.items() if key.startswith("blk.2.")}
    extra["blk.3.nextn.enorm.weight"] = model.tensors["output_norm.weight"]
    path = rewrite(model, tmp_path / "m.gguf", {f"{name}.block_count": 4, f"{name}.nextn_predict_layers": 1}, extra)
    with wb.Decoder(path, "-ngl 3 --no-op-offload", context=48) as decoder:
        assert nmse(decoder.prefill(tokens), logits[-1]) <= 1e-4
        layers = decoder.memory().dropna().groupby("device")["layer"].agg(set)
    assert layers.to_dict() == {"cpu": {0, 1}, "cuda:0": {2}}


def test_a_gate_of_one_row_may_be_stored_as_a_vector(tmp_path):
    model, tokens, logits = reference_case("qwen35moe")
    flat = {key: replace(t, shape=(t.size,)) for key, t in model.tensors.items() if "inp_shexp" in key}
    assert nmse(build_program(wb.load(rewrite(model, tmp_path / "m.gguf", {}, flat))).reference(tokens), logits) < 1e-10


ANY = wb.Tensor.from_array(np.ones(4))


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "cause"),
    [
        ("deepseek2", {"attention.temperature_scale": 0.1}, {}, "needs an attention.temperature_length"),
        ("qwen3moe", {"expert_used_count": [2, 3]}, {}, "more experts used in a later block.* is not supported"),
        ("qwen3moe", {"expert_used_count": [2, 0]}, {}, "is 0 in block 1"),
        ("qwen3moe", {"expert_used_count": [9, 2]}, {}, "expert_used_count is 9"),
        ("qwen2", {}, {"blk.0.attn_q.scale": wb.Tensor.from_array(0)}, "scale of 0 beside a bias.* is not supported"),
        ("mixtral", {}, {f"blk.{n}.ffn_gate_exps.weight": None for n in range(2)}, "no gate.* is not supported"),
        ("mistral3", {}, {"blk.0.ffn_norm_ada_down.weight": ANY}, "ffn_norm_ada_down.weight belongs to a variant"),
        ("minimax-m2", {"expert_gating_func": 3}, {}, "expert_gating_func 3 is not supported"),
        ("granitemoe", {"logit_scale": 0.0}, {}, "cannot be 0"),
        ("deepseek2", {"expert_gating_func": 4}, {}, "expert_gating_func 4 is not supported"),
        ("deepseek2", {"expert_group_count": 3}, {}, "cannot come from 2 of 3 groups"),
        ("deepseek2", {"expert_group_used_count": 1}, {}, "3 of 8 experts cannot come from 1 of 4"),
        ("glm4moe", {"nextn_predict_layers": 3}, {}, "nextn_predict_layers is 3"),
        ("gpt-oss", {"attention.sliding_window": None}, {}, "lacks gpt-oss.attention.sliding_window"),
        ("gpt-oss", {"attention.head_count_kv": [2, 0]}, {}, "is 0 in block 1"),
        ("qwen3next", {"ssm.conv_kernel": 9}, {}, "9 taps"),
        ("qwen35moe", {"ssm.inner_size": 128}, {}, "different lengths"),
        ("gemma4", {"attention.key_length_swa": 2**30}, {}, "key_length_swa is 1073741824"),
        ("gemma3", {"attention.key_length": 2**30}, {}, "key_length is 1073741824"),
        ("gemma4", {"attention.shared_kv_layers": 3}, {}, "block 1 shares a KV cache"),
        ("gemma4", {"feed_forward_length": [64, 64]}, {}, "has 2 entries where 4"),
        ("gemma4-moe", {}, {"blk.0.ffn_up_exps.scale": ANY}, "ffn_up_exps.scale belongs to a variant"),
    ],
)
def test_variants_that_cannot_run_are_refused_by_name(name, settings, tensors, cause, tmp_path):
    model = reference_case(name)[0]
    metadata = {f"{model.architecture}.{key}": value for key, value in settings.items()}
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.Decoder(rewrite(model, tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("name", "key", "harmless", "refused"),
    [
        ("llama", "llama.attention.causal", True, False),
        ("gemma3", "gemma3.attention.causal", True, False),
        ("qwen3", "prism.hadamard.version", None, 1),
        ("qwen35moe", "prism.hadamard.block_size", None, 128),
        ("qwen2", "qwen2.classifier_free_guidance", False, True),
        ("gemma3", "gemma3.rope.dimension_count_swa", None, 2),
        ("gpt-oss", "gpt-oss.attention.key_length_swa", None, 2),
    ],
)
def test_generic_keys_that_change_the_logits_are_refused_by_name(name, key, harmless, refused, tmp_path):
    model, tokens, logits = reference_case(name)
    same = wb.load(rewrite(model, tmp_path / "same.gguf", {key: harmless}))
    assert nmse(build_program(same).reference(tokens), logits) < 1e-10
    other = wb.load(rewrite(model, tmp_path / "other.gguf", {key: refused}))
    named = "prism.hadamard" if key.startswith("prism") else key.removeprefix(f"{name}.")
    with pytest.raises(wb.UnsupportedError, match=named):
        build_program(other)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt-oss-20b", 21),
        ("deepseek-v3", 671),
        ("qwen3-next-80b-a3b", 80),
        ("qwen3.5-35b-a3b", 35),
        ("gemma3-27b", 27),
        ("granite-3.3-8b", 8),
        ("phi4-14b", 15),
        ("minimax-m2", 229),
        ("qwen3.8-flash-next", 177),
        ("nemotron-nano-9b", 9),
        ("nemotron-3-nano-30b-a3b", 32),
    ],
)
def test_shapes_have_the_size_of_their_models(name, billions):
    assert round(sum(np.prod(dims) for dims in SHAPES[name].tensors().values()) / 1e9) == billions
