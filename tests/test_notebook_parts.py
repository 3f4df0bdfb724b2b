"""What the notebooks are made of: their conclusions, their examples and the start page."""

import html
import re

import pandas as pd
import pytest

import workbench as wb
from benchmarks import examples
from workbench import notebook as nb
from workbench.common.formatting import table_html
from workbench.common.shipped import EXAMPLES
from workbench.notebook import decision
from workbench.notebook.form import Form
from workbench.sources.outline import outline

from .support import DATA, TINY, TINY_MOE, quick_bench


def results_of(*runs):
    fixed = {"model": "m", "machine": "pc", "phase": "decode", "status": "ok", "tokens": 8, "repeats": 5}
    rows = pd.DataFrame(runs, columns=["placement", "depth", "tokens_per_s", "noise_pct"])
    return wb.Results({"runs": rows.assign(run_id=rows.index.astype(str), vram_peak_bytes=0, **fixed)})


def test_a_ranking_follows_the_figures_and_their_noise():
    note = nb.findings.ranking(results_of(("a", 0, 54, 1), ("b", 0, 100, 1), ("c", 0, 97, 9)))
    assert note.heading == "Measured: m on pc"
    assert note.lines == ("Decode: b leads with 100 tokens/s; c has 97% of that (within noise); a has 54% of that.",)


def test_depth_names_each_loss_and_the_leader_at_the_end():
    lines = nb.findings.depth(results_of(("a", 0, 100, 1), ("b", 0, 60, 1), ("a", 99, 30, 1), ("b", 99, 60, 1))).lines
    assert lines == (
        "At depth 99, a has 30% of its speed at depth 0.",
        "At depth 99, b has 100% of its speed at depth 0 (within noise).",
        "Decode at depth 99: b leads with 60.0 tokens/s; a has 50% of that.",
    )


def test_a_verification_says_when_a_rival_won_or_did_not_run():
    table = pd.DataFrame(
        {"candidate": ["plan", "x", "y"], "tokens_per_s": [50, 60, None], "status": ["ok", "ok", "out_of_memory"]}
    ).assign(placement="p", noise_pct=2, reason="no room", engine="e", machine="pc", measured_on="card")
    table = table.assign(predicted_low_tokens_per_s=55, predicted_tokens_per_s=70, predicted_high_tokens_per_s=80)
    ran, rival, failure = nb.findings.verification(table).lines
    assert "outside the range" in ran and rival == "x (p) decoded 20% faster." and "did not run: no room" in failure


def test_an_example_stands_in_only_where_no_gpu_ran(stand_in, capsys):
    split = quick_bench(TINY, ["cpu", "-ngl 3"], prompt=0, repeats=1)
    assert nb.or_example(split, "placements") is split and capsys.readouterr().out == ""
    example = nb.or_example(split.select(placement="cpu"), "placements")
    assert capsys.readouterr().out.startswith(f"Recorded example: {example.title}\n")
    assert nb.findings.time_goes(example).heading.startswith("Recorded example")
    assert nb.cache_run(example) is None and "No run used an expert cache" in capsys.readouterr().out
    assert nb.cache_run(nb.or_example(split.select(placement="cpu"), "experts")).expert_cache["hits"].sum() > 0


def test_the_examples_were_all_recorded_on_a_real_gpu():
    runs = wb.Results.load(path.parent for path in EXAMPLES.glob("*/runs.csv")).runs
    machines = pd.concat([runs["machine"], *(pd.read_csv(path)["machine"] for path in EXAMPLES.glob("*.csv"))])
    assert set(runs["status"]) == {"ok"} and machines.str.startswith("NVIDIA").all()


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_recording_makes_what_the_notebooks_read(stand_in, tmp_path, monkeypatch):
    small = {"SMALL": TINY, "DENSE": TINY, "MOE_SHAPE": "tiny-moe", "DEPTHS": [0, 64], "MLA_MATRICES": ["64x256"]}
    small |= {"LADDERS": {op: shapes[:2] for op, shapes in examples.LADDERS.items()}}
    for name, value in small.items():
        monkeypatch.setattr(examples, name, value)
    monkeypatch.setitem(examples.SHAPES, f"tiny-moe-{examples.MOE_BLOCKS}-blocks", None)  # so that it is removed
    for name in ("experts", "smollm2", "dense", "residencies", "ops", "routing"):  # nsys cannot see a stand-in
        getattr(examples, f"record_{name}")(tmp_path)
    shipped = {path.name for path in EXAMPLES.iterdir() if not path.name.startswith("trace-")}
    assert {path.name for path in tmp_path.iterdir()} == shipped
    cached = nb.cache_run(wb.Results.load(tmp_path / "experts"))
    assert {"cpu", "cuda:0"} <= set(cached.records["track"]) and cached.expert_cache["hits"].sum() > 0
    assert len(nb.mixed_run(wb.Results.load(tmp_path / "depth")).records)


