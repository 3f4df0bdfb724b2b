"""`workbench experts`, the plot, and skewed random models."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.sources.outline import outline
from workbench.sources.shapes import Shape
from workbench.sources.synthetic import write_random_model

from ..support import TINY, TINY_MOE
from .test_files import CHOICES, imatrix

TEXT = "Which experts does this text choose?"


@pytest.fixture
def experts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text(TEXT)
    return lambda *arguments: CliRunner().invoke(app, ["experts", *arguments], catch_exceptions=False)


def test_a_text_is_recorded_and_its_trace_gives_the_same_table(experts):
    recorded = experts(TINY_MOE, "--text", "mine.txt", "--out", "t", "--tokens", "20", "--shares", "0.5")
    assert "first 20 tokens" in recorded.stderr and experts("t", "--shares", "0.5").stdout == recorded.stdout
    with wb.Decoder(TINY_MOE, context=20) as decoder, decoder.record_experts() as trace:
        decoder.prefill(decoder.model.tokenizer.encode(TEXT)[:20])
    assert np.array_equal(wb.ExpertTrace.load("t").experts, trace.experts)
    _, title, header, row = recorded.stdout.splitlines()
    assert title.startswith("Simulated") and header.split()[2:] == [
        "fixed",
        "lru",
        "decay",
        "llama.cpp",
        "workbench",
        "optimum",
    ]
    expected = [50, 12, *trace.hit_rates(0.5, warm_up=5)["simulated_hit_pct"]]
    assert list(map(float, row.split())) == pytest.approx(expected, abs=0.05)


def test_an_interrupted_recording_is_saved(experts, monkeypatch):
    prefill = wb.Decoder.prefill

    def interrupted(decoder, ids):
        if decoder.position == 16:
            raise KeyboardInterrupt
        return prefill(decoder, ids)

    monkeypatch.setattr(wb.Decoder, "prefill", interrupted)
    assert experts(TINY_MOE, "--text", "mine.txt", "--out", "t").exit_code and len(wb.ExpertTrace.load("t")) == 16


def test_an_imatrix_gives_a_fixed_sets_column(experts):
    imatrix("i.gguf", {0: [6, 2, 1, 1]})
    assert experts("i.gguf", "--shares", "0.25").stdout.split()[-4:] == ["fixed", "25.0", "1", "60.0"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([TINY_MOE], "--text FILE"),
        ([TINY, "--text", "mine.txt"], "has no experts"),
        ([TINY_MOE, "--text", "mine.txt", "--out", "mine.txt"], "left alone"),
        (["absent"], "No such file"),
        (["t", "--shares", "25%"], "as in 0.1,0.25"),
    ],
)
def test_bad_arguments_are_refused(experts, arguments, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        experts(*arguments)


def test_the_plot_has_a_line_for_each_policy():
    table = wb.ExpertTrace(CHOICES).hit_rates([0.5, 0.25], ["lru", "optimum"])
    ax = wb.plots.hit_rates(table)
    assert [line.get_label() for line in ax.lines] == ["lru", "optimum", "whole blocks"]
    assert ax.lines[0].get_xydata().tolist() == [[25, table.iloc[1, 3]], [50, table.iloc[0, 3]]]
    assert "Simulated" in ax.get_title("left")
    plt.close(ax.figure)


def test_skewed_routers_give_a_quarter_of_the_experts_most_choices(tmp_path):
    shape, taken = Shape("qwen3moe", 2, 256, 32, 4, 2, 64, 512, 512, 1e4, experts=128, experts_used=8), {}
    for index, quant in enumerate(["Q8_0", "Q8_0:skewed"]):
        write_random_model(tmp_path / str(index), "m", shape, quant)
        with wb.Decoder(tmp_path / str(index), context=256, threads=1) as decoder, decoder.record_experts() as trace:
            decoder.prefill(range(256))
        taken[trace.model_name] = trace.counts().expected_hit_rate(0.25)
    assert taken["random:m:Q8_0"] < 0.36 and 0.55 < taken["random:m:Q8_0:skewed"] < 0.68


def test_a_skewed_model_differs_only_in_its_routers():
    even, skewed = wb.load(TINY_MOE), wb.load("random:tiny-moe:Skewed")
    changed = {
        name for name, tensor in even.tensors.items() if not np.array_equal(tensor.data, skewed.tensors[name].data)
    }
    assert changed == {f"blk.{block}.ffn_gate_inp.weight" for block in range(3)}
    assert skewed.name == outline(f"{TINY_MOE}:skewed").source == f"{TINY_MOE}:skewed"
    for source, cause in [(f"{TINY}:skewed", "no experts"), ("random:tiny-moe:skewed:Q8_0", "at its end")]:
        with pytest.raises(wb.ModelError, match=cause):
            wb.load(source)
