"""Plans for real shapes, priced by a recorded profile. Nothing here is run or timed."""

import collections
import dataclasses
import functools
import itertools
import re
import shlex
import subprocess
from dataclasses import replace

import pytest

import workbench as wb
from workbench.common.units import GIB, MIB
from workbench.hardware.costs import Chunk, CostModel, prefill_chunks
from workbench.hardware.facts import Efficiency
from workbench.llamacpp.export import plain_rule
from workbench.planning.overrides import numbers_regex
from workbench.plots.planner import placement_map, vram_curve
from workbench.sources.outline import outline, shape_outline, write_outline
from workbench.sources.shapes import SHAPES

from ..support import DATA, TINY, rewrite

MACHINE = DATA / "machine-v1.json"  # an H100; it stays as it is when the shipped profiles are measured again


@pytest.fixture(scope="module")
def models():
    """Real blocks, but few of them."""
    shapes = {"dense": SHAPES["llama-8b"], "moe": SHAPES["qwen3-30b-a3b"]}
    shapes = {name: replace(shape, blocks=12, vocab_size=16_000) for name, shape in shapes.items()}
    return {name: shape_outline(name, shape, "Q4_K_M") for name, shape in shapes.items()}


plan = functools.partial(wb.plan, machine=MACHINE)


def parsed(arguments):
    with pytest.warns(wb.WorkbenchWarning, match="place nothing"):
        return wb.Placement.parse(shlex.join(arguments))


def vram_of(model, found, engine):
    table = wb.footprint(model, found.placement, found.context, found.batch, MACHINE, engine)
    return table["bytes"][table["device"] != "cpu"].sum()


@pytest.mark.parametrize(("name", "gib"), [("dense", 0.9), ("dense", 1.5), ("dense", 2.2), ("moe", 1.5), ("moe", 4)])
def test_a_plan_fits_both_engines_beats_plain_flags_and_parses_back(models, name, gib):
    found = plan(models[name], int(gib * GIB), context=8192, depth=4096)
    assert max(vram_of(models[name], found, engine) for engine in ("workbench", "llama.cpp")) <= gib * GIB
    table = found.candidates
    assert (table["predicted_vram_bytes"] <= gib * GIB).all() and table["candidate"].str.startswith("-ngl").any()
    assert found.predicted_total_s <= 1.03 * table["predicted_total_s"].min()  # that much may go to plainer flags
    assert parsed(found.llama_cpp_args) == found.placement
    assert parsed(found.llama_bench_args) == found.placement.without_expert_cache()
    assert not found.placement.warnings(models[name])
    regexes = [rule.pattern for rule in found.placement.rules if not plain_rule(rule)]
    assert all(regex[0] + regex[-1] == "^$" and "," not in regex for regex in regexes)
    assert {"-c", "-b", "-ub", "-t", "-ctk", "-ctv", "-fa", "--fit"} <= set(found.llama_cpp_args)


def test_no_placement_of_a_small_model_is_priced_better_than_the_plan(tmp_path):
    """Against real schedules, where the solver has only its stages."""
    shape = replace(SHAPES["llama-8b"], blocks=2, vocab_size=8000)
    model = wb.load(write_outline(tmp_path / "m", "m", shape, "Q4_K_M"))
    parts = [rf"blk\.{n}\.ffn_{kind}" for n in (0, 1) for kind in ("(gate|up)", "down")] + ["^output"]
    everything = [
        f"-ngl {layers} -ot '{','.join(f'{part}={device}' for part, device in zip(parts, devices, strict=True))}'{kv}"
        for layers, kv in itertools.product((1, 2, 3), ("", " -nkvo"))
        for devices in itertools.product(("CPU", "CUDA0"), repeat=len(parts))
    ]
    priced = wb.predict(model, [f"{flags} --no-op-offload" for flags in everything], 8192, 4096, MACHINE, batch=8)
    for mebibytes in range(620, 900, 40):
        found = plan(model, mebibytes * MIB, 8192, 4096, engine="workbench", batch=8, prompt=1, objective="decode")
        # The solver also keeps the margin, and room for the activations of a GPU that runs every op.
        reserve = 32 * MIB + found._search.estimates.scratch.activation_bytes
        fitting = priced[priced["predicted_vram_bytes"] + reserve <= mebibytes * MIB]
        assert found.candidates["predicted_tokens_per_s"].max() >= 0.99 * fitting["predicted_tokens_per_s"].max()


