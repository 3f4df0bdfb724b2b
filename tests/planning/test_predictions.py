"""What predictions must hold to: published speeds, the bytes, and the order of better and worse machines."""

import json
import math
import random
import statistics
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from typer.testing import CliRunner

import workbench as wb
from benchmarks import published
from workbench.cli import app
from workbench.common.units import GIB, MIB
from workbench.hardware.cards import all_cards
from workbench.hardware.costs import Chunk
from workbench.llamacpp.costs import FITTED_PATH, LlamaCppCosts
from workbench.opset import Attention, Embed
from workbench.planning.engines import COST_MODELS
from workbench.program import build_program
from workbench.schedule import build_schedule
from workbench.sources.outline import outline, shape_outline
from workbench.sources.shapes import SHAPES

from ..selection import cases
from ..support import DATA, ROOT

ENGINES = ["workbench", "llama.cpp"]
PC = {"gpu": "RTX 3060 12GB", "cores": 6, "memory": "DDR4-3200", "channels": 2, "ram": "32GiB", "pcie": "4.0x16"}
WITH_EXPERTS = ("qwen3-30b-a3b", "gpt-oss-20b", "qwen3.5-35b-a3b", "deepseek-v2-lite")
MOE = "random:qwen3-30b-a3b"
pytestmark = pytest.mark.filterwarnings("ignore:.*was trained for:workbench.WorkbenchWarning")


def test_published_speeds_are_predicted_with_each_machine_left_out_of_its_fit():
    fit = published.Fit(published.read_speeds())
    predictions = fit.left_out()
    summary = published.summarize(predictions).loc[published.CLASSES]
    assert (summary["median_error_pct"] <= [7, 12, 15, 25]).all(), summary
    assert summary["in_range_pct"].between(72, 88).all(), summary

    shipped = json.loads(FITTED_PATH.read_text())
    assert shipped["parameters"] == pytest.approx(fit.parameters, rel=0.03), "run `python -m benchmarks.published`"
    for row in predictions.groupby("group").head(1).itertuples():  # the fit prices what `predict` does
        table = wb.predict(
            row.model, row.flags, 2**17, int(row.depth), published.machine_of(row), prompt=int(row.prompt),
            batch=int(row.batch), threads=int(row.threads) if row.threads > 0 else None, engine="llama.cpp",
        )  # fmt: skip
        speed = table["predicted_tokens_per_s" if row.phase == "decode" else "predicted_prefill_tokens_per_s"][0]
        assert speed == pytest.approx(row.predicted_tokens_per_s, rel=0.1)


def short_model(rng, names=("llama-8b", *WITH_EXPERTS, "gemma3-4b")):
    name = rng.choice(names)
    return shape_outline(name, replace(SHAPES[name], blocks=4), rng.choice(["Q4_K_M", "Q8_0", "IQ2_XS", "F16"]))


def random_facts(rng):
    return {
        "gpu": rng.choice(all_cards()).name,
        "cores": rng.choice([2, 4, 6, 8, 16]),
        "memory": rng.choice(["DDR4-2133", "DDR4-3200", "DDR5-6000"]),
        "channels": rng.choice([1, 2, 4]),
        "pcie": rng.choice(["3.0x4", "3.0x16", "4.0x16"]),
    }


def random_case(seed, with_our_cache=False):
    """A machine's facts, the machine or else a calibrated one, and a function that predicts on any machine."""
    rng = random.Random(seed)
    model, facts, engine = short_model(rng), random_facts(rng), rng.choice(ENGINES)
    placement = rng.choice(["gpu", "cpu", "-ngl 3", "--cpu-moe", "-nkvo", "-ngl 2 --no-op-offload", "-ngl 1 --no-mmap"])
    if with_our_cache:
        model, engine = short_model(rng, WITH_EXPERTS), "workbench"
        share = rng.choice(["", "", "--moe-cache-cpu-share 0", "--moe-cache-cpu-share 0.6", "--no-op-offload"])
        placement = f"--n-cpu-moe {rng.choice([3, 4])} --moe-cache-mib {rng.choice([450, 900])} {share}"
    usual = {"depth": rng.choice([0, 300, 20_000]), "prompt": rng.choice([8, 512, 3000]), "engine": engine}

    def predict(machine, **changes):
        return wb.predict(model, placement, 2**16, machine=machine, **usual | changes).iloc[0]

    machine = wb.Machine.describe(**facts) if seed % 3 else wb.Machine.load(DATA / "machine-v1.json")
    return facts, machine, predict


