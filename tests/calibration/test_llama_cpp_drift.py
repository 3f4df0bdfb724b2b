"""llama.cpp's calibration beside a GPU, with a llama-bench that answers from a known profile."""

import shlex
from itertools import product

import pytest

import workbench as wb
from workbench.calibration import llama_cpp, probes
from workbench.llamacpp.costs import LlamaCppCosts
from workbench.llamacpp.runner import BenchTest
from workbench.sources.outline import shape_outline


def predicted_tests(machine, model, given, repeats):
    """Yield what llama-bench would report for the flags that are `given`, if it were as fast as predicted."""
    flags = [word for flag in ("-ngl", "-ot") if flag in given for word in (flag, given[flag])]
    work = [(phase, int(given[flag])) for phase, flag in (("prefill", "-p"), ("decode", "-n")) if given[flag] != "0"]
    for threads, depth, (phase, tokens) in product(given["-t"].split(","), given["-d"].split(","), work):
        test = BenchTest(phase, tokens, int(depth), int(threads), [], None, saw_gpu=True)
        run = llama_cpp._as_run(test, model, wb.Placement.parse(shlex.join(flags)), int(given["-ub"]))
        pass_us = LlamaCppCosts(machine, test.threads).time_spent(run.schedule, [run.chunk]).total_us
        test.wall_us.extend([pass_us * tokens / run.chunk.tokens] * repeats)
        yield test


def test_a_fast_spell_does_not_set_the_speed_of_experts_on_the_cpu(monkeypatch):
    machine, sizes = wb.Machine.load("h200"), probes.SIZES
    shapes = {"dense": sizes.dense, "expert": sizes.moe, "delta-net": sizes.recurrent, "thin": probes._THIN}
    models = {name: shape_outline(name, shape, "Q4_K_M") for name, shape in shapes.items()}
    by_path = {str(model.path): model for model in models.values()}
    thin = models.pop("thin")

    def llama_bench(executable, arguments, repeats, needs_gpu):
        given = dict(zip(arguments[::2], arguments[1::2], strict=True))
        model = by_path[given["-m"]]
        tests = list(predicted_tests(machine, model, given, repeats))
        is_on_cpu, has_prompt = "-ot" in given or given["-ngl"] == "1", given["-p"] != "0"
        if model is models["expert"] and is_on_cpu and has_prompt:  # the two runs of its own turn
            for test in tests:
                test.wall_us[:] = [0.8 * us for us in test.wall_us]
        return tests

    monkeypatch.setattr(llama_cpp, "run_llama_bench", llama_bench)
    monkeypatch.setattr(probes, "write_thin_probe", lambda folder: thin)
    fitted = llama_cpp.calibrate_llama_cpp("llama-bench", machine, models)
    fitted_rate, true_rate = (
        p.efficiencies["cpu experts matvec"].compute for p in (fitted, machine.engines["llama.cpp"])
    )
    assert fitted_rate == pytest.approx(true_rate, rel=0.05)
