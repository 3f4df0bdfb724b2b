import shlex

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.sources.outline import outline

from ..support import TINY, rewrite

SMALL, LARGE = "random:llama-3b:Q3_K_M", "random:llama-3b:Q8_0"


def test_each_row_is_the_plan_for_its_pair():
    machines = [wb.Machine.describe("GTX 1650 Super", ram="640MiB"), "3060"]
    table = wb.choose([SMALL, LARGE], machines, context=4096, progress=False)
    assert list(table["status"]) == ["ok", "ok", "out_of_memory", "ok"] and "of RAM" in table["reason"][2]
    assert table["bits_per_weight"][3] == pytest.approx(8.5, abs=0.01) and table["weights_on_gpu_pct"][3] == 100
    plan = wb.plan(table["source"][0], context=4096, machine=machines[0])
    assert table["predicted_tokens_per_s"][0] == plan.predicted_tokens_per_s
    assert shlex.split(table["flags"][0]) == plan.llama_cpp_args
    ax = wb.plots.choices(table)
    assert [text.get_text() for text in ax.texts].count("does not fit") == 1 and len(ax.get_yticks()) == 2
    plt.close("all")


def test_a_repository_stands_for_all_its_quants(monkeypatch):
    monkeypatch.setattr(
        "workbench.planning.choosing.repository_outlines", lambda source: [outline(SMALL), outline(LARGE)]
    )
    assert list(wb.choose("hf:owner/repo", "3060", progress=False)["model"]) == [SMALL, LARGE]


def test_a_model_that_cannot_be_planned_does_not_lose_the_others(tmp_path):
    broken = rewrite(wb.load(TINY), tmp_path / "broken.gguf", {"llama.block_count": None})
    table = wb.choose([broken, TINY], "h100", context=256, progress=False)
    assert list(table["status"]) == ["unsupported", "ok"] and "block_count" in table["reason"][0]


def test_the_command_compares_every_combination_and_writes_over_nothing(tmp_path):
    out, plot = tmp_path / "choices.csv", tmp_path / "choices.png"
    arguments = ["choose", LARGE, "--gpu", "GTX 1650 Super", "--memory", "DDR4-3200", "--memory", "DDR5-6000"]
    arguments += ["--out", str(out), "--plot", str(plot)]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert "On GTX 1650 Super" in shown and "2 x DDR5-6000" in shown and plot.read_bytes().startswith(b"\x89PNG")
    slow, fast = pd.read_csv(out)["predicted_tokens_per_s"]
    assert fast > 1.1 * slow
    assert "exists" in str(CliRunner().invoke(app, arguments).exception)


def test_experts_in_a_cache_count_as_weights_on_the_gpu():
    pc = wb.Machine.describe("RTX 3060 12GB", cores=6, memory="DDR4-3200", ram="32GiB", pcie="4.0x16")
    row = wb.choose("random:qwen3-30b-a3b:Q6_K", pc, 4096, progress=False).iloc[0]
    flags = shlex.split(row["flags"])
    cache_pct = 100 * int(flags[flags.index("--moe-cache-mib") + 1]) * 2**20 / row["model_bytes"]
    assert cache_pct < row["weights_on_gpu_pct"] < 100
