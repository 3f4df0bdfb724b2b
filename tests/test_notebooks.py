"""The notebooks: in Jupyter without a GPU, and as plain Python with one."""

import json
import os
import re
import sys
from html import unescape
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import workbench as wb
from workbench.cli import lab
from workbench.common.provenance import EXAMPLE
from workbench.common.shipped import EXAMPLES
from workbench.ops import kernels

from .conftest import GPU
from .support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
OWN_MODEL = "random:tiny-moe"
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# Less work around the timed passes, as in conftest.py. Figures come as SVG, whose text can be read.
PRELUDE = """
%reset -f
%config InlineBackend.figure_formats = ["svg"]
%config InlineBackend.print_figure_kwargs = {"bbox_inches": None}
import gc, matplotlib
from workbench.benchmark import bandwidth, decoder_trial, passes
matplotlib.rcParams["svg.fonttype"] = "none"
passes.WARM_UP_SECONDS, bandwidth._LEAST_BYTES, bandwidth._MOST_BYTES = 0, 2**22, 2**24
decoder_trial.SAMPLE_TOKENS = decoder_trial.SAMPLED_STEPS = 2
gc.freeze()
gc.set_threshold(20_000, 20, 20)
del gc, matplotlib, bandwidth, decoder_trial, passes
"""


def code_cells(path, model=None):
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [len(re.findall("^MODEL = ", cell, re.MULTILINE)) for cell in cells] == [1] + [0] * (len(cells) - 1)
    return [re.sub("(?m)^MODEL = .*", f"MODEL = {model!r}", cell) for cell in cells] if model else cells


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel without a GPU for all notebooks, since its imports take longer than most of them."""
    manager = pytest.importorskip("jupyter_client.manager")
    folder = tmp_path_factory.mktemp("lab") / "notebooks"
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
    }
    started, client = manager.start_new_kernel(startup_timeout=300, cwd=str(folder), env=environment)
    yield client
    client.stop_channels()
    started.shutdown_kernel()


def execute(kernel, cells, status="ok"):
    """Return the kind and the text of each output of these cells, run in an empty namespace."""
    messages = []
    for cell in [PRELUDE, *cells]:
        reply = kernel.execute_interactive(cell, timeout=600, output_hook=messages.append)["content"]
        assert reply["status"] in ("ok", status), "\n".join([cell, *reply["traceback"]])
    outputs = []
    for content in (message["content"] for message in messages if not message["msg_type"].startswith("comm")):
        data = content.get("data", {})
        if "image/svg+xml" in data:
            lines = re.findall(r"<text[^>]*>([^<]*)</text>", data["image/svg+xml"])
            outputs.append(("figure", unescape(" ".join(lines))))
        elif "traceback" in content:
            outputs.append(("error", "\n".join(content["traceback"])))
        elif text := data.get("text/html") or data.get("text/plain") or content.get("text"):
            outputs.append(("text", unescape(text)))
    return outputs


def recorded_names():
    """The models and machines of the examples. This machine has none of their GPUs."""
    runs = wb.Results.load(path.parent for path in EXAMPLES.glob("*/runs.csv")).runs
    cards = {machine.partition(" + ")[0] for machine in runs["machine"]}
    return {*runs["model"], *cards, wb.ExpertTrace.load(EXAMPLES / "routing.npz").model_name}


def assert_figures_have_a_source(outputs):
    figures = [text for kind, text in outputs if kind == "figure"]
    assert figures
    for text in figures:
        assert re.search(f"(Measured|Predicted|Simulated|{EXAMPLE}): \\S", text), text


@each_notebook
def test_a_notebook_runs_as_shipped(path, kernel):
    assert_figures_have_a_source(execute(kernel, code_cells(path)))


@each_notebook
def test_a_notebook_follows_its_model_and_labels_all_else(path, kernel):
    outputs = execute(kernel, code_cells(path, OWN_MODEL))
    assert_figures_have_a_source(outputs)
    shipped = re.search(r'MODEL = "(?:hf:[^/]+/)?([^"]+)"', code_cells(path)[0])[1]
    foreign = re.compile("|".join(f"{re.escape(name)}(?!-moe)" for name in {shipped, *recorded_names()}))
    assert any(OWN_MODEL in text or "Nothing was captured" in text for _, text in outputs)
    for kind, text in outputs:
        if foreign.search(text):
            assert EXAMPLE in text and OWN_MODEL not in text, text
        elif kind == "figure" and "whiskers span" not in text:  # a single op has no model
            assert OWN_MODEL in text, text


def test_an_interrupt_is_a_short_message_that_shows_the_way_to_the_kept_runs(kernel):
    cell = """