def test_depth_moves_attention_to_the_gpu_and_context_does_not_change_the_time(models):
    def kv_on_gpu(depth):
        found = plan(models["dense"], "1.9GiB", context=16384, depth=depth, engine="workbench")
        return found.layout.query("part == 'KV' and device != 'cpu'")["bytes"].sum()

    assert kv_on_gpu(0) < kv_on_gpu(16000)

    def predicted(flags, *contexts):
        return (wb.predict(models["dense"], flags, context, 512, MACHINE).iloc[0] for context in contexts)

    short, long = predicted("-ngl 6", 1024, 32768)
    assert short["predicted_tokens_per_s"] == long["predicted_tokens_per_s"]
    # An offloaded prefill borrows only caches that fit a slot, and its scratch is another size where they do not.
    for flags, context in (("-ngl 6 --no-op-offload", 32768), ("-ngl 6", 4096)):
        short, long = predicted(flags, 1024, context)
        assert long["predicted_vram_bytes"] - short["predicted_vram_bytes"] == 5 * (context - 1024) * 4096


def test_more_vram_is_never_slower_and_the_plan_says_what_a_gib_buys(models):
    found = plan(models["moe"], "2GiB", build="older", engine="both")  # which has no expert cache
    curve = found.curve([0, "2GiB", "3GiB", "8GiB"])
    speeds = curve.query("candidate == 'plan'").set_index("vram_budget_bytes")
    assert speeds["predicted_tokens_per_s"].is_monotonic_increasing and speeds["predicted_vram_bytes"][0] == 0
    gain = found.predicted_total_s / speeds["predicted_total_s"][3 * GIB]
    assert found.one_more_gib == pytest.approx(100 * (gain - 1)) and gain > 1
    assert found.bottleneck == "RAM bandwidth" and re.search(r"on the CPU +experts of blocks", repr(found))
    assert found.changed("8GiB").one_more_gib == 0
    assert (
        found.changed("3GiB", 1024, 0).placement
        == plan(models["moe"], "3GiB", 1024, 0, build="older", engine="both").placement
    )
    assert len(vram_curve(curve).lines) == 3 and len(placement_map(found.layout).patches) == 2 * (3 * 12 + 1)


def test_a_long_prompt_gets_a_large_batch_and_a_long_reply_gets_the_vram(models):
    reading, writing = (
        plan(models["moe"], "3GiB", objective="total", prompt=prompt, reply=reply, engine="workbench")
        for prompt, reply in ((4096, 8), (4, 4000))
    )
    assert reading.batch > 512 and reading.placement.offload_batch and writing.placement.offload_batch is None
    assert writing.placement.moe_cache_mib > reading.placement.moe_cache_mib
    with pytest.warns(wb.WorkbenchWarning, match="for the workbench; in llama.cpp"):
        assert reading.command().startswith(f"GGML_OP_OFFLOAD_MIN_BATCH={reading.placement.offload_batch} llama-server")


def test_the_ram_budget_holds_and_when_nothing_fits_the_advice_does(models):
    free = plan(models["dense"], "1.6GiB", depth=0, engine="workbench")
    tight = plan(models["dense"], "1.6GiB", depth=0, engine="workbench", ram=free.predicted_ram_bytes - 20 * MIB)
    assert tight.predicted_ram_bytes <= free.predicted_ram_bytes - 20 * MIB
    with pytest.raises(wb.OutOfMemoryError, match="does not fit") as caught:
        plan(models["dense"], "2GiB", 32768, ram="1.5GiB")
    ram, vram, context = re.search(
        r"would with (.+) of RAM, or (.+) of VRAM, or a context of ([\d,]+), or a q8_0", str(caught.value)
    ).groups()
    for options in ({"ram": ram}, {"vram": vram}, {"context": int(context.replace(",", ""))}, {"kv_type": "q8_0"}):
        assert plan(models["dense"], **({"vram": "2GiB", "context": 32768, "ram": "1.5GiB"} | options))


