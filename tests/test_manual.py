import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.ops.lab.catalogue import CATALOGUE
from workbench.sources import synthetic
from workbench.sources.shapes import SHAPES

from .support import ROOT, TINY_MOE, tool

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_links_in_the_manual_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert len(links) > 10 and [link for link in links if not link.exists()] == []


def examples(language):
    """The blocks of each page that has any."""
    found = {page.name: re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
    return {name: blocks for name, blocks in found.items() if blocks}


@pytest.fixture
def reader(tmp_path, monkeypatch, no_gpu):
    """An empty folder on a machine without a GPU. Whatever would be downloaded or generated is a tiny model."""
    tiny, generate = wb.load(TINY_MOE).path, synthetic.random_model_file
    (tmp_path / "model.gguf").symlink_to(tiny)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("workbench.sources.hub.hub_model_file", lambda spec: tiny)
    monkeypatch.setattr(synthetic, "random_model_file", lambda spec: generate(spec if "tiny" in spec else "tiny"))
    monkeypatch.setattr("workbench.benchmark.trial.MOST_ROUNDS", 1)
    for name in ("llama-8b", "qwen3-8b", "qwen3-30b-a3b", "gpt-oss-20b"):  # planning takes time by the block
        monkeypatch.setitem(SHAPES, name, replace(SHAPES[name], blocks=12))
    for op, entry in CATALOGUE.items():
        monkeypatch.setitem(CATALOGUE, op, replace(entry, shapes=entry.shapes[:1]))
    yield
    plt.close("all")


# ops.md registers kernels, some for a GPU; tests/ops runs its blocks.
@pytest.mark.parametrize("page", sorted(examples("python").keys() - {"ops.md"}))
def test_the_python_examples_run(page, reader, request):
    if page == "experts.md":  # an expert cache needs a GPU
        request.getfixturevalue("stand_in")
    names = {}
    for example in examples("python")[page]:
        exec(example, names)
    if page == "usage.md":
        assert names["y"].shape == (4, 512) and Path("first", "runs.csv").exists()


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize("page", examples("sh"))
def test_the_commands_run(page, reader):
    for line in "".join(examples("sh")[page]).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "make":  # CI runs them
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            continue
        assert Path(program).name == "workbench", f"no test runs this example: {line}"
        if "--llama-bench" in arguments:
            arguments[arguments.index("--llama-bench") + 1] = tool("llama-bench")
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0 and done.stdout, f"{line}\n{done.output}"
