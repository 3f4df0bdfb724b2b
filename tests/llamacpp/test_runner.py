"""Running placements in llama.cpp's own programs."""

import re
from dataclasses import replace

import pytest

import workbench as wb
from workbench.benchmark import llama_cpp_trial
from workbench.benchmark.cases import make_cases
from workbench.benchmark.trial import Effort
from workbench.common.units import MIB
from workbench.llamacpp.builds import CURRENT, read_build
from workbench.llamacpp.export import server_arguments
from workbench.llamacpp.fit_params import asked_memory
from workbench.llamacpp.runner import Work, run_placement
from workbench.placement import Placement
from workbench.planning import verification

from ..support import TINY_MOE, tool
from .programs import CURRENT_BENCH_HELP, CURRENT_HELP, OLDER_BENCH_HELP, calls, program

CACHED = Placement.parse("-ngl 9 --cpu-moe -lm none --moe-cache-mib 42 --moe-cache-cpu-share 0.5")
BENCH = "print(json.dumps([{'samples_ns': [1e9] * int(flags['-r']), 'n_gen': int(flags['-n'])}]))"
# A prompt takes 1 ms a token and a reply 10 ms and 1 µs for each token before it. The filling rows are slower.
BATCHED = """
for pp in map(int, flags['-npp'].split(',')):
    for row, tg in enumerate(map(int, flags['-ntg'].split(','))):
        slow = 1 if row else 9
        if pp + tg <= int(flags['-c']):
            print(json.dumps({'n_kv_max': 0, 'pp': pp, 't_pp': slow * pp / 1e3, 't_tg': slow * tg * (0.01 + pp / 1e6)}))
"""


@pytest.mark.parametrize(
    ("usage", "pinning"), [(CURRENT_BENCH_HELP, ("-lm", "none")), (OLDER_BENCH_HELP, ("-mmp", "0"))]
)
def test_llama_bench_gets_its_own_spelling_and_only_the_placements_variables(tmp_path, monkeypatch, usage, pinning):
    monkeypatch.setenv("GGML_OP_OFFLOAD_MIN_BATCH", "7")
    monkeypatch.setenv("LLAMA_ARG_CPU_MOE", "1")
    bench = program(tmp_path, "llama-bench", usage, BENCH)
    for threshold in (64, 32):
        placement = Placement(3, load_mode="none", offload_batch=threshold)
        run_placement(str(bench), placement, 8, 1, Work(tmp_path, 0, 4, 0), 1, needs_gpu=False)
    first, second = calls(bench)
    assert pinning in first.items() and first["GGML_OP_OFFLOAD_MIN_BATCH"] == "64"
    assert not {"GGML_OP_OFFLOAD_MIN_BATCH", "LLAMA_ARG_CPU_MOE"} & second.keys()


@pytest.mark.parametrize(
    ("prompt", "reply", "depth"), [(512, 32, 4000), (512, 200, 0), (0, 32, 0), (64, 0, 100), (1, 0, 0)]
)
def test_the_expert_cache_is_timed_by_llama_batched_bench(tmp_path, prompt, reply, depth):
    bench = program(tmp_path, "llama-bench", CURRENT_BENCH_HELP)
    batched = program(tmp_path, "llama-batched-bench", CURRENT_HELP, BATCHED)
    work = Work(tmp_path, prompt, reply, depth)
    tests = run_placement(str(bench), replace(CACHED, offload_batch=64), 8, 1, work, 2, needs_gpu=True)
    expected = {"prefill": 1000} if prompt else {}
    expected |= {"decode": 1 / (0.01 + max(depth, 1) / 1e6)} if reply else {}
    assert {test.phase: test.rates for test in tests} == {
        key: pytest.approx([rate] * 2) for key, rate in expected.items()
    }
    flags = {"--moe-cache-mib": "42", "--moe-cache-cpu-share": "0.5", "-lm": "none", "GGML_OP_OFFLOAD_MIN_BATCH": "64"}
    assert [call.items() >= flags.items() for call in calls(batched)] == [True]


@pytest.mark.parametrize(
    ("usage", "body", "cause"),
    [
        (None, "", "no llama-batched-bench beside"),
        (CURRENT_HELP.replace("--moe-cache-mib N", ""), "", "has no --moe-cache-mib"),
        (CURRENT_HELP, "print('cudaMalloc failed: out of memory'); sys.exit('error: no')", "status 1: cudaMalloc"),
        (CURRENT_HELP, """print('{"n_kv_max": 1}')""", "did not report"),
    ],
    ids=["missing", "older", "failing", "silent"],
)
def test_a_cache_that_cannot_be_timed_says_why(tmp_path, usage, body, cause):
    bench = program(tmp_path, "llama-bench", CURRENT_BENCH_HELP)
    if usage:
        program(tmp_path, "llama-batched-bench", usage, body)
    with pytest.raises(wb.WorkbenchError, match=cause):
        run_placement(str(bench), CACHED, 8, 1, Work(tmp_path, 8, 4, 0), 1, needs_gpu=True)


