"""What a plan chooses beside the weights' places: pinning, the expert cache, the batch, and the flags to say it in."""

import stat
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import workbench as wb
from benchmarks import published_checks
from workbench.cli import app
from workbench.common.units import GIB, MIB
from workbench.hardware.cached_experts import cautious_hit_rate
from workbench.llamacpp.builds import CURRENT, OLDER
from workbench.llamacpp.commands import read_command
from workbench.opset import Routing
from workbench.sources.outline import shape_outline, write_outline
from workbench.sources.shapes import SHAPES

from ..support import DATA

PC = {"gpu": "RTX 3060 12GB", "cores": 6, "memory": "DDR4-3200", "channels": 2, "ram": "32GiB", "pcie": "4.0x16"}
SHAPE = replace(SHAPES["qwen3-30b-a3b"], blocks=8, vocab_size=16_000)
MOE = shape_outline("moe", SHAPE, "Q4_K_M")


def plan(vram="2.4GiB", facts=None, model=MOE, **options):
    return wb.plan(model, vram, 4096, machine=wb.Machine.describe(**PC | (facts or {})), **options)


@pytest.fixture(scope="module")
def usual():
    return plan()


def trace(hot):
    """Each token takes 8 of the first `hot` experts of each block."""
    order = np.random.default_rng(0).random((300, 8, hot)).argsort()
    return wb.ExpertTrace(order[..., :8], blocks=range(8), experts_per_block=128)


def test_the_cache_fills_the_budget_and_says_that_its_hits_are_assumed(usual):
    assert usual.placement.moe_cache_mib and usual.placement.is_pinned
    assert 2.3 * GIB < usual.predicted_vram_bytes <= 2.4 * GIB
    assert "hits (assumed)" in repr(usual) and "cautious guess" in usual.candidates["assumed"][0]
    assert read_command(usual.command()).placement == usual.placement and "-dev" not in usual.llama_cpp_args
    assert "llama-batched-bench -m" in repr(usual)
    with pytest.warns(wb.WorkbenchWarning, match="llama-bench has no expert cache"):
        assert "--moe-cache-mib" not in usual.llama_bench_args


def test_a_cache_takes_the_room_of_a_batchs_logits_except_in_the_benchmark(tmp_path):
    model = wb.load(write_outline(tmp_path / "moe", "moe", replace(SHAPE, vocab_size=250_000), "Q4_K_M"))
    found = plan("2.8GiB", model=model, batch=512)
    held = {}
    for program in ("llama-server", "llama-batched-bench"):
        table = wb.footprint(None, found.command(program), machine=found.machine)
        held[program] = table[table["device"] != "cpu"].groupby("kind")["bytes"].sum()
        assert 2.7 * GIB < held[program].sum() <= 2.8 * GIB
    assert held["llama-server"]["expert cache"] > held["llama-batched-bench"]["expert cache"] + 200 * MIB
    assert "less expert cache" in repr(found)

    server, bench = held["llama-server"] // MIB, held["llama-batched-bench"] // MIB
    script = tmp_path / "llama-fit-params"
    script.write_text(f"#!/bin/sh\necho CUDA0 {server['weight']} {server['kv'] + server['expert cache']} 493\n")
    script.chmod(stat.S_IRWXU)
    checked = plan("2.8GiB", model=model, batch=512, build=replace(CURRENT, path=str(tmp_path)))
    assert server["scratch"] < 493 < bench["scratch"] and checked.placement == found.placement
    assert "confirms" in checked.notes[-1]


def test_on_a_slow_link_with_fast_ram_the_cache_loses():
    assert not plan(facts={"pcie": "3.0x4", "memory": "DDR5-6000", "cores": 16}).placement.moe_cache_mib


@pytest.mark.parametrize(("model", "overlaps"), [("random:qwen3-30b-a3b", True), ("random:gpt-oss-20b", False)])
def test_llama_cpps_cpu_share_runs_beside_its_uploads_unless_experts_have_biases(model, overlaps):
    machine = wb.Machine.describe("3060 12gb", cores=8, memory="DDR4-3200", pcie="4.0x16")
    shares = [f"--cpu-moe -lm none --moe-cache-mib 1000 --moe-cache-cpu-share {share}" for share in (0.01, 0.6, 1)]
    speeds = wb.predict(model, shares, machine=machine, engine="llama.cpp")["predicted_tokens_per_s"]
    assert (speeds[1] > max(speeds[0], speeds[2])) == overlaps


def test_a_trace_decides_the_hit_rate_and_narrows_the_range(usual):
    skewed, even = plan(experts=trace(24)), plan(experts=trace(128))
    assert skewed.candidates["predicted_expert_hit_pct"][0] > 99 and not even.placement.moe_cache_mib
    assert "simulated on the given routing" in repr(skewed) and "cautious" not in repr(skewed)
    widths = [found.predicted_high_tokens_per_s / found.predicted_low_tokens_per_s for found in (skewed, usual)]
    assert widths[0] < widths[1]
    with pytest.raises(wb.WorkbenchError, match="does not fit"):
        plan(model="random:gpt-oss-20b", experts=trace(24))


