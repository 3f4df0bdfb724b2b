import numpy as np
import pandas as pd
import pytest

import workbench as wb

from ..support import DATA

OP_US = {
    "attn_q+k+v": 120.0,
    "attention": 60.0,
    "attn_output": 80.0,
    "ffn_gate+up": 380.0,
    "ffn_down": 260.0,
    "output": 100.0,
}


def drawn(rng, noise, slowed=None, repeats=10, placement="gpu"):
    """Results of one case whose ops take OP_US, 20% more for the `slowed` one, with Gaussian noise."""
    means = np.array([us * (1.2 if role == slowed else 1) for role, us in OP_US.items()])
    times = means * (1 + rng.normal(0, noise, (repeats, 1)) + rng.normal(0, noise / 2, (repeats, len(means))))
    rates = pd.Series(1e6 / times.sum(axis=1))
    run = {
        "run_id": f"r{rng.integers(1e9)}", "placement": placement, "phase": "decode", "depth": 0, "tokens": 1,
        "status": "ok",
        "tokens_per_s": rates.median(), "noise_pct": 100 * rates.std() / rates.mean(), "repeats": repeats,
    }  # fmt: skip
    ops = {
        "run_id": run["run_id"],
        "role": list(OP_US),
        "device": "cuda:0",
        "exposed_us": times[0],
        "total_us": times[0],
    }
    return wb.Results({"runs": pd.DataFrame([run]), "ops": pd.DataFrame(ops)})


@pytest.mark.parametrize("role", ["ffn_gate+up", "ffn_down", "attn_q+k+v"])
def test_a_planted_slowdown_is_flagged_and_attributed(role):
    rng = np.random.default_rng(0)
    a, b = drawn(rng, 0.005), drawn(rng, 0.005, role)
    comparison = wb.compare(a, b)
    row = comparison.runs.iloc[0]
    assert comparison.regressed and row["verdict"] == "slower"
    assert row["ratio_low"] < 1000 / (1000 + 0.2 * OP_US[role]) < row["ratio_high"]
    assert row["explained_by"].startswith(role) and comparison.ops["role"][0] == role
    assert comparison.ops["change_pct"][0] == pytest.approx(20, abs=3)
    assert list(wb.compare(b, a).runs["verdict"]) == ["faster"] and not wb.compare(b, a).regressed


@pytest.mark.parametrize("noise", [0.005, 0.1])
def test_samples_from_one_distribution_are_not_flagged(noise):
    rng = np.random.default_rng(1)
    runs = [drawn(rng, noise, placement=f"-ngl {index // 2}") for index in range(40)]
    verdicts = wb.compare(wb.Results.concat(runs[::2]), wb.Results.concat(runs[1::2])).runs["verdict"]
    assert list(verdicts) == ["within noise"] * 20


def test_one_repeat_gives_no_verdict():
    rng = np.random.default_rng(2)
    assert wb.compare(drawn(rng, 0.01, repeats=1), drawn(rng, 0.01)).runs["verdict"][0] == "too few repeats"


def test_cases_are_paired_and_one_that_stops_running_is_a_regression():
    rng = np.random.default_rng(3)
    a = wb.Results.concat(drawn(rng, 0.01, placement=p) for p in ("cpu", "gpu", "-ngl 3"))
    b = wb.Results.concat(drawn(rng, 0.01, placement=p) for p in ("gpu", "cpu"))
    b.runs.loc[0, ["status", "reason", "tokens_per_s"]] = "out_of_memory", "no room", np.nan
    comparison = wb.compare(a, b)
    assert comparison.runs[["case", "verdict"]].values.tolist() == [["cpu", "within noise"], ["gpu", "failed"]]
    assert comparison.regressed and "-ngl 3, decode: B has no such runs" in comparison.notes[0]
    with pytest.raises(wb.WorkbenchError, match="no measured case in common"):
        wb.compare(a, b.select(phase="prefill"))


def test_llama_bench_output_can_be_a_side():
    comparison = wb.compare(DATA / "llama-bench.csv", drawn(np.random.default_rng(4), 0.01))
    assert list(comparison.runs["case"]) == ["gpu"] and any("5 is assumed" in note for note in comparison.notes)
