"""Experts, residencies, quantised caches and the disk tier."""

import numpy as np
import pytest

import workbench as wb
from workbench.benchmark.disk import working_set_bytes
from workbench.opset.limits import WEIGHT_TYPES
from workbench.program import build_program
from workbench.sources.shapes import SHAPES, Shape
from workbench.sources.synthetic import write_random_model

from ..support import DATA, TINY, TINY_MOE, nmse, quick_bench, random_tensor, reference_case, rewrite
from .test_logits import MODES, check_against

TOKENS = np.random.default_rng(3).integers(0, 512, 70)
HELD = ["gpu", "attention", "gpu-f16", "gpu-f32", "streamed", "naive", "-ngl 2", "-ngl 2 -ctk q8_0 -ctv q8_0"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("placement", ["experts-cpu", "--n-cpu-moe 1", "--cpu-moe --offload-batch 5"])
@pytest.mark.parametrize("name", ["qwen3moe", "mixtral"])
def test_reference_models_with_experts_on_the_cpu(gpu, name, placement, mode):
    model, tokens, logits = reference_case(name)
    with wb.Decoder(model, placement, context=48, batch=14, mode=mode) as decoder:
        check_against(decoder, tokens, logits, 1e-4)


@pytest.mark.parametrize(
    ("model", "placement"), [*((TINY, p) for p in HELD), *((TINY_MOE, p) for p in [*HELD, "experts-cpu"])]
)
def test_every_way_to_hold_a_weight_stays_on_the_fast_path_bound(gpu, model, placement):
    with wb.Decoder(model, placement, context=70, batch=40) as decoder:
        stepped = np.stack([decoder.step(token) for token in TOKENS])
        ends = np.arange(40, 71, 2)
        prefilled = np.stack([(decoder.reset(), decoder.prefill(TOKENS[:end]))[1] for end in ends])
    expected = build_program(decoder.model).reference(TOKENS)
    assert nmse(stepped, expected) <= 5e-3 and nmse(prefilled, expected[ends - 1]) <= 5e-3


@pytest.mark.parametrize("placement", ["cpu", "cpu -ctk q8_0 -ctv q8_0"])
def test_a_k_quant_moe_on_the_cpu_stays_on_the_fast_path_bound(placement):
    with wb.Decoder(TINY_MOE, placement, context=70, batch=40) as decoder:
        check_against(decoder, TOKENS, decoder.schedule.program.reference(TOKENS), 5e-3)


def test_one_file_may_mix_every_type(tmp_path):
    write_random_model(tmp_path / "plain", "m", Shape("llama", 4, 256, 256, 4, 2, 64, 512, 512, 1e4), "F16")
    plain, rng = wb.load(tmp_path / "plain"), np.random.default_rng(0)
    matrices = [tensor for name, tensor in plain.tensors.items() if name.startswith("blk") and len(tensor.shape) == 2]
    mixed = {m.name: random_tensor(dtype, m.shape, rng) for m, dtype in zip(matrices, WEIGHT_TYPES, strict=False)}
    with wb.Decoder(rewrite(plain, tmp_path / "mixed", None, mixed), context=70, batch=40) as decoder:
        assert {tensor.dtype for tensor in decoder.model.tensors.values()} == set(WEIGHT_TYPES)
        check_against(decoder, TOKENS, decoder.schedule.program.reference(TOKENS), 5e-3)


def test_with_experts_on_the_cpu_a_step_crosses_twice_a_block_and_moves_no_weight(gpu):
    with wb.Decoder(TINY_MOE, "experts-cpu") as decoder, wb.profile.record() as profile:
        decoder.step(1)
    moved = profile.transfers()
    assert moved["count"].sum() == 2 * 3 + 2 and "weight" not in set(moved["kind"])
    assert moved.query("kind == 'activation'")["bytes"].sum() == 4 * (256 + 3 * (264 + 256))


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_streamed_experts_of_every_type_give_the_logits_of_resident_ones(gpu, dtype):
    def stepped(placement):
        with wb.Decoder(f"random:tiny-moe:{dtype}-pure", placement, context=8) as decoder:
            return np.stack([decoder.step(token) for token in TOKENS[:4]])

    assert nmse(stepped("-ot exps=CUDA0:stream"), stepped("gpu")) <= 1e-10


def test_a_weight_that_an_op_borrowed_does_not_keep_a_closed_decoders_memory(gpu):
    model, x = wb.Model(wb.load(TINY).path), np.ones((1, 256))
    weight = model.tensors["blk.0.ffn_up.weight"]
    wb.ops.linear(x, np.ones((512, 256)), device="cuda:0")  # the op's own queue and scratch stay
    before = gpu.allocated
    with wb.Decoder(model, "gpu", context=8):
        borrowed = wb.ops.linear(x, weight, device="cuda:0").numpy()
    assert gpu.allocated <= before
    assert np.array_equal(wb.ops.linear(x, weight, device="cuda:0").numpy(), borrowed) and weight in gpu.weights


def test_a_streamed_weight_may_share_a_page_with_one_that_another_decoder_pinned(gpu):
    model = wb.load(TINY)
    expected = build_program(model).reference(TOKENS)[-1]
    copies = []
    with wb.Decoder(model, "-ot ffn_gate=CPU") as first, wb.Decoder(model, "-ot ffn_up=CPU") as second:
        for decoder in (first, second):
            with wb.profile.record() as profile:
                assert nmse(decoder.prefill(TOKENS), expected) <= 5e-3
            copies.append(profile.transfers().query("kind == 'weight'")["count"].sum())
    assert copies == [3, 6]  # the last block's FFN takes a single token, on the CPU


def test_streamed_experts_cross_only_when_chosen(gpu):
    with wb.Decoder(TINY_MOE, "-ot exps=CUDA0:stream") as decoder, wb.profile.record() as profile:
        decoder.step(1)
    stacks = sum(tensor.nbytes for name, tensor in decoder.model.tensors.items() if "exps" in name)
    assert profile.transfers().query("kind == 'weight'")["bytes"].sum() == stacks * 3 // 8
    assert not decoder.memory().query("device == 'cuda:0'")["name"].str.contains("exps").any()


@pytest.mark.parametrize(
    ("placement", "tokens", "streamed"), [("", 31, False), ("", 32, True), ("--no-op-offload", 64, False)]
)
def test_prefill_streams_from_the_threshold_and_fallbacks_say_why(gpu, placement, tokens, streamed):
    results = quick_bench(placements=f"--n-cpu-ffn 2 {placement}", prompt=tokens, tokens=0)
    calls = results.fallbacks().query("role == 'ffn_down'")
    assert ("weight" in set(results.transfers["kind"])) == streamed
    assert calls.groupby("residency")["gpu_hits"].sum().to_dict() == (
        {"stream": 2, "resident": 2} if streamed else {"": 0, "resident": 2}
    )
    assert calls["cpu_fallbacks"].sum() == (0 if streamed else 2)
    on_cpu = results.ops.query("device == 'cpu' and role != 'overhead'")
    assert (on_cpu["cpu_fallbacks"] == on_cpu["calls"]).all()
    assert streamed or ("offload is off" if placement else "batch of 31 is below") in "".join(calls["reason"])


def test_residencies_have_their_sizes():
    def on_gpu(placement, kind):
        return (
            wb.footprint(TINY, placement).query(f"device == 'cuda:0' and kind == '{kind}'").set_index("name")["bytes"]
        )

    sizes = {placement: on_gpu(placement, "weight").get("blk.0.ffn_up.weight") for placement in HELD[:6]}
    assert sizes == {
        "gpu": 73_728,
        "attention": None,
        "gpu-f16": 262_144,
        "gpu-f32": 524_288,
        "streamed": None,
        "naive": None,
    }
    assert on_gpu("-ctk q8_0 -ctv q8_0", "kv").sum() == on_gpu("gpu", "kv").sum() * 34 / 64
    assert on_gpu("naive", "kv").empty


def test_the_attention_preset_takes_as_many_blocks_as_fit(stand_in):
    def blocks(placement, vram):
        with wb.Decoder(TINY, placement, context=2**17, batch=8, vram=vram) as decoder:  # 64 MiB of KV a block
            assert all("attn" in t.name or "rope" in t.name for t in decoder.schedule.tensors("cuda:0"))
            return len(decoder.schedule.caches("cuda:0"))

    assert [blocks("attention", f"{mib}MiB") for mib in (280, 340, 900)] == [1, 2, 4]
    assert blocks("attention --headroom 70MiB", "280MiB") == 3
    with pytest.warns(wb.WorkbenchWarning, match="nothing fits"):
        wb.Decoder(TINY, "attention", vram="200MiB").close()
    with pytest.warns(wb.WorkbenchWarning, match="nothing fits"):
        quick_bench(placements="attention", prompt=0, repeats=1, vram="200MiB")


def test_a_snapshot_converts_between_kv_types():
    with wb.Decoder(TINY, "cpu") as plain, wb.Decoder(TINY, "cpu -ctk q8_0 -ctv q8_0") as small:
        for source, target in ((plain, small), (small, plain)):
            source.reset()
            source.prefill(TOKENS)
            target.restore(source.snapshot())
            assert 0 < nmse(target.step(1), source.step(1)) < 5e-3
    with pytest.raises(wb.UnsupportedError, match="multiple of 32, not 16"):
        wb.Decoder(DATA / "llama.gguf", "cpu -ctk q8_0")


def test_expert_use_is_counted_wherever_routing_runs(gpu):
    results = quick_bench(TINY_MOE, ["cpu", "-ngl 2"], prompt=40, tokens=6)
    per_layer = results.expert_use().groupby(["phase", "case", "layer"])["tokens"].sum()
    assert per_layer["decode"].tolist() == [6 * 3] * 6
    assert per_layer["prefill"].tolist() == [40 * 3, 40 * 3, 3] * 2


def test_a_random_model_uses_its_experts_evenly(tmp_path):
    big = SHAPES["qwen3-30b-a3b"]
    shape = Shape(
        big.architecture, 12, 512, 32, 4, 1, 64, 4096, 4096, 1e6, experts=big.experts, experts_used=big.experts_used
    )
    write_random_model(tmp_path / "m", "m", shape, "Q8_0")
    with wb.Decoder(tmp_path / "m") as decoder:
        decoder.prefill(np.random.default_rng(0).integers(0, 4096, 2048))
        counts = decoder.expert_use().query("layer < 11")["tokens"]
    assert counts.min() > 0 and counts.std() / counts.mean() < 0.3


def test_a_real_model_is_fed_real_text(smollm2, monkeypatch):
    fed, prefill = [], wb.Decoder.prefill
    monkeypatch.setattr(wb.Decoder, "prefill", lambda self, ids, **more: fed.append(ids) or prefill(self, ids, **more))
    quick_bench(smollm2, tokens=0, repeats=1)
    assert smollm2.tokenizer.decode(fed[0]).startswith("The ferry to the outer island")


@pytest.fixture
def on_disk(tmp_path):
    write_random_model(tmp_path / "m", "m", Shape("llama", 4, 1024, 4096, 8, 2, 128, 512, 512, 1e4), "Q4_K_M")
    return wb.load(tmp_path / "m")


def test_a_cold_run_reads_the_disk_and_a_warm_one_does_not(on_disk):
    cold, warm = (quick_bench(on_disk, prompt=0, tokens=2, cold=state).runs.iloc[0] for state in (True, False))
    if cold["major_faults_per_token"] == 0:
        pytest.skip("the temporary folder is not on a disk")
    assert cold["disk_bytes_per_token"] * 2 > 0.9 * on_disk.nbytes and cold["bottleneck"] == "disk"
    assert warm["disk_bytes_per_token"] * 2 < 0.01 * on_disk.nbytes and warm["bottleneck"] != "disk"


def test_the_pages_of_weights_in_vram_are_released(gpu, on_disk):
    def mapped_kib():
        with open("/proc/self/smaps") as maps:
            return int(maps.read().split(str(on_disk.path))[1].split("Rss:")[1].split()[0])

    with wb.Decoder(on_disk, "cpu") as decoder:
        expected = decoder.step(1)
    assert working_set_bytes() > mapped_kib() * 1024 > 0.9 * on_disk.nbytes
    with wb.Decoder(on_disk, "gpu") as decoder:
        assert mapped_kib() * 1024 < 0.1 * on_disk.nbytes
        assert nmse(decoder.step(1), expected) < 5e-3