import workbench as wb
from unittest.mock import patch
from workbench.benchmark import journal
from workbench.benchmark.decoder_trial import DecoderTrial

def measure(trial, repeats, measure=DecoderTrial.measure):
    if trial.case.phase == "decode":
        raise KeyboardInterrupt
    return measure(trial, repeats)

with patch.object(DecoderTrial, "measure", measure), patch.object(journal, "cache_dir", journal.Path.cwd):
    wb.bench("random:tiny", "cpu", prompt=4, tokens=2, repeats=1)
"""
    outputs = execute(kernel, [cell], status="error")
    assert outputs[-1] == ("error", "Interrupted.")
    call = re.search(r"wb\.Results\.load\(.*\)", "".join(text for _, text in outputs))[0]
    assert list(eval(call).runs["phase"]) == ["prefill"]


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize(
    "card", [pytest.param("stand-in", marks=pytest.mark.exhaustive), pytest.param("real", marks=GPU)]
)
@each_notebook
def test_with_a_gpu_a_notebook_measures_and_needs_no_jupyter(path, card, request, tmp_path, monkeypatch, capsys):
    if card == "stand-in":
        request.getfixturevalue("stand_in")
    for module in ("IPython", "ipywidgets"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(kernels, "_registered", {})
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    if card == "stand-in":
        monkeypatch.setenv("WORKBENCH_NSYS", "absent")  # the traced process would have no stand-in
    plt.close("all")  # those of earlier tests
    names = {}
    for cell in code_cells(path, f"{OWN_MODEL}:Q4_K_M:skewed"):
        exec(cell, names)
    if "page" in names:
        assert set(names["page"].verify(rounds=1, tokens=4)["status"]) == {"ok"}
    if "here" in names:
        assert set(names["here"].runs["status"]) == {"ok"} and names["shown"] is names["here"]
    if "cached" in names:
        assert names["cached"].expert_cache["hits"].sum() > 0
    printed = capsys.readouterr().out
    assert "Nothing ran on a GPU" not in printed and plt.get_fignums() == []
    assert "No GPU was captured" not in printed or "Nothing was captured" in printed


@each_notebook
def test_a_saved_notebook_has_pictures_no_paths_and_links_that_work_in_a_copy(path):
    cells = json.loads(path.read_text())["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert [output["data"].pop("image/png") for output in outputs if "image/png" in output.get("data", {})]
    assert not re.search(r"(?<![\w.<])/(home|root|work|tmp|Users)/", json.dumps(cells))
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    assert set(re.findall(r"\]\(([^)]+)\)", prose)) <= {notebook.name for notebook in NOTEBOOKS}


def test_the_lab_opens_on_the_start_notebook_and_replaces_no_copy(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("os.execv", lambda program, arguments: started.append(arguments[3:]))
    monkeypatch.chdir(ROOT)
    lab.open_lab([])
    monkeypatch.chdir(tmp_path)
    edited = lab.FOLDER / "notebooks" / NOTEBOOKS[0].name
    edited.parent.mkdir(parents=True)
    edited.write_text("mine")
    lab.open_lab(["--no-browser"])
    lab.open_lab([".", "--no-browser"])
    assert started == [
        [f"--LabApp.default_url=/lab/tree/notebooks/{edited.name}"],
        [f"--LabApp.default_url=/lab/tree/workbench-notebooks/notebooks/{edited.name}", "--no-browser"],
        [".", "--no-browser"],
    ]
    assert edited.read_text() == "mine" and len([*edited.parent.iterdir()]) == len(NOTEBOOKS)