def is_no_slower(better, worse):
    speeds = ["predicted_tokens_per_s", "predicted_prefill_tokens_per_s"]
    return (better[speeds] >= worse[speeds] * (1 - 1e-9)).all()


@pytest.mark.parametrize("seed", cases(range(9), range(9, 24)))
def test_more_bandwidth_or_cores_is_never_slower_and_depth_never_faster(seed):
    check_better_machines(*random_case(seed))


@pytest.mark.parametrize("seed", cases(range(6), range(6, 40)))
def test_with_our_expert_cache_a_better_machine_is_never_slower(seed):
    check_better_machines(*random_case(seed, with_our_cache=True))


def check_better_machines(facts, machine, predict):
    for name, sizes in {"gpu": (100, 900, 9000), "ram": (10, 80, 500), "pcie": (2, 12, 60)}.items():
        low, middle, high = (predict(machine.what_if(**{f"{name}_bandwidth": size})) for size in sizes)
        assert is_no_slower(high, middle) and is_no_slower(middle, low), name
    usual = predict(wb.Machine.describe(**facts))
    for better in ({"cores": 2 * facts["cores"]}, {"channels": 8}, {"memory": "DDR5-8000"}, {"pcie": "5.0x16"}):
        assert is_no_slower(predict(wb.Machine.describe(**facts | better)), usual), better
    shallow, deep, deeper = (predict(machine, depth=depth) for depth in (0, 200, 40_000))
    assert is_no_slower(shallow, deep) and is_no_slower(deep, deeper)
    assert (
        0
        < usual["predicted_low_tokens_per_s"]
        < usual["predicted_tokens_per_s"]
        <= usual["predicted_high_tokens_per_s"]
    )


@pytest.mark.parametrize("seed", range(12))
def test_no_op_beats_its_bytes_or_its_flops(seed):
    rng = random.Random(seed)
    machine = wb.Machine.describe(**random_facts(rng)) if seed % 2 else wb.Machine.load(rng.choice(["h100", "h200"]))
    machine = machine.what_if(gpu_bandwidth=rng.choice([None, 50, 1e5]), ram_bandwidth=rng.choice([None, 5, 1e4]))
    schedule = build_schedule(build_program(short_model(rng)), wb.Placement(), 2**17, 512, fused=True)
    ops = [op for segment in schedule.segments for op in segment.ops]
    for costs in (model(machine) for model in COST_MODELS.values()):
        for side, device in (("cpu", machine.cpu), ("gpu", machine.gpu)):
            for op in ops:
                for position in (0, 131_000):
                    assert (
                        costs.op_us(op, side, Chunk(1, position))
                        >= op.bytes_moved(1, position) / device.read_gb_per_s / 1e3
                    )
                    assert (
                        costs.op_us(op, side, Chunk(512, position))
                        >= op.flops(512, position) / device.peak_gflop_per_s / 1e3
                    )


@pytest.mark.parametrize("engine", ENGINES)
def test_a_deep_cache_on_a_slow_card_is_held_to_its_bytes(engine):
    model = outline("random:llama-8b")
    nbytes = sum(op.bytes_moved(1, 131_000) for op in build_program(model).ops if not isinstance(op, Embed))
    machine = wb.Machine.load("h100").what_if(gpu_bandwidth=330)
    row = wb.predict(model, "gpu", 131_072, 131_000, machine, engine=engine).iloc[0]
    assert 0.6 * 330e9 / nbytes < row["predicted_tokens_per_s"] <= row["predicted_high_tokens_per_s"] <= 331e9 / nbytes


def plans_over_budgets(seed, with_our_cache=False, **work):
    rng = random.Random(seed)
    model, machine = short_model(rng), wb.Machine.describe(**random_facts(rng) | {"gpu": rng.choice(["3060", "5090"])})
    engine = rng.choice(ENGINES)
    if with_our_cache:
        model, engine = short_model(rng, WITH_EXPERTS), "workbench"
    plan = wb.plan(model, machine=machine, engine=engine, **work)
    budgets = sorted(rng.randrange(256 * MIB, model.nbytes + GIB) for _ in range(12))
    curve = plan.curve(budgets).query("candidate == 'plan'")
    assert len(curve) == len(budgets)
    return curve


