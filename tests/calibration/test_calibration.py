import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.calibration import local, probes
from workbench.calibration.factors import fit_factors
from workbench.calibration.fitting import fit_kind
from workbench.calibration.llama_cpp import FACTORS
from workbench.cli import app
from workbench.common.units import MIB
from workbench.hardware.demands import Demand
from workbench.hardware.facts import Efficiency, kinds_of_work
from workbench.hardware.least_squares import Observation
from workbench.llamacpp.costs import LlamaCppCosts
from workbench.llamacpp.runner import run_llama_bench
from workbench.opset.limits import WEIGHT_TYPES

from ..support import TINY, TINY_MOE, quick_bench, tool

ONE_TEST = {"gpu_info": "", "samples_ns": [5, 5]}


def test_an_efficiency_is_recovered_from_times():
    rng, truth = np.random.default_rng(0), Efficiency(launch_us=7.0, bandwidth=0.6, compute=0.05)
    demands = [Demand("cpu attention", 1, 10 ** rng.uniform(0, 2), 10 ** rng.uniform(-1, 1)) for _ in range(60)]
    observations = [Observation.of([demand], demand.us(truth)) for demand in demands]
    fitted = fit_kind("cpu attention", observations, Efficiency(2.0, 0.9, 0.1))
    assert vars(fitted) == pytest.approx(vars(truth), rel=0.02)


def test_llama_cpps_efficiencies_are_recovered_from_whole_passes():
    usual, rng = LlamaCppCosts(wb.Machine.describe("3060")).profile.efficiencies, np.random.default_rng(0)
    truth = usual | {"link copy": Efficiency(2 * usual["link copy"].launch_us)}
    truth |= {
        name: replace(usual[name], compute=usual[name].compute / 3) for name in ("cpu matvec", "cpu experts matvec")
    }
    passes = [
        [Demand(name, *rng.random(3) ** 4 * (5, 50, 50)) for name in rng.choice(list(usual), 4)] for _ in range(90)
    ]
    observations = [
        Observation.of(work, sum(demand.us(truth[demand.name]) for demand in work), 0.01) for work in passes
    ]
    for name, fitted in fit_factors(usual, observations, FACTORS).items():
        assert vars(fitted) == pytest.approx(vars(truth[name]), rel=0.05), name


def test_a_calibrated_machine_plans_within_its_budget_and_verifies(small_probes, gpu, tmp_path):
    machine = wb.Machine.load(wb.calibrate(progress=False).save(tmp_path / "profile.json"))
    assert set(machine.gpu.matvec_gb_per_s) == set(machine.cpu.matmul_gflop_per_s) == set(WEIGHT_TYPES)
    assert set(machine.engines["workbench"].efficiencies) == set(kinds_of_work(has_gpu=True))
    budget = machine.engines["workbench"].runtime_bytes + 36 * MIB
    found = wb.plan(TINY_MOE, budget, 256, machine=machine, engine="workbench", batch=16, prompt=16)
    table = found.verify(rounds=2, tokens=2, progress=False)
    assert set(table["status"]) == {"ok"} and table["candidate"].str.contains("--n-cpu-moe").any()
    assert (table[["tokens_per_s", "prefill_tokens_per_s"]] > 0).all(axis=None)
    assert (table["vram_peak_bytes"] <= budget).all()
    assert (table["vram_peak_bytes"] - table["predicted_vram_bytes"]).abs().max() <= 32 * MIB


def test_with_none_named_this_machine_is_calibrated_once(small_probes, no_gpu, capsys, tmp_path):
    with pytest.warns(wb.WorkbenchWarning, match="has no GPU.*h100"):
        first = wb.plan(TINY, "8GiB", 256)
    assert "no profile yet" in capsys.readouterr().err and first.machine.gpu is None
    assert first.predicted_vram_bytes == 0 and first.llama_cpp_args[:4] == ["-ngl", "0", "-dev", "none"]
    assert wb.plan(TINY, context=256).machine == first.machine and not capsys.readouterr().err
    out = tmp_path / "verified.csv"
    done = CliRunner().invoke(app, ["plan", TINY, "--context", "64", "--verify", "--out", str(out)])
    assert "\nMeasured on " in done.stdout and "Fastest in decode: plan" in done.stdout
    assert pd.read_csv(out)["tokens_per_s"][0] > 0
    with pytest.raises(wb.DeviceUnavailableError, match="H100.*no GPU here"):
        wb.plan("random:llama-1b", "8GiB", machine="h100").verify()
    with pytest.raises(wb.WorkbenchError, match="has no GPU"):
        wb.predict(TINY, "gpu")


