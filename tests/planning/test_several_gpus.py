"""Sizes, predictions and plans for machines with several cards."""

import random
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import workbench as wb
from benchmarks import published_checks
from workbench.cli import app
from workbench.common.units import GIB, MIB
from workbench.llamacpp.commands import read_command
from workbench.plots.planner import placement_map
from workbench.sources.outline import shape_outline
from workbench.sources.shapes import SHAPES

HOST = {"cores": 8, "memory": "DDR5-6000", "channels": 2, "ram": "64GiB"}
TWO = wb.Machine.describe(["RTX 3090", "RTX 3060 12GB"], **HOST, pcie=["4.0x16", "4.0x4"])


def short(name, blocks=8):
    return shape_outline(name, replace(SHAPES[name], blocks=blocks, vocab_size=16_000), "Q4_K_M")


MOE, DENSE = short("qwen3-30b-a3b"), short("llama-8b")


def by_device(table):
    return table.groupby("device")["bytes"].sum()


def test_a_machine_has_each_cards_memory_and_link_and_is_saved_whole(tmp_path):
    assert [card.memory_bytes for card in TWO.gpus.values()] == [24 * GIB, 12 * GIB]
    assert TWO.link_gb_per_s == pytest.approx(4 * TWO.with_only("cuda:1").link_gb_per_s) and not TWO.assumed
    assert wb.Machine.describe("2x 3090 + 3060 12gb").gpus == wb.Machine.describe(["3090", "3090", "3060 12gb"]).gpus
    assert "x4" in wb.Machine.describe("2x3090").assumed["pcie"]
    loaded = wb.Machine.load(TWO.save(tmp_path / "two.json"))
    assert [card.name for card in loaded.gpus.values()] == ["RTX 3090", "RTX 3060 12GB"] and "GPU 1" in repr(loaded)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: wb.Machine.describe("9x 3090"), "at most 8"),
        (lambda: wb.Machine.describe("3x 3090", pcie=["4.0x16", "4.0x4"]), "each of the 3"),
        (lambda: wb.plan(MOE, ["1GiB"] * 3, machine=TWO), "each of the 2"),
        (lambda: wb.plan(MOE, [], machine=TWO), "empty"),
        (lambda: wb.predict(MOE, "-ts 1,1", machine="h100"), "uses 2 GPUs"),
        (lambda: wb.predict(MOE, "-ts 1,1,1", machine=TWO), "cuda:2|uses 3 GPUs"),
    ],
)
def test_a_wrong_count_of_cards_is_named(call, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        call()


@pytest.mark.parametrize("engine", ["workbench", "llama.cpp"])
def test_each_card_holds_its_layers_its_scratch_and_a_context(engine):
    table = wb.footprint(DENSE, "-ts 2,1", 4096, machine=TWO, engine=engine)
    caches = table.query("kind == 'kv'").groupby("device")["layer"]
    assert {device: layers.tolist() for device, layers in caches} == {"cuda:0": [0, 1, 2, 3, 4, 5], "cuda:1": [6, 7]}
    for kind in ("runtime", "scratch"):
        assert {"cuda:0", "cuda:1"} <= set(table["device"][table["kind"] == kind])
    weights = [rows.query("kind == 'weight'")["bytes"].sum() for rows in (table, wb.footprint(DENSE, engine=engine))]
    assert weights[0] == weights[1] + 256  # each card has the rotary frequencies


def test_llama_cpp_spreads_by_free_memory_and_divides_its_expert_cache_by_the_split():
    spread = wb.footprint(DENSE, "llama-server -ngl 99 -c 4096", machine=TWO).query("kind == 'kv'")
    assert spread.groupby("device").size().to_dict() == {"cuda:0": 7, "cuda:1": 1}
    cached = wb.footprint(MOE, "--cpu-moe -ts 3,1 --moe-cache-mib 400", machine=TWO, engine="llama.cpp").query(
        "kind == 'expert cache'"
    )
    assert (by_device(cached) / MIB).to_dict() == pytest.approx({"cuda:0": 300, "cuda:1": 100}, abs=6)
    first_only = wb.footprint(MOE, "-ncmoe 4 -ts 3,1 --moe-cache-mib 400", machine=TWO, engine="llama.cpp").query(
        "kind == 'expert cache'"
    )
    assert (by_device(first_only) / MIB).to_dict() == pytest.approx({"cuda:0": 400}, abs=6)


def test_decode_takes_each_card_in_turn_and_only_a_plain_split_overlaps_a_prompt():
    def predicted(flags):
        return wb.predict(DENSE, flags, machine=TWO, prompt=4096, engine="llama.cpp").iloc[0]

    fast, both, slow = map(predicted, ["-dev CUDA0", "-ts 2,1", "-dev CUDA1"])
    assert fast["predicted_tokens_per_s"] > both["predicted_tokens_per_s"] > slow["predicted_tokens_per_s"]
    with_a_rule = predicted("-ts 2,1 -ot token_embd=CPU")
    assert both["predicted_first_token_s"] < 0.9 * with_a_rule["predicted_first_token_s"]
    assert both["predicted_gpu0_vram_bytes"] + both["predicted_gpu1_vram_bytes"] == both["predicted_vram_bytes"]


def test_published_decode_speeds_on_several_cards_are_predicted_without_having_been_fitted():
    rows = published_checks.several_gpus().query("phase == 'decode'")
    assert len(rows) >= 7 and rows["error_pct"].abs().median() <= 15


@pytest.mark.parametrize("seed", range(6))
def test_no_plan_exceeds_any_cards_budget_and_its_command_parses_back(seed):
    rng = random.Random(seed)
    model, count = rng.choice([MOE, DENSE, short("gpt-oss-20b", 4)]), rng.choice([2, 2, 3])
    machine = wb.Machine.describe(rng.choices(["3060 12gb", "3090", "P40", "5090"], k=count), **HOST)
    budgets = [700 * MIB + rng.randrange(model.nbytes // count) for _ in range(count)]
    engine, build = rng.choice([("llama.cpp", "current"), ("llama.cpp", "older"), ("workbench", "current")])
    plan = wb.plan(model, budgets, 2048, machine=machine, engine=engine, build=build)
    held = by_device(wb.footprint(model, plan.placement, 2048, plan.batch, machine, engine)).drop("cpu")
    assert len(held) and all(size <= plan.vram_by_gpu[gpu] for gpu, size in held.items())
    if engine == "llama.cpp":
        assert read_command(plan.command()).placement == plan.placement


def test_a_plan_fills_the_cards_that_a_split_by_layers_leaves_half_empty():
    plan = wb.plan(MOE, ["1.7GiB", "1.7GiB"], 2048, machine=TWO, build="older")
    table = plan.candidates.set_index("candidate")
    usual = table[table.index.str.startswith("--n-cpu-moe")].iloc[0]
    assert plan.predicted_total_s < 0.95 * usual["predicted_total_s"]
    assert "on CUDA1, RTX 3060 12GB" in repr(plan) and "-ts" in plan.llama_cpp_args
    assert [text.get_text() for text in placement_map(plan.layout).get_legend().texts] == ["CUDA0", "CUDA1", "CPU"]


def test_a_card_that_gains_nothing_is_left_out_whichever_it_is():
    plan = wb.plan(DENSE, machine=wb.Machine.describe(["GTX 1060 6GB", "RTX 3090"], **HOST))
    assert plan.placement.named_gpus == ("cuda:1",) and "-dev CUDA1 " in plan.command()
    assert any("GTX 1060 6GB as well would gain nothing" in note for note in plan.notes)


def test_two_budgets_are_two_cards():
    arguments = [
        "plan",
        "random:llama-1b",
        "--gpu",
        "3060 12gb",
        "--vram",
        "1GiB",
        "--vram",
        "1GiB",
        "--context",
        "1024",
    ]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert "extrapolated to 2 such GPUs" in shown and "-dev CUDA0,CUDA1 -ts" in shown
    table = wb.choose(DENSE, ["3060 12gb", "2x 3060 12gb"], vram="1.5GiB", progress=False)
    assert table["weights_on_gpu_pct"].is_monotonic_increasing and "-ts" in table["flags"][1]


def test_fit_and_explain_see_each_card():
    small = replace(TWO.gpu, memory_bytes=1750 * MIB, reserved_bytes=0)
    machine = replace(TWO, gpu=small, further_gpus=(replace(TWO.further_gpus[0], device=small),))
    fitted = by_device(wb.footprint(MOE, "llama-server -c 2048 -fitt 200", machine=machine)).drop("cpu")
    assert len(fitted) == 2 and fitted.between(1200 * MIB, 1750 * MIB).all()
    found = wb.explain("llama-server -c 2048 -np 1 -ngl 99 --n-cpu-moe 4", MOE, machine)
    assert found.causes["cause"][0] == "spilled VRAM" and "short of VRAM on CUDA1" in repr(found)
    assert "-ts" in found.command and wb.explain(found.command, MOE, machine).room_bytes > 0
