import io
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.common.units import GIB, MIB
from workbench.llamacpp.commands import read_command
from workbench.planning.programs import program_to_plan

from ..selection import cases
from ..support import DATA, TINY, TINY_MOE

DENSE, MOE = "random:llama-8b:Q4_K_M", "random:qwen3-30b-a3b:Q4_K_M"
LOGS = DATA / "logs"
SOUND = "llama-server -m m.gguf -ngl 99 --n-cpu-moe 26 -c 16384 -ub 2048 -lm none -t 6"

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")


@pytest.fixture(scope="module", autouse=True)
def one_program_for_each_model():
    """A program keeps its schedules, and most of these tests try the same placements."""
    programs = {}

    def remembered(model):
        return programs.setdefault(model.name, program_to_plan(model))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench.explaining.reading.program_to_plan", remembered)
        yield


def pc(gpu="RTX 3060 12GB", ram="32GiB"):
    return wb.Machine.describe(gpu, cores=6, memory="DDR4-3200", channels=2, ram=ram, pcie="4.0x16")


def with_free_vram(nbytes):
    return replace(pc(), gpu=replace(pc().gpu, reserved_bytes=pc().gpu.memory_bytes - nbytes))


def causes(found):
    return list(found.causes["cause"])


def logged_mib(found, device, kind):
    return found.memory.set_index(["device", "kind"])["logged_bytes"][device, kind] / MIB


def test_a_sound_command_is_left_alone():
    found = wb.explain(SOUND, MOE, pc())
    assert causes(found) == [] and found.command == SOUND and 0 <= found.room_bytes < 512 * MIB
    assert found.predicted_low_tokens_per_s < found.predicted_tokens_per_s < found.predicted_high_tokens_per_s
    assert found.predicted_tokens_per_s == wb.predict(MOE, SOUND, depth=4096, machine=pc())["predicted_tokens_per_s"][0]


@pytest.mark.parametrize(
    ("sound", "planted", "cause"),
    [
        ("-ngl 99", "-ngl 48", "a block left behind"),
        ("--n-cpu-moe 26", "--n-cpu-moe 12", "spilled VRAM"),
        ("--n-cpu-moe 26", "--cpu-moe", "unused VRAM"),
        ("-t 6", "-t 6 -nkvo", "a cache on the CPU"),
        ("-t 6", "-t 12", "too many threads"),
        ("-t 6", "-t -1", "too many threads"),
        ("-t 6", "-t 2", "too few threads"),
        (" -lm none", "", "unpinned weights"),
        ("-ub 2048", "-ub 128", "a small batch"),
        ("--n-cpu-moe 26", "-ot ffn_expz=CPU", "a rule that matches nothing"),
        ("-ngl 99 --n-cpu-moe 26", "-ngl 24", "whole blocks on the CPU"),
    ],
)
def test_a_planted_cause_comes_first_and_its_remedy_restores_the_speed(sound, planted, cause):
    found = wb.explain(SOUND.replace(sound, planted), MOE, pc())
    assert causes(found)[0] == cause
    fixed = read_command(found.command)
    assert (fixed.placement, fixed.batch, fixed.threads) == (read_command(SOUND).placement, 2048, 6)
    assert found.predicted_fixed_tokens_per_s == pytest.approx(35, rel=0.2)


def test_a_block_for_which_there_is_no_room_is_no_cause():
    roomy = wb.explain("llama-server -ngl 32 -c 4096", DENSE, with_free_vram(8 * GIB))
    tight = wb.explain("llama-server -ngl 32 -c 4096", DENSE, with_free_vram(8 * GIB - roomy.room_bytes + 50 * MIB))
    assert "a block left behind" in causes(roomy)
    assert tight.room_bytes == 50 * MIB and "a block left behind" not in causes(tight)


def test_paging_is_found_now_and_for_later():
    found = wb.explain("llama-server -ngl 5 -c 4096 --no-mmap", "random:llama-70b", pc())
    assert causes(found)[0] == "paging" and "mmap" not in found.command
    assert read_command(found.command).placement.gpu_layers > 15
    later = wb.explain("llama-server -ngl 99 -c 8192", "random:gemma3-27b", pc("3090"))
    assert causes(later) == ["paging later on"]
    rows = wb.footprint("random:gemma3-27b", later.command)
    assert 16 * GIB < rows["bytes"][rows["device"] == "cpu"].sum() < 30 * GIB


