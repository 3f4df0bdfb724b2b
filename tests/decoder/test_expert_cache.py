"""The engine's expert cache: exact at every size, in step with the simulator, and never left hanging."""

from contextlib import ExitStack

import numpy as np
import pytest

import workbench as wb
from workbench.backends import pinning
from workbench.backends.args import EXCHANGE
from workbench.decoder import overlap
from workbench.decoder.link_share import counts_for_share, fastest_counts
from workbench.errors import PlacementError, WorkbenchError, WorkbenchWarning
from workbench.opset.limits import WEIGHT_TYPES
from workbench.routing import DecayingCounts, FixedSet, LeastRecentlyUsed, LlamaCppPolicy, SteadyCounts
from workbench.routing.simulator import Cache, expert_ids, simulate
from workbench.sources.shapes import Shape
from workbench.sources.synthetic import write_random_model

from ..support import DATA, REFERENCE_MODELS, TINY, TINY_MOE, nmse, quick_bench, random_tensor, reference_case, rewrite
from .test_logits import MODES, check_against

CACHE = "--cpu-moe --moe-cache-mib 16 --offload-batch 10"
HALVES = f"{CACHE} --moe-cache-cpu-share 0.5"
WITH_EXPERTS = [name for name in REFERENCE_MODELS if wb.load(DATA / f"{name}.gguf").config.experts]
TOKENS = np.random.default_rng(3).integers(0, 512, 40).tolist()