def rises(times):
    """A plan with plain flags may be 3% slower than the fastest, and the smaller budget's may have been the fastest."""
    return times.pct_change().iloc[1:] > 0.03


@pytest.mark.parametrize("seed", cases(range(4), range(4, 8)))
def test_more_vram_is_never_slower(seed):
    if seed % 2:
        assert not rises(1 / plans_over_budgets(seed, objective="decode")["predicted_tokens_per_s"]).any()
    assert not rises(plans_over_budgets(seed, objective="total" if seed % 4 else None)["predicted_total_s"]).any()


@pytest.mark.parametrize("seed", cases(range(1), range(1, 16)))
def test_with_our_expert_cache_more_vram_is_never_slower(seed):
    assert not rises(plans_over_budgets(seed, with_our_cache=True)["predicted_total_s"]).any()


def test_what_our_engine_fuses_changes_nothing_for_llama_cpp():
    program, costs = build_program(outline(MOE)), LlamaCppCosts(wb.Machine.describe(**PC))
    schedules = (build_schedule(program, wb.Placement.parse("-ngl 20"), 512, 512, fused) for fused in (True, False))
    fused, unfused = (costs.time_spent(each, [Chunk(1, 100), Chunk(512, 0)]).total_us for each in schedules)
    assert fused == pytest.approx(unfused, rel=1e-9)


def test_llama_cpps_attention_on_the_cpu_follows_the_measured_cost_of_each_shape_of_heads():
    """One factor, the machine's, must serve shapes whose time for a FLOP differs eightfold."""
    costs, ratios = LlamaCppCosts(wb.Machine.describe(cores=2, memory="DDR5-6000")), []
    for row in pd.read_csv(ROOT / "data" / "epyc-2-cores" / "cpu_attention.csv").itertuples():
        shape = replace(SHAPES["llama-8b"], blocks=1, heads=row.heads, kv_heads=row.kv_heads, head_size=row.head_size)
        (op,) = (op for op in build_program(shape_outline("heads", shape, "Q4_K_M")).ops if isinstance(op, Attention))
        ratios.append(costs.op_us(op, "cpu", Chunk(1, 4096)) / row.ns_per_position)
    assert ratios == pytest.approx([statistics.median(ratios)] * len(ratios), rel=0.4)


def test_a_calibrated_cpu_has_llama_cpps_measured_ratios_between_weight_types():
    tables = (
        pd.read_csv(ROOT / "data" / name / "llama_cpp_types.csv", index_col=0) for name in ("h200", "epyc-2-cores")
    )
    measured = math.prod(table["highest_gb_per_s"] for table in tables) ** 0.5
    rates = pd.Series(LlamaCppCosts(wb.Machine.load("h200")).device("cpu").matvec_gb_per_s)
    assert (rates / rates["Q4_K"]).to_dict() == pytest.approx((measured / measured["Q4_K"]).to_dict(), rel=0.02)


def test_on_a_described_cpu_only_the_slowest_types_fall_behind():
    rates = LlamaCppCosts(wb.Machine.describe(**PC)).device("cpu").matvec_gb_per_s
    assert 2 * rates["IQ3_XXS"] < rates["MXFP4"] == rates["Q4_K"] < rates["Q6_K"]


def test_a_range_is_wider_for_what_was_assumed_and_narrower_after_calibration():
    def row(machine):
        return wb.predict(MOE, "--cpu-moe", machine=machine, engine="llama.cpp").iloc[0]

    def width(row):
        return row["predicted_high_tokens_per_s"] / row["predicted_low_tokens_per_s"]

    measured, stated, assumed = row("h100"), row(wb.Machine.describe(**PC)), row(wb.Machine.describe("3060"))
    assert width(measured) < width(stated) < width(assumed)
    assert "calibration" in measured["rests_on"] and "published speeds" in stated["rests_on"]
    assert "assumed" not in stated["rests_on"] and "assumed: 6 cores, DDR4-3200" in assumed["rests_on"]
    assert stated["predicted_first_token_s"] == pytest.approx(512 / stated["predicted_prefill_tokens_per_s"])