def test_a_flag_for_experts_on_a_dense_model_matches_nothing():
    found = wb.explain("llama-server -ngl 99 -c 4096 --n-cpu-moe 10", DENSE, pc())
    assert causes(found) == ["a rule that matches nothing"] and found.command == "llama-server -ngl 99 -c 4096"


def test_the_users_text_keeps_its_form_and_loses_its_key():
    lines = ["CUDA_VISIBLE_DEVICES=0 ./llama-server", '-m "my models/m.gguf"', "-ngl 32", "-c 4096 --api-key s3cret"]
    text = " \\\n  ".join(lines) + " # <b>"
    found = wb.explain(text, DENSE, pc())
    assert found.command == text.replace("-ngl 32", "-ngl 99").replace("s3cret", "<hidden>")
    assert "s3cret" not in repr(found) + found._repr_html_() and "# <b>" not in found._repr_html_()


def test_a_preset_is_changed_in_its_own_section():
    text = "[*]\nc = 4096\n\n[a]\nngl = 32\n\n[b]\nngl = 32\n"
    assert wb.explain(text, DENSE, pc(), name="b").command == text.removesuffix("32\n") + "99\n"


def test_a_context_that_fit_chose_is_kept_when_the_gpu_is_filled():
    found = wb.explain("llama-server -ngl 32", DENSE, pc())
    before = wb.footprint(DENSE, "llama-server -ngl 32", machine=pc()).attrs["context"]
    assert 4096 < before < 131072 and found.command == f"llama-server -ngl 99 -c {before}"


@pytest.mark.parametrize(
    ("name", "model", "speeds", "on_gpu", "expected"),
    [
        # -ngl 32 -c 8192
        ("h200-block-behind", DENSE, (82.84, 4037.25), 4270.99, {"a block left behind"}),
        # -ngl 99 -nkvo -c 8192 -ub 64
        ("h200-cache-on-cpu", DENSE, (17.3, 1383.97), 4403.49, {"a cache on the CPU", "a small batch"}),
        # -ngl 99 --cpu-moe -c 16384 -t 24
        ("h200-cpu-moe", MOE, (7.46, 99.18), 784.42, {"too many threads", "unused VRAM"}),
    ],
)
def test_a_real_log_gives_its_sizes_speeds_and_causes(name, model, speeds, on_gpu, expected):
    found = wb.explain(LOGS / f"{name}.log", model)
    assert (found.measured_tokens_per_s, found.measured_prefill_tokens_per_s) == speeds
    assert logged_mib(found, "cuda:0", "weight") == pytest.approx(on_gpu)
    exact = found.memory[found.memory["kind"].isin(["weight", "kv"])]
    assert (exact["predicted_bytes"] - exact["logged_bytes"]).abs().max() < MIB / 50
    assert set(causes(found)) == expected and "H200" in found.machine.name


@pytest.mark.parametrize(
    ("name", "model", "machine", "cause"),
    [
        ("h200-cpu-moe", MOE, pc(), "unpinned weights"),
        ("h200-cpu-moe", MOE, pc(ram="16GiB"), "paging"),
        ("h200-fit", MOE, pc("RTX 4060"), "spilled VRAM"),
        ("older-vulkan-experts", TINY_MOE, with_free_vram(300 * MIB), "spilled VRAM"),
        ("older-vulkan-experts", TINY_MOE, pc(ram="8MiB"), "paging"),
        ("older-vulkan-experts", TINY_MOE, pc(), "unused VRAM"),
        ("older-trace", TINY_MOE, pc(), "no GPU in use"),
    ],
)
def test_a_real_log_on_another_machine(name, model, machine, cause):
    assert cause in causes(wb.explain(LOGS / f"{name}.log", model, machine))


def test_the_older_servers_logs():
    found = wb.explain(LOGS / "older-vulkan-dense.log", TINY, pc())  # -ngl 4 -nkvo -ub 16 -t 6, on two CPUs
    assert set(causes(found)) == {"too many threads", "a cache on the CPU", "a small batch", "a block left behind"}
    assert (found.measured_tokens_per_s, logged_mib(found, "vulkan0", "weight")) == (18.21, pytest.approx(1.14, 1e-3))
    log = LOGS / "older-vulkan-experts.log"
    without_model = wb.explain(log, machine=pc())
    assert "unpinned weights" in causes(without_model) and "--no-mmap" in without_model.command
    typed = "llama-server -ngl 99 --n-cpu-moe 2 -ot expz=CPU -c 4096"
    assert "a rule that matches nothing" in causes(wb.explain(log, TINY_MOE, pc(), command=typed))