def test_the_hits_of_a_trace_are_simulated_with_the_cpus_share():
    routing, flags = trace(40), [f"--cpu-moe --moe-cache-mib 500 --moe-cache-cpu-share {share}" for share in (0, 1)]
    table = wb.predict(MOE, flags, machine=wb.Machine.describe(**PC), engine="llama.cpp", experts=routing)
    admitting, frozen = table["predicted_expert_hit_pct"]
    assert frozen < 25 < 40 < admitting  # with every miss on the CPU, the cache keeps what other text left there


def test_the_assumed_hit_rate_is_below_a_real_models():
    real = wb.ExpertTrace(
        np.load(DATA / "granite-routing.npz")["prose.experts"], blocks=range(24), experts_per_block=32
    )
    for share in (0.25, 0.4, 0.5, 0.75):
        assumed = cautious_hit_rate(share, Routing("", 0, 0, experts=32, used=8))
        assert real.expected_hit_rate(share) - 0.15 < assumed < real.expected_hit_rate(share)


def clear_cache_pairs():
    pairs = published_checks.cache_pairs()
    clear = pairs[np.log(pairs["ratio"]).abs() > np.log(1.15)]
    return clear.assign(is_right=(clear["ratio"] > 1) == (clear["predicted_ratio"] > 1))


def test_published_speeds_with_a_cache_are_ranked_right_against_their_neighbours():
    pairs = clear_cache_pairs()
    at_full_bandwidth = ~pairs["notes"].str.contains("the author measured 48 GB/s")
    assert at_full_bandwidth.sum() >= 17 and pairs["is_right"][at_full_bandwidth].all()
    assert (pairs["ratio"][~pairs["is_right"]] > 1).all()  # no loss is called a gain


def test_the_rest_are_ranked_right_with_the_bandwidth_that_their_author_measured(monkeypatch):
    from_data_sheets = published_checks.machine_of

    def as_measured(row):
        machine = from_data_sheets(row)
        return replace(machine, cpu=replace(machine.cpu, read_gb_per_s=48)) if row.machine == "p15" else machine

    monkeypatch.setattr(published_checks, "machine_of", as_measured)
    assert clear_cache_pairs()["is_right"].all()


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [(MOE, "--cpu-moe --moe-cache-mib 20", "too small"), ("random:llama-1b", "--moe-cache-mib 99", "with experts")],
)
def test_a_cache_that_llama_cpp_refuses_is_reported(model, flags, said):
    with pytest.warns(wb.WorkbenchWarning, match=f"will not start.*{said}"):
        wb.footprint(model, flags, engine="llama.cpp")


def test_a_cache_with_nothing_to_hold_takes_no_memory():
    assert "expert cache" not in set(wb.footprint(MOE, "-ngl 99 --moe-cache-mib 500", engine="llama.cpp")["kind"])
    with pytest.warns(wb.WorkbenchWarning, match="left out"):
        assert "expert cache" not in set(wb.footprint(MOE, "-ngl 99 --moe-cache-mib 500")["kind"])


def test_weights_are_pinned_only_where_ram_allows_and_it_gains():
    assert not plan(facts={"ram": "5GiB"}).placement.is_pinned
    assert plan("8GiB").placement == wb.Placement(gpu_layers=9)


def test_the_request_decides_and_the_other_ends_are_shown_beside_it():
    found = wb.plan(MOE, "2.6GiB", 16384, machine=wb.Machine.describe(**PC), prompt=8192)
    reply, first = found.alternatives["fastest reply"], found.alternatives["fastest first token"]
    assert reply.predicted_tokens_per_s > found.predicted_tokens_per_s > first.predicted_tokens_per_s
    assert first.predicted_first_token_s < found.predicted_first_token_s < reply.predicted_first_token_s
    assert found.predicted_total_s <= 1.03 * min(reply.predicted_total_s, first.predicted_total_s)
    assert reply.command() in repr(found) and "fastest reply" in set(found.candidates["candidate"])
    explicit = wb.plan(MOE, "2.6GiB", 16384, machine=found.machine, prompt=8192, objective="decode")
    assert explicit.command() == reply.command()


WIDE_HEAD = shape_outline("dense", replace(SHAPES["llama-8b"], blocks=8, vocab_size=256_000), "Q4_K_M")


def vram_of(command):
    with pytest.warns(wb.WorkbenchWarning, match="ignored"):
        table = wb.footprint(WIDE_HEAD, command, machine=wb.Machine.describe(**PC))
    return table["bytes"][table["device"] != "cpu"].sum()


def test_only_a_plan_for_an_older_build_keeps_room_for_a_batchs_logits():
    current, older = (plan("2.6GiB", model=WIDE_HEAD, batch=512, build=build) for build in ("current", "older"))
    assert not current.placement.rules and current.placement.gpu_layers == 9
    assert older.predicted_tokens_per_s < 0.9 * current.predicted_tokens_per_s
    assert read_command(older.command("llama-bench")).batch == 512


