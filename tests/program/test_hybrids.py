"""qwen4exp and the Nemotrons, in the shapes and variants that their reference models lack."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench.opset import Indexer
from workbench.opset.reference import softmax
from workbench.program import build_program
from workbench.sources import shapes
from workbench.sources.outline import outline, shape_outline

from ..decoder.test_logits import check_against
from ..planning.headers import only_for_llama_cpp
from ..support import DATA, nmse, reference_case, rewrite
from .llama_cpp import SCORED, log_probabilities
from .test_families import HYBRID, small, write
from .test_variants import recent_perplexity

QWEN4 = HYBRID | shapes.hyper_connections(3, 10) | {"full_attention_interval": 2}
MAMBA = shapes.mamba2(6, 20, 3, 24, taps=3)
EXPERTS = {"expert_shared_feed_forward_length": 40, "expert_weights_scale": 1.5}
HYBRIDS = {
    # Many heads, because llama.cpp settles ties between scores of 0 in no fixed way.
    "qwen4exp-merged": small(
        "qwen4exp",
        5,
        QWEN4 | shapes.sparse_attention(16, 20, 27, 3) | shapes.ngram_table(2, 4, 6, 16, 40, taps=3),
        ("attn_qkv_gate.weight", "ssm_beta_alpha.weight", "down_inject.weight", "per_layer_token_embd.scale"),
        experts=(5, 2),
    ),
    "qwen4exp-partly-dense": small(
        "qwen4exp",
        4,
        QWEN4 | shapes.sparse_attention(16, 32, 32, 8) | shapes.yarn(4, 32)
        | {"attention.compress_ratios": [0, 8, 0, 0]},
        experts=(5, 2),
        tied=True,
    ),
    "nemotron": small("nemotron_h", 5, shapes.nemotron_blocks("M-*-M", 2, 50) | MAMBA, (r"ffn_(up|down)\.bias",)),
    "nemotron-latent": small(
        "nemotron_h_moe",
        5,
        shapes.nemotron_blocks("MEE*E", 2, 64) | MAMBA | EXPERTS | {"moe_latent_size": 32, "expert_weights_norm": True}
        | {"expert_used_count": [0, 2, 3, 0, 1], "expert_feed_forward_length": [0, 32, 64, 0, 40]},
        (r"_exps\.scale",),
        experts=(5, 2),
    ),
}  # fmt: skip
NAMES = ["nemotron-h-moe", "qwen4exp", "qwen4exp-sparse"]


@pytest.mark.parametrize("name", HYBRIDS)
def test_llama_cpp_gives_the_same_probabilities(name, tmp_path):
    perplexity, model = recent_perplexity(), write(tmp_path, HYBRIDS[name], "F32")
    tokens, expected = log_probabilities(model, tmp_path, perplexity)
    assert nmse(softmax(build_program(model).reference(tokens))[SCORED], np.exp(expected)) <= 1e-5


@pytest.mark.parametrize("name", HYBRIDS)
def test_variants_match_the_numpy_pass(gpu, name, tmp_path):
    """Every expert and position is chosen, or rounding would overturn some near tie."""
    shape, tokens = HYBRIDS[name], np.random.default_rng(0).integers(0, 300, 40)
    settings = dict(shape.settings) | {"expert_used_count": shape.experts, "attention.indexer.top_k": 48}
    model = write(tmp_path, replace(shape, settings=settings))
    expected = build_program(model).reference(tokens)
    for placement in ("gpu", "-ngl 3 --offload-batch 10"):
        with wb.Decoder(model, placement, context=40, batch=16) as decoder:
            check_against(decoder, tokens, expected, 1e-4)


def test_a_nemotron_block_may_have_fewer_experts(tmp_path):
    """Its last expert is dropped here, and never chosen in the file that it is compared with."""
    model, tokens, _ = reference_case("nemotron-h-moe")
    names = [f"blk.1.{name}" for name in ("ffn_gate_inp.weight", "ffn_up_exps.weight", "ffn_down_exps.weight")]
    bias = model.tensors["blk.1.exp_probs_b.bias"].dequantize()
    fewer = {name: wb.Tensor.from_array(model.tensors[name].dequantize()[:-1]) for name in names}
    fewer["blk.1.exp_probs_b.bias"] = wb.Tensor.from_array(bias[:-1])
    barred = {"blk.1.exp_probs_b.bias": wb.Tensor.from_array([*bias[:-1], -9])}
    expected = build_program(wb.load(rewrite(model, tmp_path / "barred.gguf", {}, barred))).reference(tokens)
    with wb.Decoder(rewrite(model, tmp_path / "fewer.gguf", {}, fewer), context=48) as decoder:
        check_against(decoder, tokens, expected, 1e-4)


def test_the_sparse_reference_depends_on_the_dropped_keys_and_on_the_boundary(tmp_path):
    model, tokens, logits = reference_case("qwen4exp-sparse")
    for key, value in {"attention.indexer.top_k": 16, "ple.eos_token_id": 1}.items():
        other = wb.load(rewrite(model, tmp_path / f"{key}.gguf", {f"qwen4exp.{key}": value}))
        assert nmse(build_program(other).reference(tokens)[20:], logits[20:]) > 1e-3, key


@pytest.mark.parametrize("name", ["nemotron-h-moe", "qwen4exp-sparse"])
def test_snapshots_and_resets_bring_back_every_state(gpu, name):
    model, tokens, logits = reference_case(name)
    with wb.Decoder(model, "gpu", context=48, batch=16) as first, wb.Decoder(model, "-ngl 2", context=48) as second:
        first.prefill(tokens[:22])  # inside a pool, and at no multiple of the filter's dilation
        second.restore(first.snapshot())
        first.prefill(tokens[:20])
        with pytest.raises(wb.WorkbenchError, match="reset to 0 or 22"):
            first.reset(30)
        first.reset(22)
        for decoder in (first, second):
            assert nmse([decoder.step(token) for token in tokens[22:]], logits[22:]) <= 1e-4
        first.fill_random(40)
        assert np.isfinite(first.step(1)).all()


def test_the_table_stays_on_the_host_unless_a_rule_moves_it(gpu):
    model, tokens, logits = reference_case("qwen4exp-sparse")
    for placement, device in {"gpu": "cpu", "streamed": "cpu", "-ot per_layer_token_embd=CUDA0": "cuda:0"}.items():
        with wb.Decoder(model, placement, context=48, batch=14) as decoder:
            held = decoder.memory().set_index("name")["device"]
            assert held[["per_layer_token_embd.weight", "last_tokens"]].tolist() == [device] * 2
            assert nmse([decoder.prefill(tokens[:-1]), decoder.step(tokens[-1])], logits[-2:]) <= 1e-4


def test_sparse_attention_costs_no_more_beyond_its_budget():
    ops = build_program(shape_outline("m", replace(shapes.SHAPES["qwen3.8-flash-next"], blocks=4), "Q4_K_M")).ops
    attention = next(op for op in ops if op.name == "SparseAttention")
    assert attention.bytes_moved(1, 100) < attention.bytes_moved(1, 3000) == attention.bytes_moved(1, 100_000)
    indexer = next(op for op in ops if isinstance(op, Indexer))
    assert indexer.bytes_moved(1, 100_000) - indexer.bytes_moved(1, 0) == 25_000 * 128 * 2


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize("placement", ["gpu -np 2", "-ngl 2 -ctk q8_0 --no-op-offload"])
@pytest.mark.parametrize("name", NAMES)
def test_weights_caches_and_states_are_those_of_the_generic_family(name, placement):
    def held(model):
        table = wb.footprint(model, placement, 1024, engine="llama.cpp").query("kind in ('weight', 'kv', 'state')")
        ours_alone = table["name"].str.contains("last_tokens|rope.frequencies")
        return table[~ours_alone].groupby(["device", "kind"])["bytes"].sum().to_dict()

    model = outline(DATA / f"{name}.gguf")
    assert held(model) == pytest.approx(held(only_for_llama_cpp(model)), rel=0.01 if "sparse" in name else 0)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen4exp-sparse", {"ple.layers": [0, 2]}, "tables in several blocks.* is not supported"),
        ("qwen4exp-sparse", {"ple.layers": [1]}, "names block 1, which has no delta net"),
        ("qwen4exp-sparse", {"ple.ngram_size": 4}, "head_offsets must hold 6 whole numbers"),
        ("qwen4exp-sparse", {"ple.head_offsets": [0, 0, 0, 1000]}, "per_layer_token_embd.weight has shape"),
        ("qwen4exp-sparse", {"ple.head_offsets": [0, 0, 0, -1]}, "none of them negative"),
        ("qwen4exp-sparse", {"ple.head_vocab_sizes": [5, 5, 5, 0]}, "needs 1 row or more"),
        ("qwen4exp-sparse", {"ple.conv_kernel": 9}, "9 taps.* is not supported"),
        ("qwen4exp-sparse", {"attention.compress_ratios": [0, 4, 0, 2]}, "must be 0 or one number above 1"),
        ("qwen4exp-sparse", {"attention.indexer.top_k": 13}, "divides the budget of 13"),
        ("qwen4exp-sparse", {"attention.indexer.key_length": 8}, "keys have only 8"),
        ("qwen4exp", {"hyper_connection.count": 1}, "hyper_connection.count is 1"),
        ("nemotron-h-moe", {"ssm.group_count": 3}, "8 equal heads in 3 equal groups"),
        ("nemotron-h-moe", {"ssm.state_size": 512}, "state size of 512.* is not supported"),
        ("nemotron-h-moe", {"expert_used_count": [2, 0, 2, 2, 2]}, "block 1 cannot use 0 of 6"),
        ("nemotron-h-moe", {"attention.head_count": [4, 4, 0, 4, 4]}, "head_count is 0 in block 2"),
    ],
)
def test_what_cannot_run_is_refused_by_name(name, settings, cause, tmp_path):
    model = reference_case(name)[0]
    metadata = {f"{model.architecture}.{key}": value for key, value in settings.items()}
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.Decoder(rewrite(model, tmp_path / "m.gguf", metadata))


@pytest.mark.parametrize("name", ["nemotron-latent", "qwen4exp-merged"])
def test_an_expert_cache_changes_no_logits(gpu, name, tmp_path):
    shape, tokens = HYBRIDS[name], np.arange(100, 124)
    model = write(tmp_path, replace(shape, settings=dict(shape.settings) | {"expert_used_count": shape.experts}))
    expected = build_program(model).reference(tokens)
    with wb.Decoder(model, "--cpu-moe --moe-cache-mib 1 --offload-batch 10", context=24) as decoder:
        assert "expert cache" in set(decoder.memory()["kind"])
        assert nmse([decoder.prefill(tokens[:12]), *map(decoder.step, tokens[12:])], expected[11:]) <= 1e-4