def test_a_plan_with_an_expert_cache_is_verified_beside_plain_flags(tmp_path, monkeypatch):
    bench = program(tmp_path, "llama-bench", CURRENT_BENCH_HELP, BENCH)
    batched = program(tmp_path, "llama-batched-bench", CURRENT_HELP, BATCHED)
    pc = wb.Machine.describe(gpu="RTX 3060 12GB")
    plan = wb.plan("random:qwen3-30b-a3b", depth=0, batch=512, machine=pc, llama_bench=bench)
    monkeypatch.setattr(verification, "local_card", lambda: pc.gpu)
    monkeypatch.setattr(verification, "load", lambda source: wb.load(TINY_MOE))
    table = plan.verify(rounds=1, tokens=4, prefill=False, progress=False)
    mib = calls(batched)[0]["--moe-cache-mib"]  # less the room of a batch's logits
    assert 0 < int(mib) < plan.placement.moe_cache_mib and f" {mib} " in plan.command("llama-batched-bench")
    assert set(table["status"]) == {"ok"} and table["tokens_per_s"][0] == pytest.approx(1 / 0.010001)
    assert table["tokens_per_s"].iloc[-1] == 4 and calls(bench)[-1].keys() >= {"--n-cpu-moe", "-lm"}


def decode_cases(placements):
    return make_cases(TINY_MOE, placements, 0, 4, 0, None, None, None, 1, "replay", None)


def test_a_benchmark_pins_unless_told_otherwise_and_says_so(stand_in, tmp_path):
    bench = program(tmp_path, "llama-bench", CURRENT_BENCH_HELP, BENCH)
    program(tmp_path, "llama-batched-bench", CURRENT_HELP, BATCHED)
    placements = ["-ncmoe 1", "-ncmoe 1 -lm mmap", "gpu", "-cmoe --moe-cache-mib 4"]
    runs = []
    for case in decode_cases(placements):
        trial = llama_cpp_trial.LlamaCppTrial(case, Effort(1, 1.0), str(bench), "")
        trial.visit()
        runs.append(trial.finish()["runs"].iloc[0])
    assert [call.get("-lm") for call in calls(bench)] == ["none", None, None]
    assert [run.get("settings") for run in runs] == ["load_mode=none", None, None, "load_mode=none"]
    assert ["pinned" in run["warnings"] for run in runs] == [True, False, False, True]
    assert [run["tokens_per_s"] for run in runs] == pytest.approx([4, 4, 4, 1 / 0.010001])


def test_a_benchmark_does_not_pin_most_of_the_ram(monkeypatch):
    (case,) = decode_cases("-ncmoe 1")
    experts = sum(tensor.nbytes for name, tensor in case.model.tensors.items() if re.match(r"blk\.0\..*exps", name))
    for ram, load_mode in [(2 * experts, "none"), (experts, "mmap")]:
        monkeypatch.setattr(llama_cpp_trial, "ram_bytes", lambda ram=ram: ram)
        assert llama_cpp_trial.placement_to_run(case, "cuda:0").load_mode == load_mode


def test_llama_fit_params_is_asked_without_what_only_a_server_takes(tmp_path):
    model = wb.load(TINY_MOE).path
    build = read_build(program(tmp_path, "llama-server", CURRENT_HELP))
    assert asked_memory(build, model, []) is asked_memory(CURRENT, model, []) is None
    asked = program(tmp_path, "llama-fit-params", "", "print('I printing 1 2 3\\nCUDA1 900 80 7 \\nHost 5 0 1 ')")
    assert asked_memory(build, tmp_path / "absent.gguf", []) is asked_memory(build, None, []) is None
    memory = asked_memory(build, model, ["-ngl", "3", "-kvu", "--mmproj", "p", "--cache-ram", "0", "-c", "64"])
    assert memory == {"cuda:1": (900 * MIB, 80 * MIB, 7 * MIB), "cpu": (5 * MIB, 0, MIB)}
    assert calls(asked)[0].items() >= {"3": "-c", "64": "--fit-print"}.items()


def test_a_real_llama_fit_params_gives_the_size_of_the_cache():
    build, model = read_build(tool("llama-fit-params")), wb.load(TINY_MOE)
    placement = Placement.parse("-ngl 0 -dev none -lm none -np 2 -kvu")
    memory = asked_memory(build, model.path, server_arguments(placement, 4096, 16, 1, build))
    config = model.config
    f16_keys_and_values = 2 * 2 * config.blocks * config.kv_heads * config.head_size * 4096
    assert list(memory) == ["cpu"] and memory["cpu"].context_bytes == f16_keys_and_values
    with pytest.raises(wb.WorkbenchError, match=r"gave no figures.*--no-such-flag"):
        asked_memory(build, model.path, ["--no-such-flag"])
