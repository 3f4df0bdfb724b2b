"""llama.cpp adds the biases of experts where they lie, so a plan with a cache has to leave them on the GPU."""

import shlex
from dataclasses import replace

import pytest

import workbench as wb
from workbench.common.units import MIB
from workbench.llamacpp.commands import read_command
from workbench.llamacpp.costs import LlamaCppCosts
from workbench.sources.outline import shape_outline
from workbench.sources.shapes import SHAPES

BLOCKS = 8
BIASED = shape_outline("biased", replace(SHAPES["gpt-oss-20b"], blocks=BLOCKS, vocab_size=16_000), "MXFP4_MOE")
PLAIN = shape_outline("plain", replace(SHAPES["qwen3-30b-a3b"], blocks=BLOCKS, vocab_size=16_000), "Q4_K_M")
PC = wb.Machine.describe("RTX 4070", cores=4, memory="DDR4-2400", channels=2, ram="32GiB", pcie="4.0x16")
MATRICES, CACHE = r"-ot '_exps\.weight=CPU'", "--moe-cache-mib 1500"


def token_us(model, flags):
    return 1e6 / wb.predict(model, f"{flags} -lm none", machine=PC, engine="llama.cpp")["predicted_tokens_per_s"][0]


# With gpt-oss-20b's 24 blocks, llama.cpp logs these counts of graph splits for one token.
@pytest.mark.parametrize(
    ("flags", "with_cpu_moe", "with_matrices"),
    [("", 50, 146), (CACHE, 170, 26), (f"{CACHE} --moe-cache-cpu-share 0.5", 170, 170)],
)
def test_each_split_of_llama_cpps_graph_costs_a_crossing(flags, with_cpu_moe, with_matrices):
    costs = LlamaCppCosts(PC)
    crossing_us = costs.pass_us(costs.copy_demands(4 * 2880 * 4), 1)
    more_us = token_us(BIASED, f"{MATRICES} {flags}") - token_us(BIASED, f"--cpu-moe {flags}")
    assert more_us / crossing_us / BLOCKS == pytest.approx((with_matrices - with_cpu_moe) / 24)
    assert token_us(PLAIN, f"{MATRICES} {flags}") == token_us(PLAIN, f"--cpu-moe {flags}")


def test_biases_that_no_rule_moves_take_llama_cpps_vram():
    def weights_on_gpu(flags):
        table = wb.footprint(BIASED, f"llama-server -ngl 99 -c 4096 -np 1 {flags}")
        return table["bytes"][(table["device"] != "cpu") & (table["kind"] == "weight")].sum()

    assert weights_on_gpu(MATRICES) - weights_on_gpu("--cpu-moe") == BLOCKS * 3 * 32 * 2880 * 4


@pytest.mark.parametrize("engine", ["llama.cpp", "both"])
def test_a_plan_with_a_cache_leaves_the_biases_on_the_gpu(engine):
    found = wb.plan(BIASED, 3000 * MIB, 4096, machine=PC, engine=engine)
    placement = found.placement
    assert placement.moe_cache_mib and found.predicted_vram_bytes <= 3000 * MIB
    assert placement.rule_for("blk.0.ffn_up_exps.weight") and not placement.rule_for("blk.0.ffn_up_exps.bias")
    assert read_command(found.command()).placement.rules == placement.rules
    assert "biases on the GPU" in repr(found) and "in part" not in repr(found)
    with pytest.warns(wb.WorkbenchWarning, match="llama-bench has no expert cache"):
        without_cache = read_command(shlex.join(["llama-bench", *found.llama_bench_args])).placement
    assert without_cache.rule_for("blk.0.ffn_up_exps.bias")


def test_explain_moves_the_biases_within_the_same_vram_and_then_leaves_them():
    command = "llama-server -m m.gguf -ngl 99 --cpu-moe --moe-cache-mib 2000 -c 4096 -ub 2048 -lm none -t 4"
    needed = wb.footprint(BIASED, command.replace("-m m.gguf", ""), machine=PC).query("device != 'cpu'")["bytes"].sum()
    full = replace(PC, gpu=replace(PC.gpu, reserved_bytes=PC.gpu.memory_bytes - needed - 100 * MIB))
    found = wb.explain(command, BIASED, full)
    assert list(found.causes["cause"]) == ["biases on the CPU"] and "--moe-cache-mib 1991" in found.command
    assert not read_command(found.command).placement.rule_for("blk.0.ffn_up_exps.bias")
    assert wb.explain(found.command, BIASED, full).causes.empty

    roomier = replace(full, gpu=replace(full.gpu, reserved_bytes=full.gpu.reserved_bytes - 900 * MIB))
    filled = read_command(wb.explain(found.command, BIASED, roomier).command).placement
    assert not filled.rule_for(f"blk.{BLOCKS - 1}.ffn_up_exps.weight")
    assert bool(filled.rule_for("blk.0.ffn_up_exps.bias")) != bool(filled.moe_cache_mib)