def test_other_hardware_is_marked_as_extrapolated(models):
    usual = plan(models["moe"], "3GiB")
    assert "extrapolated" not in repr(usual)
    for change in ({"ram_bandwidth": 20}, {"gpu_bandwidth": 300}, {"pcie_bandwidth": 2}):
        slower = plan(models["moe"], "3GiB", **change)
        speed = "predicted_prefill_tokens_per_s" if "pcie_bandwidth" in change else "predicted_tokens_per_s"
        assert getattr(slower, speed) < 0.95 * getattr(usual, speed)
        assert slower.machine.extrapolated
    assert slower.candidates["extrapolated"].all() and "extrapolated to" in slower._repr_html_()
    with pytest.raises(wb.WorkbenchError, match="cannot be verified"):
        slower.verify()
    with pytest.warns(wb.WorkbenchWarning, match="more than the"):
        assert plan(models["moe"], "500GiB").machine.extrapolated


@pytest.mark.parametrize("path", sorted(DATA.glob("*.gguf")), ids=lambda path: path.stem)
def test_every_architecture_plans_and_the_stages_add_up_to_its_schedule(path):
    machine = wb.Machine.load(MACHINE)
    own = machine.engines["workbench"]
    # So small a model is worth a GPU only if crossings are free and the CPU is slow.
    slow_cpu = {name: Efficiency(1e4) for name in own.efficiencies if name.startswith("cpu")}
    own = replace(own, efficiencies=own.efficiencies | slow_cpu | {"link copy": Efficiency()})
    machine = replace(machine, engines={"workbench": own}, link_gb_per_s=1e9)
    whole = wb.plan(path, "8GiB", 512, machine=machine, engine="workbench", batch=8)
    assert set(whole.layout.query("device == 'cpu'")["part"]) == {"embedding"}
    held = whole.layout.query("device != 'cpu'")["bytes"].sum()
    assert sum(stage.nbytes for stage in whole._search.estimates.stages) == held
    budget = whole._best.needed.total_vram - held // 3
    part = wb.plan(path, budget, 512, machine=machine, engine="workbench", batch=8)
    assert 0 < part.layout.query("device != 'cpu'")["bytes"].sum() < held and part.predicted_vram_bytes <= budget
    assert not part.placement.warnings(wb.load(path)) and "one more GiB" in repr(part)


def test_demands_count_what_the_schedule_does():
    found, machine = plan(TINY, "8GiB", 2048), wb.Machine.load(MACHINE)
    machine = dataclasses.replace(machine, cpu=dataclasses.replace(machine.cpu, memory_bytes=1))  # nothing is pinned
    schedule = found._search.pricer.schedule(wb.Placement.parse("--n-cpu-ffn 2"), 64)
    decode, prefill = (list(CostModel(machine).pass_demands(schedule, Chunk(tokens, 0))) for tokens in (1, 64))
    counts = collections.Counter(demand.name for demand in decode)
    assert counts["link copy"] == len(schedule.copies(1)) and counts["cpu matvec"] == 4
    streamed = (
        sum(demand.memory_us for demand in prefill if demand.name == "link weights") * machine.link_gb_per_s * 1e3
    )
    assert streamed == pytest.approx(sum(nbytes for _, kind, nbytes in schedule.copies(64) if kind == "weight"))
    assert prefill_chunks(200, 10, 64) == [Chunk(64, 74, 3, with_logits=False), Chunk(8, 202)]
    few, many = (CostModel(machine, threads).time_spent(schedule, [Chunk(1, 0)]).total_us for threads in (1, 16))
    assert few > many