def test_expert_placements_hold_the_same_share():
    model = outline("random:qwen3-30b-a3b:Q4_K_M")
    assert nb.expert_placements(model, 0.25) == [
        "experts-cpu",
        "-ngl 13",
        "--n-cpu-moe 36",
        "--cpu-moe --moe-cache-mib 4185",
    ]
    with pytest.raises(wb.WorkbenchError, match="has no experts"):
        nb.expert_placements(wb.load(TINY), 0.25)


def test_a_shown_table_is_called_measured_only_if_it_was(capsys):
    nb.show(wb.footprint(TINY, "cpu", context=256))
    assert "Measured" not in capsys.readouterr().out
    nb.show(results_of(("a", 0, 54, 1)).runs)
    assert capsys.readouterr().out.startswith("Measured: m on pc")


def test_a_shown_table_keeps_its_reasons(capsys):
    table = pd.DataFrame({"reason": ["because " * 20 + "end"], "case": "cpu"})
    nb.show(table)
    assert table["reason"][0] in capsys.readouterr().out
    assert f'min-width:16em">{table["reason"][0]}</td>' in table_html(table)


def test_a_table_wraps_flags_only_between_words():
    flags = "-ngl 49 --n-cpu-moe 24 -ot '<b>=CPU' -m qwen3-30b-a3b.gguf"
    page = table_html(pd.DataFrame({"flags": [flags], "change": [-1.5]}))
    assert re.findall('<span style="white-space:nowrap">(.*?)</span>', page) == ["-ngl", "--n-cpu-moe", "-ot", "-m"]
    assert flags in html.unescape(re.sub("<[^>]*>", "", page))


@pytest.fixture
def page(no_gpu, monkeypatch):
    monkeypatch.setattr(decision, "installed_card_name", lambda: None)
    return nb.Decision(TINY_MOE, context=1024)


def test_the_form_and_the_variables_are_one_state(page):
    pytest.importorskip("ipywidgets")
    form = Form(page)
    assert "stands in" in page.notes[0] and form.buttons["verify"].disabled
    form.boxes["gpu"].value, form.boxes["cores"].value = "RTX 4090", "4"
    assert page.plan.machine.gpu.name == "RTX 4090" and " -t 4 -c 1024 " in page.command and not page.notes
    page.update(context=2048)
    assert form.boxes["context"].value == "2048" and " -c 2048 " in page.command
    form.boxes["cores"].value = "many"
    assert page.plan is None and page.command is None and "many" in page.notes[0]
    form.buttons["detect"].click()
    assert page.plan.machine.gpu is None and form.boxes["cores"].value == str(page.plan.machine.cpu.cores)
    with pytest.raises(wb.WorkbenchError, match="no setting 'card'"):
        page.update(card="RTX 4090")
    with pytest.raises(wb.DeviceUnavailableError, match="no usable GPU"):
        page.verify()


def test_a_pasted_command_brings_its_model_and_a_log_its_card(page):
    page.update(pasted=f"llama-server -m {wb.load(TINY).path} -ngl 2 -c 1024")
    assert repr(page.plan).startswith(f"Plan for {TINY}") and len(page.explanation.causes)
    page.update(pasted=(DATA / "logs" / "h200-cpu-moe.log").read_text())
    assert "H200" in page.plan.machine.title and page.explanation.measured_tokens_per_s == 7.46
    assert f"taken to run {TINY_MOE}" in page.notes[0]


def test_a_detected_card_comes_with_this_machines_cores(no_gpu, monkeypatch):
    monkeypatch.setattr(decision, "installed_card_name", lambda: "NVIDIA GeForce RTX 4070")
    monkeypatch.setattr(decision, "default_threads", lambda: 5)
    machine = nb.Decision(TINY, context=256, ram="20GiB").plan.machine
    assert (machine.gpu.name, machine.cpu.cores, machine.cpu.memory_bytes) == ("RTX 4070", 5, 20 * 2**30)


def test_one_click_verifies_and_a_new_plan_forgets_it(stand_in):
    pytest.importorskip("ipywidgets")
    page = nb.Decision(TINY, gpu="RTX 3060 12GB", cores=2, context=64)
    Form(page).buttons["verify"].click()
    assert (page.verified["tokens_per_s"] > 0).all() and set(page.verified["engine"]) == {"workbench"}
    page.update(context=128)
    assert page.verified is None


def test_the_sliders_plan_is_a_variable():
    pytest.importorskip("ipywidgets")
    box = wb.plots.explore(wb.plan(TINY, context=512, machine=wb.Machine.describe("RTX 3060 12GB")))
    box.children[0].children[1].value = 1024
    assert box.plan.context == 1024
