"""Our engine's expert cache and pinned streams, as they are sized, priced and chosen."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.common.units import GIB
from workbench.decoder.link_share import counts_for_share, fastest_counts
from workbench.hardware.costs import Chunk, CostModel
from workbench.planning.estimates import Trial
from workbench.planning.schedules import fused_schedule
from workbench.program import build_program
from workbench.sources.outline import outline, shape_outline
from workbench.sources.shapes import SHAPES
from workbench.sources.synthetic import write_random_model

from ..support import DATA, TINY_MOE
from .test_choices import MOE, PC, plan, trace

CACHE = "--cpu-moe --moe-cache-mib 1200"
SPEEDS = ["predicted_tokens_per_s", "predicted_prefill_tokens_per_s"]


def pc(**facts):
    return wb.Machine.describe(**PC | facts)


def predict(flags, machine=None, model=MOE, **options):
    return wb.predict(model, flags, 4096, machine=machine or pc(), **options).iloc[0]


def schedule_of(flags, model=MOE):
    return fused_schedule(build_program(model), wb.Placement.parse(flags), 4096, 512, "workbench")


@pytest.mark.parametrize("model", [TINY_MOE, DATA / "gpt-oss.gguf", DATA / "deepseek2.gguf"])
@pytest.mark.parametrize("flags", ["--cpu-moe --moe-cache-mib 2", "--n-cpu-moe 2 --moe-cache-mib 9 --no-op-offload"])
def test_the_footprint_is_what_an_open_decoder_holds(stand_in, model, flags):
    predicted = wb.footprint(model, flags, 64, 32).query("kind != 'runtime'")
    with wb.Decoder(model, f"{flags} --moe-cache-cpu-share 1", 64, 32) as decoder:
        held = decoder.memory().query("kind != 'runtime'")
    pd.testing.assert_frame_equal(predicted, held[predicted.columns])
    assert "expert cache" in set(predicted["kind"])


def test_a_cache_that_our_engine_cannot_have_is_left_out_or_refused():
    with pytest.warns(wb.WorkbenchWarning, match="only with one GPU"):
        assert "expert cache" not in set(wb.footprint(MOE, f"{CACHE} -dev CUDA0,CUDA1 -ts 1,1")["kind"])
    with pytest.raises(wb.PlacementError, match="too small"):
        wb.footprint(MOE, "--cpu-moe --moe-cache-mib 20")


def test_a_larger_cache_is_faster_and_none_beats_the_gpu():
    sizes = ["--cpu-moe", *(f"--cpu-moe --moe-cache-mib {mib}" for mib in (800, 1600, 4000)), "gpu"]
    table = wb.predict(MOE, sizes, 4096, machine=pc())
    assert (table[SPEEDS[1]].diff()[2:] > 0).all()  # a small cache saves a prompt less than its refilling costs
    assert (table[SPEEDS[0]].diff()[1:] > 0).all() and set(table["engine"]) == {"workbench"}
    assert table["predicted_expert_hit_pct"][3] == 100 and table[SPEEDS[0]][3] > 0.9 * table[SPEEDS[0]][4]


def test_the_cpus_misses_hide_the_gpus_hits_and_shared_experts():
    model = shape_outline("shared", replace(SHAPES["deepseek-v2-lite"], blocks=4), "Q4_K_M")
    costs, schedule = (
        CostModel(pc(cores=2)),
        schedule_of("--cpu-moe --moe-cache-mib 200 --moe-cache-cpu-share 1", model),
    )
    cache, (ops, *_) = costs.cached_experts(schedule, True), [s.ops for s in schedule.segments if s.device != "cpu"]
    mixture, token = [op for op in ops if getattr(op, "share", "")], Chunk(1, 0)

    def block_us(cache, beside_us):
        return costs.us(cache.demands(mixture, token, False, beside_us), token)

    assert block_us(cache, 0) - block_us(cache, 50) == pytest.approx(50, abs=1)
    assert block_us(cache, 0) < block_us(replace(cache, overlaps=False), 0)
    assert block_us(cache, 1e6) == pytest.approx(block_us(cache, 1e7)) and block_us(cache, 1e6) > 0


@pytest.mark.parametrize(
    "facts", [{"cores": 1, "pcie": "5.0x16", "channels": 8, "gpu": "4090"}, {"cores": 16, "pcie": "3.0x4"}]
)
def test_the_misses_take_the_way_that_a_decoder_would_measure_to_be_faster(facts):
    machine = pc(**facts)
    expert_bytes = schedule_of(CACHE).pool.blocks[0].expert_bytes
    cpu_rate = min(machine.cpu.read_gb_per_s, machine.cpu.matvec_gb_per_s["Q4_K"])
    counts = fastest_counts(expert_bytes / cpu_rate, expert_bytes / machine.link_gb_per_s, 1, used=8)
    best_share = min((0, 0.25, 0.5, 0.75, 1), key=lambda s: np.abs(np.subtract(counts_for_share(s, 8), counts)).sum())
    speeds = {s: predict(f"{CACHE} --moe-cache-cpu-share {s}", machine)[SPEEDS[0]] for s in (0, best_share, 1)}
    measured = predict(CACHE, machine)[SPEEDS[0]]
    assert max(speeds.values()) <= measured < 1.1 * speeds[best_share] and min(speeds.values()) < 0.6 * measured


def test_a_share_of_0_is_kept_apart_from_none():
    unset, zero = wb.Placement.parse(CACHE), wb.Placement.parse(f"{CACHE} --moe-cache-cpu-share 0")
    assert (unset.moe_cache_cpu_share, zero.moe_cache_cpu_share) == (None, 0)
    assert wb.Placement.parse(str(replace(zero, label=""))) == zero != unset
    assert list(predict(zero, engine="llama.cpp")[SPEEDS]) == list(predict(unset, engine="llama.cpp")[SPEEDS])


def test_with_a_share_of_0_every_miss_crosses_the_link(gpu):
    with wb.Decoder(TINY_MOE, "--cpu-moe --moe-cache-mib 2 --moe-cache-cpu-share 0", context=8) as decoder:
        assert decoder.expert_cache.link_counts == [0, 1, 2, 3]


@pytest.mark.parametrize("share", ["", "--moe-cache-cpu-share 0", "--moe-cache-cpu-share 0.5"])
@pytest.mark.parametrize("rates", [(None, None, None), (50, 500, 60), (9000, 10, 60), (9000, 500, 2)])
def test_no_token_beats_the_bytes_of_its_hits_and_misses(rates, share):
    machine, schedule = pc().what_if(*rates), schedule_of(f"{CACHE} {share}")
    row, pool = predict(f"{CACHE} {share}", machine), schedule.pool
    chosen, hit = sum(block.expert_bytes for block in pool.blocks) * pool.used, row["predicted_expert_hit_pct"] / 100
    limits = [machine.gpu.read_gb_per_s / hit, machine.cpu.read_gb_per_s / (1 - hit)]
    if share.endswith(" 0"):
        limits.append(machine.link_gb_per_s / (1 - hit))
    assert row["predicted_tokens_per_s"] <= row["predicted_high_tokens_per_s"]
    assert row["predicted_tokens_per_s"] < min(limits) * 1e9 / chosen


def test_streamed_weights_cross_at_the_links_rate_unless_the_ram_is_too_small_to_pin_them():
    machine = pc(pcie="3.0x16")
    streamed = sum(nbytes for _, kind, nbytes in schedule_of("--cpu-moe").copies(512) if kind == "weight")
    on_link_s, on_gpu_s = streamed / machine.link_gb_per_s / 1e9, predict("gpu")["predicted_first_token_s"]
    assert on_link_s < predict("--cpu-moe", machine)["predicted_first_token_s"] < on_link_s + 0.5 * on_gpu_s
    for flags in ("--cpu-moe", CACHE):
        assert predict(flags, pc(ram="3GiB"))[SPEEDS[1]] < 0.7 * predict(flags)[SPEEDS[1]]
    assert predict(CACHE, pc(ram="3GiB"))[SPEEDS[0]] < predict(CACHE)[SPEEDS[0]]


def test_one_tokens_streamed_experts_go_through_the_staging_ring():
    def kinds(flags):
        return {demand.name for demand in CostModel(pc()).pass_demands(schedule_of(flags), Chunk(1, 0))}

    assert "link staging" in kinds("-ot exps=CUDA0:stream") - kinds("-ot attn_output=CUDA0:stream")


def test_a_trace_gives_the_hits_of_our_policy():
    real = wb.ExpertTrace(np.load(DATA / "granite-routing.npz")["prose.experts"], 32, range(24))[:256]
    model, flags = "random:granite-1b-a400m", "--cpu-moe --moe-cache-mib 100"
    ours, theirs = (predict(flags, model=model, experts=real, engine=e) for e in ("workbench", "llama.cpp"))
    share = schedule_of(flags, outline(model)).pool.slots / (24 * 32)
    simulated = real.hit_rates(share, "workbench", warm_up=64, delayed=True)["simulated_hit_pct"][0]
    assert ours["predicted_expert_hit_pct"] == pytest.approx(simulated, abs=1.5)
    assert ours["predicted_expert_hit_pct"] > theirs["predicted_expert_hit_pct"] + 3 and not ours["assumed"]


@pytest.mark.parametrize("engine", ["workbench", "both"])
def test_a_plan_fills_its_budget_with_a_cache_that_beats_whole_blocks(engine):
    found = plan(engine=engine)
    table = found.candidates.set_index("candidate")["predicted_total_s"]
    assert found.placement.moe_cache_mib and found.placement.moe_cache_cpu_share is None
    assert 2.3 * GIB < found.predicted_vram_bytes <= 2.4 * GIB
    assert 1.03 * table["plan"] < table[table.index.str.startswith("--n-cpu-moe")].min()
    row = predict(found.placement, batch=found.batch)
    assert row["predicted_tokens_per_s"] == pytest.approx(found.predicted_tokens_per_s)


def test_the_search_estimates_a_cache_as_its_schedule_prices_it():
    found = plan(engine="workbench", experts=trace(64))
    search, setting = found._search, found._search._settings.worth_trying("cuda:0", found._budget)[0]
    trial = Trial(("cuda:0",), setting, found._aim)
    proposal = search._quick_finders[-1](trial, found._budget, np.inf)
    real = search.pricer.price(proposal.placement, setting.batch)
    assert proposal.time_ns / 1e3 == pytest.approx(real.objective_us, rel=0.02)
    assert proposal.memory.total_vram == pytest.approx(real.needed.total_vram, rel=0.01)


def test_a_plan_for_llama_cpp_says_what_our_engine_makes_of_its_cache():
    found = plan()
    line = next(line for line in repr(found).splitlines() if "predicted for workbench" in line)
    speed = predict(found.placement, batch=found.batch)["predicted_tokens_per_s"]
    assert found.placement.moe_cache_mib and float(line.split()[3]) == pytest.approx(speed, rel=0.01)


def test_a_plan_opens_with_its_cache(stand_in, tmp_path):
    shape = replace(SHAPES["tiny-moe"], blocks=4, experts=64, experts_used=2, ffn_width=512)
    write_random_model(tmp_path / "moe.gguf", "moe", shape, "Q8_0")
    options = {"context": 64, "machine": pc(cores=1), "engine": "workbench", "objective": "decode"}
    whole = wb.plan(tmp_path / "moe.gguf", **options)
    found = whole.changed(vram=whole._best.needed.total_vram - wb.load(tmp_path / "moe.gguf").nbytes // 3)
    with found.decoder() as decoder:
        decoder.step(1)
        assert decoder.expert_cache.choices and (decoder.placement, decoder.batch) == (found.placement, found.batch)