def test_the_lack_of_a_gpu_is_reported_before_any_calibration(small_probes, no_gpu, monkeypatch, capsys):
    def calibrate(llama_bench):
        raise KeyboardInterrupt

    monkeypatch.setattr(local, "calibrate", calibrate)
    with pytest.raises(wb.WorkbenchError, match="has no GPU.*--gpu"):
        wb.predict(TINY, "-ngl 2", 256)
    with pytest.warns(wb.WorkbenchWarning, match="has no GPU.*--gpu"), pytest.raises(KeyboardInterrupt):
        wb.plan(TINY, "8GiB", 256)
    assert "No NVIDIA GPU was found" in capsys.readouterr().err


def test_a_card_that_cannot_be_calibrated_is_taken_from_the_catalogue(small_probes, no_gpu, monkeypatch):
    monkeypatch.setattr(local, "installed_card_name", lambda: "NVIDIA GeForce RTX 4070")
    with pytest.warns(wb.WorkbenchWarning, match="cannot be calibrated"):
        found = wb.plan("random:llama-1b")
    assert found.machine.gpu.name == "RTX 4070" and found.engine == "llama.cpp" and found.predicted_vram_bytes > 0


def test_llama_cpp_is_calibrated_and_verified_through_its_llama_bench(small_probes, no_gpu):
    found = wb.plan(TINY, context=64, prompt=8, threads=1, llama_bench=tool("llama-bench"))
    table = found.verify(rounds=1, tokens=2, progress=False)
    assert list(table["engine"]) == ["llama.cpp"] and table["tokens_per_s"][0] > 0 < table["prefill_tokens_per_s"][0]
    assert found.machine.engines["llama.cpp"].efficiencies != LlamaCppCosts.default_profile(None).efficiencies


def test_a_load_mode_is_spelled_for_the_llama_bench_at_hand():
    runs = quick_bench(placements="cpu --no-mmap", prompt=0, repeats=1, llama_bench=tool("llama-bench")).runs
    assert list(runs["status"]) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("import sys; sys.exit('out of memory')", "status 1: out of memory"),
        (f"print({json.dumps([ONE_TEST])!r})", "sees no GPU"),
        ("""print('[{"gpu_info": "x"}]')""", "did not report"), ("print('| table |')", "not valid JSON"),
    ],
)  # fmt: skip
def test_a_failing_llama_bench_names_the_cause(script, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        run_llama_bench(sys.executable, ["-c", script], 1, needs_gpu=True)


def test_a_damaged_cached_profile_is_measured_again_in_another_process(tmp_path, monkeypatch):
    def run_here(command, **options):
        return subprocess.CompletedProcess(command, CliRunner().invoke(app, command[3:]).exit_code, "", "")

    measured = wb.Machine.load("h100")
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "workbench.calibration.local.local_card", lambda: local.LocalCard("card", 2**30, is_untouched=True)
    )
    monkeypatch.setattr("workbench.calibration.local.subprocess.run", run_here)
    monkeypatch.setattr(wb, "calibrate", lambda llama_bench: measured, raising=False)
    local.profile_path().parent.mkdir()
    local.profile_path().write_text("{")
    assert local.local_machine() == wb.Machine.load(measured.save(tmp_path / "expected.json"))


def test_calibrate_does_not_write_over_a_file(tmp_path):
    (tmp_path / "mine.json").write_text("mine")
    refused = CliRunner().invoke(app, ["calibrate", "--out", str(tmp_path / "mine.json")])
    assert "exists" in str(refused.exception) and (tmp_path / "mine.json").read_text() == "mine"


def test_the_commands_print_memory_and_flags():
    shown = CliRunner().invoke(app, ["inspect", "random:qwen3-0.6b", "--context", "40960"]).stdout
    assert "\nMiB for gpu" in shown and "4,480" in shown and "as large as on an H200" in shown
    shown = CliRunner().invoke(app, ["plan", "random:llama-1b", "--vram", "1.5g", "--machine", "h100"]).stdout
    assert shown.index("predicted for llama.cpp") < shown.index("predicted for workbench")
    assert "tokens/s (" in shown and "\nllama-server -m " in shown and "\nllama-bench -m " in shown


def test_the_staging_ring_is_timed_with_weights_that_are_not_pinned(small_probes, stand_in, tmp_path, monkeypatch):
    pinned = []
    monkeypatch.setattr(stand_in, "pin", pinned.append)
    samples = probes.measure_model(probes.write_probes(tmp_path)["dense"], 1, "cuda:0")
    copies = [copy for sample in samples for copy in sample.schedule.copies(sample.chunk.tokens)]
    assert any(kind == "weight" for _, kind, _ in copies) and not pinned
