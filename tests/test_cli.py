import subprocess
import sys

import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app, main

from .support import ROOT, TINY, rewrite


@pytest.fixture
def workbench(monkeypatch, capfd):
    """Runs the command's entry point in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["workbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capfd.readouterr())

    return run


def test_bench_then_compare_then_report(workbench, tmp_path):
    done = workbench("bench", TINY, "--placement", "cpu", "--placement", "-ngl 2 -dev CUDA77", "--prompt", "0",
                     "--tokens", "4", "--depth", "0,8", "--repeats", "3", "--out", tmp_path / "a")  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert all(words in done.stdout for words in ("tokens_per_s", "Time by op", "random weights", "skipped"))
    assert "round 1" in done.stderr and "round 1" not in done.stdout
    slower = wb.Results.load(tmp_path / "a")
    slower.runs["noise_pct"] = 1.0
    slower.save(tmp_path / "a")
    slower.runs["tokens_per_s"] /= 2
    slower.save(tmp_path / "b")
    assert CliRunner().invoke(app, ["compare", str(tmp_path / "b"), str(tmp_path / "a")]).exit_code == 0
    regressed = workbench("compare", tmp_path / "a", tmp_path / "b")
    assert regressed.returncode == 1 and "slower" in regressed.stdout
    assert CliRunner().invoke(app, ["report", str(tmp_path / "a")]).stdout.strip() == str(
        tmp_path / "a" / "report.html"
    )


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"workbench {wb.__version__}\n"


def test_generate_prints_only_the_text(workbench, smollm2):
    done = workbench(
        "generate", smollm2.path, "--prompt", "The planets of the solar system, in order, are", "--tokens", "3"
    )
    assert done.stdout == " Mercury, Venus\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "absent.gguf"], "absent.gguf: No such file"),
        (["bench", "OTHER"], "'mamba' is not supported"),
        (["bench", TINY, "--placement", "-ngl lots"], "'lots'"),
        (["bench", TINY, "--depth", "1,x"], "--depth takes whole numbers"),
        (["generate", TINY, "--prompt", "hello", "--context", "4"], "context is full"),
        (["compare", "absent", "absent"], "no such file"),
    ],
)
def test_an_error_is_one_line_without_a_traceback(workbench, arguments, cause, tmp_path):
    other = rewrite(wb.load(TINY), tmp_path / "m.gguf", {"general.architecture": "mamba"})
    done = workbench(*(other if word == "OTHER" else word for word in arguments))
    assert done.returncode == 2 and not done.stdout and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: ") and cause in done.stderr


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, workbench; print({'cupy', 'pandas', 'matplotlib', 'IPython', 'torch'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
        == "set()\n"
    )