def test_fit_is_emulated_as_the_real_one_chose():
    log = LOGS / "h200-fit.log"
    found = wb.explain(log, MOE, command="llama-server -m m.gguf -c 16384 -fitt 132653")
    weights = found.memory[found.memory["kind"] == "weight"]
    assert (weights["predicted_bytes"] - weights["logged_bytes"]).abs().max() < MIB / 50
    assert causes(found) == ["unused VRAM"] and found.command == "llama-server -m m.gguf -c 16384"


def test_a_command_above_a_log_is_the_one_that_is_changed():
    text = "me@pc:~$ ./llama-server -m m.gguf \\\n  -ngl 32 -c 8192 --port 1234\n"
    found = wb.explain(text + (LOGS / "h200-block-behind.log").read_text(), DENSE)
    assert found.command == text.strip().replace("-ngl 32", "-ngl 99") and found.measured_tokens_per_s == 82.84


def test_without_a_model_or_a_machine_the_rest_is_still_said(no_gpu):
    found = wb.explain(LOGS / "h200-cpu-moe.log")
    assert found.predicted_tokens_per_s is None and found.memory["predicted_bytes"].isna().all()
    assert causes(found)[0] == "too many threads" and "cannot be opened" in repr(found)
    found = wb.explain("llama-server -ngl 32 -c 4096", DENSE)
    assert causes(found) == ["a block left behind"] and "name a card" in repr(found) and "-ngl 32" in found.command


@pytest.mark.parametrize("cuts", cases([1], [6]))
@pytest.mark.parametrize("path", sorted(LOGS.glob("*.log")), ids=lambda path: path.stem)
def test_a_log_that_is_cut_anywhere_is_explained_or_refused_clearly(path, cuts):
    text, rng = path.read_text("utf-8"), random.Random(path.stem)
    for start, end in [(0, len(text)), *(sorted(rng.sample(range(len(text)), 2)) for _ in range(cuts))]:
        try:
            found = wb.explain(text[start:end], TINY_MOE, pc())
        except wb.WorkbenchError as error:
            assert (start, end) != (0, len(text)) and len(str(error)) < 600
        else:
            assert found.log is None or found.log.is_ready or found.notes
            assert "Explanation for" in repr(found) and "<table>" in found._repr_html_()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_as_windows_saves_it(encoding, tmp_path):
    text = (LOGS / "h200-block-behind.log").read_text().replace("\n", "\r\n")
    (tmp_path / "server.log").write_bytes(text.encode(encoding) + b"\xc4" * (encoding == "utf-8"))
    assert wb.explain(str(tmp_path / "server.log")).measured_tokens_per_s == 82.84


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (" \n", "empty"),
        ("missing.log", "missing.log: No such file"),
        (DATA / "llama.gguf", "is a model"),
        ("INFO 12:00:01 vllm engine started\nINFO 12:00:02 ready\n", "vLLM"),
        ("llama-server -m m.gguf –ngl 2", "–ngl"),
        (io.StringIO("-ngl 1"), "StringIO"),
    ],
)
def test_what_cannot_be_explained_names_the_cause(given, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.explain(given, TINY, pc())


def test_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = wb.explain("llama-server -m m.gguf -ngl 99 -c 512 -t $(touch ran) > ran", TINY, pc())
    assert list(tmp_path.iterdir()) == [] and "not read" in " ".join(found.notes).lower()


def test_the_command_reads_standard_input_and_adds_facts_to_the_logs_card():
    arguments = ["explain", "--model", DENSE, "--memory", "DDR5-6000"]
    done = CliRunner().invoke(app, arguments, input=(LOGS / "h200-block-behind.log").read_bytes())
    assert done.exit_code == 0 and "H200" in done.stdout and "DDR5-6000" in done.stdout
    assert done.stdout.splitlines()[-1] == "llama-server -m models/llama-8b.gguf -ngl 99 -c 8192 -t 16"
    empty = subprocess.run([sys.executable, "-m", "workbench", "explain"], input=b"", capture_output=True, check=False)
    assert (empty.returncode, empty.stderr) == (2, b"error: there is nothing to explain: standard input is empty\n")