def test_llama_bench_gets_a_batch_whose_logits_fit_the_budget():
    found = plan("2.6GiB", model=WIDE_HEAD, batch=512)
    command = found.command("llama-bench")
    batch = read_command(command).batch
    assert vram_of(command) <= found.vram < vram_of(command.replace(f"-ub {batch}", f"-ub {2 * batch}"))
    assert batch < 512 and any("smaller batch" in note for note in found.notes)


def test_a_small_batch_that_lets_everything_onto_the_gpu_is_found():
    found = wb.plan("random:llama-8b", "5.95GiB", machine="h100")
    assert (found.placement.gpu_layers, found.placement.rules, found.batch) == (33, (), 128)


@pytest.mark.parametrize("gib", [1.6, 2, 2.9])
def test_a_regex_has_to_beat_plain_flags_by_3_percent(gib):
    found = plan(int(gib * GIB), build="older")
    table = found.candidates.set_index("candidate")["predicted_total_s"]
    assert "-ot" not in found.llama_cpp_args or 1.03 * table["plan"] < table[table.index.str.startswith("-")].min()


def test_a_prompt_that_the_cpu_does_faster_raises_the_offload_threshold():
    found = plan("2GiB", {"pcie": "3.0x16"}, prompt=2088, reply=1, batch=512, build="older")
    assert int(found.llama_cpp_env["GGML_OP_OFFLOAD_MIN_BATCH"]) > 40
    assert read_command(found.command()).placement == found.placement


def test_a_plan_for_both_engines_shows_the_one_that_llama_cpp_runs_faster():
    machine = wb.Machine.load(DATA / "machine-v1.json").what_if(pcie_bandwidth=6)
    found = wb.plan(MOE, "2.6GiB", 4096, machine=machine)
    for_llama_cpp = repr(found).partition("Made for llama.cpp")[2].splitlines()[1]
    assert (
        found.placement.moe_cache_mib
        and wb.plan(MOE, "2.6GiB", 4096, machine=machine, engine="llama.cpp").command() == for_llama_cpp
    )


def test_flags_are_those_of_the_build_or_the_app():
    older = plan(build="older").llama_cpp_args
    assert "--no-mmap" in older and not {"-lm", "--moe-cache-mib"} & set(older)
    studio, ollama = plan(app="LM Studio"), plan(app="ollama")
    assert "force MoE weights onto CPU" in repr(studio) and "llama-server -m" not in repr(studio)
    assert ollama.settings().values["num_gpu"] == str(ollama.placement.gpu_layers) and not ollama.placement.rules
    for options, cause in [({"app": "vllm"}, "vllm"), ({"app": "ollama", "kv_type": "q5_0"}, "q5_0")]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            plan(**options)


def test_the_command_line_writes_for_a_shell_and_saves_a_preset(tmp_path):
    arguments = ["plan", "random:tiny-moe", "--context", "512", "--gpu", "3060", "--shell", "cmd"]
    done = CliRunner().invoke(app, [*arguments, "--preset", str(tmp_path / "a.ini")], catch_exceptions=False)
    line = next(line for line in done.stdout.splitlines() if line.startswith("llama-server"))
    assert read_command((tmp_path / "a.ini").read_text()).placement == read_command(line).placement


def planned_beside_fit_params(folder, row):
    """The stand-in prints `row`, in which MIB is more than was estimated when it is first asked, and then less."""
    script = folder / "llama-fit-params"
    script.write_text(f'#!/bin/sh\n[ -e "$0.asked" ] && MIB=1000 || MIB=2300\ntouch "$0.asked"\necho {row}\n')
    script.chmod(stat.S_IRWXU)
    model = wb.load(write_outline(folder / "moe", "moe", SHAPE, "Q4_K_M"))
    return plan(model=model, build=replace(OLDER, path=str(folder)))


def test_a_plan_warns_of_a_build_that_aborts_on_it(tmp_path):
    found = planned_beside_fit_params(tmp_path, "/src/ggml/src/ggml-impl.h:337: fatal error; exit 134")
    assert "aborted (ggml-impl.h:337: fatal error)" in found.notes[-1] and "will probably not start" in found.notes[-1]


def test_a_failed_assertion_is_found_above_its_backtrace(tmp_path):
    found = planned_beside_fit_params(tmp_path, "'/src/ggml.c:12: GGML_ASSERT(n) failed'; echo '#0 main'; exit 134")
    assert "aborted (ggml.c:12: GGML_ASSERT(n) failed)" in found.notes[-1]


def test_llama_fit_params_has_the_last_word_on_vram(tmp_path):
    unchecked = plan(build="older")
    found = planned_beside_fit_params(tmp_path, "CUDA0 $MIB 0 0")
    assert "confirms" in found.notes[-1] and found.predicted_vram_bytes < unchecked.predicted_vram_bytes - 200 * MIB
    blind = planned_beside_fit_params(tmp_path, "Host 9 9 9")
    assert "does not see this plan's GPUs" in blind.notes[-1] and blind.placement == unchecked.placement