def run_tokens(decoder, tokens=TOKENS):
    decoder.reset()
    return np.stack([decoder.step(token) for token in tokens])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_reference_models_match_with_any_size_of_cache(gpu, name, mode):
    model, tokens, logits = reference_case(name)
    with wb.Decoder(model, HALVES, context=48, batch=14, mode=mode) as decoder:
        blocks = len(decoder.expert_cache.layers)
        one_token, everything = blocks * model.config.experts_used, blocks * model.config.experts
        for slots in (one_token, (one_token + everything) // 2, everything) if mode == "replay" else [one_token]:
            cache = decoder.start_expert_cache(slots=slots)
            decoder.reset()
            check_against(decoder, tokens, logits, 1e-4)
            assert 0 < cache.hits < cache.choices


@pytest.mark.parametrize(
    "placement",
    [
        CACHE,
        f"{CACHE} --moe-cache-cpu-share 1",
        f"{CACHE} --moe-cache-cpu-share 0.01",
        f"{HALVES} --no-op-offload",
        f"{HALVES} -nkvo",
        f"{HALVES} -ngl 2",
        f"{HALVES} -ot output=CPU,shexp=CPU",
        f"{HALVES} -ot attn_output=CUDA0:stream",
        "--n-cpu-moe 2 --moe-cache-mib 16 --offload-batch 10",
    ],
)
def test_a_cache_goes_with_any_other_flags(gpu, placement):
    model, tokens, logits = reference_case("qwen35moe")
    with wb.Decoder(model, placement, context=48, batch=14) as decoder:
        decoder.start_expert_cache(slots=decoder.expert_cache.slots // 2)
        check_against(decoder, tokens, logits, 1e-4)


def test_experts_of_every_type_share_one_pool(gpu, tmp_path):
    shape = Shape("qwen3moe", -(-len(WEIGHT_TYPES) // 3), 256, 256, 2, 1, 64, 512, 512, 1e4, experts=4, experts_used=2)
    write_random_model(tmp_path / "plain", "m", shape, "F16")
    plain, rng = wb.load(tmp_path / "plain"), np.random.default_rng(0)
    stacks = [tensor for name, tensor in plain.tensors.items() if name.endswith("_exps.weight")]
    mixed = {m.name: random_tensor(dtype, m.shape, rng) for m, dtype in zip(stacks, WEIGHT_TYPES, strict=False)}
    model = wb.load(rewrite(plain, tmp_path / "mixed", None, mixed))
    trace = wb.ExpertTrace(np.argsort(rng.random((16, shape.blocks, 4)))[..., :2], 4)  # near ties then change nothing
    logits = []
    for placement in ("gpu", HALVES):
        with wb.Decoder(model, placement, context=40, batch=40) as decoder, decoder.replay_experts(trace):
            if decoder.expert_cache:
                decoder.start_expert_cache(slots=2 * shape.blocks)
            logits.append(np.vstack([run_tokens(decoder, TOKENS[:8]), decoder.prefill(TOKENS[8:])]))
    assert nmse(logits[1], logits[0]) <= 5e-3


class FirstInFirstOut:
    def start(self, slots, blocks, experts_per_block):
        self.slots, self.queue = slots, []

    def update(self, block, chosen, missed):
        admitted = list(missed[: self.slots])
        self.queue += admitted
        return admitted, [self.queue.pop(0) for _ in range(len(self.queue) - self.slots)]


@pytest.mark.parametrize("policy", [SteadyCounts, LeastRecentlyUsed, DecayingCounts, LlamaCppPolicy, FirstInFirstOut])
def test_the_hits_are_the_simulators(gpu, policy):
    with wb.Decoder(TINY_MOE, HALVES, context=80, batch=16) as decoder:
        with decoder.record_experts() as trace:
            expected = run_tokens(decoder)
        for slots in (9, 14):
            cache = decoder.start_expert_cache(policy(), slots=slots)
            with decoder.replay_experts(trace), wb.profile.record() as profile:
                logits = run_tokens(decoder, TOKENS[:20])
            decoder.prefill(TOKENS[:16])  # it borrows homes, and leaves the cache as it was
            decoder.reset(20)
            with decoder.replay_experts(trace[20:]), wb.profile.record() as rest:
                logits = np.vstack([logits, [decoder.step(token) for token in TOKENS[20:]]])
            hits, uploads = simulate(trace.experts, 8, slots, policy(), delayed=True)
            table = profile.expert_cache() + rest.expert_cache()
            assert cache.hits == table["hits"].sum() == hits.sum() > 0
            assert table["admissions"].sum() == uploads[:-1].sum()
            assert (table[["hits", "cpu_misses", "link_misses"]].sum(axis=1) == 3 * len(TOKENS)).all()
            assert nmse(logits, expected) <= 5e-3


@pytest.mark.parametrize("as_counts", [False, True])
def test_a_warm_cache_hits_from_the_first_token_and_a_fixed_one_uploads_nothing(gpu, as_counts):
    rng = np.random.default_rng(0)
    trace = wb.ExpertTrace(np.argsort(rng.gumbel(size=(40, 3, 8)) + np.arange(8))[..., -3:], 8)
    warm = trace.counts() if as_counts else trace
    with wb.Decoder(TINY_MOE, HALVES, context=40) as decoder:
        cache = decoder.start_expert_cache(warm=warm, slots=9)
        with decoder.replay_experts(trace):
            decoder.step(1)
        assert cache.hits >= 6
        cache = decoder.start_expert_cache("fixed", warm, slots=9)
        with decoder.replay_experts(trace), wb.profile.record() as profile:
            run_tokens(decoder)
    assert isinstance(cache.policy, FixedSet) and profile.expert_cache()["admissions"].sum() == 0
    assert cache.hit_pct == pytest.approx(100 * trace.counts().expected_hit_rate(9 / 24))


@pytest.mark.parametrize("placement", ["cpu", "gpu", HALVES])
def test_a_replayed_trace_is_what_the_routers_choose(gpu, placement):
    trace = wb.ExpertTrace(np.argsort(np.random.default_rng(0).random((5, 2, 8)))[..., :2], 8, [0, 2], model_blocks=3)
    with wb.Decoder(TINY_MOE, placement, context=40, batch=12) as decoder, decoder.replay_experts(trace):
        with decoder.record_experts() as seen:
            stepped = run_tokens(decoder, TOKENS[:15])
        decoder.reset()
        assert nmse(decoder.prefill(TOKENS[:15]), stepped[-1]) <= 5e-3
    assert (seen.experts[:, [0, 2], :2] == np.tile(trace.experts, (3, 1, 1))).all()


def test_the_profile_has_both_devices_the_link_and_who_waited(gpu):
    with wb.Decoder(TINY_MOE, HALVES, context=40) as decoder:
        decoder.start_expert_cache(slots=9)
        with wb.profile.record() as profile:
            run_tokens(decoder, TOKENS[:10])
        expert_bytes = [block.expert_bytes for block in decoder.schedule.pool.blocks]
    records, table, moved = profile.records(), profile.expert_cache(), profile.transfers()
    tokens = records[records["category"] == "token"]
    assert records["exposed_us"].sum() == pytest.approx((tokens["end_us"] - tokens["start_us"]).sum(), rel=0.01)
    assert (table["link_bytes"] == table["link_misses"] * expert_bytes).all() and table["link_misses"].all()
    assert (table["admitted_bytes"] == table["admissions"] * expert_bytes).all()
    assert (table[["gpu_waited_us", "cpu_waited_us"]] > 0).all(axis=None)
    by_kind = moved.groupby("kind")[["count", "bytes"]].sum()
    assert by_kind.loc["admitted expert"].tolist() == table[["admissions", "admitted_bytes"]].sum().tolist()
    assert by_kind.loc["missed expert", "count"] == table["link_misses"].sum()
    assert by_kind.loc["activation", "count"] == 10 * (1 + 2 * 3)
    assert (records["name"] == "Wait").sum() == 10  # the host synchronises once a token


def test_shared_experts_run_while_the_cpu_works(stand_in):
    with wb.Decoder(reference_case("qwen35moe")[0], HALVES, context=8) as decoder, wb.profile.record() as profile:
        decoder.step(1)
    first_block = profile.records().query("layer == 0 and track != 'host'")
    sent = first_block.query("direction == 'd2h'")["start_us"].item()
    assert first_block.query("role == 'ffn_down_shexp'")["start_us"].item() > sent


def test_the_guess_for_a_block_is_its_router_on_the_input_of_the_one_before(gpu):
    model, tokens, _ = reference_case("qwen3moe")
    with wb.Decoder(model, HALVES, context=8) as decoder, wb.profile.record() as profile:
        decoder.step(tokens[0])
        guessed = decoder._engine._overlap.guesses._logits[1].copy()
    values, caches = {decoder.schedule.program.tokens: tokens[:1].reshape(1, 1)}, {}
    for op in decoder.schedule.program.ops:
        values |= zip(op.outputs, op.reference([values[value.base] for value in op.inputs], 0, caches), strict=True)
    first_input = next(values[op.inputs[0]] for op in decoder.schedule.program.ops if op.name == "Route")
    assert nmse(guessed, model.tensors["blk.1.ffn_gate_inp.weight"].dequantize() @ first_input[0]) <= 1e-4
    assert (profile.records()["name"] == "Prefetch experts").sum() == model.config.blocks - 1


def test_vram_is_known_beforehand_and_pins_end_with_the_last_decoder(stand_in):
    model = wb.load(TINY_MOE)
    with wb.Decoder(model, HALVES) as decoder:
        run_tokens(decoder, TOKENS[:3]), decoder.prefill(TOKENS)
        memory = decoder.memory()
        on_gpu = memory[memory["device"] != "cpu"]
        assert 0 <= stand_in.used_bytes() - on_gpu["bytes"].sum() <= 256 * len(on_gpu)
        assert not on_gpu["name"].str.contains("_exps").any()
        pinned = memory[memory["pinned"] & (memory["kind"] == "weight")]
        assert set(pinned["name"]) == {name for name in model.tensors if "_exps" in name}
        with wb.Decoder(model, "--n-cpu-moe 1 --moe-cache-mib 16") as second:
            decoder.close()
            assert 0 < sum(stand_in.registered.values()) < pinned["bytes"].sum()
            assert second.expert_cache.is_pinned
    assert not stand_in.registered


@pytest.mark.parametrize("mode", MODES)
def test_experts_that_cannot_be_pinned_are_still_cached(gpu, monkeypatch, mode):
    monkeypatch.setattr(pinning, "ram_bytes", lambda: 1000)
    model, tokens, logits = reference_case("gpt-oss")
    with pytest.warns(WorkbenchWarning, match="cannot be pinned: .* is over 70% of"):
        decoder = wb.Decoder(model, HALVES, context=48, batch=14, mode=mode)
    with decoder:
        cache = decoder.start_expert_cache(slots=decoder.expert_cache.slots // 2)
        check_against(decoder, tokens, logits, 1e-4)
    assert cache.hits and not cache.is_pinned and not any(cache.link_counts)


def test_a_refusal_to_pin_is_passed_on(stand_in):
    stand_in.can_pin = False
    with pytest.warns(WorkbenchWarning, match="cannot be pinned: the stand-in refuses"):
        wb.Decoder(TINY_MOE, CACHE).close()


@pytest.fixture
def faults(monkeypatch):
    """Functions that the host calls, each once, in the middle of a token, while the GPU waits for it."""
    planted, between_flags = [], overlap.Overlap._between_flags

    def patched(self, queued, posts, number):
        queued = between_flags(self, queued, posts, number)
        if number == 2:
            queued.before.append(overlap.HostCall("Planted", lambda: planted and planted.pop()()))
        return queued

    monkeypatch.setattr(overlap.Overlap, "_between_flags", patched)
    return planted


@pytest.fixture
def missing_all(gpu, faults):
    """A decoder before its fourth token, and that token's logits."""

    def start():
        decoder = stack.enter_context(wb.Decoder(TINY_MOE, f"{CACHE} --moe-cache-cpu-share 1", context=40))
        decoder.start_expert_cache(slots=0)
        expected = run_tokens(decoder, TOKENS[:4])[3]
        decoder.reset(3)
        return decoder, expected

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_token_that_is_broken_off_frees_the_gpu(missing_all, faults, monkeypatch, error):
    def fail():
        raise error

    monkeypatch.setattr(overlap, "PATIENCE_MS", 20_000)
    decoder, expected = missing_all()
    faults.append(fail)
    with pytest.raises(error):
        decoder.step(TOKENS[3])
    assert decoder._engine._overlap._flags.state == EXCHANGE.CANCELLED
    assert decoder.position == 3 and (decoder.step(TOKENS[3]) == expected).all()


def test_a_gpu_gives_up_on_a_cpu_that_does_not_answer(missing_all, faults, monkeypatch):
    decoder, expected = missing_all()
    faults.append(decoder._engine.residences["cuda:0"].runner.queue.synchronize)  # until the GPU has given up
    with pytest.raises(WorkbenchError, match="the GPU waited 800 ms for the CPU's experts and gave up"):
        decoder.step(TOKENS[3])
    assert decoder.position == 3 and (decoder.step(TOKENS[3]) == expected).all()


def test_a_failing_policy_leaves_an_empty_cache_that_works(stand_in):
    class Greedy(FirstInFirstOut):
        is_greedy = True

        def update(self, block, chosen, missed):
            return (missed, []) if self.is_greedy else super().update(block, chosen, missed)

    model, tokens, logits = reference_case("mixtral")
    with wb.Decoder(model, HALVES, context=48, batch=14) as decoder:
        cache = decoder.start_expert_cache(Greedy(), slots=5)
        with pytest.raises(WorkbenchError, match="the policy Greedy keeps . experts in 5 slots"):
            run_tokens(decoder, tokens.tolist())
        cache.policy.is_greedy = False
        decoder.reset()
        check_against(decoder, tokens, logits, 1e-4)


def test_what_cannot_be_cached_is_said(stand_ins):
    for model, placement, cause in [
        (TINY, "--moe-cache-mib 8", "and there is none"),
        (TINY_MOE, "--moe-cache-mib 8", "and there is none"),
        (TINY_MOE, f"{CACHE} -ts 1,1", "only with one GPU"),
    ]:
        with pytest.warns(WorkbenchWarning, match=cause), wb.Decoder(model, placement) as decoder:
            assert decoder.expert_cache is None
            with pytest.raises(WorkbenchError, match="has no expert cache"):
                decoder.start_expert_cache()
    with pytest.raises(PlacementError, match="too small for one token's experts; it needs 3 MiB"):
        wb.Decoder("random:tiny-moe:F16", "--cpu-moe --moe-cache-mib 1")
    other = wb.ExpertTrace(np.tile(np.arange(4), (2, 3, 1)), 8)
    with wb.Decoder(TINY_MOE, CACHE) as decoder:
        for arguments, cause in [
            ({"policy": "lfu"}, "a policy is 'workbench', 'fixed', or an object"),
            ({"policy": "fixed"}, "give a trace or counts"),
            ({"slots": 25}, "slots"),
            ({"warm": "routing.npz"}, "warm must be an ExpertTrace"),
            ({"warm": wb.ExpertTrace(other.experts[:, :2], 8)}, "no routing for block 2"),
            ({"warm": wb.ExpertTrace(other.experts, 16)}, "16 experts in a block, not 8"),
        ]:
            with pytest.raises(WorkbenchError, match=cause):
                decoder.start_expert_cache(**arguments)
        for trace, cause in [(other, "4 choices in a block"), (other[:0], "no tokens"), (other.counts(), "in order")]:
            with pytest.raises(WorkbenchError, match=cause), decoder.replay_experts(trace):
                pass


def test_the_policy_in_c_is_the_simulators(stand_in, monkeypatch):
    monkeypatch.setattr(SteadyCounts, "rescaled_after", 3)
    rng = np.random.default_rng(0)
    favour = np.repeat(rng.normal(size=(8, 3, 8)), 50, axis=0)  # the text keeps changing
    ids = expert_ids(np.argsort(favour + rng.gumbel(size=favour.shape))[..., -3:], 8)
    with wb.Decoder(TINY_MOE, HALVES) as decoder:
        native = decoder._engine._tenancy
        for slots in (0, 5, 14, 24):
            native.start(SteadyCounts(), slots)
            simulated = Cache(SteadyCounts(), slots, 3, 8)
            for chosen in ids:
                native.step(chosen)
                assert native.arriving[:, 0].tolist() == simulated.serve_token(chosen)[0]
                held = np.flatnonzero(native.table >= 0)
                assert sorted([*held, *native.arriving[:, 0]]) == sorted(simulated._held)
                assert sorted([*native.table[held], *native.arriving[:, 1]]) == list(range(len(simulated._held)))
            assert len(simulated._held) == slots


def test_misses_cross_the_link_only_where_that_is_faster():
    assert fastest_counts(cpu_s=30, link_s=60, slowdown=1.1, used=6) == [0, 0, 0, 1, 1, 1, 2]
    assert fastest_counts(cpu_s=30, link_s=60, slowdown=1.1, used=6, delay_s=25) == [0, 0, 0, 0, 1, 1, 2]
    assert fastest_counts(cpu_s=60, link_s=120, slowdown=1.5, used=6) == [0] * 7  # the RAM is the limit of both
    assert fastest_counts(cpu_s=500, link_s=60, slowdown=1, used=3) == [0, 1, 2, 3]
    assert counts_for_share(0.7, 4) == [0, 0, 1, 1, 1]


def test_a_benchmark_reports_hits_after_other_tokens_have_warmed_the_cache(gpu, tmp_path):
    placement = "--cpu-moe --moe-cache-mib 2 --moe-cache-cpu-share 0.5"
    results = quick_bench(TINY_MOE, placement, prompt=40, tokens=6, repeats=1, out=tmp_path)
    decode = wb.Results.load(tmp_path).select(phase="decode")
    with wb.Decoder(TINY_MOE, placement, context=256) as decoder, decoder.record_experts() as trace:
        ids = np.random.default_rng(0).integers(0, 512, 6 + 128)
        decoder.prefill(ids[6:]), decoder.reset(), decoder.prefill(ids[:6])
        cache = decoder.start_expert_cache(warm=trace[:128])
        run_tokens(decoder, ids[:6].tolist())
    assert 0 < decode.runs["expert_hit_pct"].item() == pytest.approx(cache.hit_pct) and cache.hit_pct < 100
    assert decode.expert_cache["hits"].sum() == cache.hits and "expert_hit_pct" in results.summary()
    vram = decode.vram().iloc[0]
    assert vram["expert_cache_bytes"] > 2**20 and vram.filter(like="_bytes")[:-2].sum() == vram["vram_peak_bytes"]
    assert decode.account()["accounted_pct"].item() > 90


def test_a_benchmark_replays_a_trace_and_says_so(tmp_path):
    trace = wb.ExpertTrace(np.tile([5, 1, 2], (8, 3, 1)), 8)
    trace.save(tmp_path / "routing.npz")
    arguments = {"prompt": 0, "repeats": 1, "out": tmp_path / "runs"}
    quick_bench(TINY_MOE, **arguments)
    results = quick_bench(TINY_MOE, experts=tmp_path / "routing.npz", **arguments)
    assert results.summary()["case"].str.contains("replayed=").tolist() == [False, True]
    chosen = results.experts.query("run_id == @results.runs.run_id.iloc[1] and tokens > 0")
    assert set(chosen["expert"]) == {1, 2, 5}
    with pytest.warns(WorkbenchWarning, match="4 tokens for the 5 that are timed"):
        quick_bench(TINY_MOE, prompt=0, tokens=5, repeats=1, experts=trace)
    with pytest.raises(WorkbenchError, match="llama.cpp cannot replay"):
        quick_bench(TINY_MOE, experts=trace, llama_bench="llama-bench")