def test_a_regex_for_blocks_matches_just_those():
    for numbers in ([0], [1, 2], range(48), [*range(7, 94), 101, 110], range(95, 131), range(3, 200, 7), range(10, 20)):
        assert [n for n in range(300) if re.fullmatch(numbers_regex(numbers), str(n))] == list(numbers)


@pytest.mark.parametrize(
    ("program", "is_bench"),
    [
        ("/home/me/workbench/llama-server", False), ("/opt/llama-bench/bin/llama-cli", False),
        ("llama-batched-bench", False), ("./bench/llama-bench", True), (r"C:\server\LLAMA-BENCH.EXE", True),
    ],
)  # fmt: skip
def test_a_program_gets_the_flags_of_its_own_name(program, is_bench):
    words = shlex.split(plan(TINY, "8GiB").command(program))
    assert words[0] == program and ("-p" in words, "--fit" in words) == (is_bench, not is_bench)


@pytest.mark.parametrize("name", ["my\xa0model", "wide\u3000space", "zero\u200bwidth", "new\nline", "it's\x1b[2J\\7"])
def test_the_printed_command_gives_a_shell_the_models_path(tmp_path, name):
    path = rewrite(wb.load(TINY), tmp_path / f"{name}.gguf")
    line = next(line for line in repr(plan(path, "8GiB")).split("\n") if line.startswith("llama-server "))
    echoed = subprocess.run(["bash", "-c", line.replace("llama-server", r"printf '%s\0'", 1)], capture_output=True)
    assert echoed.stdout.decode().split("\0")[1] == str(path) and "\x1b" not in line


def test_text_from_a_file_stays_inert(tmp_path):
    name = "a b';touch pwned;$(touch pwned)<script>.gguf"
    path = rewrite(wb.load(TINY), tmp_path / name, {"general.name": "random:`touch pwned`\x1b[2J<script>"})
    found = plan(path, "8GiB")
    line = found.command().replace("llama-server", r"printf '%s\n'", 1)
    words = subprocess.run(["sh", "-c", line], cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
    assert words == ["-m", str(path), *found.llama_cpp_args] and not (tmp_path / "pwned").exists()
    assert "<script>" not in found._repr_html_() and "\x1b" not in repr(found)
    assert "MODEL.gguf" in plan(outline(TINY), "8GiB").command()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vram": "lots"}, "lots"), ({"depth": 9000}, "depth.*cannot exceed"), ({"depth": -1}, "depth"),
        ({"objective": "fast"}, "objective"), ({"objective": "total", "reply": 8000}, "reply"),
        ({"engine": "vllm"}, "vllm"), ({"kv_type": "q5_0"}, "q5_0"), ({"machine": "h9"}, "h9.*h100"),
        ({"gpu_bandwidth": 0}, "GPU bandwidth"), ({"ram_bandwidth": float("nan")}, "RAM bandwidth"),
        ({"threads": 0}, "threads"), ({"batch": 1.5}, "batch"), ({"machine": 3}, "not 3"),
    ],
)  # fmt: skip
def test_a_bad_argument_names_the_cause(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        plan(TINY, **options)


def test_offload_is_given_up_where_its_room_costs_more_than_it_saves(tmp_path):
    shape = replace(SHAPES["deepseek-v3"], blocks=6, vocab_size=16_000)
    model = wb.load(write_outline(tmp_path / "large-experts", "large-experts", shape, "Q4_K_M"))
    sizes = {"vram": "16GiB", "ram": "512GiB", "batch": 4096, "prompt": 4096, "engine": "workbench"}
    short, long = (plan(model, reply=reply, **sizes) for reply in (1, 100_000))
    assert short.placement.offload_batch and long.placement.offload_batch is None
    assert long.candidates["predicted_tokens_per_s"][0] > 1.1 * short.candidates["predicted_tokens_per_s"][0]