def test_the_link_and_pinning_change_llama_cpps_prefill():
    def first_token_s(flags, machine):
        return wb.predict(MOE, flags, machine=machine, engine="llama.cpp")["predicted_first_token_s"][0]

    pc, h100 = wb.Machine.describe(**PC), wb.Machine.load("h100")
    assert first_token_s("--cpu-moe -lm none", pc) == first_token_s("--cpu-moe --no-mmap", pc)
    assert first_token_s("--cpu-moe -lm none", pc) < 0.8 * first_token_s("--cpu-moe", pc)
    slow, fast = (first_token_s("--cpu-moe", h100.what_if(pcie_bandwidth=speed)) for speed in (6, 24))
    assert fast < 0.8 * slow


def test_cache_types_that_only_llama_cpp_has_are_sized_for_it_and_refused_for_running():
    table = wb.footprint("random:llama-8b", "-ctk q4_0 -ctv q4_0", 8192, engine="llama.cpp")
    assert table["bytes"][table["kind"] == "kv"].sum() == 288 * MIB
    assert "cannot run this" in repr(wb.plan("random:llama-1b", machine=wb.Machine.describe("3060"), kv_type="q5_0"))
    with pytest.raises(wb.PlacementError, match="no q5_0 KV cache"):
        wb.Decoder("random:tiny", "cpu -ctk q5_0")


def test_a_named_card_keeps_room_for_the_desktop_and_the_plan_says_so():
    done = CliRunner().invoke(app, ["plan", "random:llama-1b", "--gpu", "3060", "--cores", "6"], catch_exceptions=False)
    assert "of 11.01 GiB VRAM (0.99 GiB more is left for the desktop and the driver)" in done.stdout
    assert " -t 6 " in done.stdout and "would help most" in done.stdout and "assumed: DDR4-3200" in done.stdout
    with pytest.warns(wb.WorkbenchWarning, match="all that the RTX 3060 12GB has"):
        wb.plan("random:llama-1b", "12GiB", machine=wb.Machine.describe(**PC))
    shown = CliRunner().invoke(app, ["inspect", "random:qwen3-32b", "--gpu", "3060"], catch_exceptions=False).stdout
    assert "has 11.01 GiB after 0.99 GiB for the desktop and the driver; this needs" in shown
    refused = CliRunner().invoke(app, ["plan", "random:tiny", "--machine", "h100", "--cores", "6"])
    assert "give either" in str(refused.exception)


@pytest.mark.filterwarnings("error::workbench.WorkbenchWarning")
def test_a_context_beyond_the_models_training_draws_a_warning():
    wb.predict("random:qwen3-0.6b", "gpu", 40960, machine="h100")
    with pytest.warns(wb.WorkbenchWarning, match="trained for a context of 40,960"):
        wb.plan("random:qwen3-0.6b", context=65536, machine="h100")


WITHOUT_POSIX = """
import mmap, os, sys
import filelock, pandas, psutil, scipy.optimize, scipy.sparse.csgraph, typer  # they have ways of their own there
for module in ("fcntl", "resource", "pwd", "grp", "termios", "nvtx", "cupy"):
    sys.modules[module] = None
for name in "fork register_at_fork sysconf sched_getaffinity pwrite pread posix_fadvise truncate ftruncate".split():
    delattr(os, name)
for name in [name for name in dir(mmap) if name.startswith(("MAP_", "MADV_", "PROT_"))]:
    delattr(mmap, name)
from workbench.cli import main
main()
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["plan", "random:llama-1b", "--gpu", "2060 6gb", "--vram", "1.5GiB"], "llama-server -m"),
        (["plan", str(DATA / "llama.gguf"), "--context", "64"], "data sheets"),
        (["inspect", "random:llama-70b", "--gpu", "4090"], "this needs"),
        (["choose", "random:llama-1b", "--gpu", "3060", "--machine", "h100"], "tokens/s"),
    ],
    ids=["plan", "plan for this machine", "inspect", "choose"],
)
def test_planning_needs_no_compiler_gpu_sparse_file_or_posix(arguments, expected, tmp_path):
    limited = ["/bin/sh", "-c", 'ulimit -v 4000000; ulimit -f 64; exec "$@"', "sh"]
    environment = {"PATH": str(tmp_path), "WORKBENCH_CACHE": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}
    command = [*limited, sys.executable, "-B", "-c", WITHOUT_POSIX, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and expected in done.stdout, done.stderr
    assert not list(tmp_path.iterdir())
